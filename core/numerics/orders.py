"""Summation orders: which ranks' terms meet in which sequence, for each element of a message."""

import ast
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from functools import lru_cache
from itertools import groupby
from typing import Any, NamedTuple

from samesum.core.errors import InputError, require_choice, require_positive
from samesum.core.numerics import trees
from samesum.core.numerics.formats import ceil_div
from samesum.core.numerics.trees import Sum

KIB, MIB = 1 << 10, 1 << 20
PACK_BYTES = 16  # vLLM and NCCL both cut messages at multiples of this
NCCL_CHUNK_BYTES = 2 * MIB  # the Simple protocol with the default buffer
VLLM_SIZE_LIMIT = 8 * MIB
VLLM_ONE_STAGE_BELOW = {2: float("inf"), 4: 512 * KIB, 6: 256 * KIB, 8: 256 * KIB}

# For each named order, the sum of an element, given the rank count and the rank that owns the element.
_SUMS: dict[str, Callable[[int, int], Sum]] = {
    "rank": lambda ranks, _: Sum(trees.rotation(ranks, 0), narrow=False),
    "pairwise": lambda ranks, _: Sum(trees.pairwise(ranks), narrow=False),
    "pairwise-narrow": lambda ranks, _: Sum(trees.pairwise(ranks), narrow=True),
    "rank-narrow": lambda ranks, _: Sum(trees.rotation(ranks, 0), narrow=True),
    "two-stage": lambda ranks, owner: Sum(trees.rotation(ranks, owner), narrow=False),
    "nccl-ring": lambda ranks, owner: Sum(trees.rotation(ranks, owner + 1), narrow=True),
    "nccl-chain": lambda ranks, _: Sum(trees.fold(reversed(range(ranks))), narrow=True),
    "nccl-tree": lambda ranks, _: Sum(trees.nccl_tree(ranks), narrow=True),
    "torch-sum": lambda ranks, _: Sum(trees.interleaved(ranks, 4), narrow=False),
    "two-stage-narrow": lambda ranks, owner: Sum(trees.rotation(ranks, owner), narrow=True),
}
ORDER_NAMES = (*_SUMS, "by-size")


class Span(NamedTuple):
    """The flat elements [start, stop) of a message, which are all summed alike."""

    start: int
    stop: int
    sum: Sum


class Observation(NamedTuple):
    """How a collective was seen to sum one message. Its trees are canonical, and neighbouring spans differ."""

    ranks: int
    elements: int
    itemsize: int
    spans: tuple[Span, ...]


def _to_literal(observation: Observation) -> tuple[Any, ...]:
    """Return an observation as plain tuples and lists, which `ast.literal_eval` can read back from their text."""
    spans = [(span.start, span.stop, span.sum.tree, span.sum.narrow) for span in observation.spans]
    return observation.ranks, observation.elements, observation.itemsize, spans


def _from_literal(literal: tuple[Any, ...]) -> Observation:
    """Undo `_to_literal`."""
    ranks, elements, itemsize, plain_spans = literal
    spans = tuple(Span(start, stop, Sum(*sum_fields)) for start, stop, *sum_fields in plain_spans)
    return Observation(ranks, elements, itemsize, spans)


@dataclass(frozen=True)
class Order:
    """An order of summation: a named one, or one that `testing.reveal_order` has `observed`, which may have no name.

    `by-size` chooses as vLLM does. Messages of `size_limit` bytes or more, and those that vLLM's own kernels
    decline, are summed in the order `above`.
    """

    name: str | None
    size_limit: int = VLLM_SIZE_LIMIT
    above: str = "nccl-ring"
    observed: tuple[Observation, ...] = field(default=(), repr=False)

    def __post_init__(self) -> None:
        if self.name is not None or not self.observed:
            require_choice("order", self.name, ORDER_NAMES)
        require_choice("order above the size limit", self.above, _SUMS)
        require_positive("the size limit", self.size_limit)
        if self.name != "by-size" and (self.size_limit, self.above) != (VLLM_SIZE_LIMIT, "nccl-ring"):
            raise InputError(f"order {self.name!r} has no size limit; only by-size has one")

    def __str__(self) -> str:
        """Return a text that stands for this order wherever a name is accepted."""
        if self.name is None:
            return f"observed:{[_to_literal(observation) for observation in self.observed]}"
        has_defaults = (self.size_limit, self.above) == (VLLM_SIZE_LIMIT, "nccl-ring")
        return self.name if has_defaults else f"{self.name}:{self.size_limit}:{self.above}"

    @property
    def sums(self) -> list[Sum]:
        """Return the distinct observed sums. Each has a `tree` of ranks, and is `narrow` if it rounds at each add."""
        return list(dict.fromkeys(span.sum for seen in self.observed for span in seen.spans))

    @property
    def depends_on_position(self) -> bool:
        """Say whether elements at different places in one message may be summed differently."""
        return any(len(seen.spans) > 1 for seen in self.observed) if self.observed else not self.is_uniform

    @property
    def depends_on_size(self) -> bool:
        """Say whether the sums, or the places where they change, differ between messages of different sizes."""
        if not self.observed:
            return not self.is_uniform
        beginnings = {tuple((span.start, span.sum) for span in seen.spans) for seen in self.observed}
        return len(beginnings) > 1

    @property
    def is_uniform(self) -> bool:
        """Say whether all elements are summed alike, whatever their place and the message's size."""
        if self.name is None:
            return len(self.sums) == 1
        return self.name not in ("two-stage", "two-stage-narrow", "nccl-ring", "by-size")


def _observed_spans(order: Order, ranks: int, elements: int, itemsize: int) -> tuple[Span, ...]:
    """Return the spans of a message under an order that has no name, or refuse if they were not observed."""
    if ranks != order.observed[0].ranks:
        raise InputError(f"this order was observed on {order.observed[0].ranks} ranks, not {ranks}")
    if order.is_uniform:
        return (Span(0, elements, order.sums[0]),) if elements else ()
    for seen in order.observed:
        if (seen.elements, seen.itemsize) == (elements, itemsize):
            return seen.spans
    raise InputError(
        f"this order depends on the message, and was not observed on {elements} elements of {itemsize} bytes; "
        "give reveal_order that shape and dtype"
    )


def _for_message(order: Order, ranks: int, size: int) -> str:
    """Return the name of the order that sums a message of `size` bytes. Only `by-size` has a choice."""
    if order.name != "by-size":
        return str(order.name)
    if ranks not in VLLM_ONE_STAGE_BELOW or size % PACK_BYTES or size >= order.size_limit:
        return order.above
    return "rank" if size < VLLM_ONE_STAGE_BELOW[ranks] else "two-stage"


@lru_cache(maxsize=256)
def as_order(order: str | Order) -> Order:
    """Return the order that a name, or the `str` of an order, stands for. An `Order` is returned as it is."""
    if isinstance(order, Order):
        return order
    match str(order).split(":"):
        case ["observed", literals]:
            return Order(None, observed=tuple(map(_from_literal, ast.literal_eval(literals))))
        case [name, limit, above] if limit.isdecimal():
            return Order(name, int(limit), above)
    return Order(order)


@lru_cache(maxsize=1024)
def all_reduce_spans(order: Order, ranks: int, elements: int, itemsize: int) -> tuple[Span, ...]:
    """Cut an all-reduce of `elements` into consecutive spans that are each summed alike. None is empty."""
    if order.name is None:
        return _observed_spans(order, ranks, elements, itemsize)
    name = _for_message(order, ranks, elements * itemsize)
    pack = PACK_BYTES // itemsize
    if name.startswith("two-stage"):
        part = elements // pack // ranks * pack
        starts = [(owner * part, owner) for owner in range(ranks)]  # the last rank takes what is left over
    elif name == "nccl-ring":
        starts = []
        for first in range(0, elements, ranks * NCCL_CHUNK_BYTES // itemsize):
            chunk = min(NCCL_CHUNK_BYTES // itemsize, ceil_div(elements - first, ranks * pack) * pack)
            starts += [(min(first + owner * chunk, elements), owner) for owner in range(ranks)]
    else:
        starts = [(0, 0)]
    stops = [start for start, _ in starts[1:]] + [elements]
    return tuple(
        Span(start, stop, _SUMS[name](ranks, owner))
        for (start, owner), stop in zip(starts, stops, strict=False)
        if stop > start
    )


@lru_cache(maxsize=1024)
def reduce_scatter_sum(order: Order, ranks: int, size: int, owner: int) -> Sum:
    """Return how the rows that go to `owner` are summed, when each rank's input has `size` bytes."""
    if order.name is None:
        if not order.is_uniform:
            raise InputError(
                "this order was observed in an all-reduce and depends on the message, so it fits no other op"
            )
        return _observed_spans(order, ranks, 1, 1)[0].sum
    return _SUMS[_for_message(order, ranks, size)](ranks, owner)


def _as_observed(order: Order, ranks: int, elements: int, itemsize: int) -> Observation:
    """Return what would be observed of an all-reduce in this order."""
    # Rounding after each add shows only in 16 bits, and on more than two ranks.
    rounding_shows = ranks > 2 and itemsize < 4

    def visible_sum(span: Span) -> Sum:
        return Sum(trees.canonical(span.sum.tree), span.sum.narrow and rounding_shows)

    merged = []
    for shared_sum, group in groupby(all_reduce_spans(order, ranks, elements, itemsize), visible_sum):
        spans = list(group)
        merged.append(Span(spans[0].start, spans[-1].stop, shared_sum))
    return Observation(ranks, elements, itemsize, tuple(merged))


def order_from(observed: Sequence[Observation]) -> Order:
    """Return an order with these observations. It has the first name that fits them all, or no name."""

    def fits(name: str) -> bool:
        return all(_as_observed(Order(name), seen.ranks, seen.elements, seen.itemsize) == seen for seen in observed)

    return Order(next(filter(fits, ORDER_NAMES), None), observed=tuple(observed))
