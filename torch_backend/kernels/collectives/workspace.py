"""The memory that a group's kernels share, allocated once so that graphs can capture them.

Peers touch a rank's stage only while that rank is inside the same op, so the next op can reuse it at once.
"""

from collections.abc import Callable, Sequence
from typing import Any

import torch

from samesum.core.serving.settings import MAX_SYMMETRIC_RANKS

MAX_BLOCKS = 132
PUSH_THREADS = 512  # each sends 8 bytes at a time, as 16 with their epochs
MAX_TILES = 256  # of a norm whose rows are cut into several
MAX_SEGMENTS = 32  # tiles in one row of a norm

# Words of `Workspace.state`. The PTX in `waits` reads them.
ERROR, DEADLINE, FLAG_POINTERS = 0, 1, 2
# In `Workspace.flags`, the barriers' flags [block, source] are followed by the progress words [source, block].
PROGRESS = MAX_BLOCKS * MAX_SYMMETRIC_RANKS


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

    def __init__(self, allocate: Callable[[int], Buffer], rank: int, ranks: int, blocks: int, stage_bytes: int) -> None:
        self.rank, self.ranks, self.blocks = rank, ranks, min(blocks, MAX_BLOCKS)
        self.call = 0  # the number that a kernel reports if it gives up
        self.flags = allocate(2 * PROGRESS * 4)
        self.inboxes = allocate(self.blocks * PUSH_THREADS * 2 * ranks * 16)
        self.stage, self.stage_bytes = allocate(stage_bytes), stage_bytes
        flags = self.flags.views(torch.int32)
        device = flags[rank].device
        self.state = torch.tensor([0, 0, *(copy.data_ptr() for copy in flags)], dtype=torch.int64, device=device)
        self.barrier_epochs, self.grid_epochs, self.push_epochs, self.squares, self.magnitudes = (
            torch.zeros(size, dtype=torch.int32, device=device)
            for size in (MAX_BLOCKS, MAX_BLOCKS, self.blocks * PUSH_THREADS, *[MAX_TILES * MAX_SEGMENTS] * 2)
        )

    def link(self, epochs: torch.Tensor) -> tuple[Any, ...]:
        """A waiting kernel's arguments `epochs, flags, state, rank, call`."""
        return epochs, self.flags.views(torch.int32)[self.rank], self.state, self.rank, self.call

    def set_deadline(self, seconds: float) -> None:
        self.state[DEADLINE].fill_(int(min(seconds, 1e9) * 1e9))

    def expired_wait(self) -> Callable[[], tuple[int, int] | None]:
        """Once the stream has come this far, it gives the peer and the call of the first wait that ran out."""
        word = self.state[ERROR].to("cpu", non_blocking=True)
        return lambda: ((error & 0xFF) - 1, error >> 8) if (error := int(word)) else None
