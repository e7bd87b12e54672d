"""Inputs on which a change of order or of rounding shows. The first axis is the rank."""

import math
from collections.abc import Sequence
from itertools import combinations, permutations

import numpy as np

from samesum.core.numerics.formats import finfo

MAX_RANKS = 16
# Exact in every dtype. In fp32, LARGE absorbs the sum of up to 14 SMALL.
LARGE, SMALL = 2.0**15, 2.0**-14


def gaussian(shape: Sequence[int], dtype: str, seed: int = 0) -> np.ndarray:
    """Return standard normal values, drawn in fp32 and rounded to `dtype`."""
    return np.random.default_rng(seed).standard_normal(shape, np.float32).astype(dtype)


def cancelling_pair(ranks: int, first: int, second: int) -> np.ndarray:
    """Return one term for each rank: LARGE on `first`, -LARGE on `second` and SMALL on the others.

    Their sum, divided by SMALL, counts the ranks that are added after those two have cancelled.
    """
    terms = np.full(ranks, SMALL)
    terms[[first, second]] = LARGE, -LARGE
    return terms


def probes(ranks: int, dtype: str) -> np.ndarray:
    """Return [ranks, n] terms that tell any two orders apart.

    Two trees, or one tree with another rounding at any node, differ in the sum of some column.
    """
    columns = [cancelling_pair(ranks, *pair) for pair in combinations(range(ranks), 2)]
    for three in permutations(range(ranks), 3):
        column = np.zeros(ranks)
        column[list(three)] = 1, SMALL, -1  # SMALL is lost if its sum with 1 is rounded to 16 bits
        columns.append(column)
    return np.stack([*columns, np.arange(1.0, ranks + 1)], axis=1).astype(dtype)


def special_values(ranks: int, dtype: str, *, subnormal: bool = True) -> np.ndarray:
    """Return [ranks, n] values that a kernel might take for "not arrived yet", each on all ranks and on one alone."""
    tiny = float(finfo(dtype).smallest_subnormal if subnormal else finfo(dtype).smallest_normal)
    values = np.array([-0.0, 0.0, -tiny, tiny, np.inf, -np.inf, np.nan])
    alone = [np.where(np.arange(ranks)[:, None] == rank, values, 1.0) for rank in range(ranks)]
    return np.hstack([np.tile(values, (ranks, 1)), *alone]).astype(dtype)


def tiled(columns: np.ndarray, shape: Sequence[int]) -> np.ndarray:
    """Repeat the columns of [ranks, n] until they fill [ranks, *shape]."""
    return columns[:, np.arange(math.prod(shape)) % columns.shape[1]].reshape(len(columns), *shape)
