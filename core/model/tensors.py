"""The tensors of a model, under the names that transformers saves them with. Experts go by Qwen3-MoE's names."""

import math
import re
from collections import Counter
from collections.abc import Iterator
from functools import lru_cache

from samesum.core.model.config import Experts, ModelConfig

EMBEDDING = "model.embed_tokens.weight"
FINAL_NORM = "model.norm.weight"
HEAD = "lm_head.weight"
ROUTER = "mlp.gate.weight"
_FIRST_OF_JOINED = {"k_proj": "q_proj", "v_proj": "q_proj", "up_proj": "gate_proj"}

Shape = tuple[int, ...]


def layer_prefix(layer: int) -> str:
    return f"model.layers.{layer}."


def expert_prefix(layer: int, expert: int) -> str:
    return f"{layer_prefix(layer)}mlp.experts.{expert}."


@lru_cache(maxsize=16)
def layer_shapes(config: ModelConfig, experts: Experts | None) -> dict[str, Shape]:
    """The tensors of a layer with these experts or none, without its prefix."""
    mlps, hidden = (
        ([f"mlp.experts.{e}" for e in range(experts.count)], experts.width) if experts else (["mlp"], config.mlp_width)
    )
    queries, keys = config.heads * config.head_size, config.kv_heads * config.head_size
    shapes: dict[str, Shape] = {
        "input_layernorm.weight": (config.width,),
        "post_attention_layernorm.weight": (config.width,),
    }
    for name, outputs, inputs, bias in (
        ("self_attn.q_proj", queries, config.width, config.qkv_bias),
        ("self_attn.k_proj", keys, config.width, config.qkv_bias),
        ("self_attn.v_proj", keys, config.width, config.qkv_bias),
        ("self_attn.o_proj", config.width, queries, config.out_bias),
        *((f"{mlp}.{name}_proj", hidden, config.width, config.mlp_bias) for mlp in mlps for name in ("gate", "up")),
        *((f"{mlp}.down_proj", config.width, hidden, config.mlp_bias) for mlp in mlps),
    ):
        shapes[f"{name}.weight"] = (outputs, inputs)
        if bias:
            shapes[f"{name}.bias"] = (outputs,)
    if experts:
        shapes[ROUTER] = (experts.count, config.width)
    if config.qk_norm:
        shapes |= {f"self_attn.{name}_norm.weight": (config.head_size,) for name in "qk"}
    return shapes


def outer_shapes(config: ModelConfig) -> dict[str, Shape]:
    """The tensors outside the layers."""
    table = (config.vocabulary, config.width)
    return {EMBEDDING: table, FINAL_NORM: (config.width,)} | ({} if config.tied_head else {HEAD: table})


def tensor_shapes(config: ModelConfig) -> Iterator[tuple[str, Shape]]:
    yield from outer_shapes(config).items()
    for layer in range(config.layers):
        shapes = layer_shapes(config, config.experts_in(layer))
        yield from ((layer_prefix(layer) + name, shape) for name, shape in shapes.items())


def tensor_shape(config: ModelConfig, name: str) -> Shape:
    if shape := outer_shapes(config).get(name):
        return shape
    _, _, layer, rest = name.split(".", 3)
    return layer_shapes(config, config.experts_in(int(layer)))[rest]


def layer_counts(config: ModelConfig) -> dict[Experts | None, int]:
    """How many layers have experts, and how many have none."""
    return Counter(map(config.experts_in, range(config.layers))) if config.experts else {None: config.layers}


def parameter_count(config: ModelConfig, suffix: str = "") -> int:
    """In the tensors whose names end so."""
    parts = [
        (outer_shapes(config), 1),
        *((layer_shapes(config, kind), count) for kind, count in layer_counts(config).items()),
    ]
    return sum(n * math.prod(shape) for shapes, n in parts for name, shape in shapes.items() if name.endswith(suffix))


def projections(config: ModelConfig) -> list[str]:
    """The matmuls that FP8 applies to, without ".weight"."""
    return [name.removesuffix(".weight") for name, _ in tensor_shapes(config) if name.endswith("_proj.weight")]


def joined_under(projection: str) -> str:
    """The first of the projections that run as one matmul with this one: those with its input, and all experts'."""
    parent, _, name = re.sub(r"experts\.\d+", "experts.0", projection).rpartition(".")
    return f"{parent}.{_FIRST_OF_JOINED.get(name, name)}"


def fused_experts(config: ModelConfig) -> Iterator[tuple[str, Shape, list[str]]]:
    """Tensors that hold several of ours, one after the other: each name, shape, and the names of its parts.

    transformers holds experts so in memory, and GraniteMoE is saved so.
    """
    for layer in range(config.layers):
        if not (experts := config.experts_in(layer)):
            continue
        prefix, ids = layer_prefix(layer), range(experts.count)
        gate_up = [f"{expert_prefix(layer, e)}{name}_proj.weight" for e in ids for name in ("gate", "up")]
        down = [f"{expert_prefix(layer, e)}down_proj.weight" for e in ids]
        for name in (
            "mlp.experts.gate_up_proj",
            "block_sparse_moe.experts.gate_up_proj",
            "block_sparse_moe.input_linear.weight",
        ):
            yield prefix + name, (experts.count, 2 * experts.width, config.width), gate_up
        for name in (
            "mlp.experts.down_proj",
            "block_sparse_moe.experts.down_proj",
            "block_sparse_moe.output_linear.weight",
        ):
            yield prefix + name, (experts.count, config.width, experts.width), down
        for name in ("block_sparse_moe.router.weight", "block_sparse_moe.router.layer.weight"):
            yield prefix + name, (experts.count, config.width), [prefix + ROUTER]
