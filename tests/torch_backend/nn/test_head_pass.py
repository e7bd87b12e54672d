"""The head's two passes in one have the bits that autograd gets from `Head.logprobs`."""

import numpy as np
import pytest
import torch

from samesum.core.training.packs import packs_of
from samesum.testing import assert_same_bits
from samesum.torch_backend import nn
from samesum.torch_backend.arrays import to_torch
from samesum.torch_backend.ops.vocabulary import split_softmax
from samesum.torch_backend.training import head_pass
from tests.values import gaussian


def rollouts(vocabulary, prompt_tokens, answer_tokens, *, shares):
    """Return one pack of two prompts with three answers each. Only the answers have gradients."""
    rng = np.random.default_rng(0)
    prompts = rng.integers(vocabulary, size=(2, prompt_tokens)).tolist()
    sequences = [prompt + rng.integers(vocabulary, size=answer_tokens).tolist() for prompt in prompts for _ in range(3)]
    grads = [np.append(np.zeros(prompt_tokens - 1), rng.normal(size=answer_tokens)).astype("f4") for _ in sequences]
    [pack] = packs_of(sequences, grads, 1 << 20, share_prefixes=shares)
    assert not shares or len(pack.sharing.fork_rows)
    return pack


def assert_autograds_bits(head, pack, temperature, *, is_trained):
    layout = head.layout
    head.weight.data.copy_(
        to_torch(gaussian((head.vocabulary, head.width), "float32", 1, 0.2))[head.first : head.rows.stop]
    )
    head.weight.requires_grad_(is_trained)
    head.weight.grad_dtype = torch.float32
    hidden = to_torch(gaussian((len(pack.tokens), head.width), "float32"), layout.device).to(layout.dtype)
    hidden.requires_grad_()
    targets = to_torch(pack.targets, layout.device)
    logprobs = head.logprobs(hidden, targets, temperature=temperature, sharing=pack.sharing)
    inputs = [hidden, head.weight] if is_trained else [hidden]
    gradients = torch.autograd.grad(logprobs, inputs, to_torch(pack.grad, layout.device))
    with torch.no_grad():
        results = head_pass.head_pass(head, hidden, pack, temperature)
    assert gradients[0].any() and (results.grad_weight is not None) == is_trained
    for value, expected in zip(results, [logprobs.detach(), *gradients], strict=False):
        assert_same_bits(value, expected)


@pytest.mark.parametrize("is_trained", [False, True], ids=["frozen", "trained"])
@pytest.mark.parametrize("shares", [False, True], ids=["sequences", "tree"])
@pytest.mark.parametrize(
    ("vocabulary", "dtype", "temperature", "options"),
    [(333, "bfloat16", 1.0, {}), (40, "float32", 1.3, {"scale": 1.5, "cap": 9.0})],
    ids=["plain", "capped-with-empty-leaves"],
)
def test_pieces_and_spans_change_no_bit(
    device, monkeypatch, vocabulary, dtype, temperature, options, shares, is_trained
):
    monkeypatch.setitem(split_softmax.LOGIT_ELEMENTS, torch.device(device).type, 37 * vocabulary)
    monkeypatch.setattr(head_pass, "FROZEN_HEAD_ROWS", 48)
    head = nn.Head(vocabulary, 24, layout=nn.Layout(device=device, dtype=dtype), **options)
    assert_autograds_bits(head, rollouts(vocabulary, 64, 9, shares=shares), temperature, is_trained=is_trained)


@pytest.mark.parametrize("is_trained", [False, True], ids=["frozen", "trained"])
def test_a_tree_whose_rows_all_have_gradients_may_end_within_a_span(device, is_trained):
    pack = rollouts(333, 64, 10, shares=True)
    pack = pack._replace(grad=np.linspace(1, 2, len(pack.grad), dtype=np.float32))
    assert len(pack.tokens) % 16
    head = nn.Head(333, 24, layout=nn.Layout(device=device, dtype="bfloat16"))
    assert_autograds_bits(head, pack, 1.0, is_trained=is_trained)


@pytest.mark.gpu
@pytest.mark.parametrize("is_trained", [False, True], ids=["frozen", "trained"])
@pytest.mark.parametrize("shares", [False, True], ids=["sequences", "tree"])
def test_large_tiles_change_no_bit(shares, is_trained):
    head = nn.Head(40000, 512, layout=nn.Layout(device="cuda", dtype="bfloat16"))
    assert_autograds_bits(head, rollouts(40000, 320, 750, shares=shares), 0.7, is_trained=is_trained)
