"""Dense Granite: Llama with multipliers for the embedding, attention, the residual and the logits."""

from typing import Any

from samesum.core.model.config import Config
from samesum.core.model.family import Family
from samesum.core.model.spec import ExpertsSpec, MlpSpec, ModelSpec


def model(config: Config, feed_forward: MlpSpec | ExpertsSpec, **changes: Any) -> ModelSpec:
    """Return the spec of a Granite whose layers have this feed-forward part. Keywords set the spec's other fields."""
    bias = config.flag("attention_bias")
    scale = config.number("attention_multiplier", 1)
    config.require_no_window()
    attention = config.attention(scale=scale, qkv_bias=bias, out_bias=bias)
    block = config.block(attention, feed_forward, residual_scale=config.number("residual_multiplier", 1))
    return config.model(
        [block] * config.layers,
        embedding_scale=config.number("embedding_multiplier", 1),
        logit_scale=1 / config.number("logits_scaling", 1),
        **changes,
    )


def read(config: Config) -> ModelSpec:
    """Return the spec of a dense Granite."""
    return model(config, config.mlp(bias=config.flag("mlp_bias")))


FAMILY = Family(model_type="granite", architecture="Granite", read=read, defaults={"max_position_embeddings": 2048})
