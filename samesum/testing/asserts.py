"""Assertions on arrays of any of the three libraries."""

import sys
from typing import Any

import numpy as np

from samesum.core.numerics.compare import compare_bits


def as_numpy(x: Any) -> np.ndarray:
    if "torch" in sys.modules and isinstance(x, sys.modules["torch"].Tensor):
        from samesum.torch_backend.arrays import to_numpy

        return to_numpy(x)
    return np.asarray(x)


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
