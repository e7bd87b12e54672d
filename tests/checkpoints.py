"""Small checkpoints on disk."""

import copy
import json

import numpy as np
from safetensors.numpy import save_file

from samesum import jax_reference
from samesum.core.model.checkpoint import Checkpoint, open_checkpoint
from samesum.core.model.family import read_spec
from samesum.core.model.tensors import projections, tensor_shapes

# SmolLM2's 9 heads and 3 KV heads, which divide by none of 2, 4 and 8.
FIELDS = {
    "model_type": "llama",
    "num_hidden_layers": 2,
    "hidden_size": 72,
    "intermediate_size": 300,
    "num_attention_heads": 9,
    "num_key_value_heads": 3,
    "head_dim": 16,
    "vocab_size": 211,
    "max_position_embeddings": 128,
}
# 11 experts, so the leaves hold one or two.
EXPERTS = {"model_type": "qwen3_moe", "num_experts": 11, "num_experts_per_tok": 3, "moe_intermediate_size": 40}
GEMMA = {
    "model_type": "gemma3_text",
    "sliding_window": 6,
    "layer_types": ["sliding_attention", "full_attention"],
    "query_pre_attn_scalar": 20,
    "final_logit_softcapping": 3.0,
    "attention_bias": True,
    "rope_theta": 500.0,
    "rope_local_base_freq": 50.0,
    "rope_scaling": {"rope_type": "linear", "factor": 8.0},
}
# 19 experts in 32 leaves. The limit is low enough to be met.
GPT_OSS = {
    "model_type": "gpt_oss",
    "num_local_experts": 19,
    "intermediate_size": 32,
    "sliding_window": 6,
    "swiglu_limit": 1.0,
}
# Without a latent for the queries. 12 experts in 16 leaves.
DEEPSEEK_V2 = {
    "model_type": "deepseek_v2",
    "num_key_value_heads": 9,
    "head_dim": 12,
    "q_lora_rank": None,
    "kv_lora_rank": 48,
    "qk_nope_head_dim": 20,
    "qk_rope_head_dim": 12,
    "v_head_dim": 24,
    "first_k_dense_replace": 1,
    "moe_intermediate_size": 40,
    "n_routed_experts": 12,
    "num_experts_per_tok": 3,
    "n_shared_experts": 2,
    "topk_method": "group_limited_greedy",
    "n_group": 4,
    "topk_group": 2,
    "routed_scaling_factor": 1.7,
    "rope_scaling": {
        "type": "yarn",
        "factor": 4.0,
        "original_max_position_embeddings": 32,
        "mscale": 0.7,
        "mscale_all_dim": 1.3,
    },
}
DEEPSEEK_V3 = DEEPSEEK_V2 | {"model_type": "deepseek_v3", "q_lora_rank": 40, "topk_method": "noaux_tc"}
# Its first layer has a window, and its second has the experts.
QWEN2_MOE = EXPERTS | {
    "model_type": "qwen2_moe",
    "shared_expert_intermediate_size": 260,
    "decoder_sparse_step": 2,
    "use_sliding_window": True,
    "sliding_window": 6,
}
GLM = {
    "model_type": "glm4_moe",
    "attention_bias": True,
    "use_qk_norm": True,
    "moe_intermediate_size": 40,
    "n_routed_experts": 12,
    "num_experts_per_tok": 3,
    "n_shared_experts": 2,
    "n_group": 4,
    "topk_group": 2,
    "routed_scaling_factor": 1.7,
}
# Its short context has 128 tokens, and its long one 512. RoPE rotates 12 of a head's 16 dimensions.
PHI3 = {
    "model_type": "phi3",
    "hidden_size": 144,
    "pad_token_id": 0,
    "eos_token_id": 1,
    "sliding_window": 70,
    "partial_rotary_factor": 0.75,
    "max_position_embeddings": 512,
    "original_max_position_embeddings": 128,
    "rope_scaling": {
        "type": "longrope",
        "short_factor": [1.0, 1.1, 1.3, 1.7, 2.0, 2.5],
        "long_factor": [1.2, 2.0, 3.0, 5.0, 9.0, 20.0],
    },
}
# The second layer has no RoPE, and a window.
SMOLLM3 = {
    "model_type": "smollm3",
    "pad_token_id": 0,
    "no_rope_layer_interval": 2,
    "use_sliding_window": True,
    "sliding_window": 9,
    "attention_bias": True,
    "mlp_bias": True,
}
GRANITE = {
    "model_type": "granite",
    "attention_bias": True,
    "mlp_bias": True,
    "embedding_multiplier": 4.0,
    "attention_multiplier": 0.1,
    "residual_multiplier": 0.3,
    "logits_scaling": 3.0,
}
MINISTRAL = {"model_type": "ministral", "sliding_window": 6, "layer_types": ["full_attention", "sliding_attention"]}
# The queries' scale grows every 4 tokens.
MINISTRAL3 = {
    "model_type": "ministral3",
    "sliding_window": 70,
    "rope_parameters": {
        "rope_type": "yarn",
        "rope_theta": 500.0,
        "factor": 32.0,
        "original_max_position_embeddings": 4,
        "llama_4_scaling_beta": 0.3,
    },
}
# The sizes of two published models.
GPT_OSS_20B = {"model_type": "gpt_oss", "num_hidden_layers": 24, "num_local_experts": 32}
GEMMA_3_27B = {
    "architectures": ["Gemma3ForConditionalGeneration"],
    "model_type": "gemma3",
    "text_config": {
        "head_dim": 128,
        "hidden_size": 5376,
        "intermediate_size": 21504,
        "num_attention_heads": 32,
        "num_hidden_layers": 62,
        "num_key_value_heads": 16,
        "query_pre_attn_scalar": 168,
        "rope_scaling": {"factor": 8.0, "rope_type": "linear"},
        "sliding_window": 1024,
    },
    "vision_config": {"model_type": "siglip_vision_model"},
}
TEXT = (
    "the cat sat on the mat, and then the end of the day came quickly.\nbefore dawn the boats arrive, and by six "
    "the market is loud with gulls and prices: nobody there agrees how to add up a long bill, just the total."
)


def save_small(folder, change=None, **fields):
    """Dummy weights in fp32, of a model in bf16. `change` replaces tensors, or with None removes them."""
    fields = FIELDS | {"dtype": "bfloat16"} | fields
    dummy = Checkpoint("small", read_spec(fields))
    weights = {name: dummy.read(name, "float32") for name, _ in tensor_shapes(dummy.spec)} | (change or {})
    folder.mkdir(exist_ok=True)
    save_file({name: x for name, x in weights.items() if x is not None}, folder / "model.safetensors")
    (folder / "config.json").write_text(json.dumps(fields))
    return folder


def save_tokenizer(folder, **special):
    """Byte-level, with 100 tokens of which the first ends a text. It adds no token of its own."""
    from tokenizers import Tokenizer, decoders, models, pre_tokenizers, trainers
    from transformers import PreTrainedTokenizerFast

    tokenizer = Tokenizer(models.BPE())
    tokenizer.pre_tokenizer, tokenizer.decoder = pre_tokenizers.ByteLevel(add_prefix_space=False), decoders.ByteLevel()
    tokenizer.train_from_iterator([TEXT], trainers.BpeTrainer(vocab_size=100, special_tokens=["<eos>"]))
    assert tokenizer.get_vocab_size() == 100
    PreTrainedTokenizerFast(tokenizer_object=tokenizer, eos_token="<eos>", **special).save_pretrained(folder)
    return folder


def _with_noise(model):
    """Transformers starts biases at 0 and norms at 1, which would hide them."""
    import torch

    for name, parameter in (*model.named_parameters(), *(x for x in model.named_buffers() if x[0].endswith("bias"))):
        torch.nn.init.normal_(parameter, float("norm" in name), 0.2)
    return model.eval()


def random_model(seed=0, **fields):
    """In transformers."""
    import torch
    import transformers

    torch.manual_seed(seed)
    config = transformers.AutoConfig.for_model(**copy.deepcopy(FIELDS | fields))  # it changes the RoPE parameters
    return _with_noise(transformers.AutoModelForCausalLM.from_config(config))


def multimodal_gemma():
    import torch
    import transformers

    torch.manual_seed(0)
    text = FIELDS | GEMMA | {"final_logit_softcapping": None}
    vision = {"hidden_size": 8, "intermediate_size": 8, "num_hidden_layers": 1, "num_attention_heads": 1}
    config = transformers.Gemma3Config(
        text_config=text, vision_config=vision | {"image_size": 32}, mm_tokens_per_image=4
    )
    return _with_noise(transformers.Gemma3ForConditionalGeneration(config))


def multimodal_mistral(text=MINISTRAL3):
    """Return a Mistral 3 of transformers, whose text part has these fields."""
    import torch
    import transformers

    torch.manual_seed(0)
    vision = {"hidden_size": 8, "intermediate_size": 8, "num_hidden_layers": 1, "num_attention_heads": 1, "head_dim": 8}
    config = transformers.Mistral3Config(
        text_config=copy.deepcopy(FIELDS | text), vision_config=vision | {"image_size": 28}, tie_word_embeddings=False
    )
    return _with_noise(transformers.Mistral3ForConditionalGeneration(config))


def logprobs_in(model, tokens):
    """Of a transformers model, for each token after the first."""
    import torch

    with torch.inference_mode():
        logits = model(torch.tensor([tokens])).logits[0]
    return logits.double().log_softmax(-1)[range(len(tokens) - 1), list(tokens[1:])].numpy()


def _compressed(weights, inputs):
    e4m3 = {"type": "float", "num_bits": 8, "symmetric": True}
    group = {"targets": ["Linear"], "weights": e4m3 | weights, "input_activations": e4m3 | inputs}
    return {"quant_method": "compressed-tensors", "format": "float-quantized", "config_groups": {"group_0": group}}


_BY_BLOCK = {"strategy": "block", "block_structure": [128, 128]}
# The scheme, the quantization_config, and the name and shape that the weights' scales are saved with.
FP8_FORMATS = {
    "fp8, blocks": (
        "fp8-block",
        {"quant_method": "fp8", "fmt": "e4m3", "activation_scheme": "dynamic", "weight_block_size": [128, 128]},
        lambda scales: {"weight_scale_inv": scales},
    ),
    "fp8, static": (
        "fp8-tensor",
        {"quant_method": "fp8", "activation_scheme": "static"},
        lambda scales: {"weight_scale": scales.reshape(())},
    ),
    "compressed-tensors, static": (
        "fp8-tensor",
        _compressed({"strategy": "tensor"}, {"strategy": "tensor", "dynamic": False}),
        lambda scales: {"weight_scale": scales.reshape(1)},
    ),
    "compressed-tensors, tokens": (
        "fp8-token",
        _compressed({"strategy": "channel"}, {"strategy": "token", "dynamic": True}),
        lambda scales: {"weight_scale": scales},
    ),
    "compressed-tensors, blocks": (
        "fp8-block",
        _compressed(_BY_BLOCK, {"strategy": "group", "group_size": 128, "dynamic": True}),
        lambda scales: {"weight_scale": scales},
    ),
    "modelopt, static": (
        "fp8-tensor",
        {"quant_method": "modelopt", "quant_algo": "FP8"},
        lambda scales: {"weight_scale": scales.reshape(())},
    ),
    "modelopt, tokens": (
        "fp8-token",
        {"quant_method": "modelopt", "quant_algo": "FP8_PER_CHANNEL_PER_TOKEN"},
        lambda scales: {"weight_scale": scales.reshape(-1)},
    ),
    "modelopt, blocks": (
        "fp8-block",
        {"quant_method": "modelopt", "quant_algo": "FP8_PB_WO"},
        lambda scales: {"weight_scale": scales[:, None, :, None]},
    ),
}


def save_fp8(folder, name, change=None, **fields):
    """What `save_small` saves, rounded to bf16 and quantised. Its static scales are those of dummy weights."""
    scheme, config, saved = FP8_FORMATS[name]
    dummy, tensors = open_checkpoint(save_small(folder, **fields), load_format="dummy", quantization=scheme), {}
    for projection in projections(dummy.spec):
        weight = dummy.read(f"{projection}.weight", "bfloat16")
        values, scales = map(np.array, jax_reference.quantize_weight(weight, scheme=scheme))
        static = {"input_scale": np.array(dummy.input_scale(projection), "f")} if scheme == "fp8-tensor" else {}
        tensors |= {f"{projection}.{key}": x for key, x in ({"weight": values} | saved(scales) | static).items()}
    return save_small(folder, tensors | (change or {}), quantization_config=config, **fields)
