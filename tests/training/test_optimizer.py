"""The optimiser's ops, against NumPy's IEEE arithmetic and Python's exact one."""

from fractions import Fraction

import numpy as np
import pytest
import torch

from samesum.core.training.recipe import Progress, Recipe, Update
from samesum.jax_reference.ieee import float64_on_cpu
from samesum.jax_reference.model import learner
from samesum.testing import assert_same_bits
from samesum.torch_backend.ops.optimizer.adamw import adamw
from samesum.torch_backend.ops.optimizer.sum_squares import sum_squares, total_of


def spread(count, seed, least=-80, most=60):
    """Their squares reach from below the subnormals to nearly the largest float32."""
    random = np.random.default_rng(seed)
    return np.ldexp(random.normal(size=count), random.integers(least, most, count)).astype("f4") * (
        random.random(count) > 0.1
    )


@pytest.mark.parametrize(
    "x", [spread(40_001, 0), spread(5000, 1, -76, -62), np.full(70_000, 1.9999999, "f4"), spread(0, 0)]
)
def test_the_sum_of_squares_is_exact(x, device):
    assert (
        total_of(sum_squares(torch.tensor(x, device=device)).tolist()) == sum(map(Fraction, (x * x).tolist())) * 2**149
    )


@pytest.mark.parametrize("value", [np.inf, -np.nan, 2e19])
def test_a_square_that_is_not_finite_leaves_no_sum(value, device):
    assert total_of(sum_squares(torch.tensor([1.0, value, 0.0], device=device)).tolist()) is None


def test_adamw_rounds_each_operation_and_keeps_subnormals(device):
    recipe = Recipe(lr=0.01, weight_decay=0.1, eps=1e-30)
    update = Update.of(recipe, Progress().after_step(recipe), grad_norm=3.0)
    grad, master, m, v = (
        spread(5001, 0, most=4),
        spread(5001, 1, -9, 0),
        spread(5001, 2, -140, 0),
        abs(spread(5001, 3, -150, -90)),
    )
    clip, beta1, share1, beta2, share2, correction, eps, rate, decay = np.array(update, "f4")
    first, second = m * beta1 + grad * clip * share1, v * beta2 + np.square(grad * clip) * share2
    expected = (master * decay - rate * (first / (np.sqrt(second) * correction + eps)), first, second)
    assert ((second > 0) & (second < np.finfo("f4").smallest_normal)).sum() > 100

    tensors = [torch.tensor(x, device=device) for x in (grad, master, m, v)]
    adamw(*tensors, out := torch.empty(5001, dtype=torch.bfloat16, device=device), update)
    with float64_on_cpu():
        in_jax = learner._adamw(update, grad, np.full_like(grad, decay), master, m, v)
    for ours, theirs, wanted in zip(tensors[1:], in_jax, expected, strict=True):
        assert_same_bits(ours, wanted)
        assert_same_bits(theirs, wanted)
    assert_same_bits(out, tensors[1].bfloat16())
