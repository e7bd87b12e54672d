"""Qwen3: a norm of each head's query and key."""

from samesum.core.model.config import Config
from samesum.core.model.families import qwen2
from samesum.core.model.family import Family
from samesum.core.model.spec import AttentionSpec, ModelSpec


def attention(config: Config, window: int | None) -> AttentionSpec:
    """Return Qwen3's attention, which its models with experts have too."""
    bias = config.flag("attention_bias")
    return config.attention(qkv_bias=bias, out_bias=bias, qk_norm_eps=config.norm_eps, window=window)


def read(config: Config) -> ModelSpec:
    return config.model(config.block(attention(config, window), config.mlp()) for window in qwen2.windows(config))


FAMILY = Family(
    model_type="qwen3", architecture="Qwen3", read=read, defaults={**qwen2.FAMILY.defaults, "head_dim": 128}
)
