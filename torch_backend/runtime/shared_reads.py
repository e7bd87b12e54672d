"""Decides in which steps decode attention reads shared pages once, and makes those steps' plans."""

from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import NamedTuple

import numpy as np

from samesum.core.cards import Card, can_plan_latents
from samesum.core.model.spec import ModelSpec
from samesum.core.numerics.constants import KEY_BLOCK
from samesum.core.numerics.formats import DTYPES
from samesum.core.scheduling.batches import BatchArrays
from samesum.core.scheduling.decode_plans import (
    TILE_ROWS,
    count_repeated_pages,
    order_by_prefix,
    plan_capacity,
    plan_decode,
)
from samesum.core.settings.settings import Settings

# A plan must save this share of a step's reads, because a tile spends more arithmetic on a page than plain decode does.
MIN_SAVED_SHARE = 1 / 3
# On a GPU it must also save this much in the average layer. An H200 reads that in 15 µs, which one long tile may take.
MIN_SAVED_BYTES = 64 << 20


class StepPlans(NamedTuple):
    """The plans of one step."""

    arrays: list[np.ndarray]  # for each micro-batch, that of the layers with no window, and then that of the others
    saved_reads: int  # the pages that are not read again, added up over the plans


NO_PLANS = StepPlans([], 0)


def most_members(spec: ModelSpec, settings: Settings) -> int:
    """Return how many sequences fit a tile in every layer, on every rank."""
    rows = 1
    for attention in spec.attentions:
        if attention.latent:  # a tile holds only the heads that the rank has
            rows = max(rows, *(len(settings.shard(spec, rank).heads(attention)) for rank in range(settings.tp)))
        else:
            rows = max(rows, attention.heads_per_kv)
    return TILE_ROWS // rows


def can_share_reads(spec: ModelSpec, settings: Settings, card: Card | None) -> bool:
    """Say whether this model's attention can follow plans on this card, or with None on a CPU."""
    if settings.invariance == "off" or not settings.shares_prefixes or most_members(spec, settings) < 2:
        return False
    if card is None:
        return True
    if settings.dtype == "float32":  # without the tensor cores, a tile's arithmetic takes longer than the reads
        return False
    latents = filter(None, (attention.latent for attention in spec.attentions))
    return all(can_plan_latents(card, latent.kv_rank, latent.rope_size) for latent in latents)


def _decoded_lengths(batch: BatchArrays) -> np.ndarray:
    """Return the lengths of the sequences of one token that a batch starts with. Those of padding are 0."""
    _, row_counts, lengths = batch.extents.T
    has_more_rows = row_counts != 1
    return lengths[: has_more_rows.argmax()] if has_more_rows.any() else lengths


def _shares_a_first_page(batch: BatchArrays) -> bool:
    """Say whether two sequences start on the same page, as any do that share a prefix."""
    first_pages = batch.pages[:, 0][batch.extents[:, 2] > 0]
    first_pages.sort()
    return bool((first_pages[1:] == first_pages[:-1]).any())


class ReadPlanner:
    """Plans the steps of one runner. All ranks of a replica decide alike, because they must pad alike.

    Attributes:
        is_possible: Whether any step can get plans.
        plans_always: Set it to plan every step that decodes, whatever that saves.
    """

    def __init__(self, spec: ModelSpec, settings: Settings, card: Card | None) -> None:
        self.is_possible = can_share_reads(spec, settings, card)
        self.plans_always = False
        self._most_members = most_members(spec, settings)
        self._windows = (None, spec.widest_window)
        self._min_saved_bytes = MIN_SAVED_BYTES * spec.layers if card else 0

        # The bytes of one page in all layers that have a window, and in all that have none.
        self._page_bytes: Counter[int | None] = Counter()
        for block, layers in spec.block_counts.items():
            columns = block.token_mixer.cached_columns(settings.shard(spec, 0))
            window = spec.widest_window if block.token_mixer.window else None
            self._page_bytes[window] += layers * KEY_BLOCK * columns * DTYPES[settings.dtype].itemsize
        self._bytes_of_both = self._page_bytes.total()

    @contextmanager
    def planning_always(self) -> Iterator[None]:
        """Set `plans_always` for the steps in the block."""
        planned_always = self.plans_always
        self.plans_always = True
        try:
            yield
        finally:
            self.plans_always = planned_always

    def _pays(self, saved_bytes: int, all_bytes: int) -> bool:
        return saved_bytes > self._min_saved_bytes and saved_bytes >= MIN_SAVED_SHARE * all_bytes

    def _may_share(self, batches: Sequence[BatchArrays]) -> bool:
        """Rule out, at little cost, a step that is too small or that shares nothing."""
        table_bytes = sum(batch.pages.size for batch in batches) * self._bytes_of_both
        return table_bytes > self._min_saved_bytes and any(map(_shares_a_first_page, batches))

    def _may_pay(
        self, batches: Sequence[BatchArrays], lengths: Sequence[np.ndarray], orders: Sequence[np.ndarray]
    ) -> bool:
        """Say whether plans would pay if they read no page twice."""
        repeated_pages = sum(map(count_repeated_pages, (batch.pages for batch in batches), lengths, orders))
        all_pages = sum(int(((batch_lengths + KEY_BLOCK - 1) // KEY_BLOCK).sum()) for batch_lengths in lengths)
        return self._pays(repeated_pages * self._bytes_of_both, all_pages * self._bytes_of_both)

    def plan(self, batches: Sequence[BatchArrays], *, graph: bool) -> StepPlans:
        """Return the plans for a step's micro-batches, or `NO_PLANS`. For a `graph` their shapes follow the tables'."""
        if not self.is_possible or not (self.plans_always or self._may_share(batches)):
            return NO_PLANS
        lengths = [_decoded_lengths(batch) for batch in batches]
        orders = list(map(order_by_prefix, (batch.pages for batch in batches), lengths))
        if not any(map(len, orders)) or not (self.plans_always or self._may_pay(batches, lengths, orders)):
            return NO_PLANS

        arrays = []
        saved_reads = saved_bytes = all_bytes = 0
        for batch, batch_lengths, order in zip(batches, lengths, orders, strict=True):
            for window, pages in zip(self._windows, (batch.pages, batch.window_pages), strict=True):
                if window not in self._page_bytes:  # no layer takes this plan
                    arrays.append(np.zeros(1, np.int32))
                    continue
                plan = plan_decode(pages, batch_lengths, order, self._most_members, window)
                saved_reads += plan.pages - plan.visits
                saved_bytes += (plan.pages - plan.visits) * self._page_bytes[window]
                all_bytes += plan.pages * self._page_bytes[window]
                array = np.zeros(plan_capacity(*pages.shape) if graph else len(plan.array), np.int32)
                array[: len(plan.array)] = plan.array
                arrays.append(array)
        return StepPlans(arrays, saved_reads) if self.plans_always or self._pays(saved_bytes, all_bytes) else NO_PLANS
