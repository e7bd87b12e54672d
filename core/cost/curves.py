"""The curve that models the time of any kernel or collective, and how it is fitted to timings."""

import math
import statistics
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from samesum.core.model.kernels import Work

# A link's stages add up. A kernel loads while it computes, so it takes little more than its longest bound.
SUM, ROOFLINE = 1, 3
_OUTLIER = 0.05  # past this error a point pulls no harder
_REACH = math.log(1000)  # a bound that no point meets ends this far from its start


class Curve(NamedTuple):
    """A time as a function of work: a latency, plus the `power`-norm of each amount divided by its rate."""

    latency_us: float
    per_us: Work
    power: int

    def us(self, work: Work) -> float:
        """Return the microseconds that `work` takes."""
        bounds = (work.get(name, 0) / rate for name, rate in self.per_us.items())
        return self.latency_us + sum(bound**self.power for bound in bounds) ** (1 / self.power)


class Point(NamedTuple):
    """One timing, with the size of the problem and its work."""

    size: int
    work: Work
    us: float


def _four_digits(value: float) -> float:
    return float(f"{value:.4g}")


def fit(points: Sequence[Point], power: int) -> Curve:
    """Fit a curve to timings. It works on logarithms, so errors count as ratios and every constant stays positive."""
    from scipy.optimize import least_squares

    names = list(points[0].work)
    times = np.array([point.us for point in points])
    amounts = np.array([[point.work[name] for name in names] for point in points], float)
    start = np.log([times.min() / 2, *(times[:, None] / amounts).min(axis=0)])  # the latency, and times per unit

    def errors(logs: np.ndarray) -> np.ndarray:
        modelled = np.exp(logs[0]) + np.linalg.norm(amounts * np.exp(logs[1:]), power, axis=1)
        return np.log(modelled / times)

    bounds = (start - _REACH, start + _REACH)
    logs = least_squares(errors, start, "3-point", bounds, loss="soft_l1", f_scale=_OUTLIER, ftol=1e-14, gtol=1e-14).x
    rates = {name: _four_digits(math.exp(-log_time)) for name, log_time in zip(names, logs[1:], strict=True)}
    return Curve(_four_digits(math.exp(logs[0])), rates, power)


def error_percent(modelled: float, measured: float) -> float:
    return round(100 * (modelled / measured - 1), 1)


def error_summary(errors: Sequence[float]) -> dict[str, Any]:
    """Summarise signed errors in percent as the fields of a record's row."""
    magnitudes = list(map(abs, errors))
    return {
        "held_out": len(magnitudes),
        "median_error_percent": round(statistics.median(magnitudes), 1),
        "worst_error_percent": max(magnitudes),
        "samples": {"error_percent": list(errors)},
    }


def fit_on_half(points: Sequence[Point], power: int) -> dict[str, Any]:
    """Fit a curve to every other size, and return it as a record's row with its errors at the sizes between.

    It needs at least two sizes.
    """
    fitted_sizes = sorted({point.size for point in points})[::2]
    curve = fit([point for point in points if point.size in fitted_sizes], power)
    errors = [error_percent(curve.us(point.work), point.us) for point in points if point.size not in fitted_sizes]
    return {"latency_us": curve.latency_us, "per_us": curve.per_us} | error_summary(errors)
