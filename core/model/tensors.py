"""The tensors of a spec, under the names that transformers saves Qwen3, Qwen3-MoE and DeepSeek with."""

import math
import re
from collections.abc import Iterator
from functools import lru_cache

from samesum.core.model.spec import AttentionSpec, BlockSpec, ExpertsSpec, LatentSpec, MlpSpec, ModelSpec

EMBEDDING = "model.embed_tokens.weight"
FINAL_NORM = "model.norm.weight"
HEAD = "lm_head.weight"
ROUTER = "mlp.gate"
SELECTION_BIAS = "e_score_correction_bias"
SHARED_EXPERT = "mlp.shared_experts"
LATENT = "kv_a_proj_with_mqa"
ABSORBED = "kv_b_proj"  # multiplies queries and results head by head, so it never runs in FP8
PROJECTION = rf"(?:(?<!kv_b)_proj|{LATENT})\.weight$"  # the weights that FP8 applies to
_JOINED_UNDER = dict.fromkeys(("k_proj", "v_proj", "q_a_proj", LATENT), "q_proj") | {"up_proj": "gate_proj"}

Shape = tuple[int, ...]


def layer_prefix(layer: int) -> str:
    return f"model.layers.{layer}."


def expert_prefix(layer: int, expert: int) -> str:
    return f"{layer_prefix(layer)}mlp.experts.{expert}."


def _linear(name: str, outputs: int, inputs: int, bias: bool) -> dict[str, Shape]:
    """Return the shapes of a linear layer's tensors, by name. The functions below do the same for other layers."""
    shapes: dict[str, Shape] = {f"{name}.weight": (outputs, inputs)}
    if bias:
        shapes[f"{name}.bias"] = (outputs,)
    return shapes


def _latent_attention(spec: AttentionSpec, latent: LatentSpec, width: int) -> dict[str, Shape]:
    queries = spec.heads * spec.head_size
    query_rank = latent.query_rank
    shapes: dict[str, Shape] = {"q_proj": (queries, width)}
    if query_rank:
        shapes = {"q_a_proj": (query_rank, width), "q_a_layernorm": (query_rank,), "q_b_proj": (queries, query_rank)}
    shapes |= {LATENT: (latent.width, width), "kv_a_layernorm": (latent.kv_rank,)}
    shapes[ABSORBED] = (spec.heads * (spec.head_size - latent.rope_size + latent.value_size), latent.kv_rank)
    output = _linear("self_attn.o_proj", width, spec.heads * latent.value_size, spec.out_bias)
    return {f"self_attn.{name}.weight": shape for name, shape in shapes.items()} | output


def _attention(spec: AttentionSpec, width: int) -> dict[str, Shape]:
    if spec.latent:
        return _latent_attention(spec, spec.latent, width)
    queries, keys = spec.heads * spec.head_size, spec.kv_heads * spec.head_size
    shapes = _linear("self_attn.q_proj", queries, width, spec.qkv_bias)
    shapes |= _linear("self_attn.k_proj", keys, width, spec.qkv_bias)
    shapes |= _linear("self_attn.v_proj", keys, width, spec.qkv_bias)
    shapes |= _linear("self_attn.o_proj", width, queries, spec.out_bias)
    if spec.sinks:
        shapes["self_attn.sinks"] = (spec.heads,)
    if spec.qk_norm_eps:
        shapes |= {f"self_attn.{name}_norm.weight": (spec.head_size,) for name in "qk"}
    return shapes


def _mlp(name: str, spec: MlpSpec, width: int) -> dict[str, Shape]:
    shapes = _linear(f"{name}.gate_proj", spec.width, width, spec.bias)
    shapes |= _linear(f"{name}.up_proj", spec.width, width, spec.bias)
    return shapes | _linear(f"{name}.down_proj", width, spec.width, spec.bias)


def _experts(spec: ExpertsSpec, width: int) -> dict[str, Shape]:
    shapes = _linear(ROUTER, spec.count, width, spec.bias)
    if spec.router.sigmoid:
        shapes[f"{ROUTER}.{SELECTION_BIAS}"] = (spec.count,)
    if spec.shared:
        shapes |= _mlp(SHARED_EXPERT, spec.shared, width)
    for expert in range(spec.count):
        shapes |= _mlp(f"mlp.experts.{expert}", spec.expert, width)
    return shapes


def norm_names(block: BlockSpec) -> dict[str, str]:
    """Map each norm's name in a recording to its name in a checkpoint. With four norms, those are Gemma's."""
    if not block.output_norms:
        return {"attention_norm": "input_layernorm", "mlp_norm": "post_attention_layernorm"}
    return {
        "attention_norm": "input_layernorm",
        "attention_output_norm": "post_attention_layernorm",
        "mlp_norm": "pre_feedforward_layernorm",
        "mlp_output_norm": "post_feedforward_layernorm",
    }


@lru_cache(maxsize=16)
def block_shapes(block: BlockSpec, width: int) -> dict[str, Shape]:
    """Return the shapes of a block's tensors, by their names without the layer's prefix."""
    norms: dict[str, Shape] = {f"{name}.weight": (width,) for name in norm_names(block).values()}
    mixer = _mlp("mlp", block.mixer, width) if isinstance(block.mixer, MlpSpec) else _experts(block.mixer, width)
    return norms | _attention(block.attention, width) | mixer


def outer_shapes(spec: ModelSpec) -> dict[str, Shape]:
    """Return the shapes of the tensors outside the layers, by name."""
    table = (spec.vocabulary, spec.width)
    return {EMBEDDING: table, FINAL_NORM: (spec.width,)} | ({} if spec.tied_head else {HEAD: table})


def tensor_shapes(spec: ModelSpec) -> Iterator[tuple[str, Shape]]:
    """Yield the name and shape of every tensor of a model."""
    yield from outer_shapes(spec).items()
    for layer, block in enumerate(spec.blocks):
        yield from ((layer_prefix(layer) + name, shape) for name, shape in block_shapes(block, spec.width).items())


def tensor_shape(spec: ModelSpec, name: str) -> Shape:
    if shape := outer_shapes(spec).get(name):
        return shape
    _, _, layer, rest = name.split(".", 3)
    return block_shapes(spec.blocks[int(layer)], spec.width)[rest]


def parameter_count(spec: ModelSpec, pattern: str = "") -> int:
    """Count the parameters of the tensors whose names, without a layer's prefix, contain a match of `pattern`."""

    def count(shapes: dict[str, Shape]) -> int:
        return sum(math.prod(shape) for name, shape in shapes.items() if re.search(pattern, name))

    in_blocks = sum(layers * count(block_shapes(block, spec.width)) for block, layers in spec.block_counts.items())
    return count(outer_shapes(spec)) + in_blocks


def projections(spec: ModelSpec) -> list[str]:
    """Return the names of the projections that FP8 applies to, without ".weight"."""
    return [name.removesuffix(".weight") for name, _ in tensor_shapes(spec) if re.search(PROJECTION, name)]


def joined_under(projection: str) -> str:
    """Return one name for all projections that run as one matmul with this one.

    Those are the projections that read the same input, and their counterparts in all other experts.
    """
    parent, _, name = re.sub(r"experts\.\d+", "experts.0", projection).rpartition(".")
    return f"{parent}.{_JOINED_UNDER.get(name, name)}"
