"""Small models with gated delta layers, as transformers makes them."""

from tests.checkpoints import FIELDS

_YARN = {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 600}
_MROPE = {"mrope_section": [2, 1, 1], "mrope_interleaved": True}
# The 9 value heads leave no leaf empty, and share their key heads across leaves.
_HYBRID = FIELDS | {
    "num_hidden_layers": 3,
    "layer_types": ["linear_attention", "full_attention", "linear_attention"],
    "max_position_embeddings": 2400,
    "attention_bias": True,
    "linear_num_value_heads": 9,
    "linear_num_key_heads": 3,
    "linear_key_head_dim": 24,
    "linear_value_head_dim": 16,
    "rope_parameters": {"rope_type": "default", "rope_theta": 1e4, "partial_rotary_factor": 0.5, **_MROPE},
}
_EXPERTS = {
    "num_experts": 9,
    "num_experts_per_tok": 3,
    "moe_intermediate_size": 40,
    "shared_expert_intermediate_size": 264,
}
HYBRIDS = {
    "qwen3_5": _HYBRID | {"model_type": "qwen3_5_text", "tie_word_embeddings": True},
    "qwen3_5_moe": _HYBRID | _EXPERTS | {"model_type": "qwen3_5_moe_text"},
    "qwen3_next": _HYBRID
    | _EXPERTS
    | {"model_type": "qwen3_next", "mlp_only_layers": [1], "norm_topk_prob": False, "rope_parameters": _YARN},
}
_VISION = {"depth": 1, "hidden_size": 8, "intermediate_size": 8, "num_heads": 1, "num_position_embeddings": 4}


def random_hybrid(family):
    """Return a model with noise on every tensor. Qwen3.5 is multimodal, as it is published."""
    import torch
    import transformers

    torch.manual_seed(0)
    fields = HYBRIDS[family]
    if family == fields["model_type"]:
        model = transformers.AutoModelForCausalLM.from_config(transformers.AutoConfig.for_model(**fields))
    else:
        is_tied = fields.get("tie_word_embeddings", False)
        config = transformers.AutoConfig.for_model(
            family, text_config=dict(fields), vision_config=dict(_VISION), tie_word_embeddings=is_tied
        )
        model = transformers.AutoModelForImageTextToText.from_config(config)
    for name, parameter in model.named_parameters():
        torch.nn.init.normal_(parameter, float(name.endswith("linear_attn.norm.weight")), 0.2)
        if name.endswith("A_log"):  # the heads remember from one token to thousands
            parameter.data += torch.linspace(-8, 1, len(parameter))
    return model.eval()
