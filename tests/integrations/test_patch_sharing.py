"""A patched model with `share_prefixes`: fewer rows, the same results, and the gradients of the same loss."""

import peft
import pytest
import torch

from samesum import InputError
from samesum.integrations.transformers import logprobs, patch
from samesum.testing import assert_same_bits
from tests.checkpoints import random_model

PROMPT = [7 * index % 190 for index in range(64)]
# The prompt's last row is a fork with three targets, and the third sequence has no row of its own in `logprobs`.
SEQUENCES = [[*PROMPT, 1, 2, 3], [*PROMPT, 4, 5], [*PROMPT, 6], [9], [*PROMPT, 4, 8, 8], [3, 2, 1]]
FILTERS = {"temperature": 0.8, "top_k": 20, "repetition_penalty": 1.2, "entropy": True}


def small_model(device, **fields):
    return random_model(num_hidden_layers=1, max_position_embeddings=128, **fields).to(device)


def run(model, compute, *, share_prefixes):
    """Return the results of `compute` on a padded batch, the gradients of a loss on them, and the decoder's rows."""
    patch(model, share_prefixes=share_prefixes).zero_grad()
    rows = []
    norm = next(module for name, module in model.named_modules() if name.endswith("model.norm"))
    with norm.register_forward_hook(lambda _module, _inputs, output: rows.append(output.shape[1])):
        ids = torch.nn.utils.rnn.pad_sequence(list(map(torch.tensor, SEQUENCES)), True, -1, "left").to(model.device)
        results = compute(model, ids.clamp(min=0), (ids >= 0).long())
    weights = torch.randn(results.shape, generator=torch.Generator().manual_seed(0))
    results.backward(weights.to(results))
    return results.detach(), {name: x.grad for name, x in model.named_parameters() if x.requires_grad}, rows


def assert_shares(model, compute, *, rows):
    expected, expected_grads, _ = run(model, compute, share_prefixes=False)
    results, grads, computed_rows = run(model, compute, share_prefixes=True)
    assert computed_rows == [rows]
    assert_same_bits(results, expected)
    for name, grad in expected_grads.items():
        assert (grads[name] - grad).norm() < 1e-4 * grad.norm(), name


def test_logprobs_and_entropies_under_filters(device):
    model = small_model(device, model_type="mistral", sliding_window=40)
    assert_shares(model, lambda *inputs: torch.stack(logprobs(*inputs, **FILTERS)), rows=64 + 2 + 1 + 2 + 2)


def test_logprobs_with_lora_under_checkpointing(device):
    model = peft.get_peft_model(small_model(device), peft.LoraConfig(init_lora_weights=False))
    model.gradient_checkpointing_enable({"use_reentrant": False})
    assert_shares(model.train(), logprobs, rows=64 + 2 + 1 + 2 + 2)


def test_logits(device):
    rows = (64 + 3 + 2 + 1) + 1 + (64 + 3) + 3  # here the sequence of one token has a row, and parts the others
    assert_shares(small_model(device), lambda model, ids, mask: model(ids, mask).logits, rows=rows)


def test_a_changed_config_keeps_the_sharing_and_limits_the_paths():
    model = patch(small_model("cpu"), share_prefixes=True)
    rows = []
    model.model.norm.register_forward_hook(lambda _module, _inputs, output: rows.append(output.shape[1]))
    ids = torch.tensor([[*PROMPT, 1, 2, 3], [*PROMPT, 4, 5, 6]])
    model.config.max_position_embeddings = 67
    for _ in range(2):
        logprobs(model, ids)
    assert rows == [68, 68]
    model.config.max_position_embeddings = 65
    with pytest.raises(InputError, match="exceeds the context length of 65"):
        logprobs(model, ids)


def test_bad_input_is_refused():
    model = small_model("cpu")
    with pytest.raises(InputError, match="share_prefixes is 'yes'"):
        patch(model, share_prefixes="yes")
    with pytest.raises(InputError, match="input_ids hold 9999"):
        logprobs(patch(model, share_prefixes=True), torch.tensor([[*PROMPT, 1], [*PROMPT, 9999]]))
