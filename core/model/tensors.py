"""The tensors of a model, under the names that transformers saves them with."""

import math
from collections.abc import Iterator

from samesum.core.model.config import ModelConfig

EMBEDDING = "model.embed_tokens.weight"
FINAL_NORM = "model.norm.weight"
HEAD = "lm_head.weight"

Shape = tuple[int, ...]


def layer_prefix(layer: int) -> str:
    return f"model.layers.{layer}."


def layer_shapes(config: ModelConfig) -> dict[str, Shape]:
    """One layer's tensors, without its prefix."""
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
        ("mlp.gate_proj", config.mlp_width, config.width, config.mlp_bias),
        ("mlp.up_proj", config.mlp_width, config.width, config.mlp_bias),
        ("mlp.down_proj", config.width, config.mlp_width, config.mlp_bias),
    ):
        shapes[f"{name}.weight"] = (outputs, inputs)
        if bias:
            shapes[f"{name}.bias"] = (outputs,)
    if config.qk_norm:
        shapes |= {f"self_attn.{name}_norm.weight": (config.head_size,) for name in "qk"}
    return shapes


def outer_shapes(config: ModelConfig) -> dict[str, Shape]:
    """The tensors outside the layers."""
    table = (config.vocabulary, config.width)
    return {EMBEDDING: table, FINAL_NORM: (config.width,)} | ({} if config.tied_head else {HEAD: table})


def tensor_shapes(config: ModelConfig) -> Iterator[tuple[str, Shape]]:
    yield from outer_shapes(config).items()
    shapes = layer_shapes(config)
    for layer in range(config.layers):
        yield from ((layer_prefix(layer) + name, shape) for name, shape in shapes.items())


def tensor_shape(config: ModelConfig, name: str) -> Shape:
    return outer_shapes(config).get(name) or layer_shapes(config)[name.split(".", 3)[3]]


def parameter_count(config: ModelConfig) -> int:
    outer, layer = (sum(map(math.prod, shapes.values())) for shapes in (outer_shapes(config), layer_shapes(config)))
    return outer + config.layers * layer


def projections(config: ModelConfig) -> list[str]:
    """The matmuls that FP8 applies to, without ".weight"."""
    return [name.removesuffix(".weight") for name, _ in tensor_shapes(config) if name.endswith("_proj.weight")]


def sharing_an_input(projection: str) -> list[str]:
    """This one and those that run as one matmul with it."""
    parent, _, name = projection.rpartition(".")
    names = next(
        (group for group in (("q_proj", "k_proj", "v_proj"), ("gate_proj", "up_proj")) if name in group), [name]
    )
    return [f"{parent}.{other}" for other in names]
