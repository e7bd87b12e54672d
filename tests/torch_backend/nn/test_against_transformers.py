"""The bits could agree with JAX and still be the wrong model."""

import warnings

import numpy as np
import pytest
import torch
import transformers
from safetensors.torch import save_file
from transformers.integrations.mxfp4 import convert_moe_packed_tensors

from samesum import InputError
from samesum.core.arrays import named_arrays
from samesum.core.model.checkpoint import open_checkpoint
from samesum.core.model.updates import updated
from samesum.core.scheduling.requests import Request
from samesum.jax_reference import Transformer, float64_logits
from samesum.testing import assert_same_bits
from samesum.torch_backend import nn
from tests.checkpoints import (
    DEEPSEEK_V2,
    DEEPSEEK_V3,
    EXPERTS,
    GEMMA,
    GLM,
    GPT_OSS,
    GRANITE,
    MINISTRAL,
    MINISTRAL3,
    PHI3,
    QWEN2_MOE,
    SMOLLM3,
    logprobs_in,
    multimodal_gemma,
    multimodal_mistral,
    random_model,
)
from tests.serving import on_torch

TEXT = (
    "The harbour town wakes early. Before dawn the boats come in, and by six the market is loud with gulls and prices. "
    "Nobody there agrees on the best way to add up a long bill, but everybody expects the total to be the same."
)
LLAMA3 = {"factor": 8.0, "low_freq_factor": 1.0, "high_freq_factor": 4.0, "original_max_position_embeddings": 32}
YARN = {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 32, "beta_fast": 2.0}
LINEAR, WINDOW = {"rope_type": "linear", "factor": 4.0}, {"use_sliding_window": True, "sliding_window": 9}
FAMILIES = {
    "qwen2": {"model_type": "qwen2", "tie_word_embeddings": True},
    "qwen3": {"model_type": "qwen3", "head_dim": 24, "attention_bias": True},
    "llama3": {"attention_bias": True, "mlp_bias": True, "rope_parameters": {"rope_type": "llama3", **LLAMA3}},
    "qwen3-moe": EXPERTS | {"mlp_only_layers": [1]},
    "qwen3-moe-normalised": EXPERTS | {"norm_topk_prob": True, "decoder_sparse_step": 2},
    "mistral": {"model_type": "mistral", "sliding_window": None},
    "mixtral": {"model_type": "mixtral", "num_local_experts": 5},
    "mistral-window-yarn": {"model_type": "mistral", "sliding_window": 7, "rope_parameters": YARN},
    "mixtral-window-linear": {"model_type": "mixtral", "sliding_window": 70, "rope_parameters": LINEAR},
    "qwen2-window": {"model_type": "qwen2", **WINDOW, "max_window_layers": 1},
    "qwen3-moe-window": EXPERTS | WINDOW | {"rope_parameters": YARN | {"mscale": 0.7, "mscale_all_dim": 1.3}},
    "phi3": PHI3,
    "smollm3": SMOLLM3,
    "granite": GRANITE,
    "ministral": MINISTRAL,
    "ministral3": MINISTRAL3,
    "gemma3": GEMMA,
    "gpt-oss": GPT_OSS,
    "deepseek-v2": DEEPSEEK_V2 | {"mlp_bias": True, "norm_topk_prob": True},
    "deepseek-v2-greedy": DEEPSEEK_V2 | {"topk_method": "greedy", "q_lora_rank": 24, "first_k_dense_replace": 0},
    "deepseek-v3": DEEPSEEK_V3,
    "deepseek-v3-halves": DEEPSEEK_V3 | {"rope_interleave": False, "norm_topk_prob": False, "rope_scaling": None},
    "qwen2-moe": QWEN2_MOE,
    "glm": GLM | {"rope_parameters": YARN | {"partial_rotary_factor": 0.25}},
    "granite-moe": {
        "model_type": "granitemoe",
        "num_local_experts": 5,
        "attention_bias": True,
        "logits_scaling": 3.0,
        **{f"{name}_multiplier": x for name, x in (("embedding", 4.0), ("attention", 0.1), ("residual", 0.3))},
    },
}


def logprobs_of(logits, tokens):
    return (
        torch.tensor(logits.tolist(), dtype=torch.float64)
        .log_softmax(-1)[range(len(tokens) - 1), list(tokens[1:])]
        .numpy()
    )


@torch.inference_mode()
def theirs(model, tokens):
    return model(torch.tensor([tokens])).logits[0]


def assert_agrees(ranks, folder, tokens, new_tokens):
    peer = transformers.AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32)
    requests = [Request(tokens), Request(tokens[:5], new_tokens)]
    scored, generated = on_torch(ranks, folder, requests, tp=2, dtype="float32")
    np.testing.assert_allclose(scored.logprobs, logprobs_of(theirs(peer, tokens), tokens), rtol=0, atol=1e-3)
    print(f"largest gap: {np.abs(scored.logprobs - logprobs_of(theirs(peer, tokens), tokens)).max():.1e}")
    greedy = peer.generate(torch.tensor([tokens[:5]]), do_sample=False, max_new_tokens=new_tokens, eos_token_id=None)
    assert generated.tokens == greedy[0, 5:].tolist()
    return generated


@pytest.mark.parametrize("family", FAMILIES)
def test_tiny_random_checkpoints_as_transformers_saves_them(cpu_ranks, family, tmp_path):
    model = random_model(**FAMILIES[family])
    model.save_pretrained(tmp_path, max_shard_size="300KB")
    assert_agrees(cpu_ranks, tmp_path, tokens := tuple(torch.randint(211, (90,)).tolist()), 8)
    if family in (
        "granite-moe",
        "mistral-window-yarn",
        "phi3",
        "smollm3",
        "ministral3",
        "gemma3",
        "gpt-oss",
        "deepseek-v2",
        "deepseek-v3",
        "qwen2-moe",
        "glm",
    ):
        np.testing.assert_allclose(float64_logits(Transformer(tmp_path), tokens), theirs(model, tokens), atol=1e-3)


def test_linear_rope_runs_past_the_configs_positions(cpu_ranks, tmp_path):
    random_model(max_position_embeddings=64, rope_parameters=LINEAR).save_pretrained(tmp_path)
    assert open_checkpoint(tmp_path).spec.context == 256
    assert_agrees(cpu_ranks, tmp_path, tuple(range(100)), 2)


@pytest.mark.parametrize("fields", [GEMMA, GPT_OSS, DEEPSEEK_V3 | {"n_shared_experts": 0}], ids=["gemma", "oss", "v3"])
def test_a_state_dict_of_transformers_loads_as_its_files_do(fields, tmp_path):
    (model := random_model(**fields)).save_pretrained(tmp_path)
    saved, checkpoint = nn.CausalLM.from_pretrained(tmp_path), open_checkpoint(tmp_path)
    with warnings.catch_warnings(action="error", category=UserWarning):
        nn.load_weights(given := nn.CausalLM(saved.spec, layout=saved.layout), model.state_dict())
        (tmp_path / "new").mkdir()
        assert updated(checkpoint, named_arrays(model), tmp_path / "new").updates.keys() == checkpoint.files.keys()
    for pair in zip(given.parameters(), saved.parameters(), strict=True):
        assert_same_bits(*pair)
    if fields is GEMMA:
        with pytest.raises(InputError, match=r"has no tensor .*weight_plus_offset"):
            updated(checkpoint, named_arrays(saved), tmp_path / "new")
    elif fields is not GPT_OSS:
        with pytest.warns(UserWarning, match="lack the routers' e_score_correction_bias"):
            updated(checkpoint, named_arrays(model.named_parameters()), tmp_path / "new")
        with pytest.raises(InputError, match="its last layer here is 0"):
            updated(open_checkpoint(tmp_path, layers=1), named_arrays(model), tmp_path / "new")


def test_mxfp4_is_expanded_as_transformers_does(tmp_path):
    model = random_model(**GPT_OSS, hidden_size=96, num_hidden_layers=1)
    packed, plain = dict(model.state_dict()), model.state_dict()
    for name in (f"model.layers.0.mlp.experts.{joined}" for joined in ("gate_up_proj", "down_proj")):
        experts, inputs, outputs = packed.pop(name).shape
        blocks = packed[f"{name}_blocks"] = torch.randint(256, (experts, outputs, inputs // 32, 16), dtype=torch.uint8)
        scales = packed[f"{name}_scales"] = torch.randint(110, 140, blocks.shape[:3], dtype=torch.uint8)
        plain[name].copy_(convert_moe_packed_tensors(blocks, scales))
    model.save_pretrained(tmp_path / "plain")
    model.config.quantization_config = {"quant_method": "mxfp4"}
    model.config.save_pretrained(tmp_path)
    save_file(packed, tmp_path / "model.safetensors")
    with warnings.catch_warnings(action="error", category=UserWarning):
        ours, expected = map(open_checkpoint, (tmp_path, tmp_path / "plain"))
    assert ours.spec == expected.spec
    for name in expected.files:
        assert_same_bits(*(checkpoint.read(name, "bfloat16", slice(1, None)) for checkpoint in (ours, expected)))


def test_the_text_part_of_a_multimodal_gemma(cpu_ranks, tmp_path):
    multimodal_gemma().save_pretrained(tmp_path)
    with warnings.catch_warnings(action="error", category=UserWarning):
        assert open_checkpoint(tmp_path, layers=1).spec.layers == 1
    assert_agrees(cpu_ranks, tmp_path, tuple(range(30, 60)), 3)


@pytest.mark.slow
@pytest.mark.parametrize("text", [{"model_type": "mistral"}, MINISTRAL3], ids=["mistral", "ministral3"])
def test_the_text_part_of_a_mistral_3(cpu_ranks, tmp_path, text):
    model = multimodal_mistral(text)
    model.save_pretrained(tmp_path)
    with warnings.catch_warnings(action="error", category=UserWarning):
        assert open_checkpoint(tmp_path, layers=1).spec.layers == 1
    tokens = tuple(range(30, 60))
    [scored] = on_torch(cpu_ranks, tmp_path, [Request(tokens)], dtype="float32")
    np.testing.assert_allclose(scored.logprobs, logprobs_in(model, tokens), rtol=0, atol=1e-3)


@pytest.mark.large
def test_granite_in_fp32(cpu_ranks):
    folder = open_checkpoint("ibm-granite/granite-3.1-1b-a400m-instruct").folder
    assert_agrees(cpu_ranks, folder, tuple(transformers.AutoTokenizer.from_pretrained(folder).encode(TEXT)), 4)


@pytest.mark.slow
def test_smollm2_in_fp32(cpu_ranks, smollm2):
    tokens = (504, 3575, 282, 4649, 314, *transformers.AutoTokenizer.from_pretrained(smollm2).encode(" Paris. " + TEXT))
    generated = assert_agrees(cpu_ranks, smollm2, tokens, 12)
    assert generated.tokens[0] == 7042  # this needs the tied head
    assert generated.logprobs[0] == pytest.approx(-0.75646, abs=1e-3)


@pytest.mark.slow
def test_smollm2_in_bf16_errs_no_more_than_transformers(cpu_ranks, smollm2):
    tokens = tuple(transformers.AutoTokenizer.from_pretrained(smollm2).encode(TEXT))
    true = logprobs_of(float64_logits(Transformer(smollm2), tokens), tokens)
    peer = logprobs_of(
        theirs(transformers.AutoModelForCausalLM.from_pretrained(smollm2, dtype="bfloat16"), tokens), tokens
    )
    [ours] = on_torch(cpu_ranks, smollm2, [Request(tokens)], tp=2)
    print(f"RMS error: ours {np.std(ours.logprobs - true):.4f}, transformers {np.std(peer - true):.4f}")
    assert 0 < np.linalg.norm(ours.logprobs - true) <= 1.25 * np.linalg.norm(peer - true)
