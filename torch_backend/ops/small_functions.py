"""The steps of `functions.py` in NumPy, for small tensors on a CPU. They give the same bits.

A decode step makes thousands of such calls, and each costs NumPy a fraction of what it costs PyTorch.
"""

from collections.abc import Callable
from functools import cache

import numpy as np
import torch
from torch import Tensor

from samesum.core.numerics import ex2
from samesum.core.numerics.constants import EXP2_SEXTIC
from samesum.core.numerics.formats import next_power_of_two

MOST_ELEMENTS = 1 << 13


def is_small(x: Tensor) -> bool:
    """Return whether x is a plain fp32 tensor on a CPU, for which NumPy is faster."""
    is_plain = type(x) is Tensor and x.is_cpu and x.dtype == torch.float32 and not x.requires_grad
    return is_plain and x.dim() > 0 and 0 < x.numel() <= MOST_ELEMENTS


def call(function: Callable[..., np.ndarray], *arguments: Tensor | float) -> Tensor:
    """Call one of this module's functions on tensors. As in PyTorch, an overflow or a NaN raises no warning."""
    with np.errstate(all="ignore"):
        return torch.from_numpy(function(*(x.numpy() if isinstance(x, Tensor) else x for x in arguments)))


def exp2(x: np.ndarray) -> np.ndarray:
    """Return 2^x by the polynomial of degree 6."""
    x = np.minimum(np.maximum(x, -127), 127)
    whole = np.rint(x)
    fraction = x - whole
    polynomial = np.float32(EXP2_SEXTIC[0]) * fraction + EXP2_SEXTIC[1]
    for coefficient in EXP2_SEXTIC[2:]:
        polynomial *= fraction
        polynomial += coefficient
    return polynomial * ((whole.astype(np.int32) + 127) << 23).view(np.float32)


@cache
def _ex2_tables() -> tuple[np.ndarray, ...]:
    """Return the three coefficients of the instruction's quadratics, and the square of each offset within a row."""
    return *ex2.ROWS.T.copy(), ex2.cut_square(np.arange(1 << ex2.WITHIN_ROW))


def instruction_exp2(x: np.ndarray) -> np.ndarray:
    """Return 2^x with the bits of the GPU's instruction."""
    constant, linear, quadratic, squares = _ex2_tables()
    fixed_point = (np.fmin(np.fmax(x, -127), 128) * 2.0**ex2.FRACTION_BITS).astype(np.int64)
    has_fraction = (fixed_point & ((1 << ex2.FRACTION_BITS) - 1)) != 0
    fixed_point -= (fixed_point < 0) & has_fraction
    whole = fixed_point >> ex2.FRACTION_BITS
    row = (fixed_point >> ex2.WITHIN_ROW) & 63
    offset = fixed_point & ((1 << ex2.WITHIN_ROW) - 1)
    significand = (constant[row] + linear[row] * offset + quadratic[row] * squares[offset]) >> ex2.DROPPED_BITS
    power = (significand + ((126 + whole) << 23)).astype(np.int32).view(np.float32)
    return np.where(x >= -126, power, np.maximum(x, 0))


def fma(a: np.ndarray, b: np.ndarray, c: np.ndarray) -> np.ndarray:
    """Return a*b + c with one rounding to fp32."""
    product = np.multiply(a, b, dtype=np.float64)
    total = product + c
    from_product = total - c
    error = (product - from_product) + (c - (total - from_product))
    rounded_to_odd = ((total.view(np.int64) - (error * total < 0)) | 1).view(np.float64)
    return np.where(np.abs(error) > 0, rounded_to_odd, total).astype(np.float32)


def pairwise_sum(x: np.ndarray) -> np.ndarray:
    """Pad the last dimension with zeros to a power of two, and add neighbours level by level."""
    width = x.shape[-1]
    level = np.zeros((*x.shape[:-1], next_power_of_two(width)), np.float32)
    level[..., :width] = x
    while level.shape[-1] > 1:
        level = level[..., 0::2] + level[..., 1::2]
    return level


def inverse_rms(x: np.ndarray, eps: float) -> np.ndarray:
    """Return 1 / sqrt(mean(x^2) + eps). NumPy's fp32 division and root are correctly rounded."""
    return 1 / np.sqrt(pairwise_sum(x * x) / np.float32(x.shape[-1]) + np.float32(eps))
