"""RoPE's cosines and sines, built from basic IEEE operations so that no libm can change them."""

import math
from decimal import Context, Decimal
from functools import lru_cache

import numpy as np

from samesum.core.model.config import ModelConfig

# pi/2 in two parts. The first has 33 bits, so its product with a count of quarter turns below 2^20 is exact.
_HALF_PI = (1.5707963267341256, 6.077100506506192e-11)
_COS = [(-1) ** k / math.factorial(2 * k) for k in range(8, -1, -1)]
_SIN = [(-1) ** k / math.factorial(2 * k + 1) for k in range(8, -1, -1)]


def frequencies(config: ModelConfig) -> np.ndarray:
    """float32 [d/2], with the fp32 steps that transformers takes."""
    exponents = np.arange(0, config.head_size, 2, dtype=np.float32) / np.float32(config.head_size)
    powers = [Context(prec=30).power(Decimal(config.rope_theta), Decimal(float(e))) for e in exponents]
    plain = np.float32(1) / np.array([float(power) for power in powers], np.float32)
    if (scaling := config.rope_scaling) is None:
        return plain
    turns = scaling.original_context / (np.float32(2 * math.pi) / plain)
    blend = (turns - scaling.low_freq_factor) / (scaling.high_freq_factor - scaling.low_freq_factor)
    blend = np.clip(blend, 0, 1)
    return (1 - blend) * plain / scaling.factor + blend * plain


@lru_cache(maxsize=4)
def rope_tables(config: ModelConfig, positions: int) -> tuple[np.ndarray, np.ndarray]:
    """The cosines and the sines, each float32 [positions, d/2]."""
    angles = np.outer(np.arange(positions, dtype=np.float32), frequencies(config)).astype(np.float64)
    quarters = np.rint(angles / sum(_HALF_PI))
    rest = angles - quarters * _HALF_PI[0] - quarters * _HALF_PI[1]
    cos, sin = np.polyval(_COS, rest * rest), rest * np.polyval(_SIN, rest * rest)
    quadrant = quarters.astype(np.int64) % 4
    return (
        np.choose(quadrant, [cos, -sin, -cos, sin]).astype(np.float32),
        np.choose(quadrant, [sin, cos, -sin, -cos]).astype(np.float32),
    )
