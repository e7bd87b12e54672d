"""RoPE's cosines and sines, built from basic IEEE operations so that no libm can change them."""

import math
from dataclasses import dataclass
from decimal import Context, Decimal
from functools import lru_cache
from typing import get_args

import numpy as np

from samesum.core.errors import InputError, require_positive_number

# pi/2 in two parts. The first has 33 bits, so its product with a count of quarter turns below 2^20 is exact.
_HALF_PI = (1.5707963267341256, 6.077100506506192e-11)
MAX_POSITION = 1 << 24  # fp32 holds every position below it
_COS = [(-1) ** k / math.factorial(2 * k) for k in range(8, -1, -1)]
_SIN = [(-1) ** k / math.factorial(2 * k + 1) for k in range(8, -1, -1)]
_DIGITS = Context(prec=30)


def _ln(x: float) -> float:
    return float(_DIGITS.ln(Decimal(x)))


class _Numbers:
    def __post_init__(self) -> None:
        for name, value in vars(self).items():
            if name != "truncate":
                object.__setattr__(self, name, require_positive_number(name, value))


@dataclass(frozen=True)
class LinearScaling(_Numbers):
    factor: float


@dataclass(frozen=True)
class Llama3Scaling(_Numbers):
    factor: float
    low_freq_factor: float
    high_freq_factor: float
    original_context: float

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.high_freq_factor <= self.low_freq_factor:
            raise InputError("high_freq_factor must be above low_freq_factor")


@dataclass(frozen=True)
class YarnScaling(_Numbers):
    """Pairs that turn less than `beta_slow` times in the original context are slowed, and none above `beta_fast`."""

    factor: float
    original_context: float
    attention_factor: float  # multiplies the cosines and sines; usually `yarn_magnitude(factor)`
    beta_fast: float = 32.0
    beta_slow: float = 1.0
    truncate: bool = True  # whether the ramp between them starts and ends at whole pairs


Scaling = LinearScaling | Llama3Scaling | YarnScaling
SCALINGS = {kind.__name__: kind for kind in get_args(Scaling)}


def yarn_magnitude(factor: float, weight: float = 1.0) -> float:
    return 0.1 * weight * _ln(max(factor, 1.0)) + 1


def require_scaling(scaling: object) -> None:
    if not (scaling is None or isinstance(scaling, Scaling)):
        raise InputError(f"the scaling is a {type(scaling).__name__}; give a samesum.families.{' or '.join(SCALINGS)}")


@dataclass(frozen=True)
class Rope:
    """It turns the pairs (i, i + d/2) of a head."""

    theta: float = 10000.0
    scaling: Scaling | None = None

    def __post_init__(self) -> None:
        object.__setattr__(self, "theta", require_positive_number("rope_theta", self.theta))
        require_scaling(self.scaling)
        if isinstance(self.scaling, YarnScaling) and self.theta == 1:
            raise InputError("rope_theta is 1, for which YaRN has no ramp")

    @property
    def magnitude(self) -> float:
        return self.scaling.attention_factor if isinstance(self.scaling, YarnScaling) else 1.0


def _slowed_share(scaling: YarnScaling, theta: float, head_size: int) -> np.ndarray:
    low, high = (
        head_size * _ln(scaling.original_context / (turns * 2 * math.pi)) / (2 * _ln(theta))
        for turns in (scaling.beta_fast, scaling.beta_slow)
    )
    if scaling.truncate:
        low, high = math.floor(low), math.ceil(high)
    low, high = max(low, 0), min(high, head_size - 1)
    return np.clip((np.arange(head_size // 2, dtype=np.float32) - low) / (high - low or 0.001), 0, 1)


def frequencies(rope: Rope, head_size: int) -> np.ndarray:
    """float32 [d/2], with the fp32 steps that transformers takes."""
    exponents = np.arange(0, head_size, 2, dtype=np.float32) / np.float32(head_size)
    powers = [_DIGITS.power(Decimal(rope.theta), Decimal(float(e))) for e in exponents]
    plain = np.float32(1) / np.array([float(power) for power in powers], np.float32)
    if (scaling := rope.scaling) is None:
        return plain
    if isinstance(scaling, LinearScaling):
        return plain / scaling.factor
    if isinstance(scaling, YarnScaling):
        slowed = _slowed_share(scaling, rope.theta, head_size)
        return plain / scaling.factor * slowed + plain * (1 - slowed)
    turns = scaling.original_context / (np.float32(2 * math.pi) / plain)
    blend = (turns - scaling.low_freq_factor) / (scaling.high_freq_factor - scaling.low_freq_factor)
    blend = np.clip(blend, 0, 1)
    return (1 - blend) * plain / scaling.factor + blend * plain


@lru_cache(maxsize=4)
def rope_tables(rope: Rope, head_size: int, positions: int) -> tuple[np.ndarray, np.ndarray]:
    """`rope_at` the first positions."""
    return rope_at(rope, head_size, np.arange(positions))


def rope_at(rope: Rope, head_size: int, positions: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The cosines and the sines, each float32 [positions, d/2]."""
    if (outside := positions[(positions < 0) | (positions >= MAX_POSITION)]).size:
        raise InputError(f"position {outside[0]} is out of range; use 0 to {MAX_POSITION - 1}")
    angles = np.outer(positions.astype(np.float32), frequencies(rope, head_size)).astype(np.float64)
    quarters = np.rint(angles / sum(_HALF_PI))
    rest = angles - quarters * _HALF_PI[0] - quarters * _HALF_PI[1]
    cos, sin = np.polyval(_COS, rest * rest), rest * np.polyval(_SIN, rest * rest)
    cos, sin = cos * rope.magnitude, sin * rope.magnitude
    quadrant = quarters.astype(np.int64) % 4
    return (
        np.choose(quadrant, [cos, -sin, -cos, sin]).astype(np.float32),
        np.choose(quadrant, [sin, cos, -sin, -cos]).astype(np.float32),
    )
