"""A matmul with an adapter has the bits of the reference's chains, each row with its own adapter."""

from itertools import pairwise

import numpy as np
import pytest
import torch

from samesum import jax_reference
from samesum.core.numerics.fp8 import SCHEMES
from samesum.testing import assert_same_bits
from samesum.torch_backend import ops
from samesum.torch_backend.arrays import to_numpy, to_torch
from samesum.torch_backend.ops import chained
from samesum.torch_backend.ops.matmuls.quantize import quantize_weight

ROWS = 37
RANK = 16
SLOTS = 2
EIGHT_LEAVES = list(range(0, 257, 32))


def normal(*shape, device, scale=1.0):
    values = torch.randn(shape, generator=torch.Generator().manual_seed(sum(shape)))
    return (scale * values).to(device, torch.bfloat16)


def adapters(inputs, cuts, device, experts=1):
    """Return A, B and the scales of two adapters, and the slots of rows that have either or none."""
    projections = experts * (len(cuts) - 1)
    a = normal(SLOTS, projections * RANK, inputs, device=device, scale=0.1)
    b = normal(SLOTS, experts * cuts[-1], RANK, device=device, scale=0.1)
    scales = 0.3 + torch.arange(SLOTS * projections, device=device).view(SLOTS, projections) / 7
    slots = (torch.arange(ROWS, device=device) % (SLOTS + 1)).int()
    return a, b, scales, slots


def chain(x, weight, arithmetic, start=None):
    start = None if start is None else to_numpy(start)
    product = jax_reference.matmul(to_numpy(x), to_numpy(weight).T, arithmetic=arithmetic, acc=start)
    return to_torch(np.array(product), x.device)


def reference_leaf(x, weight, a, b, scales, slots, cuts, arithmetic):
    """Return one leaf's fp32 chains: over the weight, and on over each row's adapter."""
    base = chain(x, weight, arithmetic)
    leaf = base.clone()
    for index in range(SLOTS):
        has_adapter = slots == index + 1
        for projection, (start, stop) in enumerate(pairwise(cuts)):
            h = chain(x, a[index].split(RANK)[projection], arithmetic) * scales[index, projection]
            adapted = chain(h.bfloat16(), b[index, start:stop], arithmetic, base[:, start:stop])
            leaf[has_adapter, start:stop] = adapted[has_adapter]
    return leaf


def lora_keywords(x, a, b, scales, slots, cuts, borders, bounds=None):
    h = ops.lora_shrink(x, a, scales, slots, borders, bounds)
    return {"lora_h": h, "lora_b": b, "lora_slots": slots, "lora_cuts": cuts}


@pytest.mark.parametrize(
    ("borders", "cuts"),
    [([0, 72], [0, 40, 56, 72]), (EIGHT_LEAVES, [0, 72]), ([0, 32, 32, 64, 72], [0, 72])],
    ids=["three projections", "eight leaves", "an empty leaf"],
)
def test_each_leaf_continues_its_chain_over_its_own_h(device, arithmetic, borders, cuts):
    x = normal(ROWS, borders[-1], device=device)
    weight = normal(cuts[-1], borders[-1], device=device, scale=0.1)
    bias = normal(cuts[-1], device=device)
    a, b, scales, slots = adapters(borders[-1], cuts, device)
    leaves = [
        reference_leaf(x[:, start:stop], weight[:, start:stop], a[..., start:stop], b, scales, slots, cuts, arithmetic)
        if stop > start
        else torch.full((ROWS, cuts[-1]), -0.0, device=device)
        for start, stop in pairwise(borders)
    ]
    leaves[0] += bias
    nodes = [leaf.bfloat16() for leaf in leaves]
    while len(nodes) > 1:
        nodes = [left + right for left, right in zip(nodes[::2], nodes[1::2], strict=True)]

    lora = lora_keywords(x, a, b, scales, slots, cuts, borders)
    product = ops.linear(x, weight, bias, borders, **lora)
    assert_same_bits(product, nodes[0])
    assert_same_bits(ops.joined_linear(x, list(weight.split(40)), bias, borders, **lora), product)
    is_base = (product == ops.linear(x, weight, bias, borders)).all(1)
    assert torch.equal(is_base, slots == 0)


def test_a_routers_logits_continue_their_chain_in_fp32(device, arithmetic):
    x = normal(ROWS, 64, device=device)
    weight = normal(12, 64, device=device, scale=0.1)
    a, b, scales, slots = adapters(64, [0, 12], device)
    expected = reference_leaf(x, weight, a, b, scales, slots, [0, 12], arithmetic)
    lora = lora_keywords(x, a, b, scales, slots, [0, 12], [0, 64])
    assert_same_bits(ops.logits(x, weight, **lora), expected)
    assert_same_bits(ops.wide_logits(x, weight.float(), **lora), expected)  # its two lesser terms are zero


def test_each_expert_has_its_own_part_of_an_adapter(device, arithmetic):
    row_borders = [0, 20, 20, 35]  # the second expert has no rows, and the last two rows have no expert
    bounds = torch.tensor(row_borders, dtype=torch.int32, device=device)
    cuts = [0, 32, 64]
    x = normal(ROWS, 48, device=device)
    weight = normal(3 * 64, 48, device=device, scale=0.1)
    a, b, scales, slots = adapters(48, cuts, device, experts=3)
    slots[35:] = 1 << 20
    lora = lora_keywords(x, a, b, scales, slots, cuts, [0, 48], bounds)
    product = ops.grouped_linear(x, bounds, weight, scales=None, dtype=x.dtype, **lora)
    for expert in (0, 2):
        rows = slice(*row_borders[expert : expert + 2])
        parts = [tensor.chunk(3, dim=1)[expert] for tensor in (a, b, scales)]
        expected = reference_leaf(x[rows], weight.chunk(3)[expert], *parts, slots[rows], cuts, arithmetic)
        assert_same_bits(product[rows], expected.bfloat16())
    assert_same_bits(chained.grouped_swiglu(x, bounds, weight, **lora)[:35], ops.swiglu(product)[:35])


@pytest.mark.parametrize("scheme", SCHEMES)
def test_in_fp8_the_adapters_chain_is_added_after_the_scales(device, arithmetic, scheme):
    x = normal(ROWS, 256, device=device)
    values, weight_scales = quantize_weight(normal(128, 256, device=device, scale=0.1), scheme)
    if scheme != "fp8-block":
        weight_scales = weight_scales.expand(128, 1)[:, 0].contiguous()
    static_scale = torch.full((1,), 0.01, device=device) if scheme == "fp8-tensor" else None
    packed = ops.quantize(x, scheme, [0, 256], static_scale)
    a, b, scales, slots = adapters(256, [0, 128], device)
    base = ops.scaled_linear(packed, values, None, [0, 256], weight_scales, torch.float32)
    term = reference_leaf(x, x.new_zeros((128, 256)), a, b, scales, slots, [0, 128], arithmetic)
    lora = lora_keywords(x, a, b, scales, slots, [0, 128], [0, 256])
    product = ops.scaled_linear(packed, values, None, [0, 256], weight_scales, x.dtype, **lora)
    assert_same_bits(product, (base + term).bfloat16())


@pytest.mark.parametrize(
    ("borders", "cuts", "leaves"),
    [([0, 40], [0, 64, 128], {"output_cuts": list(range(0, 129, 8)), "output_leaves": 8}), (EIGHT_LEAVES, [0, 40], {})],
    ids=["column-parallel", "row-parallel"],
)
def test_the_gradients_are_those_of_plain_lora(device, borders, cuts, leaves):
    a, b, scales, _ = (tensor[:1].float() for tensor in adapters(borders[-1], cuts, device))
    x = normal(ROWS, borders[-1], device=device).float()
    weight = normal(cuts[-1], borders[-1], device=device, scale=0.1).float()
    grad = normal(ROWS, cuts[-1], device=device).float()
    trained = [tensor.requires_grad_() for tensor in (x, a, b)]

    lora = lora_keywords(x, a, b, scales, None, cuts, borders)
    product = ops.linear(x, weight, None, borders, **lora, **leaves, lora_a=a, lora_scales=scales)
    parts = zip(scales[0], a[0].split(RANK), b[0].tensor_split(cuts[1:-1]), strict=True)
    merged = weight.double() + torch.cat([scale * part_b.double() @ part_a.double() for scale, part_a, part_b in parts])
    expected = torch.autograd.grad(x.double() @ merged.T, trained, grad.double())
    torch.testing.assert_close(torch.autograd.grad(product, trained, grad), expected, rtol=1e-4, atol=1e-4)


def test_rows_that_choose_among_adapters_refuse_a_gradient():
    x = normal(ROWS, 32, device="cpu").requires_grad_()
    a, b, scales, slots = adapters(32, [0, 32], "cpu")
    lora = lora_keywords(x, a, b, scales, slots, [0, 32], [0, 32])
    product = ops.linear(x, normal(32, 32, device="cpu"), None, [0, 32], **lora, lora_a=a, lora_scales=scales)
    with pytest.raises(NotImplementedError, match="choose among adapters"):
        product.sum().backward()


@pytest.mark.parametrize("is_trained", [False, True])
def test_a_matmul_saves_its_input_only_for_a_trained_weight(is_trained):
    x = normal(ROWS, 32, device="cpu").requires_grad_()
    weight = normal(32, 32, device="cpu").requires_grad_(is_trained)
    saved = ops.linear(x, weight, None, [0, 32]).grad_fn.saved_tensors
    assert any(tensor is x for tensor in saved) == is_trained
