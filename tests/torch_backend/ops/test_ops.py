"""Each op has the bits of the reference's op of the same name."""

import numpy as np
import pytest
import torch

from samesum import jax_reference
from samesum.core.numerics.constants import BEST_TOKEN, score_scale
from samesum.core.numerics.formats import finfo
from samesum.core.numerics.rope import Rope, rope_tables
from samesum.jax_reference import ieee
from samesum.jax_reference.model import layers
from samesum.jax_reference.model.attention import Rules, attention
from samesum.testing import assert_same_bits
from samesum.torch_backend import ops
from samesum.torch_backend.arrays import to_torch
from tests.values import check, gaussian, on, wide

DTYPES = ["bfloat16", "float16", "float32"]


@pytest.fixture(autouse=True)
def _reference_context():
    with ieee.float64_on_cpu():
        yield


def linear_reference(x, weight, bias, borders, arithmetic):
    partials = np.asarray(layers.partials(wide(x), weight, bias, tuple(borders), arithmetic)).astype(x.dtype)
    return jax_reference.all_reduce(partials, order="pairwise-narrow")


@pytest.mark.parametrize(
    ("dtype", "borders", "biased"),
    [
        ("bfloat16", [0, 75], True),
        ("bfloat16", [0, 8, 16, 24, 24], False),
        ("bfloat16", [0, 128, 192, 256, 320, 384, 384, 448, 488], True),
        ("float16", [0, 96, 160], True),
        ("float32", [0, 32, 64, 75, 75], True),
        ("bfloat16", [0, 0, 0], False),
    ],
)
def test_linear_restarts_its_chain_at_each_leaf(device, arithmetic, dtype, borders, biased):
    x, weight = gaussian((37, borders[-1]), dtype), gaussian((83, borders[-1]), dtype, 1)
    bias = gaussian(83, dtype, 2) if biased else None
    check(
        ops.linear(*on(device, x, weight, bias), borders), linear_reference(x, weight, bias, borders, arithmetic), dtype
    )


@pytest.mark.gpu
@pytest.mark.parametrize(("dtype", "leaves"), [("bfloat16", 1), ("float16", 2), ("bfloat16", 4), ("bfloat16", 8)])
def test_the_matmuls_tiles_change_no_bit(dtype, leaves):
    """The rows, the columns and the last leaf all end inside a tile. A bias of -0.0 takes the Triton kernel."""
    x, weight = gaussian((2100, 2024), dtype), gaussian((4088, 2024), dtype, 1)
    borders, inputs = [*range(0, 2048, 2048 // leaves), 2024], on("cuda", x, weight)
    whole = ops.linear(*inputs, None, borders)
    check(whole[-8:], linear_reference(x[-8:], weight, None, borders, "hopper"), dtype)
    assert_same_bits(ops.linear(*inputs, torch.full_like(whole[0], -0.0), borders), whole)
    for rows in (1, 17, 100, 200, 500):
        assert_same_bits(ops.linear(inputs[0][-rows:], inputs[1], None, borders), whole[-rows:], what=f"{rows} rows")


@pytest.mark.parametrize("dtype", ["bfloat16", "float16"])
def test_logits_stay_in_fp32(device, arithmetic, dtype):
    x, head = gaussian((5, 200), dtype), gaussian((301, 200), dtype, 1)
    assert_same_bits(ops.logits(*on(device, x, head)), jax_reference.matmul(x, head.T, arithmetic=arithmetic))


@pytest.mark.parametrize(("dtype", "width"), [("bfloat16", 576), ("float16", 14), ("float32", 4096)])
def test_norm_and_add_norm(device, dtype, width):
    x, residual, weight = (gaussian(shape, dtype, seed) for seed, shape in enumerate([(33, width), (33, width), width]))
    x[0], x[1, 3], x[2] = 0, 24_000, x[2] * finfo(dtype).smallest_normal
    check(ops.norm(*on(device, x, weight), 1e-5), layers.norm(wide(x), weight, 1e-5), dtype)
    expected = layers.add_norm(wide(x), wide(residual), weight, 1e-6)
    for actual, wanted in zip(ops.add_norm(*on(device, x, residual, weight), 1e-6), expected, strict=True):
        check(actual, wanted, dtype)


@pytest.mark.parametrize("dtype", DTYPES)
def test_swiglu_on_every_16_bit_gate(device, dtype):
    gate = np.arange(1 << 16, dtype=np.uint16).view("bfloat16" if dtype == "float32" else dtype).reshape(16, -1)
    up = gaussian(gate.shape, dtype)
    with np.errstate(invalid="ignore"):
        gate = gate.astype(dtype)
        expected = layers.swiglu(wide(gate), wide(up), dtype)
    check(ops.swiglu(*on(device, np.hstack([gate, up]))), expected, dtype)


@pytest.mark.parametrize(("dtype", "normed"), [("bfloat16", True), ("float16", False), ("float32", True)])
def test_rope_fills_only_its_slots(device, dtype, normed):
    heads, norms = gaussian((4, 9, 64), dtype), gaussian((2, 64), dtype, 1) if normed else (None, None)
    positions, slots = np.array([0, 4000, 7, 9]), np.array([3, 127, 64, -1])
    cos, sin = rope_tables(Rope(), 64, 4096)
    cache = to_torch(np.full((2, 2, 2, 64, 64), 7, dtype), device)
    q = ops.rope_to_cache(*on(device, heads.reshape(4, -1), positions, slots, cos, sin, *norms), 1e-6, cache)

    def turned(x, which):
        x = layers.norm(wide(x), norms[which], 1e-6) if normed else wide(x)
        return np.asarray(layers.rope(x, cos[positions], sin[positions], dtype))

    check(q, turned(heads[:, :5], 0), dtype)
    expected = np.full(cache.shape, 7.0)
    for row, slot in enumerate(slots[:3]):
        expected[slot // 64, :, :, slot % 64] = turned(heads[:, 5:7], 1)[row], heads[row, 7:]
    check(cache, expected, dtype)


@pytest.mark.parametrize(
    ("dtype", "size", "version", "window", "has_sinks"),
    [
        ("bfloat16", 128, 2, None, False),
        ("bfloat16", 64, 1, None, False),
        ("float16", 24, 2, None, False),
        ("float32", 64, 2, None, False),
        ("bfloat16", 64, 2, 5, True),
        ("bfloat16", 256, 2, 530, False),
        ("float32", 24, 2, 70, True),
    ],
)
def test_attention_in_ragged_prefill_and_in_decode(device, arithmetic, dtype, size, version, window, has_sinks):
    """This rank holds 4 of 6 heads, so one KV head has only one of its three queries. Stale entries are NaN."""
    sequences = [(1, 513), (45, 1040), (1, 1), (3, 64), (19, 19), (2, 513)]  # new tokens, length
    cache, pages = np.full((50, 2, 2, 64, size), np.nan, dtype), np.zeros((len(sequences), 17), np.int32)
    free, queries, expected = iter(np.random.default_rng(0).permutation(50)), [], []
    rules, sinks = Rules.of(dtype, arithmetic, version, window), gaussian(6, dtype, scale=3)
    for index, (count, length) in enumerate(sequences):
        q, kv = gaussian((count, 6, size), dtype, index, scale=3), gaussian((length, 2, 2, size), dtype, 10 + index)
        for first in range(0, length, 64):
            pages[index, first // 64] = page = next(free)
            cache[page, :, :, : len(kv[first : first + 64])] = kv[first : first + 64].transpose(1, 2, 0, 3)
        queries.append(q[:, 2:])
        heads = attention(
            wide(q), wide(kv[:, 0]), wide(kv[:, 1]), score_scale(size), rules, wide(sinks) if has_sinks else None
        )
        expected.append(heads[:, 2:].reshape(count, -1))
    for kept in (slice(None), slice(-1, None)):
        counts = np.array([len(q[kept]) for q in queries])
        extents = np.stack([counts.cumsum() - counts, counts, [n for _, n in sequences]], axis=1).astype(np.int32)
        inputs = on(device, np.concatenate([q[kept] for q in queries]), cache, extents)
        options = (score_scale(size), version, window, to_torch(sinks[2:], device) if has_sinks else None)
        actual = ops.paged_attention(*inputs, to_torch(extents), *on(device, pages), 3, 2, *options)
        check(actual, np.concatenate([rows[kept] for rows in expected]), dtype)


@pytest.mark.gpu
@pytest.mark.parametrize(
    ("dtype", "size", "group"), [("bfloat16", 128, 4), ("float16", 64, 1), ("bfloat16", 64, 16), ("bfloat16", 256, 3)]
)
def test_the_specialised_attention_has_the_bits_of_the_triton_kernel(monkeypatch, dtype, size, group):
    """On more segments and blocks than the reference could afford."""
    lengths, random = np.array([5000, 1, 64, 513, 2048, 700]), np.random.default_rng(0)
    cache = to_torch(gaussian((6 * 79, 2, 3, 64, size), dtype), "cuda")
    pages = to_torch(random.permutation(6 * 79).reshape(6, 79).astype(np.int32), "cuda")
    for own, length in zip(pages, lengths, strict=True):
        cache[own[length // 64], :, :, length % 64 :] = torch.nan

    def attend(counts):
        extents = to_torch(np.stack([counts.cumsum() - counts, counts, lengths], axis=1).astype(np.int32))
        q = to_torch(gaussian((counts.sum(), 3 * group, size), dtype, 1, scale=3), "cuda")
        return ops.paged_attention(q, cache, extents.cuda(), extents, pages, group, 0, score_scale(size), 2)

    steps = (np.minimum(lengths, 1111), np.ones_like(lengths), np.array([1, 1, 32, 1, 2048, 33]))
    specialised = list(map(attend, steps))
    monkeypatch.setattr("samesum.torch_backend.kernels.attention.takes", lambda _: False)
    for counts, actual in zip(steps, specialised, strict=True):
        assert actual.isfinite().all()
        assert_same_bits(actual, attend(counts))


@pytest.mark.parametrize("cuts", [(0, 5003), (0, 16, 16, 2500, 5003)])
def test_logprobs_do_not_depend_on_the_vocabularys_split(device, cuts):
    logits = gaussian((40, 5003), "float32") * np.geomspace(0.01, 60, 40, dtype=np.float32)[:, None]
    logits[0], logits[1, [17, 4000]], logits[2] = 0, 9, -np.abs(logits[2]) - 1
    targets = np.where(np.arange(40) < 10, BEST_TOKEN, np.arange(40) * 125)
    tokens, expected = map(np.asarray, layers.logprobs(wide(logits), targets))
    assert tokens[:2].tolist() == [0, 17]

    parts = [(to_torch(logits[:, a:b], device), a) for a, b in zip(cuts, cuts[1:], strict=False)]  # noqa: RUF007
    best = torch.stack([ops.best_logit(*part) for part in parts]).amax(0)
    assert (0x7FFFFFFF - (best & 0x7FFFFFFF))[:10].tolist() == tokens[:10].tolist()
    terms = sum(ops.softmax_terms(part, best, to_torch(tokens, device), first) for part, first in parts)
    assert_same_bits(ops.logprobs(terms), expected)
    true = torch.from_numpy(wide(logits)).log_softmax(1).numpy()[np.arange(40), tokens]
    np.testing.assert_allclose(expected, true, rtol=2 * finfo("float32").eps, atol=2 * finfo("float32").eps)
