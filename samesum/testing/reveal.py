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

Term = Callable[[int], np.ndarray]  # Gives a rank's input, which is repeated to fill the message.


def _tree(signature: np.ndarray, ranks: int) -> trees.Tree:
    """Return the tree of additions that explains `signature`: for each pair of ranks, the small terms that survived."""
    sizes = dict(zip(combinations(range(ranks), 2), (ranks - signature).tolist(), strict=True))
    tree = trees.from_subtree_sizes(range(ranks), sizes)
    if tree is None:
        raise AssertionError(
            "no tree of two-term additions in fp32 or the dtype gives these results: the function may not sum, "
            f"may add more exactly, or may change its order between calls (subtree sizes by pair: {sizes})"
        )
    return tree


def _width_probe(tree: trees.Tree) -> np.ndarray:
    """Return a term for each rank, such that the sum is 0 only if the first addition is rounded to 16 bits."""
    depths = trees.depths(tree)
    subtree = tree
    while not isinstance(subtree, int) and len(trees.depths(subtree)) > 2:
        subtree = max(subtree, key=lambda child: len(trees.depths(child)))
    pair = list(trees.depths(subtree))
    other_ranks = [rank for rank in depths if rank not in pair]
    terms = np.zeros(len(depths))
    terms[pair] = 1, SMALL
    terms[other_ranks[:1]] = -1
    return terms


def _on_a_rank(call: Call, group: Any, dtype: str, elements: int) -> Observation:
    """Observe the order of a torch all-reduce of `elements` elements, as this rank sees it."""
    from samesum.torch_backend.arrays import to_numpy, to_torch

    def result(term: Term) -> np.ndarray:
        [total] = call(to_torch(np.resize(term(group.rank), elements), group.device), shapes=[(elements,)])
        return to_numpy(total)

    return _observe(result, group.size, dtype, elements)


def _on_a_mesh(on_all: OnAll, ranks: int, dtype: str, elements: int) -> Observation:
    """Observe the order of a JAX all-reduce of `elements` elements, on which all devices must agree."""

    def result(term: Term) -> np.ndarray:
        totals = on_all(np.stack([np.resize(term(rank), elements) for rank in range(ranks)]))
        if (totals.shape[1:], totals.dtype.name) != ((elements,), dtype):
            raise AssertionError(
                f"the function gave {totals.dtype}{list(totals.shape[1:])}; expected {dtype}[{elements}]"
            )
        differs = (as_bits(totals) != as_bits(totals[0])).any(axis=1)
        if differs.any():
            raise AssertionError(f"{dtype}[{elements}]: rank {differs.argmax()} sums in another order than rank 0")
        return totals[0]

    return _observe(result, ranks, dtype, elements)


def _observe(all_reduce: Callable[[Term], np.ndarray], ranks: int, dtype: str, elements: int) -> Observation:
    """Probe an all-reduce of one size, and return the tree and the rounding of each span of its elements."""
    # For each pair of ranks and each element, count the small terms that survive.
    pairs = list(combinations(range(ranks), 2))
    counts = np.empty((len(pairs), elements), np.uint8)
    for row, pair in zip(counts, pairs, strict=True):
        probe = np.multiply.outer(cancelling_pair(ranks, *pair), np.ones(PERIOD)).astype(dtype)
        survivors = all_reduce(probe.__getitem__).astype(np.float32) / SMALL
        row[:] = np.nan_to_num(survivors, nan=255).clip(0, 255)

    # Elements with the same counts are of one kind: they are summed by the same tree.
    changes = (counts[:, 1:] != counts[:, :-1]).any(axis=0)
    starts = [0, *(np.flatnonzero(changes) + 1).tolist()]
    signatures, kinds = np.unique(counts[:, starts], axis=1, return_inverse=True)
    kind_of_span = kinds.ravel()
    kind_of_element = np.repeat(kind_of_span, np.diff([*starts, elements]))
    tree_by_kind = [_tree(signature.astype(int), ranks) for signature in signatures.T]

    def width_probes(rank: int) -> np.ndarray:
        return np.array([_width_probe(tree)[rank] for tree in tree_by_kind], dtype)[kind_of_element]

    is_wide = all_reduce(width_probes) != 0

    # Random data confirms each tree and its width.
    terms = gaussian((ranks, PERIOD), dtype)
    actual = all_reduce(terms.__getitem__)
    sums = []
    for kind, tree in enumerate(tree_by_kind):
        places = np.flatnonzero(kind_of_element == kind)
        tree_sum = Sum(tree, narrow=not is_wide[places].all())
        expected = tree_sum.evaluate(list(terms), lambda a, b: a.astype("f") + b.astype("f"), lambda x: x.astype(dtype))
        if compare_bits(actual[places], expected[places % PERIOD]).differing:
            raise AssertionError(f"the tree is {trees.text(tree)}, but it rounds neither once nor after every addition")
        sums.append(tree_sum)
    borders = pairwise([*starts, elements])
    spans = tuple(Span(start, stop, sums[kind]) for (start, stop), kind in zip(borders, kind_of_span, strict=True))
    return Observation(ranks, elements, DTYPES[dtype].itemsize, spans)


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
    """Find the order in which an all-reduce adds its terms, from its results alone.

    Args:
        fn: `fn(x, group)` returns the sum of a flat `x` over the ranks, or leaves it in `x` and returns None.
        world_size: The number of ranks, from 2 to 16.
        device: "cpu" or "cuda".
        dtype: The dtype of the messages.
        shapes: The messages to try, of which only the element counts matter. The default is four, from 2 KiB to 8 MiB.
        setup: `setup(group)` runs once on each rank, and its result is the function's last argument.
        ranks: A `Ranks` to run on, in place of new processes.
        timeout: The seconds that the probes of one size may take, with any compilation.
        axis_name: If set, the function is JAX's `fn(x)`, and runs under `shard_map` with this axis.

    Returns:
        The order. Its `name` is that of the first known order that sums all the messages alike, or None. An order with
        no name that depends on the element's position or the message's size predicts only the sizes that were tried.

    Raises:
        AssertionError: No tree of additions explains the results, the ranks disagree, or `fn` fails.
        InputError: An argument is invalid.
    """
    dtype = dtype_name(dtype)
    require_choice("dtype", dtype, DTYPES)
    if not 2 <= world_size <= MAX_RANKS:
        raise InputError(f"world_size is {world_size}; use 2 to {MAX_RANKS}")
    if shapes is None:
        shapes = [size // DTYPES[dtype].itemsize for size in SIZES]
    counts = sorted({math.prod(np.atleast_1d(shape).tolist()) for shape in shapes})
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
            if disagreeing := [rank for rank, other in enumerate(others, 1) if other != first]:
                raise AssertionError(f"{what}: rank {disagreeing[0]} sums in another order than rank 0")
            observed.append(first)
    return order_from(observed)
