"""DeepSeek-V3 and R1: V2 with a sigmoid router. The extra layer that predicts a second token is not read."""

from samesum.core.errors import require_choice
from samesum.core.model.config import Config
from samesum.core.model.families import deepseek_v2
from samesum.core.model.family import Family
from samesum.core.model.spec import MAX_LAYERS, ModelSpec


def prediction_layers(config: Config) -> int:
    """Return how many layers that predict further tokens are saved after the model's own."""
    name = "num_mtp_layers" if "num_mtp_layers" in config.fields else "num_nextn_predict_layers"
    return min(deepseek_v2.count_or_zero(config, name), MAX_LAYERS)


def read(config: Config) -> ModelSpec:
    require_choice("topk_method", config.fields["topk_method"], ("noaux_tc",))
    attention = deepseek_v2.attention(config, interleaved=config.flag("rope_interleave"))
    router = deepseek_v2.router(config, sigmoid=True, grouped=True)
    extra = prediction_layers(config)
    return deepseek_v2.model(config, attention, router, normalised=config.flag("norm_topk_prob"), extra_layers=extra)


FAMILY = Family(
    model_type="deepseek_v3",
    architecture="DeepseekV3",
    read=read,
    defaults=deepseek_v2.SIZES
    | {
        "vocab_size": 129280,
        "hidden_size": 7168,
        "intermediate_size": 18432,
        "num_hidden_layers": 61,
        "num_attention_heads": 128,
        "max_position_embeddings": 4096,
        "first_k_dense_replace": 3,
        "moe_intermediate_size": 2048,
        "n_routed_experts": 256,
        "n_shared_experts": 1,
        "num_experts_per_tok": 8,
        "n_group": 8,
        "topk_group": 4,
        "topk_method": "noaux_tc",
        "norm_topk_prob": True,
        "routed_scaling_factor": 2.5,
        "rope_interleave": True,
        "num_nextn_predict_layers": 1,
    },
    handles=("kv_lora_rank",),
)
