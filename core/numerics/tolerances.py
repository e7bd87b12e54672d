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
    """Return the largest relative error of one rounding to `dtype`."""
    return float(finfo(dtype).eps) / 2


def op_bound(dtype: str, length: int, roundings: int = 1) -> float:
    """Return the relative error allowed in a sum of `length` terms in fp32, with this many roundings to `dtype`."""
    return TAIL * (unit_roundoff(dtype) * math.sqrt(roundings) + unit_roundoff("float32") * math.sqrt(length))


def _require_shape(actual: np.ndarray, expected: np.ndarray) -> None:
    if actual.shape != expected.shape:
        raise ValueError(f"got shape {list(actual.shape)}, expected {list(expected.shape)}")


def _rms(x: np.ndarray) -> np.ndarray:
    return np.sqrt(np.mean(np.square(x), axis=-1))


def relative_errors(x: np.ndarray, truth: np.ndarray) -> np.ndarray:
    """Return for each row the RMS of its errors, divided by the RMS of its true values. A vector is one row."""
    _require_shape(x, truth)
    with np.errstate(invalid="ignore", over="ignore"):
        return np.atleast_1d(_rms(x.astype(np.float64) - truth) / np.maximum(_rms(truth), np.finfo(float).tiny))


def compare_errors(
    actual: np.ndarray, reference: np.ndarray, truth: np.ndarray, ratio: float = TYPICAL_RATIO
) -> Difference:
    """Compare the error of `actual` with that of `reference`, both measured against the float64 `truth`.

    The result counts the elements of the rows whose error is too large. The ratio of two errors scatters more when it
    is taken over fewer rows or numbers, so the allowed `ratio` is widened for small inputs.
    """
    errors = np.maximum(relative_errors(actual, truth), FP32_NOISE)
    reference_errors = np.maximum(relative_errors(reference, truth), FP32_NOISE)
    widening = 1 + 0.5 / math.sqrt(len(errors)) if truth.ndim > 1 else 1.5 + 6 / math.sqrt(truth.size)
    allowed_ratio = ratio * widening

    # These two conditions are negated so that a NaN fails them.
    reference_mean = _geometric_mean(reference_errors)
    if not reference_mean * allowed_ratio < 1:
        message = f"the reference itself errs by {reference_mean:.2g} against float64, so that zeros would pass"
        return Difference(truth.size, truth.size, message)
    mean = _geometric_mean(errors)
    if not mean <= allowed_ratio * reference_mean:
        message = (
            f"the error against float64 is {mean:.2g}, "
            f"more than {allowed_ratio:.2f} times the reference's {reference_mean:.2g}"
        )
        return Difference(truth.size, truth.size, message)

    row_limits = max(WORST_RATIO, allowed_ratio) * np.maximum(reference_errors, reference_mean)
    row_limits = np.minimum(row_limits, (1 + reference_errors) / 2)  # a row of zeros has an error of 1
    bad_rows = np.flatnonzero(errors > row_limits)
    if not bad_rows.size:
        return Difference(truth.size, 0, "")
    row = bad_rows[0]
    message = (
        f"row {row} errs by {errors[row]:.2g} against float64, and in the reference by {reference_errors[row]:.2g}"
    )
    return Difference(truth.size, bad_rows.size * truth.shape[-1], message)


def _geometric_mean(x: np.ndarray) -> float:
    return float(np.exp(np.log(x).mean()))


def compare_within(actual: np.ndarray, expected: np.ndarray, bound: float) -> Difference:
    """Count the elements that are off by more than `bound` times their size, or their row's RMS if that is larger."""
    _require_shape(actual, expected)
    if bound >= 1:
        raise ValueError(f"zeros would meet a bound of {bound:.2f}")
    a, b = actual.astype(np.float64), expected.astype(np.float64)
    rms = np.sqrt(np.sum(b * b, axis=-1, keepdims=True) / max(b.shape[-1], 1))
    return describe(~(np.abs(a - b) <= bound * np.maximum(np.abs(b), rms)), actual, expected)
