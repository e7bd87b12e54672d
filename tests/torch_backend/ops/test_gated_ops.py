"""Partial RoPE and the sigmoid gates have the reference's bits, forward and backward."""

import numpy as np
import pytest
import torch

from samesum.core.numerics.rope import Rope, rope_tables
from samesum.jax_reference import ieee
from samesum.jax_reference.model import gates, layers
from samesum.jax_reference.model.gradients import rows
from samesum.testing import assert_same_bits
from samesum.torch_backend import ops
from samesum.torch_backend.arrays import to_torch
from samesum.torch_backend.ops import chained
from samesum.torch_backend.ops.softmax_attention.gates import gates_in
from samesum.torch_backend.ops.softmax_attention.rope_to_cache import rope_backward
from tests.values import check, gaussian, on, wide

slow = pytest.mark.slow
DTYPES = ["bfloat16", pytest.param("float32", marks=slow)]
POSITIONS = np.array([0, 90, 7, 9])
SLOTS = np.array([3, 127, 64, -1])
HEADS = 15  # with 2 KV heads, they take two blocks of the kernel
EPS = 1e-6


@pytest.fixture(autouse=True)
def _reference_context():
    with ieee.float64_on_cpu():
        yield


# The sizes of Qwen3.5 and of Phi-4-mini, whose 48 pairs are no power of two.
@slow
@pytest.mark.parametrize(
    ("size", "rotary_size", "has_norms", "gated"),
    [(256, 64, True, True), (128, 96, False, False)],
)
def test_rope_rotates_only_a_heads_first_columns_and_skips_the_gates(device, size, rotary_size, has_norms, gated):
    dtype = "bfloat16"
    heads = gaussian((4, HEADS + 4, size), dtype)
    q, k, v = np.split(heads, [HEADS, HEADS + 2], axis=1)
    projected_q = np.concatenate([q, gaussian(q.shape, dtype, seed=1)], axis=2) if gated else q
    qkv = np.hstack([part.reshape(4, -1) for part in (projected_q, k, v)])
    norms = gaussian((2, size), dtype, seed=2) if has_norms else (None, None)
    cos, sin = rope_tables(Rope(), rotary_size, 128)

    def rotated(x, norm):
        normed = wide(x) if norm is None else np.asarray(layers.norm(wide(x), norm, EPS))
        rotary = layers.rope(normed[..., :rotary_size], cos[POSITIONS], sin[POSITIONS], dtype)
        return np.concatenate([rotary, normed[..., rotary_size:]], axis=2)

    cache = to_torch(np.full((2, 2, 2, 64, size), 7, dtype), device)
    queries = ops.rope_to_cache(*on(device, qkv, POSITIONS, SLOTS, cos, sin, *norms), EPS, cache, gated=gated)
    check(queries, rotated(q, norms[0]), dtype)
    expected_cache = np.full(cache.shape, 7.0)
    for row, slot in enumerate(SLOTS[:3]):
        expected_cache[slot // 64, :, :, slot % 64] = rotated(k, norms[1])[row], v[row]
    check(cache, expected_cache, dtype)

    grad = gaussian(heads.shape, dtype, seed=3)
    saved = heads.reshape(4, -1) if has_norms else None
    grad_qkv, grad_norms = rope_backward(
        to_torch(grad, device), HEADS, *on(device, saved, *norms), EPS, *on(device, POSITIONS, cos, sin)
    )
    grad_qk = layers.rope(wide(grad[:, :-2]), cos[POSITIONS], -sin[POSITIONS], dtype)
    if has_norms:
        weights = np.repeat(wide(norms), [HEADS, 2], axis=0)
        grad_qk, expected_grad_norms = rows.norm(grad_qk, wide(heads[:, :-2]), weights, EPS, dtype)
        check(grad_norms, expected_grad_norms, "float32")
    check(grad_qkv, np.concatenate([grad_qk, wide(grad[:, -2:])], axis=1).reshape(4, -1), dtype)


def test_a_matmul_joined_with_partial_rope_has_the_bits_of_the_two_ops(device):
    x, weight = on(device, gaussian((4, 64), "bfloat16"), gaussian((4 * 128, 64), "bfloat16", seed=1))
    rope_arguments = on(device, POSITIONS, SLOTS, *rope_tables(Rope(), 64, 128))
    joined_cache, cache = x.new_zeros((2, 2, 2, 1, 64, 128))
    joined = chained.linear_rope(x, weight, None, None, *rope_arguments, joined_cache)
    qkv = ops.linear(x, weight, None, [0, 64])
    assert_same_bits(joined, ops.rope_to_cache(qkv, *rope_arguments, None, None, 0.0, cache))
    assert_same_bits(joined_cache, cache)


@pytest.mark.parametrize("dtype", DTYPES)
def test_the_gate_of_the_heads_is_read_in_place_or_split_off(device, dtype):
    head_count, size = 5, 216  # a tile ends inside a head
    qkv = gaussian((3, 2 * head_count + 2, size), dtype, scale=4)
    qkv[0, 1, :4] = [-200, -87.5, 200, -0.0]  # the first two have subnormal sigmoids
    logits = wide(qkv[:, 1 : 2 * head_count : 2]).reshape(3, -1)
    heads, grad = gaussian((2, 3, head_count * size), dtype, seed=1)
    expected = gates.gate_heads(wide(heads), logits, dtype)
    projected, heads_tensor = (x.requires_grad_() for x in on(device, qkv.reshape(3, -1), heads))
    with torch.no_grad():
        check(ops.gate_heads(heads_tensor, gates_in(projected, head_count, size)), expected, dtype)

    _, split_gates = ops.split_gates(projected, head_count, size)
    gated = ops.gate_heads(heads_tensor, split_gates)
    check(gated, expected, dtype)
    gated.backward(to_torch(grad, device))
    grad_heads, grad_gates = gates.gate_heads_backward(wide(grad), wide(heads), logits, dtype)
    check(heads_tensor.grad, grad_heads, dtype)
    grad_qkv = np.zeros(qkv.shape)
    grad_qkv[:, 1 : 2 * head_count : 2] = grad_gates.reshape(3, head_count, size)
    check(projected.grad, grad_qkv.reshape(3, -1), dtype)


@pytest.mark.parametrize("dtype", DTYPES)
def test_the_gated_sum_of_a_shared_expert(device, dtype):
    routed, shared, grad = gaussian((3, 5, 1100), dtype)
    logits = np.array([[-200], [-87.5], [0.3], [-2.7], [200]], np.float32)
    inputs = [x.requires_grad_() for x in on(device, routed, shared, logits)]
    total = ops.gated_plus(*inputs)
    check(total, gates.gated_plus(wide(routed), wide(shared), wide(logits), dtype), dtype)
    total.backward(to_torch(grad, device))
    grad_shared, grad_logits = gates.gated_plus_backward(wide(grad), wide(shared), wide(logits), dtype)
    check(inputs[0].grad, grad, dtype)
    check(inputs[1].grad, grad_shared, dtype)
    check(inputs[2].grad.to(total.dtype), grad_logits, dtype)


@slow
@pytest.mark.parametrize("tokens", [1, 700])
def test_a_projection_to_one_logit_has_the_bits_of_one_among_many(device, tokens):
    x, weight, grad = on(device, *(gaussian(shape, "bfloat16") for shape in ((tokens, 2048), (16, 2048), (tokens, 1))))

    def first_logit(rows):
        inputs = (x.clone().requires_grad_(), weight[:rows].clone().requires_grad_())
        logit = ops.logits(*inputs)[:, :1]
        grad_x, grad_weight = torch.autograd.grad(logit, inputs, grad.float())
        return logit, grad_x, grad_weight[0]

    for actual, expected in zip(first_logit(1), first_logit(16), strict=True):
        assert_same_bits(actual, expected)
