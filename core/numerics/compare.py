"""Bit comparison. All NaNs are equal, and the sign of a zero counts."""

from dataclasses import dataclass

import numpy as np

from samesum.core.numerics.formats import as_bits


@dataclass(frozen=True)
class Difference:
    """The result of a comparison: how many elements were compared, and how many of them differ."""

    compared: int
    differing: int
    first: str  # the first place that differs with both values, or ""

    def __str__(self) -> str:
        return f"{self.differing} of {self.compared} elements differ" + (f"; {self.first}" if self.first else "")


def ulps(a: np.ndarray, b: np.ndarray) -> int:
    """Return the distance of two floats in units in the last place. -0 and +0 are one step apart."""
    sign_bit = 1 << (8 * a.dtype.itemsize - 1)

    def ordinal(value: np.ndarray) -> int:
        bits = int(as_bits(value))
        return sign_bit - 1 - bits if bits & sign_bit else bits

    return abs(ordinal(a) - ordinal(b))


def describe(differs: np.ndarray, actual: np.ndarray, expected: np.ndarray) -> Difference:
    """Summarise a comparison, given the mask of the elements that differ."""
    if not differs.any():
        return Difference(differs.size, 0, "")
    place = tuple(map(int, np.unravel_index(differs.argmax(), differs.shape)))
    a, b = np.asarray(actual[place]), np.asarray(expected[place])
    distance = f" ({ulps(a, b)} ULPs)" if a.dtype == b.dtype and a.dtype.kind not in "iub" else ""
    first = f"the first is at {list(place)}: {a.item()!r}, expected {b.item()!r}{distance}"
    return Difference(differs.size, int(differs.sum()), first)


def differing_bits(a: np.ndarray, b: np.ndarray) -> np.ndarray:
    """Return the mask of the elements whose bits differ. Two NaNs count as equal."""
    with np.errstate(invalid="ignore"):
        return (as_bits(a) != as_bits(b)) & ~((a != a) & (b != b))


def compare_bits(actual: np.ndarray, expected: np.ndarray) -> Difference:
    """Compare two arrays bit for bit. If their dtypes or shapes differ, raise a `ValueError`."""
    if (actual.dtype, actual.shape) != (expected.dtype, expected.shape):
        raise ValueError(f"got {actual.dtype}{list(actual.shape)}, expected {expected.dtype}{list(expected.shape)}")
    return describe(differing_bits(actual, expected), actual, expected)
