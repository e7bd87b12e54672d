"""Inputs that the tests share, and how they reach the ranks."""

import numpy as np

from samesum.core.numerics.formats import finfo
from samesum.testing import assert_same_bits
from samesum.torch_backend.arrays import to_torch

# One value a rank, exact in bf16. A shows the accumulator's width, and B the order in fp32.
A = (256, 1, 1, 1)
B = (2**24, 1, 1, -(2**24))


def gaussian(shape, dtype, seed=0, scale=1.0):
    return (scale * np.random.default_rng(seed).standard_normal(shape)).astype(np.float32).astype(dtype)


def telling_terms(shape, dtype, seed=0):
    """[ranks, ...]. In each element two ranks hold large values that cancel, so the order shows even in fp32."""
    generator = np.random.default_rng(seed)
    terms = generator.standard_normal(shape) * 2.0**-8
    if shape[0] > 1:
        pair = generator.random(shape).argsort(axis=0)
        large = generator.choice([0, 2.0**14], shape[1:])
        terms = np.where((pair < 2) & (large > 0), large * (1 - 2 * pair), terms)
    return terms.astype(np.float32).astype(dtype)


def special_values(dtype):
    info = finfo(dtype)
    magnitudes = [0, info.smallest_subnormal, 3 * info.smallest_subnormal, info.smallest_normal, 1, info.max, np.inf]
    return np.array([sign * float(x) for x in magnitudes for sign in (1, -1)] + [np.nan]).astype(dtype)


def probe(values, shape, dtype="bfloat16"):
    """[ranks, *shape], with each rank's value everywhere."""
    return np.multiply.outer(values, np.ones(shape)).astype(dtype)


def own(terms, group):
    return to_torch(terms[group.rank], group.device)


def assert_on_every_rank(by_rank, expected):
    for rank, results in enumerate(by_rank):
        for index, (actual, wanted) in enumerate(zip(results, expected, strict=True)):
            assert_same_bits(actual, wanted, what=f"rank {rank}, case {index}")


def wide(x):
    """Return the array in float64, in which the reference's ops take their inputs."""
    return x.astype(np.float64)


def check(actual, expected, dtype):
    """Assert that a result has the bits of the reference's, once that is in `dtype`."""
    assert_same_bits(actual, np.asarray(expected).astype(dtype))


def on(device, *arrays):
    """Return the arrays as tensors on the device. None stays None."""
    return [None if x is None else to_torch(x, device) for x in arrays]
