"""The memory that a group's kernels share, allocated once so that graphs can capture them.

A rank's stage is the buffer through which large messages pass. Peers touch it only while that rank is inside the same
op, so the next op can reuse it at once. Dispatch and combine have a buffer of their own, whose two halves they take in
turn.

A block's or a thread's twins are those of the same index on the other ranks. An epoch counts the barriers or rounds so
far. A flag holds the latest epoch that a peer has reached, so it never has to be cleared.
"""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import torch

from samesum.core.settings.settings import MAX_SYMMETRIC_RANKS
from samesum.torch_backend.kernels import imitation
from samesum.torch_backend.kernels.state import DEADLINE, DELAY, ERROR, FLAG_POINTERS, PACE

MAX_BLOCKS = 132
PUSH_THREADS = 512  # Each sends 8 bytes at a time, as 16 with their epochs.
MAX_TILES = 256  # of a norm whose rows are cut into several
MAX_SEGMENTS = 32  # tiles in one row of a norm
BLOCKS_PER_SENDER = 4  # of async TP, where communication has no number of SMs

# `Workspace.flags` has the twins' flags [block, source], the senders' progress [source, block], and the grid's flags.
PROGRESS = MAX_BLOCKS * MAX_SYMMETRIC_RANKS
GRID_FLAGS = 2 * PROGRESS
FLAG_BYTES = 4 * (GRID_FLAGS + MAX_SYMMETRIC_RANKS)  # After them comes the state, so that peers can reach it too.


class Buffer:
    """Holds one symmetric allocation: each rank's copy, as this rank sees it."""

    def __init__(self, copies: Sequence[torch.Tensor]) -> None:
        self._views = {torch.uint8: tuple(copies)}

    def views(self, dtype: torch.dtype) -> tuple[torch.Tensor, ...]:
        """Return each rank's copy as a flat tensor of `dtype`."""
        if dtype not in self._views:
            self._views[dtype] = tuple(copy.view(dtype) for copy in self._views[torch.uint8])
        return self._views[dtype]


class Workspace:
    """Holds one rank's buffers, flags and counters for a group's collectives.

    Epochs and the deadline live on the device, and the kernels advance the epochs, so a graph can be replayed.
    """

    def __init__(self, allocate: Callable[[int], Buffer], rank: int, ranks: int, sms: int, stage_bytes: int) -> None:
        self.rank = rank
        self.ranks = ranks
        self.stage_bytes = stage_bytes
        self.call = 0  # the number that a kernel reports if it gives up
        self.comm_sms: int | None = None  # the SMs that communication has been given
        self.overlaps = False  # whether the collectives run beside other kernels
        self.is_forked = False  # whether another fork of the group may run at the same time
        self._sms = min(sms, MAX_BLOCKS)
        self._imitated_link: tuple[float | None, float] = (None, 0)  # its GB/s, and its delay in microseconds

        # Symmetric memory, which the peers write.
        self.flags = allocate(FLAG_BYTES + 8 * (FLAG_POINTERS + ranks))
        self.inboxes = allocate(self._sms * PUSH_THREADS * 2 * ranks * 16)
        self.stage = allocate(stage_bytes)
        self.exchange = allocate(stage_bytes)  # for dispatch and combine

        flags = self.flags.views(torch.int32)
        device = flags[rank].device
        self._local_flags = flags[rank][: FLAG_BYTES // 4]
        self._states = [copy[FLAG_BYTES // 8 :] for copy in self.flags.views(torch.int64)]
        self._local_state = self._states[rank]
        pointers = [copy.data_ptr() for copy in flags]
        self._local_state[FLAG_POINTERS:] = torch.tensor(pointers, dtype=torch.int64, device=device)
        self.state = self._local_state  # what kernels get. It is an unsigned view while a link is imitated.

        def zeros(size: int) -> torch.Tensor:
            return torch.zeros(size, dtype=torch.int32, device=device)

        # Local memory, which only this rank's kernels touch.
        self.barrier_epochs = zeros(MAX_BLOCKS)  # each block's, for the barrier with its twins
        self.arrived = zeros(1)  # the blocks that have reached the grid's barrier
        self.push_epochs = zeros(self._sms * PUSH_THREADS)  # each thread's
        self.squares = zeros(MAX_TILES * MAX_SEGMENTS)  # Here the tiles of a norm's row share their sums of squares,
        self.magnitudes = zeros(MAX_TILES * MAX_SEGMENTS)  # and here their largest magnitudes, for FP8.

    @property
    def senders(self) -> int:
        """Return the number of blocks for a collective that runs beside other work."""
        if self.comm_sms:
            return max(min(self.comm_sms, self._sms // 2), 1)
        return max(self._sms // BLOCKS_PER_SENDER, 1)

    @property
    def blocks(self) -> int:
        """Return the most blocks for a kernel that waits. All must be on the GPU at once, even beside one fork's."""
        if self.overlaps and self.comm_sms:
            return self.senders
        return max(self._sms // 2, 1) if self.is_forked else self._sms

    def link(self, counters: torch.Tensor) -> tuple[Any, ...]:
        """Return a waiting kernel's arguments `counters, flags, state, rank, call`.

        `counters` is `barrier_epochs` for a barrier between twins, or `arrived` for the grid's.
        """
        return counters, self._local_flags, self.state, self.rank, self.call

    def set_deadline(self, seconds: float) -> None:
        """Set how long a wait may take before it gives up."""
        self._local_state[DEADLINE].fill_(int(min(seconds, 1e9) * 1e9))

    def end_all_waits(self) -> None:
        """Write this rank into every rank's error word, as a wait for it would once its deadline had passed."""
        for state in self._states:
            state[ERROR].fill_(self.rank + 1)

    def reset(self) -> None:
        """Go back to the first epoch, and clear the error. No rank may have a kernel running."""
        inbox = self.inboxes.views(torch.uint8)[self.rank]
        counters = (self.barrier_epochs, self.arrived, self.push_epochs, self.squares, self.magnitudes)
        for words in (self._local_flags, inbox, self._local_state[ERROR], *counters):
            words.zero_()

    @property
    def imitates(self) -> bool:
        """Return whether kernels that are launched now imitate a link."""
        return self.state is not self._local_state

    @contextmanager
    def imitating(self, gb_per_s: float | None, delay_us: float) -> Iterator[None]:
        """Make the block's kernels imitate a link of this speed, with random delays of up to `delay_us`.

        The two figures stay on the device afterwards, for the graphs that were captured meanwhile.
        """
        if (gb_per_s, delay_us) != self._imitated_link:
            self._imitated_link = (gb_per_s, delay_us)
            ns_per_mib = round(2**20 / gb_per_s) if gb_per_s else 0
            seed = 7919 * self.rank
            self._local_state[PACE].fill_(ns_per_mib)
            self._local_state[DELAY].fill_(round(1000 * delay_us) | seed << 32)
        outer_state = self.state
        self.state = self._local_state.view(torch.uint64)
        try:
            yield
        finally:
            self.state = outer_state

    def book(self, count: int) -> None:
        """Tell an imitated link that the next kernel sends `count` bytes."""
        if self.imitates:
            imitation.book_next(self.state, count)

    def expired_wait(self) -> Callable[[], tuple[int, int] | None]:
        """Start to copy the error word to the host, and return a function that reads it.

        Once the stream has come this far, that gives the peer and the call of the first wait that ran out, or None.
        """
        word = self._local_state[ERROR].to("cpu", non_blocking=True)

        def read() -> tuple[int, int] | None:
            error = int(word)
            if not error:
                return None
            peer = (error & 0xFF) - 1
            call = error >> 8
            return peer, call

        return read
