# mypy: disable-error-code="no-untyped-def"
"""The steps of attention's softmax."""

from typing import Any, NamedTuple

import triton
import triton.language as tl

from samesum.core.numerics.constants import KEY_BLOCK, KEY_SEGMENT
from samesum.torch_backend.kernels.functions import decay

BLOCK = tl.constexpr(KEY_BLOCK)
SEGMENT = tl.constexpr(KEY_SEGMENT)


class Softmax(NamedTuple):
    top: Any  # the largest score
    total: Any  # the sum of the weights
    acc: Any  # the weighted values


@triton.jit
def weigh(top, scores, DTYPE: tl.constexpr, KEYS: tl.constexpr = 1):
    """For a block of keys along axis `KEYS` -> the largest score, the weights, and the factor for earlier blocks."""
    CUBIC: tl.constexpr = tl.float32 != DTYPE
    new_top = tl.maximum(top, tl.max(scores, axis=KEYS, keep_dims=True))
    return new_top, decay(scores - new_top, CUBIC).to(DTYPE), decay(top - new_top, CUBIC)


@triton.jit
def fold_reached(state, right, reached, CUBIC: tl.constexpr):
    """Joins the next segment's state, for the rows that have `reached` it."""
    top = tl.maximum(state.top, right.top)
    old, new = decay(state.top - top, CUBIC), decay(right.top - top, CUBIC)
    total, acc = state.total * old + right.total * new, state.acc * old + right.acc * new
    top, total = tl.where(reached, top, state.top), tl.where(reached, total, state.total)
    return Softmax(top, total, tl.where(reached, acc, state.acc))
