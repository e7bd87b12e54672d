"""gpt-oss: sinks, a window in every other layer, and experts with biases and a clamped activation."""

from samesum.core.model.config import Config
from samesum.core.model.family import Family, PeftNames
from samesum.core.model.spec import CLAMPED, ActivationSpec, ExpertsSpec, ModelSpec, leaves_for

YARN = {"rope_type": "yarn", "factor": 32.0, "truncate": False, "original_max_position_embeddings": 4096}


def read(config: Config) -> ModelSpec:
    count = config.count("num_experts" if config.flag("num_experts") else "num_local_experts")
    experts = ExpertsSpec(
        count=count,
        chosen=config.count("num_experts_per_tok"),
        width=config.count("intermediate_size"),
        bias=True,
        activation=ActivationSpec(
            kind=CLAMPED, alpha=config.number("swiglu_alpha"), limit=config.number("swiglu_limit")
        ),
        leaves=leaves_for(count),
    )
    rope = config.rope(config.rope_fields or YARN)
    bias = config.flag("attention_bias")
    windows = config.windows(config.window, full_each=2)
    blocks = {
        size: config.block(config.attention(rope=rope, qkv_bias=bias, out_bias=bias, sinks=True, window=size), experts)
        for size in set(windows)
    }
    renamings = ((r"\.mlp\.router\.", ".mlp.gate."),)
    return config.model([blocks[size] for size in windows], renamings=renamings, interleaved_experts=True)


FAMILY = Family(
    model_type="gpt_oss",
    architecture="GptOss",
    read=read,
    defaults={
        "vocab_size": 201088,
        "hidden_size": 2880,
        "intermediate_size": 2880,
        "num_hidden_layers": 36,
        "num_attention_heads": 64,
        "num_key_value_heads": 8,
        "head_dim": 64,
        "num_local_experts": 128,
        "num_experts_per_tok": 4,
        "max_position_embeddings": 131072,
        "rms_norm_eps": 1e-5,
        "rope_theta": 150000.0,
        "sliding_window": 128,
        "swiglu_alpha": 1.702,
        "swiglu_limit": 7.0,
        "attention_bias": True,
    },
    peft_names=PeftNames(in_model=((r"\.mlp\.gate\b", ".mlp.router"),), stacks_experts=True),
)
