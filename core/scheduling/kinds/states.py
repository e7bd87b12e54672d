"""The cache of layers that keep a recurrent state for each sequence, with its store of snapshots."""

from collections.abc import Iterable
from dataclasses import dataclass
from typing import NamedTuple

from samesum.core.model.spec import CacheForm
from samesum.core.numerics.constants import KEY_BLOCK
from samesum.core.scheduling.kinds.kind import CacheKind
from samesum.core.scheduling.pages import Pages
from samesum.core.scheduling.sequence import Sequence
from samesum.core.scheduling.steps import NO_SLOT, Runner, StateSlots
from samesum.core.settings.settings import Settings

LEAST_SNAPSHOTS = 8  # so that a few chats which take turns all keep theirs


def snapshot_slots(sequences: int, settings: Settings) -> int:
    """Return how many slots the store of snapshots should have, if so many sequences run at once.

    Each gets one for its prompt and one for its generation, up to `max_num_seqs` in all.
    """
    if not settings.shares_prefixes:
        return 0
    return max(min(2 * sequences, settings.max_num_seqs), LEAST_SNAPSHOTS)


@dataclass
class _Holding:
    """What a running sequence has of the states, and where it should leave snapshots."""

    slot: int
    source: int  # the slot that its next chunk starts from
    fork: int  # the position where it leaves the pages that an earlier sequence cached
    last_prompt_page: int  # the position up to which a sequence with the same prompt can skip it
    latest_key: bytes | None = None  # of its generation's latest snapshot


class _Snapshot(NamedTuple):
    """A snapshot that the latest step takes."""

    slot: int
    sequence: Sequence
    holding: _Holding
    position: int


def _skippable_pages(sequence: Sequence) -> int:
    """Count the whole pages before a sequence's first row with a target. A state cannot go back to compute that row."""
    return (sequence.next_target - 1) // KEY_BLOCK


class States(CacheKind):
    """Each running sequence has one slot, and the other slots hold snapshots, under the key of the page before them.

    A sequence leaves a snapshot where it forks from an earlier one, at its prompt's last whole page, and at the last
    whole page of what it has generated. A snapshot is only taken if a slot is available, and the one that has been idle
    longest gives way. It can be read from the next step on.
    """

    def __init__(self, token_pages: Pages, settings: Settings) -> None:
        self.pages = Pages()
        self._shares_prefixes = settings.shares_prefixes
        self._token_pages = token_pages
        self._holdings: dict[int, _Holding] = {}  # by a running sequence's id
        self._being_read: list[int] = []  # snapshots that sequences start from in the latest step
        self._being_taken: list[_Snapshot] = []
        self._coming_keys: set[bytes] = set()  # of those of them that are in a prompt

    def resize(self, runner: Runner, capacity: int) -> None:
        self.pages.grow(runner.other_pools[CacheForm.STATES].pages)

    def longest_prefix(self, sequence: Sequence, prefix: list[bytes]) -> int:
        lengths = range(min(len(prefix), _skippable_pages(sequence)), 0, -1)
        return next((length for length in lengths if self.pages.holding([prefix[length - 1]])), 0)

    def is_worth_waiting(self, sequence: Sequence, prefix: list[bytes]) -> bool:
        if not self._coming_keys:
            return False
        missing = prefix[self.longest_prefix(sequence, prefix) : _skippable_pages(sequence)]
        return not self._coming_keys.isdisjoint(missing)

    def can_admit(self, sequence: Sequence, prefix: list[bytes], spare: int) -> bool:
        snapshot = self.pages.holding(prefix[-1:])
        return self.pages.needed(1 + len(snapshot), snapshot) <= self.pages.available

    def admit(self, sequence: Sequence, prefix: list[bytes]) -> None:
        snapshot = self.pages.holding(prefix[-1:])
        self.pages.share(snapshot)
        self._being_read += snapshot
        skippable_keys = sequence.keys[: _skippable_pages(sequence)]
        self._holdings[sequence.id] = _Holding(
            slot=self.pages.take(),
            source=snapshot[0] if snapshot else NO_SLOT,
            fork=len(self._token_pages.holding(skippable_keys)) * KEY_BLOCK,
            last_prompt_page=len(skippable_keys) * KEY_BLOCK,
        )

    def grow(self, sequence: Sequence, tokens: int) -> int:
        holding = self._holdings[sequence.id]
        start = sequence.scheduled
        stop = start + tokens
        snapshot_at = 0
        if self._shares_prefixes and self.pages.available:
            if start < holding.fork <= stop:
                snapshot_at = holding.fork
                if holding.fork < holding.last_prompt_page <= stop:  # a chunk takes only one snapshot
                    stop = holding.fork
            elif start < holding.last_prompt_page <= stop:
                snapshot_at = holding.last_prompt_page
            elif stop % KEY_BLOCK == 0 and stop > max(len(sequence.request.prompt), holding.last_prompt_page):
                snapshot_at = stop
        snapshot = self._start_snapshot(sequence, holding, snapshot_at) if snapshot_at else NO_SLOT
        sequence.state = StateSlots(holding.source, holding.slot, snapshot, snapshot_at)
        holding.source = holding.slot
        return stop - start

    def _start_snapshot(self, sequence: Sequence, holding: _Holding, position: int) -> int:
        """Return a slot for the snapshot at this position. A generation's takes the place of its one before."""
        if position <= holding.last_prompt_page:
            self._coming_keys.add(sequence.keys[position // KEY_BLOCK - 1])
        elif holding.latest_key:
            self.pages.forget(holding.latest_key)
        slot = self.pages.take()
        self._being_taken.append(_Snapshot(slot, sequence, holding, position))
        return slot

    def share(self, sequence: Sequence, indices: range) -> None:
        """Share nothing, because `grow` has chosen the snapshots."""

    def free_unread(self, running: Iterable[Sequence]) -> None:
        """Let go of the snapshots that the latest step read or took. By now all tokens of that step are known."""
        for slot, sequence, holding, position in self._being_taken:
            key = sequence.extend_keys()[position // KEY_BLOCK - 1]
            is_new = not self.pages.holding([key])
            self.pages.offer(slot, key)
            self.pages.release([slot])
            if position > holding.last_prompt_page:
                holding.latest_key = key if is_new else None
        self.pages.release(self._being_read)
        self._being_read = []
        self._being_taken = []
        self._coming_keys = set()

    def free(self, sequence: Sequence) -> None:
        self.pages.release([self._holdings.pop(sequence.id).slot])
        sequence.state = None
