"""The memory that a group's kernels share, allocated once so that graphs can capture them.

Peers touch a rank's stage only while that rank is inside the same op, so the next op can reuse it at once. Dispatch
and combine have a buffer of their own, whose two halves they take in turn.
"""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import torch

from samesum.core.settings.settings import MAX_SYMMETRIC_RANKS
from samesum.torch_backend.kernels import imitation
from samesum.torch_backend.kernels.state import DEADLINE, DELAY, ERROR, FLAG_POINTERS, PACE

MAX_BLOCKS = 132
PUSH_THREADS = 512  # each sends 8 bytes at a time, as 16 with their epochs
MAX_TILES = 256  # of a norm whose rows are cut into several
MAX_SEGMENTS = 32  # tiles in one row of a norm
BLOCKS_PER_SENDER = 4  # of async TP, where communication has no number of SMs

# `Workspace.flags` has the twins' flags [block, source], the senders' progress [source, block], and the grid's flags.
PROGRESS = MAX_BLOCKS * MAX_SYMMETRIC_RANKS
GRID_FLAGS = 2 * PROGRESS
FLAG_BYTES = 4 * (GRID_FLAGS + MAX_SYMMETRIC_RANKS)  # after them comes the state, so that peers can reach it too


class Buffer:
    """One symmetric allocation: each rank's copy, as this rank sees it."""

    def __init__(self, copies: Sequence[torch.Tensor]) -> None:
        self._views = {torch.uint8: tuple(copies)}

    def views(self, dtype: torch.dtype) -> tuple[torch.Tensor, ...]:
        if dtype not in self._views:
            self._views[dtype] = tuple(copy.view(dtype) for copy in self._views[torch.uint8])
        return self._views[dtype]


class Workspace:
    """Epochs and the deadline live on the device, and the kernels advance the epochs, so a graph can be replayed."""

    def __init__(self, allocate: Callable[[int], Buffer], rank: int, ranks: int, sms: int, stage_bytes: int) -> None:
        self.rank, self.ranks, self._sms = rank, ranks, min(sms, MAX_BLOCKS)
        self.call = 0  # the number that a kernel reports if it gives up
        self.comm_sms: int | None = None
        self._imitated: tuple[float | None, float] = None, 0
        self.overlaps = self.is_forked = False
        self.flags = allocate(FLAG_BYTES + 8 * (FLAG_POINTERS + ranks))
        self.inboxes = allocate(self._sms * PUSH_THREADS * 2 * ranks * 16)
        self.stage, self.exchange, self.stage_bytes = allocate(stage_bytes), allocate(stage_bytes), stage_bytes
        flags = self.flags.views(torch.int32)
        self._own_flags = flags[rank][: FLAG_BYTES // 4]
        device, pointers = flags[rank].device, [copy.data_ptr() for copy in flags]
        self._states = [copy[FLAG_BYTES // 8 :] for copy in self.flags.views(torch.int64)]
        self.state = self._words = self._states[rank]
        self._words[FLAG_POINTERS:] = torch.tensor(pointers, dtype=torch.int64, device=device)
        self.barrier_epochs, self.arrived, self.push_epochs, self.squares, self.magnitudes = (
            torch.zeros(size, dtype=torch.int32, device=device)
            for size in (MAX_BLOCKS, 1, self._sms * PUSH_THREADS, *[MAX_TILES * MAX_SEGMENTS] * 2)
        )

    @property
    def senders(self) -> int:
        """The blocks of a collective that runs beside other work."""
        return max(min(self.comm_sms, self._sms // 2) if self.comm_sms else self._sms // BLOCKS_PER_SENDER, 1)

    @property
    def blocks(self) -> int:
        """The most in a kernel that waits. All must be on the GPU at once, also beside those of one fork."""
        if self.overlaps and self.comm_sms:
            return self.senders
        return max(self._sms // 2, 1) if self.is_forked else self._sms

    def link(self, counters: torch.Tensor) -> tuple[Any, ...]:
        """A waiting kernel's arguments: `barrier_epochs` or `arrived`, and `flags, state, rank, call`."""
        return counters, self._own_flags, self.state, self.rank, self.call

    def set_deadline(self, seconds: float) -> None:
        self._words[DEADLINE].fill_(int(min(seconds, 1e9) * 1e9))

    def end_all_waits(self) -> None:
        """Write this rank into every rank's error word, as a wait for it would once its deadline had passed."""
        for state in self._states:
            state[ERROR].fill_(self.rank + 1)

    def reset(self) -> None:
        """Go back to the first epoch, and clear the error. No rank may have a kernel running."""
        own_inbox = self.inboxes.views(torch.uint8)[self.rank]
        counters = (self.barrier_epochs, self.arrived, self.push_epochs, self.squares, self.magnitudes)
        for words in (self._own_flags, own_inbox, self._words[ERROR], *counters):
            words.zero_()

    @property
    def imitates(self) -> bool:
        return self.state is not self._words

    @contextmanager
    def imitating(self, gb_per_s: float | None, delay_us: float) -> Iterator[None]:
        """The two figures stay on the device afterwards, for the graphs that were captured meanwhile."""
        if (gb_per_s, delay_us) != self._imitated:
            self._imitated = gb_per_s, delay_us
            self._words[PACE].fill_(round(2**20 / gb_per_s) if gb_per_s else 0)
            self._words[DELAY].fill_(round(1000 * delay_us) | 7919 * self.rank << 32)
        before, self.state = self.state, self._words.view(torch.uint64)
        try:
            yield
        finally:
            self.state = before

    def book(self, count: int) -> None:
        """The bytes that the next kernel sends, for an imitated link."""
        if self.imitates:
            imitation.book_next(self.state, count)

    def expired_wait(self) -> Callable[[], tuple[int, int] | None]:
        """Once the stream has come this far, it gives the peer and the call of the first wait that ran out."""
        word = self._words[ERROR].to("cpu", non_blocking=True)
        return lambda: ((error & 0xFF) - 1, error >> 8) if (error := int(word)) else None
