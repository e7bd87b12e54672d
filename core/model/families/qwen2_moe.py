"""Qwen1.5-MoE and Qwen2-MoE: Qwen2 with routed experts, beside a shared one that has a sigmoid gate."""

from typing import Any

from samesum.core.errors import InputError
from samesum.core.model.config import Config
from samesum.core.model.family import Family
from samesum.core.model.spec import ExpertsSpec, MlpSpec, ModelSpec


def experts(config: Config, **changes: Any) -> ExpertsSpec:
    """Return Qwen's experts with a gated shared one. A keyword argument replaces the value that would be read."""
    from_config: dict[str, Any] = {
        "count": config.count("num_experts"),
        "chosen": config.count("num_experts_per_tok"),
        "width": config.count("moe_intermediate_size"),
        "normalised": config.flag("norm_topk_prob"),
        "shared": MlpSpec(width=config.count("shared_expert_intermediate_size")),
        "shared_gate": True,
    }
    return ExpertsSpec(**from_config | changes)


def feed_forward_parts(config: Config, experts: ExpertsSpec) -> list[MlpSpec | ExpertsSpec]:
    """Return each layer's feed-forward part.

    The last of every `decoder_sparse_step` layers has the experts, unless it is among the `mlp_only_layers`.
    """
    dense_layers = config.fields.get("mlp_only_layers") or []
    sparse_step = config.count("decoder_sparse_step", 1)
    if not (isinstance(dense_layers, list) and all(isinstance(layer, int) for layer in dense_layers)):
        raise InputError(f"mlp_only_layers is {dense_layers!r:.80}; use a list of layers")
    return [
        config.mlp() if layer in dense_layers or (layer + 1) % sparse_step else experts
        for layer in range(config.layers)
    ]


def _windows(config: Config) -> list[int | None]:
    """Return each layer's sliding window, or None. By default the even layers below `max_window_layers` have one."""
    size = config.window if config.flag("use_sliding_window") else None
    if config.flag("layer_types"):
        return config.windows(size)
    stop = config.count("max_window_layers") if config.flag("max_window_layers") else 0
    return [size if layer % 2 == 0 and layer < stop else None for layer in range(config.layers)]


def read(config: Config) -> ModelSpec:
    """Return the spec of a Qwen2-MoE."""
    layers = zip(_windows(config), feed_forward_parts(config, experts(config)), strict=True)
    return config.model(
        config.block(config.attention(qkv_bias=config.flag("qkv_bias"), window=window), feed_forward)
        for window, feed_forward in layers
    )


FAMILY = Family(
    model_type="qwen2_moe",
    architecture="Qwen2Moe",
    read=read,
    defaults={
        "vocab_size": 151936,
        "hidden_size": 2048,
        "intermediate_size": 5632,
        "num_hidden_layers": 24,
        "num_attention_heads": 16,
        "num_key_value_heads": 16,
        "max_position_embeddings": 32768,
        "qkv_bias": True,
        "sliding_window": 4096,
        "max_window_layers": 28,
        "num_experts": 60,
        "num_experts_per_tok": 4,
        "moe_intermediate_size": 1408,
        "shared_expert_intermediate_size": 5632,
    },
)
