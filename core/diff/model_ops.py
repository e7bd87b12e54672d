"""The ops that both backends record for our model."""

from collections.abc import Sequence

from samesum.core.diff.recordings import Activation, Recording
from samesum.core.model.spec import ModelSpec
from samesum.core.model.spec.token_mixers import KINDS


def _quantized(name: str) -> tuple[str, str]:
    return f"{name}_scales", f"{name}_quantized"


def _sum(name: str) -> tuple[str, str]:
    return f"{name}_partial", f"{name}_sum"


def _stage(name: str, *inside: str) -> tuple[str, ...]:
    """Return the ops of one half of a block, with `inside` between its input norm and its sum."""
    return f"{name}_residual", f"{name}_norm", *_quantized(name), *inside, *_sum(name), f"{name}_output_norm"


def _token_mixer_ops() -> list[str]:
    """Return the ops of all kinds of token mixer in one list, which keeps the order of each kind."""
    merged: list[str] = []
    for kind in KINDS:
        place = len(merged)
        for op in reversed(kind.OPS):
            if op in merged:
                place = merged.index(op)
            else:
                merged.insert(place, op)
    return merged


ATTENTION_PROJECTIONS = {name: op for kind in KINDS for name, op in kind.PROJECTION_OPS.items()}
_MLP_OPS = ("gate", "up", "swiglu", *_quantized("swiglu"))
_EXPERT_OPS = ("experts_gate_up", "experts_swiglu", *_quantized("experts"), "experts_down")
# In the order in which a layer computes them. A residual is the sum that the norm after it reads.
OPS = (
    "embedding_partial",
    "embedding_sum",
    *_stage("attention", *_token_mixer_ops(), *_quantized("heads")),
    *_stage("mlp", "router", "routes", *_EXPERT_OPS, *_sum("routed"), *_MLP_OPS, *_sum("shared"), "shared_gate"),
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
        block_elements = 10 * tp * spec.width + block.token_mixer.recorded_columns + 4 * block.mixer.width
        elements_per_token += count * block_elements
    return max(RECORDED_ELEMENTS // elements_per_token, 1)


def in_sequence(activations: Sequence[Activation], prompts: Sequence[Sequence[int]]) -> Recording:
    """Return a recording of the nonempty activations, in the model's order. Ops after the last block get no layer."""
    ordered = sorted((x for x in activations if x.values.size), key=lambda x: (x.layer, OPS.index(x.op)))
    ordered = [x._replace(layer=None) if x.op in OPS[-4:] else x for x in ordered]
    return Recording(ordered, [list(prompt) for prompt in prompts])
