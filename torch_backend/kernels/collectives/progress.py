# mypy: disable-error-code="no-untyped-def"
"""Waits for other blocks than a block's twins: a barrier for the whole grid, and the progress of a peer's senders.

Each kernel may have another number of blocks.
"""

import triton
import triton.language as tl

from samesum.torch_backend.kernels import imitation
from samesum.torch_backend.kernels.collectives import waits, workspace

_PROGRESS = tl.constexpr(workspace.PROGRESS)
_WORDS_PER_SOURCE = tl.constexpr(workspace.MAX_BLOCKS)
_GRID_FLAGS = tl.constexpr(workspace.GRID_FLAGS)


@triton.jit
def grid_epoch(flags, rank):
    """Return the epoch of the latest grid barrier. It cannot change before this block has arrived at the next."""
    return tl.load(flags + _GRID_FLAGS + rank, volatile=True)


@triton.jit
def grid_barrier(arrived, flags, state, rank, epoch, call, RANKS: tl.constexpr):
    """Join all blocks of all ranks. What each wrote before, all can read after.

    A rank's blocks count themselves in `arrived`, and only the last tells the peers. So one word crosses each link.
    """
    imitation.dawdle(state)
    tl.debug_barrier()  # One thread counts the block in, so all warps must have finished their reads and writes.
    is_last = tl.atomic_add(arrived, 1, sem="acq_rel", scope="gpu") == tl.num_programs(0) - 1
    if is_last:
        tl.store(arrived, 0)
        waits.signal(state, _GRID_FLAGS + rank, epoch, first_peer=0, peers=RANKS)
    waits.await_flags(state, flags + _GRID_FLAGS, epoch, call, RANKS)


@triton.jit
def clear_progress(flags):
    """Set all senders' progress on this rank to 0. A barrier must follow, before a peer announces anything."""
    WORDS: tl.constexpr = _GRID_FLAGS - _PROGRESS
    if tl.program_id(0) == 0:
        offsets = tl.arange(0, triton.next_power_of_2(WORDS))
        tl.store(flags + _PROGRESS + offsets, 0, offsets < WORDS)


@triton.jit
def announce(state, rank, count, peer):
    """Tell `peer` that this block has come as far as `count`. It can then read what the block wrote before."""
    word = _PROGRESS + rank * _WORDS_PER_SOURCE + tl.program_id(0)
    waits.signal(state, word, count, first_peer=peer, peers=1)


@triton.jit
def wait_for(flags, state, call, count, source, blocks, lanes):
    """Wait until the first `blocks` blocks of the rank `source` have announced `count`. `lanes` is an arange."""
    for first_block in range(0, blocks, lanes.shape[0]):
        words = flags + _PROGRESS + source * _WORDS_PER_SOURCE + tl.minimum(first_block + lanes, blocks - 1)
        waits.reach(words, count, source, state, call, "acquire.sys")
    tl.debug_barrier()  # Each thread has waited for only some of the blocks, and reads what all of them wrote.
    imitation.dawdle(state)
