"""GLM-4.5 and its Air model: DeepSeek-V3's experts, after attention whose RoPE rotates only half of a head.

The extra layer that predicts a second token is not read.
"""

from samesum.core.model.config import Config
from samesum.core.model.families import deepseek_v2, deepseek_v3
from samesum.core.model.family import Family
from samesum.core.model.spec import ModelSpec


def read(config: Config) -> ModelSpec:
    """Return the spec of a GLM-4.5. Its `attention_bias` leaves out the output projection."""
    config.require_no_window()
    attention = config.attention(
        qkv_bias=config.flag("attention_bias"), qk_norm_eps=config.norm_eps if config.flag("use_qk_norm") else None
    )
    return deepseek_v2.model(
        config,
        attention,
        deepseek_v2.router(config, sigmoid=True, grouped=True),
        normalised=config.flag("norm_topk_prob"),
        extra_layers=deepseek_v3.prediction_layers(config),
    )


FAMILY = Family(
    model_type="glm4_moe",
    architecture="Glm4Moe",
    read=read,
    defaults={
        "vocab_size": 151552,
        "hidden_size": 4096,
        "intermediate_size": 10944,
        "num_hidden_layers": 46,
        "num_attention_heads": 96,
        "num_key_value_heads": 8,
        "max_position_embeddings": 131072,
        "rms_norm_eps": 1e-5,
        "partial_rotary_factor": 0.5,
        "first_k_dense_replace": 1,
        "moe_intermediate_size": 1408,
        "n_routed_experts": 128,
        "n_shared_experts": 1,
        "num_experts_per_tok": 8,
        "n_group": 1,
        "topk_group": 1,
        "norm_topk_prob": True,
        "routed_scaling_factor": 1.0,
        "num_nextn_predict_layers": 1,
    },
    handles=("partial_rotary_factor",),
)
