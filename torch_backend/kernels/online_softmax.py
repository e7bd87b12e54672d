# mypy: disable-error-code="no-untyped-def"
"""The steps of attention's softmax."""

from typing import Any, NamedTuple

import triton
import triton.language as tl

from samesum.core.numerics import versions
from samesum.core.numerics.constants import KEY_BLOCK, KEY_SEGMENT, LEAST_TOP
from samesum.torch_backend.kernels.functions import LOG2_E, decay

BLOCK = tl.constexpr(KEY_BLOCK)
SEGMENT = tl.constexpr(KEY_SEGMENT)
_LEAST_TOP = tl.constexpr(LEAST_TOP)
_CUBIC = tl.constexpr(versions.CUBIC)
_INSTRUCTION = tl.constexpr(versions.INSTRUCTION)


class Softmax(NamedTuple):
    top: Any  # the largest score
    total: Any  # the sum of the weights
    acc: Any  # the weighted values


@triton.jit
def instruction_exp2(x):
    return tl.inline_asm_elementwise("ex2.approx.ftz.f32 $0, $1;", "=f,f", [x], tl.float32, is_pure=True, pack=1)


@triton.jit
def _power(x, POWER: tl.constexpr):
    return instruction_exp2(x) if POWER == _INSTRUCTION else decay(x, POWER == _CUBIC)


@triton.jit
def least_top(window):
    """The largest score of a segment before its first block."""
    return -float("inf") if window is None else _LEAST_TOP


@triton.jit
def first_block(position, window):
    """Where the first block starts that a query at this position sees a key of."""
    return 0 if window is None else tl.maximum(position + 1 - window, 0) // BLOCK * BLOCK


@triton.jit
def visible(keys, positions, window):
    return keys <= positions if window is None else (keys <= positions) & (keys > positions - window)


@triton.jit
def raw_weights(dots, scale, top, POWER: tl.constexpr):
    return _power(tl.fma(dots, scale, -top) if POWER == _INSTRUCTION else dots * scale - top, POWER)


@triton.jit
def weigh(top, dots, scale, DTYPE: tl.constexpr, POWER: tl.constexpr, KEYS: tl.constexpr = 1):
    """For a block of keys along axis `KEYS` -> the largest score, the weights, and the factor for earlier blocks."""
    new_top = tl.maximum(top, tl.max(dots, axis=KEYS, keep_dims=True) * scale)
    return new_top, raw_weights(dots, scale, new_top, POWER).to(DTYPE), _power(top - new_top, POWER)


@triton.jit
def fold_reached(state, right, reached, POWER: tl.constexpr):
    """Joins the next segment's state, for the rows that have `reached` it."""
    top = tl.maximum(state.top, right.top)
    old, new = _power(state.top - top, POWER), _power(right.top - top, POWER)
    total, acc = state.total * old + right.total * new, state.acc * old + right.acc * new
    top, total = tl.where(reached, top, state.top), tl.where(reached, total, state.total)
    return Softmax(top, total, tl.where(reached, acc, state.acc))


@triton.jit
def with_sinks(state, sinks, POWER: tl.constexpr):
    """Each row's sink is a last segment, with the weight 1 and no values."""
    own = sinks.to(tl.float32) * LOG2_E
    top = tl.maximum(state.top, own)
    old, new = _power(state.top - top, POWER), _power(own - top, POWER)
    return Softmax(top, state.total * old + new, state.acc * old + 0.0)


@triton.jit
def finish(state, POWER: tl.constexpr):
    return state.acc * tl.div_rn(1.0, state.total) if POWER == _INSTRUCTION else tl.div_rn(state.acc, state.total)
