# mypy: disable-error-code="no-untyped-def"
"""Adds the ranks' terms along an order's tree, which a kernel takes as a compile-time number."""

from functools import lru_cache

import triton
import triton.language as tl

from samesum.core.numerics.trees import Sum


@lru_cache
def plan(summation: Sum, ranks: int) -> int:
    """Encode a sum's tree as the number that `add_in_order` takes.

    Bit 0 says whether each add is rounded. Then comes a byte for each add, with the indices of its two operands. The
    ranks' terms have the indices 0 to ranks - 1, and each add's result takes the next.
    """
    adds: list[int] = []

    def add(left: int, right: int) -> int:
        adds.append(left << 4 | right)
        return ranks + len(adds) - 1

    summation.evaluate(range(ranks), add, lambda index: index)
    return int.from_bytes(adds, "little") << 1 | summation.narrow


@triton.jit
def add_in_order(terms, PLAN: tl.constexpr, RANKS: tl.constexpr):
    """Add `terms`, a tuple by rank, along the tree of a `plan`.

    Every add is in fp32. The result is rounded to the terms' dtype, and in a narrow order so is each add's.
    """
    values = terms
    for add in tl.static_range(RANKS - 1):
        left = values[(PLAN >> (8 * add + 5)) & 15].to(tl.float32)
        right = values[(PLAN >> (8 * add + 1)) & 15].to(tl.float32)
        total = left + right
        if PLAN & 1:
            total = total.to(terms[0].dtype)
        values = values + (total,)
    return values[2 * RANKS - 2].to(terms[0].dtype)
