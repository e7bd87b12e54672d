"""Ops in one kernel have the bits of those ops in turn, on each tile."""

from collections import Counter

import pytest
import torch

from samesum.core.model.checkpoint import open_checkpoint
from samesum.core.numerics.fp8 import SCHEMES, scales_per_row
from samesum.core.scheduling.steps import CacheSize
from samesum.core.settings.settings import Settings
from samesum.testing import assert_same_bits
from samesum.torch_backend import ops, quantize_weight
from samesum.torch_backend.ops import chained
from samesum.torch_backend.packing import unpack
from samesum.torch_backend.runtime.runner import TorchRunner


def normal(*shape, dtype=torch.bfloat16):
    return torch.randn(shape, device="cuda", generator=torch.Generator("cuda").manual_seed(sum(shape))).to(dtype)


def both(op, *arguments):
    return op(*arguments), chained.IN_TURN[op](*arguments)


@pytest.mark.parametrize(
    ("model", "scheme", "expected"),
    [
        ("tiny", None, {"linear_rope": 2, "linear_swiglu": 2}),
        (
            "tiny",
            "fp8-tensor",
            {"linear_rope": 2, "swiglu_quantize": 2, "add_norm_quantize": 3, "attention_quantize": 2},
        ),
        ("tiny-moe", None, {"linear_rope": 2, "grouped_swiglu": 2, "route_and_spread": 2, "sum_experts_norm": 2}),
    ],
)
def test_the_engine_joins_its_ops(cpu_ranks, model, scheme, expected):
    def job(group):
        runner = TorchRunner(open_checkpoint(model, quantization=scheme), Settings(), group, CacheSize(1, 64))
        targets = [node.target for node in runner.ranged.form(1).forward.graph.nodes]
        return Counter(x.__name__.partition(".")[0] for x in targets if x in chained.IN_TURN)

    assert cpu_ranks.run(job, world_size=1) == [expected]


@pytest.mark.gpu
@pytest.mark.parametrize(
    ("tokens", "width", "biased"),
    [(3, 4800, True), (60, 96, False), (250, 2048, False), (250, 4096, False), (1100, 4096, False), (300, 4096, True)],
)
def test_the_activation_in_the_matmul(tokens, width, biased):
    bias = normal(2 * width) if biased else None
    assert_same_bits(*both(chained.linear_swiglu, normal(tokens, 256), normal(2 * width, 256) / 8, bias))


@pytest.mark.gpu
@pytest.mark.parametrize(
    ("tokens", "size", "extra"),
    [
        (3, 128, "bias"),
        (16, 64, None),
        (250, 128, None),
        (1100, 128, None),
        (1100, 128, "fp8-block"),
        (5, 128, "fp8-token"),
    ],
)
def test_rope_and_the_caches_write_in_the_matmul(tokens, size, extra):
    x, weight, scales = normal(tokens, 256), normal(48 * size, 256), None
    if extra in SCHEMES:
        x, (weight, scales) = ops.quantize(x, extra, [0, 256], None), quantize_weight(weight, scheme=extra)
        scales = scales.squeeze(1)
    positions = torch.arange(tokens, device="cuda")
    places = (positions, torch.where(positions % 7 == 2, -1, positions.flip(0)))
    factors = (x, weight, normal(len(weight)) if extra == "bias" else None, scales)
    tables, caches = (
        normal(2, tokens, size // 2, dtype=torch.float32),
        normal(18, 2, 8, 64, size).repeat(2, 1, 1, 1, 1, 1),
    )
    q = chained.linear_rope(*factors, *places, *tables, caches[0])
    assert_same_bits(q, chained.IN_TURN[chained.linear_rope](*factors, *places, *tables, caches[1]))
    assert_same_bits(*caches)


@pytest.mark.gpu
@pytest.mark.parametrize("counts", [(1, 0, 3), (40, 0, 9), (0, 700, 128, 1, 0)])
def test_the_experts_matmuls_have_the_bits_of_one_each(counts):
    bounds = torch.tensor([0, *counts], device="cuda").cumsum(0).int()
    x, weights = normal(sum(counts) + 5, 200), normal(len(counts), 512, 200) / 8
    parts = zip(x[:-5].split(counts), weights, strict=True)
    expected = torch.cat([ops.linear(rows, weight, None, [0, 200]) for rows, weight in parts])
    assert_same_bits(ops.grouped_linear(x, bounds, weights.flatten(0, 1), None, x.dtype)[:-5], expected)
    assert_same_bits(chained.grouped_swiglu(x, bounds, weights.flatten(0, 1))[:-5], ops.swiglu(expected))


@pytest.mark.gpu
@pytest.mark.parametrize(("tokens", "first", "count", "groups"), [(1, 0, 20, 1), (7, 5, 3, 1), (7, 0, 20, 4)])
def test_routing_few_tokens(tokens, first, count, groups):
    how = (5, True, 0.5, *((normal(20).float(), groups, 2) if groups > 1 else (None, 1, 1)))
    logits, real = normal(tokens, 20).float().round(), torch.arange(tokens, device="cuda") - 2
    actual, expected = both(chained.route_and_spread, normal(tokens, 160), first, count, logits, real, *how)
    assert all(map(torch.equal, actual[:3], expected[:3]))
    assert_same_bits(*(rows[: int(bounds[-1])] for *_, bounds, rows in (actual, expected)))


@pytest.mark.gpu
@pytest.mark.parametrize("scheme", SCHEMES)
def test_quantising_in_the_norm_and_the_activation(scheme):
    x, static = normal(5, 600), torch.tensor([0.01], device="cuda") if scheme == "fp8-tensor" else None
    (actual, sums), (expected, their_sums) = both(chained.add_norm_quantize, x, x.flip(0), x[0], 1e-5, scheme, static)
    assert_same_bits(sums, their_sums)
    gated = both(chained.swiglu_quantize, x, scheme, [0, 128, 300], static)
    assert_same_rows(actual, expected, scheme, 600)
    assert_same_rows(*gated, scheme, 300, 2)


def assert_same_rows(actual, expected, scheme, width, leaves=1):
    pair = (
        unpack(rows, width, scales_per_row(scheme, width, leaves)) if scheme else [rows] for rows in (actual, expected)
    )
    for parts in zip(*pair, strict=True):
        assert_same_bits(*parts)


@pytest.mark.gpu
@pytest.mark.parametrize("scheme", SCHEMES)
def test_quantising_in_decode_attention(scheme):
    extents, static = (
        torch.tensor([[0, 1, 5], [1, 1, 700]]).int(),
        torch.tensor([0.01]) if scheme == "fp8-tensor" else None,
    )
    layout = (extents.cuda(), extents, torch.arange(22, device="cuda").int().view(2, 11), 4, 0, 0.1, 2, None, None)
    plan = None
    quantization = (scheme, [0, 512, 1024], static and static.cuda())
    given = (normal(2, 8, 128), normal(22, 2, 2, 64, 128), *layout, plan, *quantization)
    assert_same_rows(*both(chained.attention_quantize, *given), scheme, 1024, 2)


@pytest.mark.gpu
@pytest.mark.parametrize(("width", "scheme"), [(2048, None), (200, "fp8-block")])
def test_the_norm_in_the_sum_of_experts(width, scheme):
    routes = ops.route(normal(9, 16).float(), torch.arange(9, device="cuda"), 3, True, 1.0)
    summed = (normal(27, width), ops.sort_pairs(routes, 0, 16)[0], routes, list(range(0, 17, 2)))
    actual, expected = both(chained.sum_experts_norm, *summed, normal(9, width), normal(width), 1e-5, scheme, None)
    assert_same_rows(actual[0], expected[0], scheme, width)
    assert_same_bits(actual[1], expected[1])
