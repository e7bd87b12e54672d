"""The kernels of the backward pass build for Hopper, with the instructions that their bits and speed depend on."""

import re

import pytest
import torch

from samesum.torch_backend.kernels import attention as forward
from samesum.torch_backend.kernels import rope as forward_rope
from samesum.torch_backend.kernels import sigmoid_gates as forward_gates
from samesum.torch_backend.kernels.backward import (
    activation,
    attention,
    experts,
    logits,
    matmul,
    norm,
    optimizer,
    rope,
    sigmoid_gates,
    sinks,
    sums,
)
from samesum.torch_backend.lora import LoraTerm
from samesum.torch_backend.ops.softmax_attention.gates import gates_in
from tests import sm90

pytestmark = pytest.mark.slow
INDICES = torch.zeros(130, dtype=torch.int64)


def empty(*shape, dtype=torch.bfloat16):
    return torch.empty(shape, dtype=dtype)


@pytest.fixture
def kernels():
    with sm90.compiling() as compiled:
        yield compiled
    assert compiled
    for kernel in compiled:
        assert not re.search(r"\b(atom|red)\.|div\.(full|approx)|tf32", kernel.asm["ptx"]), kernel.name
        assert not re.search("kWidth = [48]", kernel.asm.get("ttgir", "")), kernel.name  # it would shuffle K


@pytest.mark.parametrize(
    ("dtype", "size", "window"),
    [(torch.bfloat16, 128, None), (torch.bfloat16, 256, 9), (torch.float16, 24, 9), (torch.float32, 16, None)],
)
def test_attention(kernels, dtype, size, window):
    q, cache = empty(130, 4, size, dtype=dtype), empty(3, 2, 2, 64, size, dtype=dtype)
    extents, totals = torch.tensor([[0, 130, 130]]).int(), empty(130, 4, 2, dtype=torch.float32)
    forward.attention(q, cache, extents, extents, extents, 2, 0, 0.1, 2, window, sums=totals)
    attention.attention_backward(q, q, cache, q, totals, extents, [0, 1, 4], 2, 0.1, 2, window)
    if size == 128:  # a few addresses spill, more or fewer by Triton's release; a tile of scores would take 128 bytes
        assert not any(sm90.serialises_wgmma(kernel) or sm90.resources(kernel)[1] >= 128 for kernel in kernels)


@pytest.mark.parametrize(("dtype", "size", "window"), [(torch.bfloat16, 128, None), (torch.float32, 16, 9)])
def test_attention_over_a_tree(kernels, dtype, size, window):
    q, cache = empty(130, 4, size, dtype=dtype), empty(3, 2, 2, 64, size, dtype=dtype)
    extents = torch.tensor([[0, 100, 100], [100, 30, 94]]).int()
    attention.attention_backward(q, q, cache, q, torch.empty(130, 4, 2), extents, [0, 1, 4], 2, 0.1, 2, window)
    assert not any(sm90.serialises_wgmma(kernel) or sm90.resources(kernel)[1] >= 128 for kernel in kernels)


@pytest.mark.parametrize(("dtype", "size", "version"), [(torch.bfloat16, 64, 2), (torch.float32, 24, 1)])
def test_sinks(kernels, dtype, size, version):
    heads = empty(130, 4, size, dtype=dtype)
    sinks.sink_terms(heads, heads, torch.empty(130, 4, 2), empty(4, dtype=dtype), version)
    assert not any(sm90.resources(kernel)[1] for kernel in kernels)


@pytest.mark.large
def test_the_expanded_heads_of_deepseek(kernels):
    q, cache = empty(130, 16, 256), empty(3, 2, 16, 64, 256)
    extents, totals, table = torch.tensor([[0, 130, 130]]).int(), torch.empty(130, 16, 2), torch.empty(256, 32)
    qkv = empty(130, 48, 256)
    forward_rope.rope(qkv.flatten(1), INDICES, INDICES, table, table, None, None, 0.0, cache)
    forward.attention(q, cache, extents, extents, extents, 1, 0, 0.1, 2, sums=totals)
    attention.attention_backward(q, q, cache, q, totals, extents, [0, 16], 1, 0.1, 2, None, value_size=128)
    rope.rope_backward(qkv, None, None, None, 0.0, INDICES, table, table, 16)
    assert not any(sm90.serialises_wgmma(kernel) for kernel in kernels)


def test_the_unrounded_gradient_of_a_forks_logits(kernels):
    hidden, head = empty(8, 2048), empty(18992, 2048)
    logits.logits_gradient(hidden, head, INDICES, torch.empty(8, 3), 0, 1.4, 1.0, None, dtype=torch.float32)
    sums.sum_rows(torch.empty(8, 18992), INDICES[:2].int(), 1, torch.bfloat16)
    assert not any(sm90.resources(kernel)[1] for kernel in kernels)


@pytest.mark.parametrize("cap", [None, 30.0])
def test_the_gradient_of_stored_logits_rounds_each_operation(kernels, cap):
    leaf = torch.empty(8, 4096)[:, 1024:2048]
    logits.store_gradient_of_logits(
        leaf, empty(8, 1024), INDICES, INDICES, INDICES, torch.empty(8), 1024, 1.4, 1.0, cap
    )
    assert "fma.rn.f32" not in kernels[0].asm["ptx"] and "ld.global.v4" in kernels[0].asm["ptx"]
    assert not sm90.resources(kernels[0])[1]


def test_matmuls(kernels):
    weight = matmul.transposed([empty(2048, 2048, dtype=torch.float32), empty(2048, 2048)], 1, torch.bfloat16)
    cuts = [*range(0, 2048, 256), *range(2048, 4097, 128)]
    assert matmul.linear_in_parts(empty(2048, 4096), weight, cuts, 8) is not None
    for bounds in (None, torch.zeros(9, dtype=torch.int32)):
        matmul.weight_gradient(empty(130, 2048), empty(130, 2048), bounds, torch.bfloat16)
    logits.logits_gradient(empty(2048, 64), empty(4096, 64), INDICES, torch.empty(2048, 3), 0, 1.4, 1.0, None)
    assert not any(sm90.resources(kernel)[1] or sm90.serialises_wgmma(kernel) for kernel in kernels)
    matmul.weight_gradient(*torch.empty(2, 130, 20), None, torch.float32)
    logits.logits_gradient(torch.empty(9, 20), torch.empty(7, 20), INDICES, torch.empty(9, 3), 0, 1.4, 0.5, 3.0)


@pytest.mark.parametrize(
    ("cuts", "leaves", "rank"),
    [([0, 18992], 1, 0), ([*range(0, 2048, 256), *range(2048, 4097, 256)], 8, 16)],
    ids=["head", "adapted"],
)
def test_an_inputs_gradient_reads_the_weight_as_it_is_stored(kernels, cuts, leaves, rank):
    term = LoraTerm(empty(2048, leaves * rank), empty(1, 2048, rank), None, [0, 2048]) if rank else None
    assert (
        matmul.linear_without_transposing(empty(2048, cuts[-1]), [empty(cuts[-1], 2048)], cuts, leaves, term)
        is not None
    )
    assert re.search(r"wgmma\.mma_async.*, 0, 1;", kernels[-1].asm["ptx"])  # only B is transposed
    assert sm90.resources(kernels[-1])[1] <= 16 and not sm90.serialises_wgmma(kernels[-1])  # a few counters may spill


@pytest.mark.parametrize("names", [["threshold"], ["entropy"], ["threshold", "penalty", "entropy"]], ids="-".join)
def test_the_logits_gradient_under_filters_and_with_the_entropy(kernels, names):
    parts = {
        "threshold": {"lightest": torch.empty(2048)},
        "penalty": {"penalty": 1.2, "first_seen": torch.empty(2, 4096, dtype=torch.int32), "sequences": INDICES},
        "entropy": {"entropy_stats": torch.empty(2048, 4), "inverse_temperature": 1.0},
    }
    options = {keyword: value for name in names for keyword, value in parts[name].items()}
    hidden, head = empty(2048, 64), empty(4096, 64)
    logits.logits_gradient(hidden, head, INDICES, torch.empty(2048, 3), 0, 1.4, 1.0, None, **options)
    assert sm90.resources(kernels[0])[1] < 64 and not sm90.serialises_wgmma(kernels[0])  # a few addresses may spill
    assert "fma.rn.f32" not in kernels[0].asm["ptx"]


def test_rows(kernels):
    x, heads, angles = empty(130, 2048), empty(130, 8, 128), torch.empty(2, 130, 64)
    norm.norm_backward(x, x, x[0], 1e-5, x)
    norm.norm_backward(x, x, x[0].float(), 1e-5, None, INDICES[:2].int())
    norm.norm_backward(x, x, x[0], 1e-5, x, is_frozen=True)
    sums.sum_rows(torch.empty(1024, 2048), None, 16, torch.float32)
    sums.sum_rows(empty(1024, 2048), None, 128, torch.float32)
    sums.sum_rows(x, INDICES.int(), 1, torch.bfloat16)
    for kind in ("silu", "gelu_tanh", "clamped"):
        activation.glu_backward(x[:, :1024], x, kind, 1.7, 7.0)
    for weight in (None, heads[0, 0]):
        rope.rope_backward(heads, None if weight is None else heads, weight, weight, 1e-6, INDICES, *angles, 4)
    routes = torch.zeros(130, 4, dtype=torch.int32)
    experts.sum_experts_backward(x, x, routes[:, :2], routes)
    for bias in (None, torch.empty(12)):
        experts.route_backward(torch.empty(130, 2), torch.empty(130, 12), x.dtype, 2, True, 1.0, bias, 4, 2)
    assert not any(sm90.resources(kernel)[1] for kernel in kernels)


@pytest.mark.parametrize(("size", "dtype"), [(4, torch.bfloat16), (24, torch.float32), (256, torch.float16)])
def test_ropes_gradient_keeps_a_head_within_a_warp(kernels, size, dtype):
    heads, angles = empty(130, 8, size, dtype=dtype), torch.empty(2, 130, size // 2)
    rope.rope_backward(heads, heads, heads[0, 0], heads[0, 0], 1e-6, INDICES, *angles, 4)
    assert not kernels[0].metadata.shared


def test_partial_rope_and_the_gates_round_each_operation_and_spill_nothing(kernels):
    qkv = empty(130, 36 * 256)
    heads = empty(130, 16 * 256)
    rotated = empty(130, 20, 256)
    weight = torch.empty(256)
    angles = torch.empty(2, 130, 32)
    logits = torch.empty(130, 1)
    forward_rope.rope(qkv, INDICES, INDICES, *angles, weight, weight, 1e-6, empty(3, 2, 2, 64, 256), gated=True)
    rope.rope_backward(rotated, rotated, weight, weight, 1e-6, INDICES, *angles, 16)
    forward_gates.gate_heads(heads, gates_in(qkv, 16, 256))
    sigmoid_gates.gate_heads_backward(heads, heads, gates_in(qkv, 16, 256))
    forward_gates.gated_plus(heads, heads, logits)
    sigmoid_gates.gated_plus_backward(heads, heads, logits)
    assert not any(re.search(r"\.ftz|fma\.|\.approx", x.asm["ptx"]) or sm90.resources(x)[1] for x in kernels)


def test_the_optimiser_rounds_each_operation_and_flushes_nothing(kernels):
    flat = torch.empty(5000)
    optimizer.adamw(flat, flat, flat, flat, empty(5000), [1.0] * 9)
    optimizer.sum_squares(flat)
    assert not any(re.search(r"\.ftz|fma\.|\.approx|\.f64", x.asm["ptx"]) or sm90.resources(x)[1] for x in kernels)
