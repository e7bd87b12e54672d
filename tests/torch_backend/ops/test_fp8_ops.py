"""The FP8 ops, alone and fused with collectives, have the bits of their references."""

import numpy as np
import pytest
import torch

from samesum import InputError
from samesum import jax_reference as ref
from samesum import torch_backend as ours
from samesum.core.numerics.fp8 import E4M3, SCHEMES
from samesum.testing import assert_same_bits
from samesum.torch_backend.arrays import to_torch
from tests.values import assert_on_every_rank, gaussian, own, telling_terms

STATIC = np.array([0.011], np.float32)


def static(scheme, device=None):
    return None if scheme != "fp8-tensor" else STATIC if device is None else to_torch(STATIC, device)


def uneven(shape, dtype="bfloat16", seed=0):
    """Each stretch of 64 columns has a size of its own, so a scale in the wrong place shows."""
    sizes = 2.0 ** np.random.default_rng(seed).integers(-3, 3, (*shape[:-1], shape[-1] // 64 + 1))
    return (gaussian(shape, "float32", seed) * sizes.repeat(64, axis=-1)[..., : shape[-1]]).astype("f").astype(dtype)


def operands(scheme, x, weight, leaves=1):
    """a, b, a_scale and b_scale."""
    a, a_scale = ref.quantize(x, scheme=scheme, scale=static(scheme), leaves=leaves)
    b, b_scale = ref.quantize_weight(weight, scheme=scheme)
    return [np.asarray(y) for y in (a, b.T, a_scale, b_scale.T)]


def by_rank(scheme, x, weights, leaves=1):
    return [
        np.stack(side)
        for side in zip(*(operands(scheme, *pair, leaves) for pair in zip(x, weights, strict=True)), strict=True)
    ]


def test_zero_blocks_ties_and_overflow(device):
    x, one = np.array([[1.0625, 1.1875, 126.24, 464, 465, -1000]], np.float32), np.ones(1, np.float32)
    for backend, place in ((ref, np.asarray), (ours, lambda y: to_torch(y, device))):
        values, _ = backend.quantize(place(x), scheme="fp8-tensor", scale=place(one))
        assert_same_bits(values, np.array([[1, 1.25, 128, 448, 448, -448]], E4M3))
        for quantize in (backend.quantize, backend.quantize_weight):
            values, scales = quantize(place(np.zeros((1, 128), "bfloat16")), scheme="fp8-block")
            assert_same_bits(values, np.zeros((1, 128), E4M3))
            assert 0 < scales.item() < np.inf


@pytest.mark.parametrize("scheme", SCHEMES)
@pytest.mark.parametrize(("dtype", "width", "leaves"), [("bfloat16", 1024, 4), ("float16", 331, 8)])
def test_quantising_and_multiplying(device, arithmetic, scheme, dtype, width, leaves):
    x, weight, bias = uneven((2, 7, width), dtype), uneven((150, width), dtype, 1), gaussian(150, dtype, 2)
    x[0, 0] = 0
    expected = operands(scheme, x, weight, leaves)
    a, a_scale = ours.quantize(to_torch(x, device), scheme=scheme, scale=static(scheme, device), leaves=leaves)
    b, b_scale = ours.quantize_weight(to_torch(weight, device), scheme=scheme)
    assert_on_every_rank([[a, b.T, a_scale, b_scale.T]], expected)
    options = {"scheme": scheme, "leaves": leaves}
    product = ours.scaled_matmul(
        a, b.T, a_scale, b_scale.T, dtype=getattr(torch, dtype), bias=to_torch(bias, device), **options
    )
    assert_same_bits(product, ref.scaled_matmul(*expected, dtype=dtype, bias=bias, arithmetic=arithmetic, **options))


@pytest.mark.gpu
@pytest.mark.parametrize("scheme", ["fp8-token", "fp8-block"])
@pytest.mark.parametrize(("outputs", "leaves"), [(8696, 1), (4088, 8)])
def test_the_tiles_change_no_bit(scheme, outputs, leaves):
    x, weight = uneven((1100, 2048)), uneven((outputs, 2048), seed=1)
    rows, factors = to_torch(x, "cuda"), ours.quantize_weight(to_torch(weight, "cuda"), scheme=scheme)
    whole = ours.scaled_linear(rows, *factors, scheme=scheme, leaves=leaves)
    expected = ref.scaled_matmul(*operands(scheme, x[-8:], weight, leaves), scheme=scheme, leaves=leaves)
    assert_same_bits(whole[-8:], expected)
    for count in (1, 19, 100, 200, 500):
        assert_same_bits(ours.scaled_linear(rows[-count:], *factors, scheme=scheme, leaves=leaves), whole[-count:])


@pytest.mark.parametrize("scheme", SCHEMES)
def test_the_fused_scaled_matmuls(ranks, arithmetic, scheme):
    weights = uneven((4, 144, 512), seed=1)
    gathered = by_rank(scheme, uneven((4, 2, 3, 512)), weights)
    scattered = by_rank(scheme, uneven((4, 7, 512)), weights, leaves=2)
    gather = {"scheme": scheme, "dim": 1, "rows": 11}
    scatter = {"scheme": scheme, "order": "pairwise-narrow", "leaves": 2}

    def job(group):
        return (
            group.all_gather_scaled_matmul(*(own(x, group) for x in gathered), **gather),
            group.scaled_matmul_reduce_scatter(*(own(x, group) for x in scattered), **scatter),
        )

    actual = [torch.stack(results) for results in zip(*ranks.run(job, world_size=4), strict=True)]
    assert_same_bits(actual[0], ref.all_gather_scaled_matmul(*gathered, arithmetic=arithmetic, **gather))
    assert_same_bits(actual[1], ref.scaled_matmul_reduce_scatter(*scattered, arithmetic=arithmetic, **scatter))
    in_rank_order = ref.scaled_matmul_reduce_scatter(
        *scattered, arithmetic=arithmetic, **scatter | {"order": "rank-narrow"}
    )
    with pytest.raises(AssertionError):
        assert_same_bits(actual[1], in_rank_order)


@pytest.mark.parametrize("scheme", SCHEMES)
def test_all_reduce_norm_quantize(ranks, scheme):
    """On a GPU the sizes take one round, with a row in several blocks, two rounds and two stages."""
    weight = uneven((5008,), seed=1)
    inputs = [(telling_terms((4, n, 5008), "bfloat16"), gaussian((n, 5008), "bfloat16", 2, 0.01)) for n in (3, 37, 70)]

    def job(group):
        options = {"scheme": scheme, "scale": static(scheme, group.device)}
        calls = [[to_torch(x, group.device) for x in (terms[group.rank], earlier, weight)] for terms, earlier in inputs]
        return [result for arguments in calls for result in group.all_reduce_norm_quantize(*arguments, **options)]

    options = {"scheme": scheme, "scale": static(scheme)}
    expected = [y for pair in inputs for y in ref.all_reduce_norm_quantize(*pair, weight, **options)]
    assert_on_every_rank(ranks.run(job, world_size=4), expected)
    wrong = ref.all_reduce_norm_quantize(*inputs[0], weight, **options, order="nccl-chain")
    assert (wrong[-1] != expected[2]).any()


@pytest.mark.parametrize("dim", [0, 1])
def test_row_scales_follow_their_rows(ranks, dim):
    row_scales = np.arange(1, 65, dtype=np.float32).reshape(2, 32, 1)
    one_rank = (np.ones((2, 32, 64), E4M3), np.ones((64, 16), E4M3), row_scales, np.ones((1, 16), np.float32))
    inputs, options = [np.stack([x, x]) for x in one_rank], {"scheme": "fp8-token", "dim": dim}
    expected = np.stack(np.split((128 * row_scales).repeat(16, axis=2).astype("bfloat16"), 2, axis=dim))
    assert_same_bits(ref.scaled_matmul_reduce_scatter(*inputs, **options), expected)
    results = ranks.run(lambda g: g.scaled_matmul_reduce_scatter(*(own(x, g) for x in inputs), **options), world_size=2)
    assert_same_bits(torch.stack(results), expected)


def test_bad_arguments_are_refused():
    a, one = torch.ones(3, 256).to(torch.float8_e4m3fn), torch.ones(1)
    for call, cause in (
        (lambda: ours.quantize(one, scheme="int8"), "scheme 'int8'"),
        (lambda: ours.quantize(one, scheme="fp8-tensor", scale=torch.ones(2)), "give one number"),
        (lambda: ours.scaled_matmul(a.float(), a.T, one, one, scheme="fp8-token"), "a is float32"),
        (lambda: ours.scaled_matmul(a, a.T, torch.ones(2, 1), one, scheme="fp8-token"), r"a_scale has shape \[2, 1\]"),
        (lambda: ours.scaled_matmul(a, a.T, one, one, scheme="fp8-block"), r"needs scales \[1, 2\]"),
    ):
        with pytest.raises(InputError, match=cause):
            call()
