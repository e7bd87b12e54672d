"""Assertions on arrays of any of the three libraries."""

from typing import Any

from samesum.core.arrays import as_numpy
from samesum.core.numerics.compare import compare_bits


def assert_same_bits(actual: Any, expected: Any, *, what: str = "") -> None:
    """For torch, JAX and NumPy arrays of one dtype and shape. All NaNs are equal, and the sign of a zero counts."""
    __tracebackhide__ = True
    prefix, arrays = f"{what}: " if what else "", (as_numpy(actual), as_numpy(expected))
    try:
        difference = compare_bits(*arrays)
    except ValueError as error:
        raise AssertionError(f"{prefix}{error}") from None
    if difference.differing:
        raise AssertionError(f"{prefix}{difference}")
