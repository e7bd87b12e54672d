"""The numbers that fix the model's bits. Changing one changes BITS_VERSION."""

import math

import numpy as np

BITS_VERSION = 2  # the newest version; versions.py says how they differ

LEAVES = 8  # a row-parallel K is cut into this many chains in `full` mode
MLP_UNIT = 32  # leaves and shards cut the MLP at multiples of this
KEY_BLOCK = 64  # keys in one step of the online softmax, and in one page of the KV cache
KEY_SEGMENT = 512  # the online softmax starts afresh at multiples of this position
# Where a window may hide a whole block of keys, the running maximum starts here, because -inf minus -inf is NaN.
LEAST_TOP = -(2.0**127)
VOCABULARY_UNIT = 16  # shards, and the leaves of the head's gradient, cut the vocabulary at multiples of this
GRADIENT_COLUMNS = 16  # in the chain of an input's gradient, each projection's part is padded to a multiple of this
GRADIENT_ROWS = 128  # this many rows are summed pairwise for the gradient of a norm's weight or a bias
DELTA_CHAINS = 8  # a dot product in the gated delta rule has this many chains of FMAs
DELTA_RUN = 4  # those chains take turns, each with this many consecutive elements
SQUARE_BIN, SQUARE_LIMBS = 16, 32  # an exact sum of squares keeps an integer for each 16 exponents

EXP_SUM_BITS = 40  # softmax terms are summed as integers with this many fraction bits
EXP_SUM_DROPPED_BITS = 10  # dropped from that sum, so that it converts to float64 exactly
MAX_VOCABULARY = 1 << 22  # more terms would overflow the sum

# Markers in place of a target token.
BEST_TOKEN = -1
NO_TARGET = -2


def fp32(x: float) -> float:
    """Round a number to the nearest float32."""
    return float(np.float32(x))


LOG2_E = fp32(1.4426950408889634)
LN_2 = fp32(0.6931471805599453)
SQRT_2 = fp32(1.4142135623730951)
LEAST_SIGMOID_SUM = fp32(1e-20)  # is added to the sum that a router's sigmoids are divided by, as in DeepSeek's code
DELTA_NORM_EPS = fp32(1e-6)  # is added to the sum of the squares of a query or key of the gated delta rule
DELTA_LEAST_DECAY = 2.0**-16  # the gradient of a smaller decay's logarithm is taken as 0

GELU = tuple(fp32(-2.302208198144325 * x) for x in (0.044715, 1))  # the tanh form is x / (1 + 2^(x p(x^2)))
GELU_SLOPE = (fp32(-3 * LN_2 * GELU[0]), fp32(-LN_2 * GELU[1]))  # the derivative of that sigmoid's argument

# Coefficients, highest power first. The fits of 2^x minimise the relative error on [-1/2, 1/2] with p(0) = 1.
EXP2_CUBIC = tuple(map(fp32, (0.05500893, 0.24221097, 0.6932829, 1)))  # error 1e-4
EXP2_SEXTIC = tuple(map(fp32, (0.00015353362, 0.0013398875, 0.009618437, 0.055503324, 0.24022648, 0.6931472, 1)))
# log m = z p(z^2) with z = (m - 1) / (m + 1): the series of 2 atanh z.
LOG_SERIES = tuple(fp32(2 / n) for n in (9, 7, 5, 3, 1))
# log(1 + e) = z p(z^2) with z = e / (e + 2): the same series, with more terms, as z reaches 1/3.
SOFTPLUS_SERIES = tuple(fp32(2 / n) for n in (13, 11, 9, 7, 5, 3, 1))


def score_scale(head_size: int, scale: float | None = None) -> float:
    """Return the factor that turns q.k into softmax's exponent of 2. `scale` replaces 1 / sqrt(head size)."""
    return fp32(LOG2_E / math.sqrt(head_size) if scale is None else LOG2_E * fp32(scale))


def delta_query_scale(key_size: int) -> float:
    """Return the factor of a normalised query in the gated delta rule."""
    return fp32(1 / np.sqrt(key_size))


def to_exponent(factor: float) -> float:
    """Return the fp32 number c for which 2^(c x) stands for e^(-factor x)."""
    return fp32(-LOG2_E * factor)
