"""The families that take the patch, a batch for them, and how its logprobs and gradients are read."""

import torch

from samesum.integrations.transformers import logprobs
from samesum.testing import assert_same_bits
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
)

SPARSE = {"num_local_experts": 5, "intermediate_size": 40}


FAMILIES = {
    "llama": {"attention_bias": True, "mlp_bias": True, "tie_word_embeddings": True},
    "mistral": {"sliding_window": 6},
    "qwen2": {},
    "qwen3": {},
    "qwen3_moe": EXPERTS | {"mlp_only_layers": [0]},
    "mixtral": SPARSE,
    "granitemoe": SPARSE
    | {"residual_multiplier": 0.3, "embedding_multiplier": 3.0, "logits_scaling": 6.0, "attention_bias": True},
    "gemma3_text": GEMMA,
    "phi3": PHI3,
    "smollm3": SMOLLM3,
    "granite": GRANITE,
    "ministral": MINISTRAL,
    "ministral3": MINISTRAL3,
    "qwen2_moe": QWEN2_MOE,
    "glm4_moe": GLM,
    "gpt_oss": GPT_OSS,
    "deepseek_v2": DEEPSEEK_V2,
    "deepseek_v3": DEEPSEEK_V3,
}


SEQUENCES = [[5, 17, 200, 0, 3, 9, 9, 4, 1, 8, 150], [7], [8, 2, 8, 2]]


def padded(side="right", sequences=SEQUENCES, device="cpu"):
    """The padding is no token of the vocabulary."""
    ids = torch.nn.utils.rnn.pad_sequence(list(map(torch.tensor, sequences)), True, -100, side).to(device)
    return ids, (ids >= 0).long()


def scored(model, side="right", **options):
    ids, mask = padded(side, device=next(model.parameters()).device)
    found, real = logprobs(model, ids, mask, **options), (mask[:, 1:] & mask[:, :-1]).bool()
    assert found.shape == real.shape and not found[~real].any()
    return found[real]


def gradients(model, loss):
    model.zero_grad()
    loss.sum().backward()
    return {name: x.grad for name, x in model.named_parameters()}


def assert_all_same(found, expected):
    assert found.keys() == expected.keys()
    for name, x in found.items():
        assert_same_bits(x, expected[name], what=name)
