"""A factor of attention's queries that grows with their position."""

from dataclasses import dataclass

import numpy as np

from samesum.core.errors import require_positive, require_positive_number
from samesum.core.numerics.rope import portable_ln


@dataclass(frozen=True)
class QueryScale:
    """The factor 1 + beta * ln(1 + position // period), which multiplies a query after RoPE."""

    beta: float
    period: int

    def __post_init__(self) -> None:
        object.__setattr__(self, "beta", require_positive_number("the query scale's beta", self.beta))
        object.__setattr__(self, "period", require_positive("the query scale's period", self.period))

    def at(self, positions: np.ndarray) -> np.ndarray:
        """Return the factors at these positions. Each is computed in float64, and rounded once to float32."""
        periods, places = np.unique(positions // self.period, return_inverse=True)
        factors = [1 + self.beta * portable_ln(1 + whole_periods) for whole_periods in periods.tolist()]
        return np.array(factors, np.float32)[places]
