"""Gemma 3's text model: four norms a layer, GELU, and layers with a window between those without."""

import math
from typing import Any

from samesum.core.errors import InputError, require_choice
from samesum.core.model.config import Config, context_length
from samesum.core.model.family import Family
from samesum.core.model.spec import GELU_TANH, ActivationSpec, BlockSpec, ModelSpec


def _ropes(config: Config) -> list[Any]:
    """Return the RoPE parameters of the layers without a window, and of those with one."""
    parameters = config.fields.get("rope_parameters") or {}
    scaling = config.fields.get("rope_scaling") or {}
    if isinstance(parameters, dict) and "rope_type" not in parameters:
        full = parameters.get("full_attention") or {}
        sliding = parameters.get("sliding_attention") or {}
        if all(isinstance(part, dict) for part in (full, sliding, scaling)):
            return [
                {"rope_theta": config.fields["rope_theta"]} | full | scaling,
                {"rope_theta": config.fields["rope_local_base_freq"]} | sliding,
            ]
    raise InputError(f"the RoPE parameters {parameters or scaling!r:.80} are not supported; give them by layer type")


def _block(config: Config, window: int | None) -> BlockSpec:
    bias = config.flag("attention_bias")
    full_rope, sliding_rope = _ropes(config)
    attention = config.attention(
        rope=config.rope(sliding_rope if window else full_rope),
        scale=config.number("query_pre_attn_scalar") ** -0.5,
        qkv_bias=bias,
        out_bias=bias,
        qk_norm_eps=config.norm_eps,
        qk_norm_offset=1.0,
        window=window,
    )
    mlp = config.mlp(activation=ActivationSpec(kind=GELU_TANH))
    return config.block(attention, mlp, output_norms=True, norm_offset=1.0)


def read(config: Config) -> ModelSpec:
    require_choice("hidden_activation", config.fields["hidden_activation"], ("gelu_pytorch_tanh",))
    if config.flag("use_bidirectional_attention"):
        raise InputError("use_bidirectional_attention is not supported")
    windows = config.windows(config.window, full_each=config.count("sliding_window_pattern"))
    blocks = {window: _block(config, window) for window in set(windows)}
    return config.model(
        [blocks[window] for window in windows],
        context=context_length(config, blocks.values(), already_scaled=True),
        norm_offset=1.0,
        embedding_scale=math.sqrt(config.count("hidden_size")),
        rounds_embedding_scale=True,
        logit_cap=config.fields.get("final_logit_softcapping"),
    )


FAMILY = Family(
    model_type="gemma3_text",
    text_part_of="gemma3",
    architecture="Gemma3",
    read=read,
    handles=("hidden_act", "final_logit_softcapping"),
    defaults={
        "vocab_size": 262208,
        "hidden_size": 2304,
        "intermediate_size": 9216,
        "num_hidden_layers": 26,
        "num_attention_heads": 8,
        "num_key_value_heads": 4,
        "head_dim": 256,
        "hidden_activation": "gelu_pytorch_tanh",
        "max_position_embeddings": 131072,
        "tie_word_embeddings": True,
        "query_pre_attn_scalar": 256,
        "sliding_window": 4096,
        "sliding_window_pattern": 6,
        "rope_theta": 1e6,
        "rope_local_base_freq": 1e4,
    },
)
