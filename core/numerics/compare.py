"""Bit comparison. All NaNs are equal, and the sign of a zero counts."""

from dataclasses import dataclass

import numpy as np

from samesum.core.numerics.formats import as_bits


@dataclass(frozen=True)
class Difference:
    compared: int
    differing: int
    first: str  # the first place that differs with both values, or ""

    def __str__(self) -> str:
        return f"{self.differing} of {self.compared} elements differ" + (f"; {self.first}" if self.first else "")


def ulps(a: np.ndarray, b: np.ndarray) -> int:
    """The steps from one float to another, with -0 and +0 one step apart."""
    sign = 1 << (8 * a.dtype.itemsize - 1)
    x, y = (sign - 1 - bits if bits & sign else bits for bits in (int(as_bits(a)), int(as_bits(b))))
    return abs(x - y)


def describe(differs: np.ndarray, actual: np.ndarray, expected: np.ndarray) -> Difference:
    if not differs.any():
        return Difference(differs.size, 0, "")
    place = tuple(map(int, np.unravel_index(differs.argmax(), differs.shape)))
    a, b = np.asarray(actual[place]), np.asarray(expected[place])
    distance = f" ({ulps(a, b)} ULPs)" if a.dtype == b.dtype and a.dtype.kind not in "iub" else ""
    first = f"the first is at {list(place)}: {a.item()!r}, expected {b.item()!r}{distance}"
    return Difference(differs.size, int(differs.sum()), first)


def differing_bits(a: np.ndarray, b: np.ndarray) -> np.ndarray:
    with np.errstate(invalid="ignore"):
        return (as_bits(a) != as_bits(b)) & ~((a != a) & (b != b))


def compare_bits(actual: np.ndarray, expected: np.ndarray) -> Difference:
    if (actual.dtype, actual.shape) != (expected.dtype, expected.shape):
        raise ValueError(f"got {actual.dtype}{list(actual.shape)}, expected {expected.dtype}{list(expected.shape)}")
    return describe(differing_bits(actual, expected), actual, expected)
