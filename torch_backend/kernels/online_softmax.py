# mypy: disable-error-code="no-untyped-def"
"""The steps of attention's online softmax, which all attention kernels share.

A score is q.k times a scale that makes it an exponent of 2. `POWER` says how 2^x is computed: see `versions`.
"""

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
    """The state of each query's softmax over some keys, in fp32."""

    top: Any  # the largest score
    total: Any  # the sum of the weights, each of which is 2^(score - top)
    acc: Any  # the sum of the weighted values


@triton.jit
def instruction_exp2(x):
    """Compute 2^x with the GPU's approximate instruction."""
    return tl.inline_asm_elementwise("ex2.approx.ftz.f32 $0, $1;", "=f,f", [x], tl.float32, is_pure=True, pack=1)


@triton.jit
def _exp2(x, POWER: tl.constexpr):
    """Compute 2^x, for an x of at most 127, with the instruction or with a polynomial."""
    return instruction_exp2(x) if POWER == _INSTRUCTION else decay(x, CUBIC=POWER == _CUBIC)


@triton.jit
def least_top(window):
    """Return the running maximum with which a segment starts.

    A window may hide a whole block of keys, and -inf minus -inf is NaN, so with a window it is finite.
    """
    return -float("inf") if window is None else _LEAST_TOP


@triton.jit
def first_block(position, window):
    """Return the start of the first block in which a query at this position sees a key."""
    return 0 if window is None else tl.maximum(position + 1 - window, 0) // BLOCK * BLOCK


@triton.jit
def visible(keys, positions, window):
    """Return the causal mask for keys and queries at these positions, within the window if there is one."""
    return keys <= positions if window is None else (keys <= positions) & (keys > positions - window)


@triton.jit
def raw_weights(dots, scale, top, POWER: tl.constexpr):
    """Return 2^(dots * scale - top) in fp32. The exponent is one FMA for the instruction, and else rounds twice."""
    exponents = tl.fma(dots, scale, -top) if POWER == _INSTRUCTION else dots * scale - top
    return _exp2(exponents, POWER)


@triton.jit
def weigh(top, dots, scale, DTYPE: tl.constexpr, POWER: tl.constexpr, KEY_AXIS: tl.constexpr = 1):
    """Take one block's masked q.k into the running maximum `top`.

    Return the new maximum, the block's weights rounded to `DTYPE`, and the factor that rescales earlier blocks' sums.
    """
    new_top = tl.maximum(top, tl.max(dots, axis=KEY_AXIS, keep_dims=True) * scale)
    weights = raw_weights(dots, scale, new_top, POWER).to(DTYPE)
    rescale = _exp2(top - new_top, POWER)
    return new_top, weights, rescale


@triton.jit
def fold_reached(state, segment, reached, POWER: tl.constexpr):
    """Fold the next segment's state into `state`, for the rows that have `reached` that segment.

    Both are rescaled to the larger maximum and then added. Each product and each sum rounds to fp32.
    """
    top = tl.maximum(state.top, segment.top)
    state_factor = _exp2(state.top - top, POWER)
    segment_factor = _exp2(segment.top - top, POWER)
    total = state.total * state_factor + segment.total * segment_factor
    acc = state.acc * state_factor + segment.acc * segment_factor
    return Softmax(
        top=tl.where(reached, top, state.top),
        total=tl.where(reached, total, state.total),
        acc=tl.where(reached, acc, state.acc),
    )


@triton.jit
def with_sinks(state, sinks, POWER: tl.constexpr):
    """Fold in each row's attention sink as a last segment, which has the weight 1 and no values."""
    sink_scores = sinks.to(tl.float32) * LOG2_E
    top = tl.maximum(state.top, sink_scores)
    state_factor = _exp2(state.top - top, POWER)
    sink_weight = _exp2(sink_scores - top, POWER)
    return Softmax(top, total=state.total * state_factor + sink_weight, acc=state.acc * state_factor + 0.0)


@triton.jit
def finish(state, POWER: tl.constexpr):
    """Divide the weighted values by the weights' sum, in fp32. With the instruction, multiply by its reciprocal."""
    return state.acc * tl.div_rn(1.0, state.total) if POWER == _INSTRUCTION else tl.div_rn(state.acc, state.total)
