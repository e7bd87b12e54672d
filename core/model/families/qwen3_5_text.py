"""The text model of the dense Qwen3.5 and Qwen3.6: gated delta layers, with gated attention in every fourth place."""

from collections.abc import Sequence
from dataclasses import replace
from itertools import cycle, islice

from samesum.core.errors import InputError, require_choice
from samesum.core.model.config import Config
from samesum.core.model.families import qwen3
from samesum.core.model.family import Family
from samesum.core.model.spec import TAPS, ExpertsSpec, GatedDeltaSpec, MlpSpec, ModelSpec

_IGNORED = r"(model\.)?(visual|mtp)\."  # the vision tower, and the layer that predicts a second token


def _has_attention(config: Config) -> list[bool]:
    """Say for each layer whether it has attention, and not the gated delta rule."""
    if not (kinds := config.fields.get("layer_types")):
        interval = config.count("full_attention_interval", 4)
        return [(layer + 1) % interval == 0 for layer in range(config.layers)]
    if not isinstance(kinds, list):
        raise InputError(f"layer_types is {kinds!r:.80}; use a list")
    for kind in kinds:
        require_choice("layer_types:", kind, ("full_attention", "linear_attention"))
    return [kind == "full_attention" for kind in islice(cycle(kinds), config.layers)]


def _gated_delta(config: Config, *, interleaved: bool) -> GatedDeltaSpec:
    if (taps := config.count("linear_conv_kernel_dim", TAPS)) != TAPS:
        raise InputError(f"linear_conv_kernel_dim is {taps}; only {TAPS} is supported")
    require_choice("output_gate_type", config.fields.get("output_gate_type") or "silu", ("silu", "swish"))
    return GatedDeltaSpec(
        heads=config.count("linear_num_value_heads"),
        key_heads=config.count("linear_num_key_heads"),
        key_size=config.count("linear_key_head_dim"),
        value_size=config.count("linear_value_head_dim"),
        norm_eps=config.norm_eps,
        interleaved=interleaved,
    )


def hybrid(config: Config, feed_forward: Sequence[MlpSpec | ExpertsSpec], *, interleaved: bool = False) -> ModelSpec:
    """Return the spec of a Qwen with gated delta layers, given each layer's feed-forward part.

    All its norms multiply by 1 + w, except the gated delta layer's own. For text, its multimodal RoPE is the plain one.
    """
    if not config.fields.get("attn_output_gate", True):
        raise InputError("attn_output_gate = false is not supported")
    attention = replace(qwen3.attention(config, window=None), gated=True, qk_norm_offset=1.0)
    gated_delta = _gated_delta(config, interleaved=interleaved)
    blocks = [
        config.block(attention if has_attention else gated_delta, part, norm_offset=1.0)
        for has_attention, part in zip(_has_attention(config), feed_forward, strict=True)
    ]
    return config.model(blocks, norm_offset=1.0, ignored=_IGNORED)


def read(config: Config) -> ModelSpec:
    """Return the spec of a dense Qwen3.5."""
    return hybrid(config, [config.mlp()] * config.layers)


FAMILY = Family(
    model_type="qwen3_5_text",
    text_part_of="qwen3_5",
    architecture="Qwen3_5",
    read=read,
    handles=("partial_rotary_factor",),
    defaults={
        "vocab_size": 248320,
        "hidden_size": 4096,
        "intermediate_size": 12288,
        "num_hidden_layers": 32,
        "num_attention_heads": 16,
        "num_key_value_heads": 4,
        "head_dim": 256,
        "partial_rotary_factor": 0.25,
        "max_position_embeddings": 32768,
        "linear_num_key_heads": 16,
        "linear_num_value_heads": 32,
        "linear_key_head_dim": 128,
        "linear_value_head_dim": 128,
    },
)
