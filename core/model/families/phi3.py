"""Phi-3 and Phi-4: Llama with its projections saved joined. Some have LongRoPE, and Phi-4-mini has partial RoPE."""

import math

from samesum.core.errors import InputError, require_choice
from samesum.core.model.config import Config
from samesum.core.model.family import Family
from samesum.core.model.spec import LongContext, ModelSpec
from samesum.core.numerics.rope import LongRopeScaling, Rope, portable_ln

_LONG_ROPE = ("longrope", "su", "yarn")  # the first releases have the last two names for it
_ORIGINAL_CONTEXT = "original_max_position_embeddings"


def _scaling(config: Config, name: str, pairs: int) -> LongRopeScaling:
    """Return LongRoPE with the factors in the RoPE parameter of this name, which must have one for each pair."""
    factors = config.rope_fields.get(name)
    if not isinstance(factors, list) or len(factors) != pairs:
        raise InputError(f"{name} is {factors!r:.80}; use a list of {pairs} numbers")
    original_context = config.count(_ORIGINAL_CONTEXT)
    if original_context == 1:
        raise InputError(f"{_ORIGINAL_CONTEXT} is 1; LongRoPE needs a longer one")
    parameters = {key: value for key, value in config.rope_fields.items() if value is not None}
    rope = Config(parameters, handled=FAMILY.handles)
    extension = rope.number("factor", config.count("max_position_embeddings") / original_context)
    magnitude = math.sqrt(1 + portable_ln(max(extension, 1)) / portable_ln(original_context))
    return LongRopeScaling(rope.number("attention_factor", magnitude), tuple(factors))


def read(config: Config) -> ModelSpec:
    """Return the spec of a Phi. With LongRoPE it has the short context, unless both contexts have the same angles."""
    parameters = config.rope_fields
    if not isinstance(parameters, dict):
        raise InputError(f"the RoPE parameters {parameters!r:.80} are not supported")
    kind = parameters.get("rope_type", parameters.get("type", "default"))
    require_choice("rope_type", kind, ("default", *_LONG_ROPE))
    rope = config.rope(parameters | {"rope_type": "default"})
    context = config.count("max_position_embeddings")
    window = config.window if config.window and config.window < context else None

    long_context = None
    if kind in _LONG_ROPE:
        pairs = config.attention(rope=rope).rope_size // 2
        short_scaling = _scaling(config, "short_factor", pairs)
        long_scaling = _scaling(config, "long_factor", pairs)
        rope = Rope(rope.theta, short_scaling)
        short_context = config.count(_ORIGINAL_CONTEXT)
        if short_context < context and short_scaling != long_scaling:
            long_context = LongContext(above=short_context, up_to=context, scaling=long_scaling)
            context = short_context

    block = config.block(config.attention(rope=rope, window=window), config.mlp())
    return config.model([block] * config.layers, context=context, long_context=long_context, joined_projections=True)


FAMILY = Family(
    model_type="phi3",
    architecture="Phi3",
    read=read,
    handles=("partial_rotary_factor",),
    defaults={
        "vocab_size": 32064,
        "hidden_size": 3072,
        "intermediate_size": 8192,
        "num_hidden_layers": 32,
        "num_attention_heads": 32,
        "max_position_embeddings": 4096,
        _ORIGINAL_CONTEXT: 4096,
        "rms_norm_eps": 1e-5,
    },
)
