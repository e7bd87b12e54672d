"""Assertions that accept torch, JAX and NumPy arrays."""

from typing import Any

from samesum.core.arrays import as_numpy
from samesum.core.numerics.compare import compare_bits


def assert_same_bits(actual: Any, expected: Any, *, what: str = "") -> None:
    """Assert that two arrays have the same bits. All NaNs count as equal, and 0.0 differs from -0.0.

    Args:
        actual: A torch, JAX or NumPy array.
        expected: An array of the same dtype and shape, from any of the three libraries.
        what: A label that starts the failure's message.

    Raises:
        AssertionError: The dtypes, the shapes or any element's bits differ.
    """
    __tracebackhide__ = True
    prefix = f"{what}: " if what else ""
    arrays = as_numpy(actual), as_numpy(expected)
    try:
        difference = compare_bits(*arrays)
    except ValueError as error:
        raise AssertionError(f"{prefix}{error}") from None
    if difference.differing:
        raise AssertionError(f"{prefix}{difference}")
