# mypy: disable-error-code="no-untyped-def"
"""Waits for other blocks than one's twins on the peers. Each kernel may have another number of blocks."""

import triton
import triton.language as tl

from samesum.torch_backend.kernels import imitation
from samesum.torch_backend.kernels.collectives import waits, workspace

_FIRST = tl.constexpr(workspace.PROGRESS)
_PER_SOURCE = tl.constexpr(workspace.MAX_BLOCKS)
_GRID = tl.constexpr(workspace.GRID_FLAGS)


@triton.jit
def grid_epoch(flags, rank):
    """That of the latest grid barrier. It cannot change before this block has arrived at the next."""
    return tl.load(flags + _GRID + rank, volatile=True)


@triton.jit
def grid_barrier(arrived, flags, state, rank, epoch, call, RANKS: tl.constexpr):
    """Joins all blocks of all ranks. What each wrote before, all can read after.

    A rank's blocks count themselves in, and only the last tells the peers. So one word crosses each link.
    """
    imitation.dawdle(state)
    tl.debug_barrier()
    if tl.atomic_add(arrived, 1, sem="acq_rel", scope="gpu") == tl.num_programs(0) - 1:
        tl.store(arrived, 0)
        waits.signal(state, _GRID + rank, epoch, 0, RANKS)
    waits.await_flags(state, flags + _GRID, epoch, call, RANKS)


@triton.jit
def clear_progress(flags):
    """A barrier must follow, before a peer announces anything."""
    if tl.program_id(0) == 0:
        index = tl.arange(0, triton.next_power_of_2(_GRID - _FIRST))
        tl.store(flags + _FIRST + index, 0, index < _GRID - _FIRST)


@triton.jit
def announce(state, rank, count, peer):
    """A peer that has seen `count` can read what this block wrote before."""
    waits.signal(state, _FIRST + rank * _PER_SOURCE + tl.program_id(0), count, peer, 1)


@triton.jit
def wait_for(flags, state, call, count, source, blocks, lanes):
    """Waits until the first `blocks` blocks of this rank have announced `count`. `lanes` is an arange."""
    for start in range(0, blocks, lanes.shape[0]):
        words = flags + _FIRST + source * _PER_SOURCE + tl.minimum(start + lanes, blocks - 1)
        waits.reach(words, count, source, state, call, "acquire.sys")
    tl.debug_barrier()
    imitation.dawdle(state)
