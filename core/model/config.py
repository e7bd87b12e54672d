"""A model's shape, from a preset or from a Hugging Face config."""

import math
from dataclasses import dataclass, replace
from typing import Any

from samesum.core.errors import InputError, require_choice, require_positive
from samesum.core.numerics.constants import LOG2_E, MAX_VOCABULARY, fp32, score_scale
from samesum.core.numerics.formats import DTYPES

MAX_HEAD_SIZE = 256
MAX_WIDTH = 32768
MAX_EXPERTS, MAX_CHOSEN_EXPERTS = 1024, 16


@dataclass(frozen=True)
class Llama3Scaling:
    factor: float
    low_freq_factor: float
    high_freq_factor: float
    original_context: float


@dataclass(frozen=True, kw_only=True)
class Experts:
    count: int
    chosen: int  # for each token
    width: int
    normalised: bool = True  # whether the chosen experts' weights add up to 1
    every: int = 1  # each such layer has experts, unless it is one of `dense_layers`
    dense_layers: tuple[int, ...] = ()

    def __post_init__(self) -> None:
        if self.count > MAX_EXPERTS:
            raise InputError(f"{self.count} experts are more than the limit of {MAX_EXPERTS}")
        if self.chosen > (most := min(self.count, MAX_CHOSEN_EXPERTS)):
            raise InputError(f"num_experts_per_tok is {self.chosen}; it must be at most {most}")


@dataclass(frozen=True, kw_only=True)
class ModelConfig:
    layers: int
    width: int
    mlp_width: int
    heads: int
    kv_heads: int
    head_size: int
    vocabulary: int
    context: int
    norm_eps: float = 1e-5
    rope_theta: float = 10000.0
    rope_scaling: Llama3Scaling | None = None
    qkv_bias: bool = False
    out_bias: bool = False
    mlp_bias: bool = False
    qk_norm: bool = False
    tied_head: bool = False
    experts: Experts | None = None
    # Granite's multipliers, as fp32 numbers.
    embedding_scale: float = 1.0
    attention_scale: float | None = None  # in place of 1 / sqrt(head size)
    residual_scale: float = 1.0
    logit_scale: float = 1.0
    dtype: str = "bfloat16"
    quantization: str | None = None  # the FP8 scheme of the layers' projections

    def __post_init__(self) -> None:
        if self.heads % self.kv_heads:
            raise InputError(f"{self.heads} attention heads are no multiple of {self.kv_heads} key-value heads")
        if self.head_size % 2 or not 0 < self.head_size <= MAX_HEAD_SIZE:
            raise InputError(f"head_dim is {self.head_size}; it must be even and at most {MAX_HEAD_SIZE}")
        if self.width > MAX_WIDTH:
            raise InputError(f"hidden_size is {self.width}; the limit is {MAX_WIDTH}")
        if self.vocabulary > MAX_VOCABULARY:
            raise InputError(f"vocab_size is {self.vocabulary}; the limit is {MAX_VOCABULARY}")

    @property
    def heads_per_kv(self) -> int:
        return self.heads // self.kv_heads

    @property
    def score_scale(self) -> float:
        return fp32(LOG2_E * self.attention_scale) if self.attention_scale else score_scale(self.head_size)

    def experts_in(self, layer: int) -> Experts | None:
        experts = self.experts
        return experts if experts and not (layer + 1) % experts.every and layer not in experts.dense_layers else None


_LLAMA_8B = ModelConfig(
    layers=32,
    width=4096,
    mlp_width=14336,
    heads=32,
    kv_heads=8,
    head_size=128,
    vocabulary=128256,
    context=131072,
    rope_theta=500000.0,
    rope_scaling=Llama3Scaling(8.0, 1.0, 4.0, 8192),
)
# Awkward on purpose: no leaf is empty, and nothing divides by 8 ranks or fills a tile.
_TINY = ModelConfig(
    layers=2, width=160, mlp_width=1104, heads=18, kv_heads=6, head_size=64, vocabulary=1003, context=4096
)
PRESETS = {
    "tiny": _TINY,
    "tiny-moe": replace(_TINY, experts=Experts(count=19, chosen=5, width=144)),
    "llama-3.1-8b": _LLAMA_8B,
    "llama-3.3-70b": replace(_LLAMA_8B, layers=80, width=8192, mlp_width=28672, heads=64),
}

# What transformers assumes for a field that config.json leaves out.
_DEFAULTS: dict[str, dict[str, Any]] = {
    "llama": {"max_position_embeddings": 2048},
    "qwen2": {"max_position_embeddings": 32768, "num_key_value_heads": 32},
    "qwen3": {"max_position_embeddings": 32768, "num_key_value_heads": 32, "head_dim": 128},
    "qwen3_moe": {"max_position_embeddings": 32768, "num_key_value_heads": 4},
    "granitemoe": {"max_position_embeddings": 2048},
}
_ARCHITECTURES = {"qwen3_moe": "Qwen3Moe", "granitemoe": "GraniteMoe"}
# Fields that change the result, with the values that leave it as we compute it.
_NEUTRAL: dict[str, tuple[Any, ...]] = {
    "hidden_act": ("silu", "swish"),
    "partial_rotary_factor": (1,),
    "rope_interleaved": (False,),
    "is_causal": (True,),
    "attention_chunk_size": (),
    "attn_logit_softcapping": (),
    "final_logit_softcapping": (),
    "dual_chunk_attention_config": (),
    "kv_lora_rank": (),
    "vision_config": (),
    "per_layer_config": ({},),
    "kv_sharing_modes": (),
    "configuration_files": (),
}


def _count(fields: dict[str, Any], name: str, default: int | None = None) -> int:
    value = default if fields.get(name) is None else fields[name]
    if value is None:
        raise InputError(f"{name} is missing")
    return require_positive(name, value)


def _number(fields: dict[str, Any], name: str, default: float | None = None) -> float:
    value = fields.get(name, default)
    if not isinstance(value, int | float) or not 0 < value < math.inf:
        raise InputError(f"{name} is {value!r}; use a positive number")
    return float(value)


def _rope(fields: dict[str, Any]) -> tuple[float, Llama3Scaling | None]:
    given = fields.get("rope_scaling") or fields.get("rope_parameters") or {}
    if not isinstance(given, dict) or any(isinstance(value, dict) for value in given.values()):
        raise InputError(f"the RoPE parameters {given!r} are not supported")
    rope = {"rope_theta": fields.get("rope_theta", 10000.0)} | given
    kind = rope.get("rope_type", rope.get("type", "default"))
    require_choice("rope_type", kind, ("default", "llama3"))
    _refuse_other_behaviour(rope)
    if kind == "default":
        return _number(rope, "rope_theta"), None
    rope |= {name: fields[name] for name in ("original_max_position_embeddings",) if fields.get(name)}
    scaling = Llama3Scaling(
        **{name: _number(rope, name) for name in ("factor", "low_freq_factor", "high_freq_factor")},
        original_context=_number(rope, "original_max_position_embeddings", fields["max_position_embeddings"]),
    )
    if scaling.high_freq_factor <= scaling.low_freq_factor:
        raise InputError("high_freq_factor must be above low_freq_factor")
    return _number(rope, "rope_theta"), scaling


def _refuse_other_behaviour(fields: dict[str, Any]) -> None:
    for name, neutral in _NEUTRAL.items():
        if fields.get(name) not in (None, *neutral):
            raise InputError(f"{name} = {fields[name]!r:.80} is not supported")


def _refuse_sliding_window(fields: dict[str, Any], layers: int) -> None:
    if other := [kind for kind in fields.get("layer_types") or () if kind != "full_attention"]:
        raise InputError(f"layer_types has {other[0]!r}; only full_attention is supported, no sliding_window")
    if fields["model_type"] in ("llama", "granitemoe"):
        if fields.get("sliding_window") and not fields.get("layer_types"):
            raise InputError("sliding_window is not supported")
    elif fields.get("use_sliding_window") and fields.get("sliding_window", 4096) is not None:
        later_layers = not fields.get("layer_types") and fields.get("max_window_layers", 28) < layers
        if later_layers or fields["model_type"] == "qwen3_moe":
            raise InputError("use_sliding_window is not supported")


def _mixture(fields: dict[str, Any]) -> dict[str, Any]:
    """The parts of a `ModelConfig` that only the families with experts have."""
    if fields["model_type"] == "granitemoe":
        count, chosen = _count(fields, "num_local_experts", 8), _count(fields, "num_experts_per_tok", 2)
        return {
            "experts": Experts(count=count, chosen=chosen, width=_count(fields, "intermediate_size")),
            "logit_scale": fp32(1 / _number(fields, "logits_scaling", 1)),
        } | {
            f"{name}_scale": fp32(_number(fields, f"{name}_multiplier", 1))
            for name in ("embedding", "attention", "residual")
        }
    if fields["model_type"] != "qwen3_moe":
        return {}
    dense = fields.get("mlp_only_layers") or []
    if not (isinstance(dense, list) and all(isinstance(layer, int) for layer in dense)):
        raise InputError(f"mlp_only_layers is {dense!r:.80}; use a list of layers")
    experts = Experts(
        count=_count(fields, "num_local_experts" if fields.get("num_local_experts") else "num_experts", 128),
        chosen=_count(fields, "num_experts_per_tok", 8),
        width=_count(fields, "moe_intermediate_size", 768),
        normalised=bool(fields.get("norm_topk_prob")),
        every=_count(fields, "decoder_sparse_step", 1),
        dense_layers=tuple(dense),
    )
    return {"experts": experts}


def config_from_hugging_face(given: dict[str, Any]) -> ModelConfig:
    """Reads the contents of a config.json. A field that would change the result is implemented or refused."""
    family = given.get("model_type")
    require_choice("model_type", family, tuple(_DEFAULTS))
    fields = _DEFAULTS[str(family)] | given
    _refuse_other_behaviour(fields)
    for architecture in fields.get("architectures") or ():
        prefix = _ARCHITECTURES.get(str(family), str(family).capitalize())
        if str(architecture).lower() not in (f"{prefix}{end}".lower() for end in ("ForCausalLM", "Model")):
            raise InputError(f"architecture {architecture!r} is not supported; use {prefix}ForCausalLM")
    layers, width, heads = (_count(fields, n) for n in ("num_hidden_layers", "hidden_size", "num_attention_heads"))
    _refuse_sliding_window(fields, layers)
    theta, scaling = _rope(fields)
    attention_bias = family != "qwen2" and bool(fields.get("attention_bias"))
    dtype = str(fields.get("dtype") or fields.get("torch_dtype"))
    return ModelConfig(
        layers=layers,
        width=width,
        mlp_width=_count(fields, "intermediate_size"),
        heads=heads,
        kv_heads=_count(fields, "num_key_value_heads", heads),
        head_size=_count(fields, "head_dim", width // heads),
        vocabulary=_count(fields, "vocab_size"),
        context=_count(fields, "max_position_embeddings"),
        norm_eps=_number(fields, "rms_norm_eps", 1e-6),
        rope_theta=theta,
        rope_scaling=scaling,
        qkv_bias=attention_bias or family == "qwen2",
        out_bias=attention_bias,
        mlp_bias=family == "llama" and bool(fields.get("mlp_bias")),
        qk_norm=family in ("qwen3", "qwen3_moe"),
        tied_head=bool(fields.get("tie_word_embeddings")),
        dtype=dtype if dtype in DTYPES else "bfloat16",
        **_mixture(fields),
    )
