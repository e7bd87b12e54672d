"""Qwen2 and Qwen2.5: Llama with a bias in the queries, keys and values."""

from samesum.core.model.config import Config
from samesum.core.model.family import Family
from samesum.core.model.spec import ModelSpec


def windows(config: Config) -> list[int | None]:
    """Return each layer's sliding window, or None. By default the first `max_window_layers` layers have none."""
    first = config.count("max_window_layers") if config.flag("max_window_layers") else 0
    return config.windows(config.window if config.flag("use_sliding_window") else None, first=first)


def read(config: Config) -> ModelSpec:
    return config.model(
        config.block(config.attention(qkv_bias=True, window=window), config.mlp()) for window in windows(config)
    )


FAMILY = Family(
    model_type="qwen2",
    architecture="Qwen2",
    read=read,
    defaults={
        "max_position_embeddings": 32768,
        "num_key_value_heads": 32,
        "sliding_window": 4096,
        "max_window_layers": 28,
    },
)
