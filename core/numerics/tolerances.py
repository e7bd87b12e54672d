"""Error bounds, for the results whose bits are not predicted. Each follows from a dtype and a length."""

import math

import numpy as np

from samesum.core.model.config import ModelConfig
from samesum.core.numerics.compare import Difference, describe
from samesum.core.numerics.formats import finfo
from samesum.core.numerics.fp8 import E4M3

# Two norms, q, k, v, RoPE twice, the softmax weights, the heads, gate, up, their product and two residual adds; then
# the leaves and three levels of the tree, twice.
ROUNDINGS_PER_LAYER = 14 + 2 * 4
QUANTISED_INPUTS_PER_LAYER = 4
# Independent errors grow with the root of their number. This covers the worst of millions of elements.
TAIL = 6


def unit_roundoff(dtype: str) -> float:
    return float(finfo(dtype).eps) / 2


def op_bound(dtype: str, length: int, roundings: int = 1) -> float:
    """For sums of `length` terms that are accumulated in fp32 and go through this many roundings to `dtype`."""
    return TAIL * (unit_roundoff(dtype) * math.sqrt(roundings) + unit_roundoff("float32") * math.sqrt(length))


def model_bound(dtype: str, config: ModelConfig) -> float:
    """For the hidden states and logprobs of a whole model."""
    longest = max(
        config.width, config.mlp_width, config.experts.width if config.experts else 0, config.heads * config.head_size
    )
    bound = op_bound(dtype, longest) * math.sqrt(ROUNDINGS_PER_LAYER * config.layers) / 2
    if not config.quantization:
        return bound
    # Once two runs differ at all, they soon round their activations to e4m3 independently.
    return math.hypot(bound, TAIL * unit_roundoff(E4M3) * math.sqrt(QUANTISED_INPUTS_PER_LAYER * config.layers) / 2)


def compare_within(actual: np.ndarray, expected: np.ndarray, bound: float) -> Difference:
    """Counts elements that are off by more than `bound` times their size, or their row's RMS if that is larger."""
    if actual.shape != expected.shape:
        raise ValueError(f"got shape {list(actual.shape)}, expected {list(expected.shape)}")
    a, b = actual.astype(np.float64), expected.astype(np.float64)
    rms = np.sqrt(np.sum(b * b, axis=-1, keepdims=True) / max(b.shape[-1], 1))
    return describe(~(np.abs(a - b) <= bound * np.maximum(np.abs(b), rms)), actual, expected)
