"""Mistral: Llama with no biases. Its first releases have a sliding window."""

from samesum.core.model.config import Config
from samesum.core.model.family import Family
from samesum.core.model.spec import ModelSpec


def read(config: Config) -> ModelSpec:
    return config.model(
        config.block(config.attention(window=window), config.mlp()) for window in config.windows(config.window)
    )


FAMILY = Family(
    model_type="mistral",
    architecture="Mistral",
    read=read,
    defaults={"max_position_embeddings": 131072, "num_key_value_heads": 8, "sliding_window": 4096},
)
