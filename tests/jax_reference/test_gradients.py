"""Gradients against those of the same formulas in float64, and the order of their sums."""

from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import torch
from torch.nn import functional as plain

from samesum import jax_reference as reference
from samesum.core.numerics.compare import compare_bits
from samesum.core.numerics.rope import Rope, rope_at
from samesum.testing import assert_same_bits
from tests.values import gaussian

EXACT = {"arithmetic": "exact"}
LENGTHS, TARGETS = [70, 3], [4, 0, 39]


def norm(x, weight):
    return plain.rms_norm(x, x.shape[-1:], weight, 1e-5)


def swiglu(x):
    return plain.silu(x.chunk(2, -1)[0]) * x.chunk(2, -1)[1]


def rope(x):
    (cos, sin), (low, high) = (torch.tensor(t)[:, None] for t in rope_at(Rope(), 8, np.array(TARGETS))), x.chunk(2, -1)
    return torch.cat([low * cos - high * sin, high * cos + low * sin], -1)


def attention(*qkv):
    attend = partial(plain.scaled_dot_product_attention, is_causal=True, enable_gqa=True)
    parts = zip(*(x.transpose(0, 1).split(LENGTHS, 1) for x in qkv), strict=True)
    return torch.cat([attend(*sequence) for sequence in parts], 1).transpose(0, 1)


def scattered(x):
    """5 rows on 3 ranks."""
    return plain.pad(x, (0, 0, 0, 1)).unflatten(0, (3, 2))


def block(x, weight, gate_up, down):
    return x + (swiglu(norm(x, weight).flatten(0, 1) @ gate_up) @ down).sum(0).view(x.shape)


# Ours, the formula, and the inputs' shapes.
CASES = {
    "matmul": (
        lambda a, b, c: reference.matmul(a, b, acc=c.astype("f"), **EXACT),
        lambda a, b, c: a @ b + c,
        [(3, 5), (5, 4), (3, 4)],
    ),
    "linear": (
        lambda x, w, b: reference.linear(x, w, bias=b, output_leaves=2, **EXACT),
        plain.linear,
        [(2, 70, 5), (4, 5), (4,)],
    ),
    "norm": (reference.norm, norm, [(3, 9), (9,)]),
    "add_norm": (reference.add_norm, lambda x, r, w: (norm(x + r, w), x + r), [(3, 9), (3, 9), (9,)]),
    "swiglu": (reference.swiglu, swiglu, [(3, 10)]),
    "rope": (lambda x: reference.rope(x, TARGETS), rope, [(3, 2, 8)]),
    "attention": (
        partial(reference.attention, lengths=LENGTHS, **EXACT),
        attention,
        [(73, 4, 8), (73, 2, 8), (73, 2, 8)],
    ),
    "logprobs": (
        lambda x, w: reference.logprobs(x, w, TARGETS, temperature=2, **EXACT),
        lambda x, w: (x @ w.T / 2).log_softmax(1)[range(3), TARGETS],
        [(3, 8), (40, 8)],
    ),
    "all_reduce": (reference.all_reduce, lambda x: x.sum(0), [(3, 4)]),
    "reduce_scatter": (reference.reduce_scatter, lambda x: scattered(x.sum(0)), [(3, 5, 4)]),
    "all_gather": (partial(reference.all_gather, rows=5), lambda x: x.flatten(0, 1)[:5], [(3, 2, 4)]),
    "all_gather_matmul": (
        partial(reference.all_gather_matmul, rows=5, **EXACT),
        lambda a, b: a.flatten(0, 1)[:5] @ b,
        [(3, 2, 4), (3, 4, 6)],
    ),
    "all_gather_matmul along K": (
        partial(reference.all_gather_matmul, dim=1, **EXACT),
        lambda a, b: torch.cat(list(a), 1) @ b,
        [(3, 2, 4), (3, 12, 6)],
    ),
    "matmul_reduce_scatter": (
        lambda a, b, c: reference.matmul_reduce_scatter(a, b, bias=c, **EXACT),
        lambda a, b, c: scattered((a @ b).sum(0) + c),
        [(3, 5, 4), (3, 4, 6), (6,)],
    ),
    "all_reduce_norm": (
        reference.all_reduce_norm,
        lambda x, r, w: (norm(x.sum(0) + r, w), x.sum(0) + r),
        [(2, 3, 9), (3, 9), (9,)],
    ),
    "sequence_parallel_block": (
        partial(reference.sequence_parallel_block, **EXACT),
        block,
        [(2, 2, 8), (8,), (2, 8, 6), (2, 3, 8)],
    ),
}


@pytest.mark.parametrize(("name", "dtype"), [*((name, "float32") for name in CASES), ("attention", "bfloat16")])
def test_against_float64(name, dtype):
    ours, formula, shapes = CASES[name]
    inputs = [gaussian(shape, dtype, seed) for seed, shape in enumerate(shapes)]
    wide = [torch.tensor(x.astype("f8"), requires_grad=True) for x in inputs]
    results = jax.tree.leaves(formula(*wide))
    grads = [gaussian(tuple(x.shape), dtype, 9 + seed) for seed, x in enumerate(results)]
    expected = torch.autograd.grad(results, wide, [torch.tensor(x.astype("f8")) for x in grads])
    computed = jax.jit(lambda *x: jax.vjp(lambda *y: jax.tree.leaves(ours(*y)), *x)[1](grads))(*inputs)
    for actual, true in zip(computed, expected, strict=True):
        assert actual.dtype == dtype
        assert (
            np.linalg.norm(np.asarray(actual, "f8") - true.numpy())
            < (2e-6 if dtype == "float32" else 0.01) * true.norm()
        )


def test_the_sums_of_a_matmuls_gradients_have_the_stated_order():
    x, weight, grad = (gaussian(shape, "bfloat16", seed) for seed, shape in enumerate([(20, 16), (128, 16), (20, 128)]))
    grad_x, grad_weight = jax.vjp(partial(reference.linear, output_leaves=4), x, weight)[1](jnp.asarray(grad))
    assert_same_bits(grad_weight, reference.matmul(grad.T, x).astype("bfloat16"))
    leaves = np.stack(
        [reference.linear(*parts) for parts in zip(np.hsplit(grad, 4), np.hsplit(weight.T, 4), strict=True)]
    )
    assert_same_bits(grad_x, reference.all_reduce(leaves, order="pairwise-narrow"))
    assert compare_bits(np.asarray(grad_x), np.asarray(reference.all_reduce(leaves))).differing


def test_other_derivatives_are_refused():
    x = jnp.ones((2, 4))
    with pytest.raises(NotImplementedError, match="swiglu has first derivatives only"):
        jax.eval_shape(jax.grad(lambda x: jax.grad(lambda y: reference.swiglu(y).sum())(x).sum()), x)
    with pytest.raises(TypeError, match="forward-mode"):
        jax.jvp(reference.swiglu, (x,), (x,))
