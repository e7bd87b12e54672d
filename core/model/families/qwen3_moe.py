"""Qwen3 with experts, in some or all of its layers."""

from samesum.core.model.config import Config
from samesum.core.model.families import qwen2_moe, qwen3
from samesum.core.model.family import Family
from samesum.core.model.spec import ExpertsSpec, ModelSpec


def read(config: Config) -> ModelSpec:
    experts = ExpertsSpec(
        count=config.count("num_local_experts" if config.flag("num_local_experts") else "num_experts", 128),
        chosen=config.count("num_experts_per_tok", 8),
        width=config.count("moe_intermediate_size", 768),
        normalised=config.flag("norm_topk_prob"),
    )
    attention = qwen3.attention(config, config.window if config.flag("use_sliding_window") else None)
    return config.model(config.block(attention, part) for part in qwen2_moe.feed_forward_parts(config, experts))


FAMILY = Family(
    model_type="qwen3_moe",
    architecture="Qwen3Moe",
    read=read,
    defaults={"max_position_embeddings": 32768, "num_key_value_heads": 4, "sliding_window": 4096},
)
