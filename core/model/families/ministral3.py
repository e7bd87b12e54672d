"""Ministral 3: Mistral with YaRN, and with queries whose scale grows with their position."""

from samesum.core.model.config import Config
from samesum.core.model.family import Family
from samesum.core.model.spec import ModelSpec
from samesum.core.numerics.query_scale import QueryScale

_ORIGINAL_CONTEXT = "original_max_position_embeddings"
_BETA = "llama_4_scaling_beta"
# What transformers assumes if a config has no RoPE parameters.
_ROPE = {
    "rope_type": "yarn",
    "rope_theta": 1e6,
    "factor": 16.0,
    "mscale": 1.0,
    "mscale_all_dim": 1.0,
    _ORIGINAL_CONTEXT: 16384,
    _BETA: 0.1,
}


def read(config: Config) -> ModelSpec:
    """Return the spec of a Ministral 3. As in transformers, a window applies to all layers."""
    parameters = config.rope_fields or _ROPE
    rope = config.rope(parameters)
    rope_config = Config(parameters)
    query_scale = None
    if rope_config.flag(_BETA):
        period_source = config if config.flag(_ORIGINAL_CONTEXT) else rope_config
        query_scale = QueryScale(beta=rope_config.number(_BETA), period=period_source.count(_ORIGINAL_CONTEXT))
    attention = config.attention(rope=rope, query_scale=query_scale, window=config.window)
    return config.model([config.block(attention, config.mlp())] * config.layers)


FAMILY = Family(
    model_type="ministral3",
    architecture="Ministral3",
    read=read,
    defaults={
        "vocab_size": 131072,
        "hidden_size": 4096,
        "intermediate_size": 14336,
        "num_hidden_layers": 34,
        "num_attention_heads": 32,
        "num_key_value_heads": 8,
        "head_dim": 128,
        "max_position_embeddings": 262144,
        "rms_norm_eps": 1e-5,
    },
)
