"""Llama, and the models that are saved as it, such as SmolLM2."""

from samesum.core.model.config import Config
from samesum.core.model.family import Family
from samesum.core.model.spec import ModelSpec


def read(config: Config) -> ModelSpec:
    config.require_no_window()
    mlp = config.mlp(bias=config.flag("mlp_bias"))
    bias = config.flag("attention_bias")
    attention = config.attention(qkv_bias=bias, out_bias=bias)
    return config.model([config.block(attention, mlp)] * config.layers)


FAMILY = Family(model_type="llama", architecture="Llama", read=read, defaults={"max_position_embeddings": 2048})
