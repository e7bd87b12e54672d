"""The ops that both backends record for our model."""

from collections.abc import Sequence

from samesum.core.diff.recordings import Activation, Recording
from samesum.core.model.spec import ModelSpec
from samesum.core.model.tensors import LATENT


def _quantized(name: str) -> tuple[str, str]:
    return f"{name}_scales", f"{name}_quantized"


def _sum(name: str) -> tuple[str, str]:
    return f"{name}_partial", f"{name}_sum"


def _stage(name: str, *inside: str) -> tuple[str, ...]:
    """Return the ops of one half of a block, with `inside` between its input norm and its sum."""
    return f"{name}_residual", f"{name}_norm", *_quantized(name), *inside, *_sum(name), f"{name}_output_norm"


ATTENTION_PROJECTIONS = {f"{x}_proj": x for x in "qkv"} | {"q_a_proj": "q_latent", "q_b_proj": "q", LATENT: "latent"}
_LATENTS = ("latent", "q_latent", "q_latent_norm", *_quantized("q_latent"))
_ABSORBED = ("cached_latent", "absorbed_q", "latent_attention")
_MLP_OPS = ("gate", "up", "swiglu", *_quantized("swiglu"))
_EXPERT_OPS = ("experts_gate_up", "experts_swiglu", *_quantized("experts"), "experts_down")
# In the order in which a layer computes them. A residual is the sum that the norm after it reads.
OPS = (
    "embedding_partial",
    "embedding_sum",
    *_stage("attention", *_LATENTS, "q", "k", "v", "rope_q", "rope_k", *_ABSORBED, "attention", *_quantized("heads")),
    *_stage("mlp", "router", "routes", *_EXPERT_OPS, *_sum("routed"), *_MLP_OPS, *_sum("shared")),
    "final_residual",
    "final_norm",
    "logits",
    "logprobs",
)


RESIDUALS = {
    "attention_residual": "the residual once the layer before has added its MLP's result",
    "mlp_residual": "the residual once attention's result is added; the MLP comes after it",
    "final_residual": "the residual once the last layer has added its MLP's result",
}
RECORDED_ELEMENTS = 1 << 30


def recordable_tokens(spec: ModelSpec, tp: int) -> int:
    """Estimate how many tokens fit in `RECORDED_ELEMENTS`. Every rank keeps its own copy of the ops that all hold."""
    elements_per_token = 2 * spec.vocabulary
    for block, count in spec.block_counts.items():
        attention = block.attention
        head_width = attention.latent.width if attention.latent else attention.head_size
        query_width = attention.heads * head_width
        elements_per_token += count * (10 * tp * spec.width + 6 * query_width + 4 * block.mixer.width)
    return max(RECORDED_ELEMENTS // elements_per_token, 1)


def in_sequence(activations: Sequence[Activation], prompts: Sequence[Sequence[int]]) -> Recording:
    """Return a recording of the nonempty activations, in the model's order. Ops after the last block get no layer."""
    ordered = sorted((x for x in activations if x.values.size), key=lambda x: (x.layer, OPS.index(x.op)))
    ordered = [x._replace(layer=None) if x.op in OPS[-4:] else x for x in ordered]
    return Recording(ordered, [list(prompt) for prompt in prompts])
