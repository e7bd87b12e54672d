"""RoPE's cosines and sines, built from basic IEEE operations so that no libm can change them."""

import math
from collections.abc import Sequence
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


def portable_ln(x: float) -> float:
    """Return the natural logarithm, computed in decimal arithmetic so that it is the same on every machine."""
    return float(_DIGITS.ln(Decimal(x)))


class _Numbers:
    """A base for the scalings, which checks that their numeric fields are positive and stores them as floats."""

    def __post_init__(self) -> None:
        for name, value in vars(self).items():
            if name != "truncate":
                object.__setattr__(self, name, require_positive_number(name, value))


@dataclass(frozen=True)
class LinearScaling(_Numbers):
    """A RoPE scaling that divides every frequency by `factor`."""

    factor: float


@dataclass(frozen=True)
class Llama3Scaling(_Numbers):
    """Llama 3's RoPE scaling, which divides only the low frequencies by `factor`.

    A pair that rotates fewer than `low_freq_factor` times within `original_context` is slowed fully, and one that
    rotates more than `high_freq_factor` times not at all. Those in between are blended.
    """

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
    """YaRN's RoPE scaling, which divides only the low frequencies by `factor`.

    A pair that rotates fewer than `beta_slow` times within `original_context` is slowed fully, and one that rotates
    more than `beta_fast` times not at all. A linear ramp over the pairs lies in between.
    """

    factor: float
    original_context: float
    attention_factor: float  # multiplies the cosines and sines; usually `yarn_magnitude(factor)`
    beta_fast: float = 32.0
    beta_slow: float = 1.0
    truncate: bool = True  # whether the ramp between them starts and ends at whole pairs


@dataclass(frozen=True)
class LongRopeScaling:
    """LongRoPE's scaling for one context, which divides each pair's frequency by a factor of its own."""

    attention_factor: float  # multiplies the cosines and sines
    factors: tuple[float, ...]

    def __post_init__(self) -> None:
        if not isinstance(self.factors, list | tuple):
            raise InputError(f"LongRoPE's factors are {self.factors!r:.80}; use a list with a number for each pair")
        factors = tuple(require_positive_number("a factor of LongRoPE", factor) for factor in self.factors)
        object.__setattr__(self, "factors", factors)
        object.__setattr__(self, "attention_factor", require_positive_number("attention_factor", self.attention_factor))


Scaling = LinearScaling | Llama3Scaling | YarnScaling | LongRopeScaling
SCALINGS = {kind.__name__: kind for kind in get_args(Scaling)}


def scaling_numbers(scaling: Scaling) -> list[float]:
    """Return a scaling's fields as one list of numbers, which an op's schema can hold."""
    if isinstance(scaling, LongRopeScaling):
        return [scaling.attention_factor, *scaling.factors]
    return [float(getattr(scaling, name)) for name in scaling.__match_args__]  # torch 2.11 cannot compile `vars`


def scaling_from(class_name: str, numbers: Sequence[float]) -> Scaling:
    """Return the scaling of this class that has these `scaling_numbers`."""
    if class_name == LongRopeScaling.__name__:
        return LongRopeScaling(numbers[0], tuple(numbers[1:]))
    return SCALINGS[class_name](*numbers)


def yarn_magnitude(factor: float, weight: float = 1.0) -> float:
    """Return YaRN's usual factor for the cosines and sines: 0.1 * weight * ln(max(factor, 1)) + 1."""
    return 0.1 * weight * portable_ln(max(factor, 1.0)) + 1


def require_scaling(scaling: object) -> None:
    """Refuse anything but None or one of the RoPE scalings."""
    if not (scaling is None or isinstance(scaling, Scaling)):
        raise InputError(f"the scaling is a {type(scaling).__name__}; give a samesum.families.{' or '.join(SCALINGS)}")


def require_factor_for_each_pair(scaling: Scaling | None, rotary_size: int) -> None:
    """Refuse a LongRoPE whose factors do not fit so many rotary dimensions."""
    if isinstance(scaling, LongRopeScaling) and len(scaling.factors) != rotary_size // 2:
        raise InputError(f"LongRoPE has {len(scaling.factors)} factors; give one for each of {rotary_size // 2} pairs")


@dataclass(frozen=True)
class Rope:
    """A rotary position embedding with base `theta`. It rotates the pairs (i, i + d/2) of a head of size d.

    `Rope(rotates=False)` is for a layer without RoPE. All its angles are zero.
    """

    theta: float = 10000.0
    scaling: Scaling | None = None
    rotates: bool = True

    def __post_init__(self) -> None:
        object.__setattr__(self, "theta", require_positive_number("rope_theta", self.theta))
        require_scaling(self.scaling)
        if self.scaling and not self.rotates:
            raise InputError("a Rope that does not rotate has no scaling; drop one of the two")
        if isinstance(self.scaling, YarnScaling) and self.theta == 1:
            raise InputError("rope_theta is 1, for which YaRN has no ramp")

    @property
    def magnitude(self) -> float:
        """Return the factor of the cosines and sines."""
        return self.scaling.attention_factor if isinstance(self.scaling, YarnScaling | LongRopeScaling) else 1.0


def _slowed_share(scaling: YarnScaling, theta: float, head_size: int) -> np.ndarray:
    """Return for each pair how much of YaRN's slowing applies to it, from 0 to 1."""
    low, high = (
        head_size * portable_ln(scaling.original_context / (turns * 2 * math.pi)) / (2 * portable_ln(theta))
        for turns in (scaling.beta_fast, scaling.beta_slow)
    )
    if scaling.truncate:
        low, high = math.floor(low), math.ceil(high)
    low, high = max(low, 0), min(high, head_size - 1)
    return np.clip((np.arange(head_size // 2, dtype=np.float32) - low) / (high - low or 0.001), 0, 1)


def frequencies(rope: Rope, head_size: int) -> np.ndarray:
    """Return each pair's angle per position as float32 [d/2], computed in the same fp32 steps as in transformers."""
    if not rope.rotates:
        return np.zeros(head_size // 2, np.float32)
    exponents = np.arange(0, head_size, 2, dtype=np.float32) / np.float32(head_size)
    exact_powers = [_DIGITS.power(Decimal(rope.theta), Decimal(float(exponent))) for exponent in exponents]
    powers = np.array([float(power) for power in exact_powers], np.float32)
    unscaled = np.float32(1) / powers
    if (scaling := rope.scaling) is None:
        return unscaled
    if isinstance(scaling, LongRopeScaling):
        require_factor_for_each_pair(scaling, head_size)
        return np.float32(1) / (np.array(scaling.factors, np.float32) * powers)
    if isinstance(scaling, LinearScaling):
        return unscaled / scaling.factor
    if isinstance(scaling, YarnScaling):
        slowed = _slowed_share(scaling, rope.theta, head_size)
        return unscaled / scaling.factor * slowed + unscaled * (1 - slowed)
    turns = scaling.original_context / (np.float32(2 * math.pi) / unscaled)
    blend = (turns - scaling.low_freq_factor) / (scaling.high_freq_factor - scaling.low_freq_factor)
    blend = np.clip(blend, 0, 1)
    return (1 - blend) * unscaled / scaling.factor + blend * unscaled


@lru_cache(maxsize=4)
def rope_tables(rope: Rope, head_size: int, positions: int) -> tuple[np.ndarray, np.ndarray]:
    """Return `rope_at` for the positions from 0 to `positions - 1`."""
    return rope_at(rope, head_size, np.arange(positions))


def rope_at(rope: Rope, head_size: int, positions: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return the cosines and the sines at these positions, each float32 [positions, d/2]."""
    if (outside := positions[(positions < 0) | (positions >= MAX_POSITION)]).size:
        raise InputError(f"position {outside[0]} is out of range; use 0 to {MAX_POSITION - 1}")
    angles = np.outer(positions.astype(np.float32), frequencies(rope, head_size)).astype(np.float64)
    # Whole quarter turns are taken off, so that the Taylor series only need angles within pi/4 of zero.
    quarters = np.rint(angles / sum(_HALF_PI))
    remainder = angles - quarters * _HALF_PI[0] - quarters * _HALF_PI[1]
    cos, sin = np.polyval(_COS, remainder * remainder), remainder * np.polyval(_SIN, remainder * remainder)
    cos, sin = cos * rope.magnitude, sin * rope.magnitude
    quadrant = quarters.astype(np.int64) % 4
    return (
        np.choose(quadrant, [cos, -sin, -cos, sin]).astype(np.float32),
        np.choose(quadrant, [sin, cos, -sin, -cos]).astype(np.float32),
    )
