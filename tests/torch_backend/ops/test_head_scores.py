"""Logprobs under the sampler's filters, and entropies: float64's values and gradients, with JAX's bits on any ranks."""

import jax
import numpy as np
import pytest
import torch
import transformers

from samesum import InputError, jax_reference, torch_backend
from samesum.testing import assert_same_bits
from samesum.torch_backend import nn
from samesum.torch_backend.arrays import to_numpy, to_torch
from samesum.torch_backend.ops.vocabulary import split_softmax
from tests.values import gaussian

VOCABULARY = 333  # 8 leaves, of which the last is short
LENGTHS = [13, 1, 7]
ROWS = sum(LENGTHS)
INPUTS = np.random.default_rng(0).integers(VOCABULARY, size=ROWS)
PENALTY = {"repetition_penalty": 1.7, "inputs": INPUTS.tolist(), "lengths": LENGTHS}
EVERYTHING = {"temperature": 1.3, "top_k": 40, "top_p": 0.9, "min_p": 0.01, "entropy": True, **PENALTY}
CASES = {
    "entropy": {"entropy": True},
    "top_k": {"top_k": 5},
    "top_p": {"top_p": 0.6, "temperature": 0.8},
    "min_p": {"min_p": 0.1},
    "penalty": PENALTY,
    "everything": EVERYTHING,
}


def operands(dtype):
    """Return hidden states and a head that favour each row's own input, and targets of which some get dropped."""
    head = gaussian((VOCABULARY, 24), dtype, 1, 0.4)
    hidden = (gaussian((ROWS, 24), "float32") + head[INPUTS].astype(np.float32)).astype(dtype)
    by_rank = np.argsort(-hidden.astype(np.float32) @ head.astype(np.float32).T, axis=1)
    return hidden, head, by_rank[range(ROWS), np.resize([0, 2, 150], ROWS)].tolist()


def incoming(count):
    return [gaussian((ROWS,), "float32", 7 + seed) for seed in range(count)]


def results_and_gradients(function, hidden, head):
    inputs = [x.detach().requires_grad_() for x in (hidden, head)]
    results = jax.tree.leaves(function(*inputs))
    grads = [to_torch(grad).to(result) for grad, result in zip(incoming(len(results)), results, strict=True)]
    return [x.detach() for x in (*results, *torch.autograd.grad(results, inputs, grads))]


def in_float64(logits, targets, *, temperature=1.0, top_k=0, top_p=1.0, min_p=0.0, entropy=False, **penalty):
    """Compute the logprobs through transformers' processors, but keep each target."""
    processed = logits
    if penalty:
        processor = transformers.RepetitionPenaltyLogitsProcessor(penalty["repetition_penalty"])
        starts = np.repeat(np.cumsum([0, *LENGTHS[:-1]]), LENGTHS)
        seen = [torch.tensor(INPUTS[start : row + 1]).unique()[None] for row, start in enumerate(starts)]
        processed = torch.cat([processor(tokens, row[None]) for tokens, row in zip(seen, logits, strict=True)])
    processed = processed / temperature
    warpers = [
        transformers.MinPLogitsWarper(min_p),
        transformers.TopKLogitsWarper(top_k or VOCABULARY),
        transformers.TopPLogitsWarper(top_p),
    ]
    is_dropped = transformers.LogitsProcessorList(warpers)(None, processed.detach()).isinf()
    assert is_dropped[range(ROWS), targets].any() == (top_k > 0 or top_p < 1 or min_p > 0)
    is_dropped[range(ROWS), targets] = False
    logprobs = processed.masked_fill(is_dropped, -torch.inf).log_softmax(1)[range(ROWS), targets]
    return (logprobs, torch.distributions.Categorical(logits=logits / temperature).entropy()) if entropy else logprobs


def assert_near(values, expected):
    for value, exact in zip(values, expected, strict=True):
        torch.testing.assert_close(value.cpu().double(), exact, rtol=1e-5, atol=1e-5)


@pytest.mark.parametrize("options", CASES.values(), ids=CASES)
def test_values_and_gradients_are_float64s(device, options):
    *arrays, targets = operands("float32")
    tensors = [to_torch(x, device) for x in arrays]
    ours = results_and_gradients(lambda *x: torch_backend.logprobs(*x, targets, **options), *tensors)
    wide = [to_torch(x).double() for x in arrays]
    assert_near(ours, results_and_gradients(lambda x, w: in_float64(x @ w.T, targets, **options), *wide))


def through_head(layout, dtype):
    """Run a head that scales and caps its logits, and return the results and the gradients of this rank."""
    hidden, weight, targets = operands(dtype)
    head = nn.Head(VOCABULARY, 24, scale=1.5, cap=9.0, layout=layout)
    head.weight.data.copy_(to_torch(weight[head.first : head.rows.stop]))
    hidden = to_torch(hidden, layout.device).requires_grad_()
    results = head.logprobs(hidden, targets, **EVERYTHING)
    grads = torch.autograd.grad(results, [hidden, head.weight], [to_torch(x, layout.device) for x in incoming(2)])
    return [x.detach() for x in (*results, *grads)]


@pytest.mark.parametrize("invariance", ["full", "off"])
def test_the_gradient_goes_back_through_the_scale_and_the_cap(device, invariance):
    *arrays, targets = operands("float32")
    ours = through_head(nn.Layout(device=device, dtype="float32", invariance=invariance), "float32")

    def formula(hidden, head):
        return in_float64(9 * torch.tanh(hidden @ head.T * 1.5 / 9), targets, **EVERYTHING)

    assert_near(ours, results_and_gradients(formula, *(to_torch(x).double() for x in arrays)))


@pytest.mark.parametrize(
    "name", ["everything", *(pytest.param(name, marks=pytest.mark.slow) for name in ("entropy", "min_p", "penalty"))]
)
def test_values_and_gradients_have_jaxs_bits(device, arithmetic, name):
    *arrays, targets = operands("bfloat16")

    def predicted(*x):
        return jax.tree.leaves(jax_reference.logprobs(*x, targets, **CASES[name], arithmetic=arithmetic))

    results, pull_back = jax.vjp(predicted, *arrays)
    tensors = [to_torch(x, device) for x in arrays]
    ours = results_and_gradients(lambda *x: torch_backend.logprobs(*x, targets, **CASES[name]), *tensors)
    for value, expected in zip(ours, [*results, *pull_back(incoming(len(results)))], strict=True):
        assert_same_bits(value, expected)
    for value, eager in zip(ours, predicted(*arrays), strict=False):
        assert_same_bits(value, eager)


@pytest.mark.gpu
def test_large_tiles_have_jaxs_bits():
    arrays = gaussian((300, 128), "bfloat16"), gaussian((40000, 128), "bfloat16", 1, 0.2)
    tokens = list(range(0, 39000, 130))
    options = EVERYTHING | {"inputs": tokens[::-1], "lengths": [170, 130]}
    grads = tuple(gaussian((300,), "float32", seed) for seed in (2, 3))
    expected, pull_back = jax.vjp(lambda *x: jax_reference.logprobs(*x, tokens, **options), *arrays)
    inputs = [to_torch(x, "cuda").requires_grad_() for x in arrays]
    results = torch_backend.logprobs(*inputs, tokens, **options)
    gradients = torch.autograd.grad(results, inputs, [to_torch(grad, "cuda") for grad in grads])
    for value, predicted in zip([*results, *gradients], [*expected, *pull_back(grads)], strict=True):
        assert_same_bits(value.detach(), predicted)


def test_no_bit_depends_on_the_ranks(ranks):
    def job(group):
        return [to_numpy(x) for x in through_head(nn.Layout(group), "bfloat16")]

    [(*expected, grad_head)] = ranks.run(job, world_size=1)
    for world_size in (3, 4):
        by_rank = ranks.run(job, world_size=world_size)
        assert_same_bits(np.concatenate([results[-1] for results in by_rank]), grad_head)
        for results in by_rank:
            for value, alone in zip(results, expected, strict=False):
                assert_same_bits(value, alone)


def test_no_bit_depends_on_the_rows_that_go_through_the_head_at_once(device, monkeypatch):
    whole = through_head(nn.Layout(device=device), "bfloat16")
    monkeypatch.setitem(split_softmax.LOGIT_ELEMENTS, torch.device(device).type, 4 * VOCABULARY)
    for value, expected in zip(through_head(nn.Layout(device=device), "bfloat16"), whole, strict=True):
        assert_same_bits(value, expected)


def test_asking_for_the_entropy_changes_no_logprob_and_no_filter_changes_the_entropy(device):
    *arrays, targets = operands("bfloat16")
    tensors = [to_torch(x, device) for x in arrays]
    for temperature in (1.0, 1.3):
        plain = results_and_gradients(
            lambda *x, t=temperature: torch_backend.logprobs(*x, targets, temperature=t), *tensors
        )
        beside_entropy = results_and_gradients(
            lambda *x, t=temperature: torch_backend.logprobs(*x, targets, temperature=t, entropy=True)[0], *tensors
        )
        for value, expected in zip(beside_entropy, plain, strict=True):
            assert_same_bits(value, expected)
    _, entropies = torch_backend.logprobs(*tensors, targets, temperature=1.3, entropy=True)
    assert_same_bits(torch_backend.logprobs(*tensors, targets, **EVERYTHING)[1], entropies)


def test_the_entropy_of_certain_uniform_masked_and_broken_rows(device):
    hidden = torch.ones(1, 1, device=device)
    inf = torch.inf
    rows = [[0, -200, -200], [3, 3, 3], [1, 1, -inf], [1, torch.nan, 1], [1, inf, 1]]
    heads = [torch.tensor(row, dtype=torch.float32, device=device)[:, None] for row in rows]
    entropies = [torch_backend.logprobs(hidden, head, [0], entropy=True)[1].item() for head in heads]
    np.testing.assert_allclose(entropies, [0, np.log(3), np.log(2), np.nan, np.nan], rtol=1e-6)


@pytest.mark.slow
def test_no_pass_holds_all_logits(monkeypatch):
    monkeypatch.setitem(split_softmax.LOGIT_ELEMENTS, "cpu", 1 << 18)
    hidden, head = (torch.randn(rows, 8).bfloat16().requires_grad_() for rows in (1024, 1 << 14))
    options = EVERYTHING | {"inputs": [7] * 1024, "lengths": [512, 512]}
    with torch.profiler.profile(profile_memory=True) as profile:
        sum(torch_backend.logprobs(hidden, head, [5] * 1024, **options)).sum().backward()
    events = sorted(profile.profiler.kineto_results.events(), key=lambda event: event.start_ns())
    held = np.cumsum([event.nbytes() for event in events if event.name() == "[memory]"])
    assert head.grad.any() and 1 << 20 < held.max() < 1024 * len(head) * 4


@pytest.mark.parametrize("backend", [torch_backend, jax_reference])
@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"top_p": 0}, "top-p is 0.0"),
        ({"top_k": 1.5}, "top-k is 1.5"),
        ({"entropy": 0.01}, "entropy is 0.01"),
        ({"repetition_penalty": 2}, "give each row's token as inputs"),
        (PENALTY | {"inputs": [VOCABULARY] * ROWS}, "the inputs hold 333"),
        (PENALTY | {"lengths": [3]}, "the lengths add up to 3"),
    ],
)
def test_bad_options_are_refused(backend, options, message):
    *arrays, targets = operands("float32")
    with pytest.raises(InputError, match=message):
        backend.logprobs(*map(to_torch, arrays), targets, **options)
