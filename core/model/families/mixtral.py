"""Mixtral: Mistral with experts."""

from samesum.core.model.config import Config
from samesum.core.model.family import Family, PeftNames
from samesum.core.model.spec import ExpertsSpec, ModelSpec

RENAMINGS = (
    (r"\.block_sparse_moe\.", ".mlp."),
    (r"\.w1\.", ".gate_proj."),
    (r"\.w3\.", ".up_proj."),
    (r"\.w2\.", ".down_proj."),
)


def read(config: Config) -> ModelSpec:
    experts = ExpertsSpec(
        count=config.count("num_experts" if config.flag("num_experts") else "num_local_experts", 8),
        chosen=config.count("num_experts_per_tok", 2),
        width=config.count("intermediate_size"),
    )
    block = config.block(config.attention(window=config.window), experts)
    return config.model([block] * config.layers, renamings=RENAMINGS)


FAMILY = Family(
    model_type="mixtral",
    architecture="Mixtral",
    read=read,
    defaults={"max_position_embeddings": 131072, "num_key_value_heads": 8, "rms_norm_eps": 1e-5, "rope_theta": 1e6},
    peft_names=PeftNames(
        in_file=(
            (r"\.mlp\.", ".block_sparse_moe."),
            (r"\.gate_proj$", ".w1"),
            (r"\.up_proj$", ".w3"),
            (r"\.down_proj$", ".w2"),
        )
    ),
)
