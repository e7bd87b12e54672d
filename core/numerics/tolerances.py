"""Comparisons for the results whose bits are not predicted. None of them lets zeros pass.

An op's bound follows from a dtype and a length. No such bound is of use after many layers, so a model's error against
float64 is held to the reference's own error on the same inputs.
"""

import math

import numpy as np

from samesum.core.numerics.compare import Difference, describe
from samesum.core.numerics.formats import finfo

# Independent errors grow with the root of their number. This covers the worst of millions of elements.
TAIL = 6
# How many times the reference's error a run may have: in the geometric mean over its rows, and in any one row.
TYPICAL_RATIO, WORST_RATIO = 1.25, 4.0
# An error of this share of a row's RMS is allowed anyway: `exact` sums in float64, where a library sums in fp32.
FP32_NOISE = 2.0**-17


def unit_roundoff(dtype: str) -> float:
    return float(finfo(dtype).eps) / 2


def op_bound(dtype: str, length: int, roundings: int = 1) -> float:
    """For sums of `length` terms that are accumulated in fp32 and go through this many roundings to `dtype`."""
    return TAIL * (unit_roundoff(dtype) * math.sqrt(roundings) + unit_roundoff("float32") * math.sqrt(length))


def _require_shape(actual: np.ndarray, expected: np.ndarray) -> None:
    if actual.shape != expected.shape:
        raise ValueError(f"got shape {list(actual.shape)}, expected {list(expected.shape)}")


def _rms(x: np.ndarray) -> np.ndarray:
    return np.sqrt(np.mean(np.square(x), axis=-1))


def relative_errors(x: np.ndarray, truth: np.ndarray) -> np.ndarray:
    """For each row, the RMS of its errors over that of its values. A vector is one row."""
    _require_shape(x, truth)
    with np.errstate(invalid="ignore", over="ignore"):
        return np.atleast_1d(_rms(x.astype(np.float64) - truth) / np.maximum(_rms(truth), np.finfo(float).tiny))


def compare_errors(
    actual: np.ndarray, reference: np.ndarray, truth: np.ndarray, ratio: float = TYPICAL_RATIO
) -> Difference:
    """Counts the elements of the rows that err too much against the float64 `truth`, beside the reference's error.

    The ratio of two errors scatters more, the fewer rows or numbers it is taken over, and `ratio` widens by that.
    """
    own, theirs = (np.maximum(relative_errors(x, truth), FP32_NOISE) for x in (actual, reference))
    allowed = ratio * (1 + 0.5 / math.sqrt(len(own)) if truth.ndim > 1 else 1.5 + 6 / math.sqrt(truth.size))
    if not (usual := _geometric_mean(theirs)) * allowed < 1:
        first = f"the reference itself errs by {usual:.2g} against float64, so that zeros would pass"
        return Difference(truth.size, truth.size, first)
    if not (typical := _geometric_mean(own)) <= allowed * usual:
        first = f"the error against float64 is {typical:.2g}, more than {allowed:.2f} times the reference's {usual:.2g}"
        return Difference(truth.size, truth.size, first)
    limits = np.minimum(max(WORST_RATIO, allowed) * np.maximum(theirs, usual), (1 + theirs) / 2)
    if not (rows := np.flatnonzero(own > limits)).size:
        return Difference(truth.size, 0, "")
    first = f"row {rows[0]} errs by {own[rows[0]]:.2g} against float64, and in the reference by {theirs[rows[0]]:.2g}"
    return Difference(truth.size, rows.size * truth.shape[-1], first)


def _geometric_mean(x: np.ndarray) -> float:
    return float(np.exp(np.log(x).mean()))


def compare_within(actual: np.ndarray, expected: np.ndarray, bound: float) -> Difference:
    """Counts elements that are off by more than `bound` times their size, or their row's RMS if that is larger."""
    _require_shape(actual, expected)
    if bound >= 1:
        raise ValueError(f"zeros would meet a bound of {bound:.2f}")
    a, b = actual.astype(np.float64), expected.astype(np.float64)
    rms = np.sqrt(np.sum(b * b, axis=-1, keepdims=True) / max(b.shape[-1], 1))
    return describe(~(np.abs(a - b) <= bound * np.maximum(np.abs(b), rms)), actual, expected)
