"""Recovers the order of an all-reduce from its results alone.

Two ranks hold a large value and its negative, and the others a small one. The small values that join either before
the two cancel are lost, so the result counts the ranks outside the smallest subtree that holds both. The counts for all
pairs fix the tree. One more probe shows the accumulator's width, and random data confirms both.
"""

import math
from collections.abc import Callable, Sequence
from itertools import combinations, pairwise
from typing import Any

import numpy as np

from samesum.core.errors import InputError, require_choice, require_positive
from samesum.core.numerics import trees
from samesum.core.numerics.compare import compare_bits
from samesum.core.numerics.formats import DTYPES, as_bits, dtype_name
from samesum.core.numerics.orders import KIB, MIB, Observation, Order, Span, order_from
from samesum.core.numerics.trees import Sum
from samesum.testing.on_mesh import OnAll, run_on_mesh
from samesum.testing.probes import MAX_RANKS, SMALL, cancelling_pair, gaussian
from samesum.testing.subjects import DEFAULT_DEADLINE, Call, Subject

# Bytes. They lie on both sides of vLLM's thresholds, and the first is no multiple of 16.
SIZES = (2060, 8 * KIB, 512 * KIB, 8 * MIB)
PERIOD = 4099  # of the random data

Term = Callable[[int], np.ndarray]  # by rank. It is repeated to fill the message.


def _tree(signature: np.ndarray, ranks: int) -> trees.Tree:
    sizes = dict(zip(combinations(range(ranks), 2), (ranks - signature).tolist(), strict=True))
    tree = trees.from_subtree_sizes(range(ranks), sizes)
    if tree is None:
        raise AssertionError(
            "no tree of two-term additions in fp32 or the dtype gives these results: the function may not sum, "
            f"may add more exactly, or may change its order between calls (subtree sizes by pair: {sizes})"
        )
    return tree


def _width_probe(tree: trees.Tree) -> np.ndarray:
    """Its sum is 0 only if the first addition is rounded to 16 bits."""
    depths, side = trees.depths(tree), tree
    while not isinstance(side, int) and len(trees.depths(side)) > 2:
        side = max(side, key=lambda part: len(trees.depths(part)))
    pair, terms = list(trees.depths(side)), np.zeros(len(depths))
    terms[pair] = 1, SMALL
    terms[[rank for rank in depths if rank not in pair][:1]] = -1
    return terms


def _on_a_rank(call: Call, group: Any, dtype: str, elements: int) -> Observation:
    from samesum.torch_backend.arrays import to_numpy, to_torch

    def result(term: Term) -> np.ndarray:
        [total] = call(to_torch(np.resize(term(group.rank), elements), group.device), shapes=[(elements,)])
        return to_numpy(total)

    return _observe(result, group.size, dtype, elements)


def _on_a_mesh(on_all: OnAll, ranks: int, dtype: str, elements: int) -> Observation:
    def result(term: Term) -> np.ndarray:
        totals = on_all(np.stack([np.resize(term(rank), elements) for rank in range(ranks)]))
        if (totals.shape[1:], totals.dtype.name) != ((elements,), dtype):
            raise AssertionError(
                f"the function gave {totals.dtype}{list(totals.shape[1:])}; expected {dtype}[{elements}]"
            )
        if (differs := (as_bits(totals) != as_bits(totals[0])).any(axis=1)).any():
            raise AssertionError(f"{dtype}[{elements}]: rank {differs.argmax()} sums in another order than rank 0")
        return totals[0]

    return _observe(result, ranks, dtype, elements)


def _observe(result: Callable[[Term], np.ndarray], ranks: int, dtype: str, elements: int) -> Observation:
    pairs = list(combinations(range(ranks), 2))
    counts = np.empty((len(pairs), elements), np.uint8)
    for row, pair in zip(counts, pairs, strict=True):
        probe = np.multiply.outer(cancelling_pair(ranks, *pair), np.ones(PERIOD)).astype(dtype)
        row[:] = np.nan_to_num(result(probe.__getitem__).astype(np.float32) / SMALL, nan=255).clip(0, 255)
    starts = [0, *(np.flatnonzero((counts[:, 1:] != counts[:, :-1]).any(axis=0)) + 1).tolist()]
    signatures, kinds = np.unique(counts[:, starts], axis=1, return_inverse=True)
    kind_of_element = np.repeat(kinds.ravel(), np.diff([*starts, elements]))

    found = [_tree(signature.astype(int), ranks) for signature in signatures.T]
    kept = result(lambda rank: np.array([_width_probe(tree)[rank] for tree in found], dtype)[kind_of_element]) != 0
    terms = gaussian((ranks, PERIOD), dtype)
    actual, sums = result(terms.__getitem__), []
    for kind, tree in enumerate(found):
        places = np.flatnonzero(kind_of_element == kind)
        sums.append(how := Sum(tree, narrow=not kept[places].all()))
        expected = how.evaluate(list(terms), lambda a, b: a.astype("f") + b.astype("f"), lambda x: x.astype(dtype))
        if compare_bits(actual[places], expected[places % PERIOD]).differing:
            raise AssertionError(f"the tree is {trees.text(tree)}, but it rounds neither once nor after every addition")
    spans = (
        Span(*borders, sums[kind]) for borders, kind in zip(pairwise([*starts, elements]), kinds.ravel(), strict=True)
    )
    return Observation(ranks, elements, DTYPES[dtype].itemsize, tuple(spans))


def reveal_order(
    fn: Callable[..., Any],
    world_size: int = 4,
    *,
    device: str = "cpu",
    dtype: Any = "bfloat16",
    shapes: Sequence[int | Sequence[int]] | None = None,
    setup: Callable[[Any], Any] | None = None,
    ranks: Any = None,
    timeout: float = DEFAULT_DEADLINE,
    axis_name: str | None = None,
) -> Order:
    """The order of `fn(x, group)`, on flat messages with the element counts of `shapes`.

    Its `name` is the first known order that sums all of them alike, or None. An order with no name that depends on the
    element's position or the message's size predicts only those sizes. With `axis_name` it is JAX's `fn(x)`, and
    runs under `shard_map`.
    """
    require_choice("dtype", dtype := dtype_name(dtype), DTYPES)
    if not 2 <= world_size <= MAX_RANKS:
        raise InputError(f"world_size is {world_size}; use 2 to {MAX_RANKS}")
    given = [size // DTYPES[dtype].itemsize for size in SIZES] if shapes is None else shapes
    counts = sorted({math.prod(np.atleast_1d(shape).tolist()) for shape in given})
    require_positive("the smallest element count", min(counts, default=0))
    if axis_name is not None:
        return order_from(
            run_on_mesh(
                lambda on_all: [_on_a_mesh(on_all, world_size, dtype, n) for n in counts],
                fn,
                world_size,
                axis_name,
                device=device,
                setup=setup,
            )
        )
    observed = []
    with Subject(fn, world_size, device, setup, ranks, timeout) as subject:
        for elements in counts:
            what = f"{dtype}[{elements}]"
            first, *others = subject.run(what, lambda call, group, n=elements: _on_a_rank(call, group, dtype, n))  # type: ignore[misc]
            if odd := [rank for rank, other in enumerate(others, 1) if other != first]:
                raise AssertionError(f"{what}: rank {odd[0]} sums in another order than rank 0")
            observed.append(first)
    return order_from(observed)
