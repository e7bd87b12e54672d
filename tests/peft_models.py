"""Small models of PEFT with random adapters, in every family whose tensors have names of their own."""

import warnings

import pytest

from tests.checkpoints import (
    DEEPSEEK_V3,
    EXPERTS,
    GLM,
    GPT_OSS,
    PHI3,
    QWEN2_MOE,
    multimodal_gemma,
    multimodal_mistral,
    random_model,
)

STACKED = ["experts.gate_up_proj", "experts.down_proj"]
PATTERNS = {"rank_pattern": {"q_proj": 5, r"1\.mlp\.down_proj": 2}, "alpha_pattern": {"o_proj": 3}}
_SMALL_EXPERTS = {"num_local_experts": 9, "num_experts_per_tok": 2, "intermediate_size": 40}
_LATENT_TARGETS = ["q_a_proj", "q_b_proj", "kv_a_proj_with_mqa", "o_proj", "gate_proj", "up_proj", "down_proj", "gate"]
_MULTIMODAL = {"gemma3": multimodal_gemma, "mistral3": multimodal_mistral}
# For each case, the fields of the model's config and those of the adapter's.
CASES = {
    "llama": ({}, {"target_modules": "all-linear", "use_rslora": True, **PATTERNS}),
    "qwen3_moe": (EXPERTS, {"target_modules": "all-linear"}),
    "mixtral": (
        {"model_type": "mixtral", **_SMALL_EXPERTS},
        {"target_modules": ["v_proj"], "target_parameters": ["experts.down_proj", "gate.weight"]}
        | {"rank_pattern": {"gate.weight": 2}, "alpha_pattern": {"down_proj": 11}},
    ),
    "granitemoe": (
        {"model_type": "granitemoe", "residual_multiplier": 0.6, **_SMALL_EXPERTS},
        {"target_modules": ["k_proj", "o_proj"], "target_parameters": [*STACKED, "router.weight"]},
    ),
    "gpt_oss": (GPT_OSS, {"target_modules": ["q_proj"], "target_parameters": [*STACKED, "router.weight"]}),
    "deepseek_v3": (DEEPSEEK_V3, {"target_modules": _LATENT_TARGETS}),
    "qwen2_moe": (QWEN2_MOE, {"target_modules": "all-linear"}),
    "glm4_moe": (GLM, {"target_modules": "all-linear"}),
    "phi3": (PHI3, {"target_modules": "all-linear"}),
    "mistral3": (None, {"target_modules": ["q_proj", "down_proj"]}),
    "gemma3": (None, {"target_modules": ["q_proj", "v_proj", "down_proj"]}),
}


def save_base(case, folder):
    """Save a case's model in float32, and return it as transformers loads it from there."""
    fields, _ = CASES[case]
    model = _MULTIMODAL[case]() if fields is None else random_model(**fields)
    model.save_pretrained(folder)
    return type(model).from_pretrained(folder)


def with_random_adapter(model, seed=0, **fields):
    """Wrap a model in PEFT, with an adapter whose B is not zero."""
    import torch

    peft = pytest.importorskip("peft")
    torch.manual_seed(seed)
    with warnings.catch_warnings(action="ignore"):
        return peft.get_peft_model(
            model, peft.LoraConfig(init_lora_weights=False, **{"r": 3, "lora_alpha": 7} | fields)
        )


def save_case(case, folder):
    """Save a case's model in `folder / "base"` and its adapter in `folder / "adapter"`, and return PEFT's model."""
    model = with_random_adapter(save_base(case, folder / "base"), **CASES[case][1])
    model.save_pretrained(folder / "adapter")
    return model.eval()
