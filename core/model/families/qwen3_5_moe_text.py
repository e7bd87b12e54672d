"""The text model of Qwen3.5 and Qwen3.6 with experts, beside a shared one that has a gate."""

from samesum.core.model.config import Config
from samesum.core.model.families import qwen2_moe, qwen3_5_text
from samesum.core.model.family import Family, PeftNames
from samesum.core.model.spec import ModelSpec


def read(config: Config) -> ModelSpec:
    """Return the spec of a Qwen3.5 with experts. Every layer has them, and their weights are always normalised."""
    return qwen3_5_text.hybrid(config, [qwen2_moe.experts(config, normalised=True)] * config.layers)


FAMILY = Family(
    model_type="qwen3_5_moe_text",
    text_part_of="qwen3_5_moe",
    architecture="Qwen3_5Moe",
    read=read,
    handles=qwen3_5_text.FAMILY.handles,
    peft_names=PeftNames(stacks_experts=True),
    defaults={
        **qwen3_5_text.FAMILY.defaults,
        "hidden_size": 2048,
        "num_hidden_layers": 40,
        "num_key_value_heads": 2,
        "num_experts": 256,
        "num_experts_per_tok": 8,
        "moe_intermediate_size": 512,
        "shared_expert_intermediate_size": 512,
    },
)
