"""Attention and the head over a tree of shared prefixes."""

from functools import partial

import jax
import numpy as np
import pytest
import torch

from samesum.core.numerics.constants import score_scale
from samesum.core.numerics.versions import chosen_version
from samesum.core.training.packs import pack_of
from samesum.core.training.prefix_tree import PrefixTree
from samesum.jax_reference.arrays import to_dtype, to_float64
from samesum.jax_reference.ieee import float64_on_cpu
from samesum.jax_reference.model.attention import Rules
from samesum.jax_reference.model.gradients.attention import tree_attention_backward
from samesum.jax_reference.model.gradients.rows import sum_over_rows
from samesum.testing import assert_same_bits
from samesum.torch_backend import attention, nn, ops
from samesum.torch_backend.arrays import to_torch
from samesum.torch_backend.kernels.backward.tile_tables import tile_tables
from samesum.torch_backend.nn.batch import batch_of
from samesum.torch_backend.ops.vocabulary import head_gradients
from tests import sm90
from tests.values import gaussian

# Paths leave the first branch at its end, and in the middle of a tile of 128. The third has a branch of its own.
TREE = PrefixTree(lengths=(192, 17, 135, 1, 30, 5, 70, 3), starts=(0, 192, 64, 128, 64, 0, 0, 64))
HEADS = 4
KV_HEADS = 2


def tree_attention(q, k, v, window, sinks=None):
    batch = batch_of([], TREE, q.device)
    results = ops.attention(
        torch.cat([q, k, v], dim=1).flatten(1),
        head_size=q.shape[2],
        head_borders=[0, HEADS],
        heads_per_kv=HEADS // KV_HEADS,
        cache_pages=batch.cache_pages,
        slots=batch.slots,
        extents=batch.extents,
        host_extents=batch.host_extents,
        pages=batch.pages,
        scale=None,
        version=chosen_version(),
        window=window,
        sinks=sinks,
    )
    return results[0].view(q.shape)


def check_attention(dtype, size, window, device, arithmetic):
    head_counts = (HEADS, HEADS, KV_HEADS, KV_HEADS)
    arrays = [gaussian((sum(TREE.lengths), heads, size), dtype, seed) for seed, heads in enumerate(head_counts)]
    grad, *inputs = (to_torch(x, device) for x in arrays)
    results = tree_attention(*(x.requires_grad_() for x in inputs), window)
    rows = np.concatenate(TREE.paths())
    unshared = attention(*(x.detach()[rows] for x in inputs), lengths=TREE.stops, window=window)
    assert_same_bits(results.detach()[rows], unshared)

    rules = Rules.of(dtype, arithmetic, chosen_version(), window)
    backward = partial(tree_attention_backward, tree=TREE, scale=score_scale(size), rules=rules)
    with float64_on_cpu():
        expected = [to_dtype(x, dtype) for x in jax.jit(backward)(*map(to_float64, arrays))]
    for name, actual, predicted in zip("qkv", torch.autograd.grad(results, inputs, grad), expected, strict=True):
        assert_same_bits(actual, predicted, what=f"the gradient of {name}")


@pytest.mark.slow
def test_attention_has_the_results_of_whole_sequences_and_jaxs_gradients(device, arithmetic):
    check_attention("bfloat16", 16, 70, device, arithmetic)


@pytest.mark.gpu
@pytest.mark.parametrize(("size", "window"), [(128, None), (64, 70)])
def test_hoppers_attention_kernels(size, window):
    check_attention("bfloat16", size, window, "cuda", "hopper")


@pytest.mark.large
@pytest.mark.parametrize(("size", "window"), [(64, 70), (24, None)])
def test_attention_with_sinks_has_jaxs_gradients(size, window, device, arithmetic):
    head_counts = (HEADS, HEADS, KV_HEADS, KV_HEADS)
    arrays = [gaussian((sum(TREE.lengths), heads, size), "bfloat16", seed) for seed, heads in enumerate(head_counts)]
    sink_values = np.array([-2, 0.5, 3, 9], np.float32)  # the last is above most rows' largest score
    grad, *inputs = (to_torch(x, device) for x in arrays)
    sinks = to_torch(sink_values, device).bfloat16().requires_grad_()
    sinks.grad_dtype = torch.float32
    results = tree_attention(*(x.requires_grad_() for x in inputs), window, sinks)

    @jax.jit
    def backward(*arrays):
        rules = Rules.of("bfloat16", arithmetic, chosen_version(), window)
        *grads, terms = tree_attention_backward(*arrays, TREE, score_scale(size), rules, to_float64(sink_values))
        return grads, sum_over_rows(terms)

    with float64_on_cpu():
        grads, grad_sinks = backward(*map(to_float64, arrays))
        expected = [*(to_dtype(x, "bfloat16") for x in grads), to_dtype(grad_sinks, "float32")]
    actual = torch.autograd.grad(results, [*inputs, sinks], grad)
    for name, gradient, predicted in zip(("q", "k", "v", "the sinks"), actual, expected, strict=True):
        assert_same_bits(gradient, predicted, what=f"the gradient of {name}")


@pytest.mark.gpu
@pytest.mark.parametrize("window", [None, 70])
def test_the_portable_attention_kernels_have_the_bits_of_hoppers(window):
    def gradients():
        shapes = [(sum(TREE.lengths), heads, 128) for heads in (HEADS, HEADS, KV_HEADS, KV_HEADS)]
        grad, *inputs = (to_torch(gaussian(shape, "bfloat16", seed), "cuda") for seed, shape in enumerate(shapes))
        return torch.autograd.grad(tree_attention(*(x.requires_grad_() for x in inputs), window), inputs, grad)

    expected = gradients()
    with sm90.choosing_for(89):
        for actual, hoppers in zip(gradients(), expected, strict=True):
            assert_same_bits(actual, hoppers)


@pytest.mark.parametrize("window", [None, 1, 70])
@pytest.mark.parametrize(("size", "step"), [(128, 64), (16, 16)])
def test_a_tile_visits_what_it_meets_in_the_order_of_the_rows(size, step, window):
    positions = TREE.positions()
    sees = np.zeros((len(positions),) * 2, bool)  # by the rows of the query and the key
    for path in TREE.paths():
        sees[np.ix_(path, path)] = np.tri(len(path), dtype=bool)
    in_window = (positions <= positions[:, None]) & (positions > positions[:, None] - (window or len(positions)))
    sees &= in_window

    def rows_of(tile, count):
        first_token, length, _, start = tile
        return first_token + np.arange(start, min(start + count, length))

    tables = tile_tables(TREE, size, step, window, torch.device("cpu"))
    for table, meets, is_unmasked in zip(tables, (sees, sees.T), (in_window, in_window.T), strict=True):
        counts = np.zeros(sees.shape, int)
        for tile, (first, count) in zip(table.tiles.tolist(), table.visit_ranges.tolist(), strict=True):
            visited = np.concatenate([rows_of(visit, step) for visit in table.visits[first : first + count].tolist()])
            assert (np.diff(visited) > 0).all()
            counts[np.ix_(rows_of(tile, size), visited)] += 1
        np.testing.assert_array_equal(counts * is_unmasked, meets)


def through_head(device, dtype, options, *, share_prefixes=True):
    """Return the logprobs by token, and the gradients of the tables that the hidden states and the logits come from."""
    random = np.random.default_rng(0)
    prompt = random.integers(333, size=128).tolist()
    sequences = [[*prompt, 1, 5], [*prompt, 2, *prompt[:40]], [*prompt, 3], [*prompt[:64], 4, 6], [*prompt, 7, 1]]
    weights = [random.normal(size=len(tokens) - 1) * (np.arange(len(tokens) - 1) > 62) for tokens in sequences]
    weights[1][128:160] = 0
    pack = pack_of(sequences, weights, share_prefixes=share_prefixes)

    head = nn.Head(333, 32, scale=1.5, cap=9.0, layout=nn.Layout(device=device, dtype=dtype))
    head.weight.data.copy_(to_torch(gaussian((333, 32), dtype, 1, 0.2)))
    table = to_torch(gaussian((333, 32), dtype), device).requires_grad_()
    tokens = to_torch(pack.tokens, device)
    hidden = ops.embed(tokens, table, first=0)
    scores = head.logprobs(hidden, pack.targets, inputs=tokens, lengths=pack.lengths, sharing=pack.sharing, **options)
    scores = jax.tree.leaves(scores)
    grads = torch.autograd.grad(scores, [table, head.weight], [to_torch(pack.grad, device)] * len(scores))
    return pack.by_token(scores[0].detach().cpu().numpy()), grads


OPTIONS = pytest.mark.parametrize(
    "options", [{}, {"top_k": 40, "repetition_penalty": 1.7, "entropy": True}], ids=["plain", "filtered"]
)


@OPTIONS
def test_a_fork_gives_each_target_its_logprob_and_its_gradient(options, device):
    logprobs, grads = through_head(device, "float32", options)
    expected_logprobs, expected_grads = through_head(device, "float32", options, share_prefixes=False)
    assert_same_bits(logprobs, expected_logprobs)
    torch.testing.assert_close(grads, expected_grads, rtol=1e-4, atol=1e-5)


@OPTIONS
def test_skipping_rows_without_a_gradient_changes_no_bit(options, device, monkeypatch):
    _, grads = through_head(device, "bfloat16", options)
    rows_to_compute = head_gradients.rows_to_compute

    def all_rows(has_gradient, fork_rows):
        assert len(rows_to_compute(has_gradient, fork_rows)) <= len(has_gradient) - 48
        return np.arange(len(has_gradient))

    monkeypatch.setattr(head_gradients, "rows_to_compute", all_rows)
    for actual, expected in zip(grads, through_head(device, "bfloat16", options)[1], strict=True):
        assert_same_bits(actual, expected)
