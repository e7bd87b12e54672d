"""Models that need no files: they have dummy weights."""

from dataclasses import asdict, replace
from typing import Any

from samesum.core.model.family import read_spec
from samesum.core.model.spec import AttentionSpec, BlockSpec, ExpertsSpec, MlpSpec, ModelSpec
from samesum.core.numerics.fp8 import BLOCKWISE
from samesum.core.numerics.rope import Llama3Scaling, Rope


def _llama_3(*, layers: int, width: int, heads: int, mlp_width: int) -> ModelSpec:
    rope = Rope(500000.0, Llama3Scaling(8.0, 1.0, 4.0, 8192))
    attention = AttentionSpec(heads=heads, kv_heads=8, head_size=128, rope=rope)
    block = BlockSpec(attention=attention, mixer=MlpSpec(width=mlp_width))
    return ModelSpec(blocks=(block,) * layers, width=width, vocabulary=128256, context=131072)


def _tiny(feed_forward: MlpSpec | ExpertsSpec) -> ModelSpec:
    """Return a small model with awkward sizes: no leaf is empty, and nothing divides by 8 ranks or fills a tile."""
    block = BlockSpec(attention=AttentionSpec(heads=18, kv_heads=6, head_size=64), mixer=feed_forward)
    return ModelSpec(blocks=(block,) * 2, width=160, vocabulary=1003, context=4096)


def _qwen3_30b() -> ModelSpec:
    attention = AttentionSpec(heads=32, kv_heads=4, head_size=128, rope=Rope(1e6), qk_norm_eps=1e-6)
    block = BlockSpec(attention=attention, mixer=ExpertsSpec(count=128, chosen=8, width=768), norm_eps=1e-6)
    return ModelSpec(blocks=(block,) * 48, width=2048, vocabulary=151936, context=40960, norm_eps=1e-6)


def _deepseek(model_type: str, mscale: float, **fields: Any) -> dict[str, Any]:
    """Return the config.json of a DeepSeek model with YaRN."""
    yarn = {"type": "yarn", "factor": 40.0, "original_max_position_embeddings": 4096}
    yarn |= {"mscale": mscale, "mscale_all_dim": mscale}
    return {"model_type": model_type, "rope_scaling": yarn, "max_position_embeddings": 163840} | fields


def _heads(count: int) -> dict[str, int]:
    """Return the config fields for this many query heads and as many KV heads."""
    return {"num_attention_heads": count, "num_key_value_heads": count}


def _qwen3_5(model_type: str, architecture: str) -> dict[str, Any]:
    """Return the config.json of a Qwen3.5's text part, whose sizes are its family's defaults."""
    rope = {"rope_type": "default", "rope_theta": 1e7, "partial_rotary_factor": 0.25}
    fields = {"model_type": model_type, "architectures": [architecture], "dtype": "bfloat16"}
    return fields | {"rope_parameters": rope, "max_position_embeddings": 262144, "mamba_ssm_dtype": "float32"}


# Attention lies between two gated delta layers, and the sizes are as awkward as `_tiny`'s.
_TINY_HYBRID = {
    "model_type": "qwen3_5_text",
    "num_hidden_layers": 3,
    "full_attention_interval": 2,
    "hidden_size": 160,
    "intermediate_size": 272,
    "vocab_size": 1003,
    "max_position_embeddings": 4096,
    "num_attention_heads": 10,
    "num_key_value_heads": 2,
    "head_dim": 64,
    "linear_num_value_heads": 18,
    "linear_num_key_heads": 6,
    "linear_key_head_dim": 40,
    "linear_value_head_dim": 32,
}

# Presets that are given as a config.json, over their family's defaults.
CONFIGS = {
    "tiny-latent": _deepseek(
        "deepseek_v3", 0.707, num_hidden_layers=2, hidden_size=160, vocab_size=1003, **_heads(10),
        q_lora_rank=72, kv_lora_rank=144, qk_nope_head_dim=40, qk_rope_head_dim=16, v_head_dim=32,
        first_k_dense_replace=1, intermediate_size=272, moe_intermediate_size=144, n_shared_experts=2,
        n_routed_experts=20, num_experts_per_tok=5, n_group=4, topk_group=2,
    ),
    "deepseek-v2-lite": _deepseek(
        "deepseek_v2", 0.707, num_hidden_layers=27, hidden_size=2048, vocab_size=102400, **_heads(16),
        q_lora_rank=None, first_k_dense_replace=1, intermediate_size=10944, moe_intermediate_size=1408,
        num_experts_per_tok=6, n_group=1, topk_group=1,
    ),
    "deepseek-r1": _deepseek("deepseek_v3", 1.0),
    "tiny-hybrid": _TINY_HYBRID,
    "qwen3.5-9b": _qwen3_5("qwen3_5_text", "Qwen3_5ForCausalLM"),
    "qwen3.5-35b-a3b": _qwen3_5("qwen3_5_moe_text", "Qwen3_5MoeForCausalLM"),
}  # fmt: skip

PRESETS = {
    "tiny": _tiny(MlpSpec(width=1104)),
    "tiny-moe": _tiny(ExpertsSpec(count=19, chosen=5, width=144)),
    "llama-3.1-8b": _llama_3(layers=32, width=4096, heads=32, mlp_width=14336),
    "llama-3.3-70b": _llama_3(layers=80, width=8192, heads=64, mlp_width=28672),
    "qwen3-30b-a3b": _qwen3_30b(),
} | {name: read_spec(fields) for name, fields in CONFIGS.items()}
PRESETS["deepseek-r1"] = replace(PRESETS["deepseek-r1"], quantization=BLOCKWISE)  # as it is published


def preset(name: str, layers: int | None = None) -> ModelSpec:
    """Return a preset's spec, cut to its first `layers`, or extended to that depth in the pattern of its layers."""
    spec = PRESETS[name]
    if layers and name in CONFIGS:
        return replace(spec, blocks=read_spec(CONFIGS[name], layers).blocks)
    extended = spec.blocks + spec.blocks[-1:] * (layers or 0)
    return replace(spec, blocks=extended[: layers or spec.layers])


def config_of(spec: ModelSpec) -> dict[str, Any]:
    """Return the config.json of a preset that is not in `CONFIGS`.

    A dense preset is described as Llama, one with experts as Mixtral, and one that also norms each head as Qwen3-MoE.
    """
    attention = spec.attentions[0]
    feed_forward = spec.blocks[0].mixer
    rope: dict[str, Any] = {"rope_type": "default", "rope_theta": attention.rope.theta}
    if attention.rope.scaling:
        rope |= asdict(attention.rope.scaling) | {"rope_type": "llama3"}
        rope["original_max_position_embeddings"] = int(rope.pop("original_context"))
    fields = {
        "num_hidden_layers": spec.layers,
        "hidden_size": spec.width,
        "intermediate_size": feed_forward.width,
        "num_attention_heads": attention.heads,
        "num_key_value_heads": attention.kv_heads,
        "head_dim": attention.head_size,
        "vocab_size": spec.vocabulary,
        "max_position_embeddings": spec.context,
        "rms_norm_eps": spec.norm_eps,
        "rope_parameters": rope,
    }
    if isinstance(feed_forward, MlpSpec):  # transformers' Llama refuses a width that the heads do not divide
        kind = {"model_type": "mistral", "sliding_window": None} if spec.width % attention.heads else {}
        return {"model_type": "llama"} | fields | kind
    fields["num_experts_per_tok"] = feed_forward.chosen
    if attention.qk_norm_eps:
        sizes = {"num_experts": feed_forward.count, "moe_intermediate_size": feed_forward.width}
        return {"model_type": "qwen3_moe", "norm_topk_prob": True} | fields | sizes
    return {"model_type": "mixtral", "num_local_experts": feed_forward.count} | fields
