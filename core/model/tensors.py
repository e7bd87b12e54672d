"""The tensors of a spec, under the names that transformers saves Qwen3, Qwen3-MoE and DeepSeek with."""

import math
import re
from collections.abc import Iterator
from functools import lru_cache

from samesum.core.model.shapes import Shape, linear_shapes
from samesum.core.model.shards import Shard
from samesum.core.model.spec import BlockSpec, ExpertsSpec, MlpSpec, ModelSpec
from samesum.core.model.spec.token_mixers import KINDS

EMBEDDING = "model.embed_tokens.weight"
FINAL_NORM = "model.norm.weight"
HEAD = "lm_head.weight"
ROUTER = "mlp.gate"
SELECTION_BIAS = "e_score_correction_bias"
SHARED_EXPERT = "mlp.shared_experts"
GATED_SHARED_EXPERT = "mlp.shared_expert"
SHARED_GATE = "mlp.shared_expert_gate"

# Each projection that FP8 applies to, with one name for all that run as one matmul with it.
_JOINED_UNDER = {name: joined for kind in KINDS for name, joined in kind.FP8_PROJECTIONS.items()}
_JOINED_UNDER |= {"gate_proj": "gate_proj", "up_proj": "gate_proj", "down_proj": "down_proj"}
PROJECTION = rf"(?:{'|'.join(_JOINED_UNDER)})\.weight$"  # matches their weights


def layer_prefix(layer: int) -> str:
    """Return what the names of a layer's tensors start with."""
    return f"model.layers.{layer}."


def expert_prefix(layer: int, expert: int) -> str:
    """Return what the names of a routed expert's tensors start with."""
    return f"{layer_prefix(layer)}mlp.experts.{expert}."


def shared_expert_name(spec: ExpertsSpec) -> str:
    """Return the name of a layer's shared expert: Qwen's if it has a gate, and otherwise DeepSeek's."""
    return GATED_SHARED_EXPERT if spec.shared_gate else SHARED_EXPERT


def _mlp_shapes(name: str, spec: MlpSpec, width: int, shard: Shard) -> dict[str, Shape]:
    hidden = len(shard.cuts(spec.width).columns)
    shapes = linear_shapes(f"{name}.gate_proj", hidden, width, bias=spec.bias)
    shapes |= linear_shapes(f"{name}.up_proj", hidden, width, bias=spec.bias)
    return shapes | linear_shapes(f"{name}.down_proj", width, hidden, bias=spec.bias)


def _experts_shapes(spec: ExpertsSpec, width: int, shard: Shard, experts: range | None) -> dict[str, Shape]:
    shapes = linear_shapes(ROUTER, spec.count, width, bias=spec.bias)
    if spec.router.sigmoid:
        shapes[f"{ROUTER}.{SELECTION_BIAS}"] = (spec.count,)
    if spec.shared:
        shapes |= _mlp_shapes(shared_expert_name(spec), spec.shared, width, shard)
    if spec.shared_gate:
        shapes |= linear_shapes(SHARED_GATE, 1, width, bias=False)
    for expert in range(spec.count) if experts is None else experts:
        shapes |= _mlp_shapes(f"mlp.experts.{expert}", spec.expert, width, Shard())  # an expert is never split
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


def shard_shapes(block: BlockSpec, width: int, shard: Shard, experts: range | None = None) -> dict[str, Shape]:
    """Return the shapes of what a rank holds of a block's tensors, by their names without the layer's prefix.

    `experts` are the routed experts that it holds, which by default are all.
    """
    shapes: dict[str, Shape] = {f"{name}.weight": (width,) for name in norm_names(block).values()}
    shapes |= block.token_mixer.tensor_shapes(width, shard)
    if isinstance(block.mixer, MlpSpec):
        return shapes | _mlp_shapes("mlp", block.mixer, width, shard)
    return shapes | _experts_shapes(block.mixer, width, shard, experts)


@lru_cache(maxsize=16)
def block_shapes(block: BlockSpec, width: int) -> dict[str, Shape]:
    """Return the shapes of a block's whole tensors, by their names without the layer's prefix."""
    return shard_shapes(block, width, Shard())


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
    """Return the shape of the model's tensor of this name."""
    if shape := outer_shapes(spec).get(name):
        return shape
    _, _, layer, name_in_layer = name.split(".", 3)
    return block_shapes(spec.blocks[int(layer)], spec.width)[name_in_layer]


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
