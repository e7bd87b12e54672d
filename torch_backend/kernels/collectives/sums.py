# mypy: disable-error-code="no-untyped-def"
"""Adds the ranks' terms along an order's tree, which a kernel takes as a compile-time number."""

from functools import lru_cache

import triton
import triton.language as tl

from samesum.core.numerics.trees import Sum


@lru_cache
def plan(how: Sum, ranks: int) -> int:
    """Bit 0 says whether each add is rounded. Then comes a byte an add, with the indices of its two operands.

    The ranks' terms have the indices 0 to ranks - 1, and each add's result takes the next.
    """
    adds: list[int] = []

    def add(left: int, right: int) -> int:
        adds.append(left << 4 | right)
        return ranks + len(adds) - 1

    how.evaluate(range(ranks), add, lambda index: index)
    return int.from_bytes(adds, "little") << 1 | how.narrow


@triton.jit
def add_in_order(terms, PLAN: tl.constexpr, RANKS: tl.constexpr):
    """`terms` is a tuple by rank. Every add is in fp32, and the result is rounded to the terms' dtype."""
    values = terms
    for i in tl.static_range(RANKS - 1):
        total = values[(PLAN >> (8 * i + 5)) & 15].to(tl.float32) + values[(PLAN >> (8 * i + 1)) & 15].to(tl.float32)
        if PLAN & 1:
            total = total.to(terms[0].dtype)
        values = values + (total,)
    return values[2 * RANKS - 2].to(terms[0].dtype)
