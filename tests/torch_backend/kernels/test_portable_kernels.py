"""What other cards run gives the bits of Hopper's own kernels. An H100 runs both."""

import itertools

import pytest
import torch
import triton
import triton.language as tl
from triton.tools.tensor_descriptor import TensorDescriptor

from samesum.testing import assert_same_bits
from samesum.torch_backend.kernels import attention, launcher, matmul, nodes, quantize
from samesum.torch_backend.kernels.backward import attention as attention_backward
from samesum.torch_backend.kernels.backward import matmul as matmul_backward
from samesum.torch_backend.kernels.grouped_matmul import grouped_swiglu
from samesum.torch_backend.kernels.latent.attention import latent_attention
from tests import sm90
from tests.prefixes import forest, plan_for

pytestmark = pytest.mark.gpu
DEVICE = "cuda"
SMALL_CARD = 89  # it has the least shared memory, and no TMA
BITS_VERSION = 2
KEYS = 600  # more than a segment


@pytest.fixture(autouse=True)
def _seeded():
    torch.manual_seed(0)


def gaussian(*shape):
    return torch.randn(shape, device=DEVICE).bfloat16()


def assert_same_bits_on_the_small_card(monkeypatch, compute):
    expected = compute()
    launches, run = [], launcher.run

    def noting_launches(kernel, grid, *arguments, **options):
        launches.append(kernel.__name__)
        assert not any(isinstance(argument, TensorDescriptor) for argument in arguments)
        run(kernel, grid, *arguments, **options)

    monkeypatch.setattr(launcher, "run", noting_launches)
    with sm90.choosing_for(SMALL_CARD):
        actual = compute()
    assert launches and not any(name.startswith("_specialised") for name in launches)
    assert expected.isfinite().all() and expected.any()
    assert torch.equal(actual.view(torch.uint8), expected.view(torch.uint8))


@triton.jit
def _add_both_ways(lefts, rights, by_add, by_fma, TILE: tl.constexpr):
    index = tl.program_id(0) * TILE + tl.arange(0, TILE)
    left, right = tl.load(lefts + index), tl.load(rights + index)
    tl.store(by_add + index, nodes.add_nodes(left, right, tl.bfloat16))
    tl.store(by_fma + index, nodes.add_bf16_pairs_by_fma(left, right))


def test_an_fma_by_one_adds_every_two_bf16_numbers_as_the_add_does():
    every_number = torch.arange(-(1 << 15), 1 << 15, device=DEVICE).to(torch.int16)
    rights = every_number.repeat(1024).view(torch.int32)
    by_add, by_fma = torch.empty_like(rights), torch.empty_like(rights)
    for some_numbers in every_number.split(1024):
        lefts = some_numbers.repeat_interleave(len(every_number)).view(torch.int32)
        launcher.run(_add_both_ways, (len(rights) // 1024,), lefts, rights, by_add, by_fma, 1024)
        same_bits = by_add.view(torch.int16) == by_fma.view(torch.int16)
        both_nan = by_add.view(torch.bfloat16).isnan() & by_fma.view(torch.bfloat16).isnan()
        assert (same_bits | both_nan).all()


@pytest.mark.parametrize(("tokens", "leaves"), [(3, 8), (60, 1), (1100, 2), (1100, 8)])
def test_the_matmul(monkeypatch, tokens, leaves):
    x, weight = gaussian(tokens, 2048), gaussian(4096, 2048)
    borders = range(0, 2049, 2048 // leaves)
    assert_same_bits_on_the_small_card(monkeypatch, lambda: matmul.linear(x, weight, None, borders))


def test_the_matmul_in_fp8(monkeypatch):
    borders = (0, 1024, 2048)
    x = quantize.quantize(gaussian(1100, 2048), "fp8-block", borders, None)
    weight = gaussian(8192, 2048).to(torch.float8_e4m3fn)
    scales = torch.rand(64, 16, device=DEVICE)
    assert_same_bits_on_the_small_card(
        monkeypatch, lambda: matmul.multiply(x, weight, None, borders, scales, torch.bfloat16)
    )


def test_the_experts_matmul(monkeypatch):
    x, weight = gaussian(100, 512), gaussian(4 * 256, 512)
    bounds = torch.tensor([0, 70, 70, 71, 100], dtype=torch.int32, device=DEVICE)
    assert_same_bits_on_the_small_card(monkeypatch, lambda: grouped_swiglu(x, bounds, weight))


def test_a_weights_gradient(monkeypatch):
    grad, x = gaussian(300, 2048), gaussian(300, 2048)
    assert_same_bits_on_the_small_card(
        monkeypatch, lambda: matmul_backward.weight_gradient(grad, x, None, torch.float32)
    )


def sequences(*token_counts):
    """Return the extents on the device and on the host, and the pages, of sequences that share `KEYS` keys."""
    firsts = itertools.accumulate(token_counts, initial=0)
    rows = [[first, count, KEYS] for first, count in zip(firsts, token_counts, strict=False)]
    extents = torch.tensor(rows, dtype=torch.int32)
    pages = torch.arange(10, dtype=torch.int32, device=DEVICE).repeat(len(rows), 1)
    return extents.to(DEVICE), extents, pages


def test_decode_and_prefill_with_the_largest_heads(monkeypatch):
    q, cache = gaussian(101, 4, 256), gaussian(10, 2, 2, 64, 256)
    assert_same_bits_on_the_small_card(
        monkeypatch, lambda: attention.attention(q, cache, *sequences(1, 100), 2, 0, 0.1, BITS_VERSION)
    )


def test_decode_that_follows_a_plan(monkeypatch):
    table, lengths = forest([(9, list(range(600, 700, 5)))])
    host_extents = torch.tensor([[row, 1, length] for row, length in enumerate(lengths)], dtype=torch.int32)
    layout = (host_extents.to(DEVICE), host_extents, torch.from_numpy(table).to(DEVICE))
    plan = torch.from_numpy(plan_for(table, lengths, most_members=16).array).to(DEVICE)
    q, cache = gaussian(len(lengths), 8, 128), gaussian(table.max() + 1, 2, 2, 64, 128)
    assert_same_bits_on_the_small_card(
        monkeypatch, lambda: attention.attention(q, cache, *layout, 4, 0, 0.1, BITS_VERSION, plan=plan)
    )


def test_latent_attention_at_deepseeks_size(monkeypatch):
    q, cache = gaussian(21, 16, 576), gaussian(10, 64, 576)
    assert_same_bits_on_the_small_card(
        monkeypatch, lambda: latent_attention(q, cache, *sequences(1, 20), 512, 0.05, BITS_VERSION)
    )


def test_attentions_gradients(monkeypatch):
    grad, q, cache = gaussian(KEYS, 4, 128), gaussian(KEYS, 4, 128), gaussian(10, 2, 2, 64, 128)
    extents, host_extents, pages = sequences(KEYS)
    sums = torch.empty(KEYS, 4, 2, device=DEVICE)
    results = attention.attention(q, cache, extents, host_extents, pages, 2, 0, 0.1, BITS_VERSION, sums=sums)

    def gradients():
        return attention_backward.attention_backward(
            grad, q, cache, results, sums, host_extents, [0, 2, 4], 2, 0.1, BITS_VERSION, None
        )

    assert_same_bits_on_the_small_card(monkeypatch, gradients)


@pytest.mark.parametrize("extents", [[[0, 200, 200]], [[0, 130, 130], [130, 70, 134]]], ids=["whole", "tree"])
def test_skipping_the_zeros_of_narrow_values_changes_no_bit_of_attentions_gradients(extents):
    grad, q, results, cache = (*gaussian(3, 200, 4, 256), gaussian(5, 2, 4, 64, 256))
    for values in (grad, results, cache[:, 1]):
        values[..., 128:] = 0
    sums = torch.full((200, 4, 2), 8.0, device=DEVICE)
    arguments = (grad, q, cache, results, sums, torch.tensor(extents).int(), [0, 4], 1, 0.1, BITS_VERSION, None)
    narrow = attention_backward.attention_backward(*arguments, value_size=128)
    assert narrow.isfinite().all() and narrow[:, -1].any()
    assert_same_bits(narrow, attention_backward.attention_backward(*arguments))
