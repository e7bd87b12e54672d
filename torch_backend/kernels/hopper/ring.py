# mypy: disable-error-code="no-untyped-def"
"""A ring of buffers in shared memory, which one producer warp fills by TMA and one or two consumers empty.

A consumer is four warps with 64 rows of their own. While it works on its accumulator, the other keeps the tensor cores
busy. These waits are within a block, and end unless a kernel is wrong.
"""

from functools import cache
from typing import Any, NamedTuple

import torch
import triton.language as tl
from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import fence_async_shared, mbarrier, tma
from triton.experimental.gluon.nvidia.hopper import TensorDescriptor

ROWS = gl.constexpr(64)
PRODUCER_REGISTERS = gl.constexpr(40)

# Triton 3.6 has only the long names, and 3.9 only the short ones.
load = getattr(tma, "async_load", None) or tma.async_copy_global_to_shared
store = getattr(tma, "async_store", None) or tma.async_copy_shared_to_global


class Ring(NamedTuple):
    """Two barriers for each slot."""

    full: Any
    free: Any


class Stages(NamedTuple):
    """The slots' two buffers: x and the weight, or the keys and the values."""

    ring: Ring
    left: Any
    right: Any


@cache
def _layout(columns: int, itemsize: int) -> gl.NVMMASharedLayout:
    return gl.NVMMASharedLayout(min(columns * itemsize, 128), 8 * itemsize, rank=2)


def descriptor(x: torch.Tensor, rows: int, columns: int) -> TensorDescriptor:
    return TensorDescriptor.from_tensor(x, [rows, columns], _layout(columns, x.itemsize))


def options(consumers: int, registers: int) -> dict[str, int]:
    """A block takes the registers of four warps for its producer too."""
    return {"num_warps": 4, "maxnreg": (consumers * registers + PRODUCER_REGISTERS.value) // (consumers + 1) // 8 * 8}


@gluon.constexpr_function
def product_layout(columns, dtype):
    return gl.NVMMADistributedLayout([3, 0], [4, 1], [16, columns, 256 // dtype.primitive_bitwidth])


@gluon.constexpr_function
def vectors(size):
    return gl.BlockedLayout([1, 8], [256 // size, size // 8], [4, 1], [1, 0])


@gluon.jit
def buffers(like, COUNT: gl.constexpr, HEIGHT: gl.constexpr = ROWS):
    """For blocks of the descriptor `like`."""
    return gl.allocate_shared_memory(like.dtype, [COUNT, HEIGHT, like.block_shape[1]], like.layout)


@gluon.jit
def barriers(STAGES: gl.constexpr, CONSUMERS: gl.constexpr):
    full = gl.allocate_shared_memory(gl.int64, [STAGES, 1], mbarrier.MBarrierLayout())
    free = gl.allocate_shared_memory(gl.int64, [STAGES, 1], mbarrier.MBarrierLayout())
    for slot in gl.static_range(STAGES):
        mbarrier.init(full.index(slot), count=1)
        mbarrier.init(free.index(slot), count=CONSUMERS)
    return Ring(full, free)


@gluon.jit
def reserve(ring, step, BYTES: gl.constexpr):
    """The producer's slot for this step, and the barrier that its copies must report to."""
    full, free = ring
    slot = step % full.shape[0]
    mbarrier.wait(free.index(slot), step // full.shape[0] & 1 ^ 1)
    mbarrier.expect(full.index(slot), BYTES)
    return slot, full.index(slot)


@gluon.jit
def take(ring, step):
    full = ring.full
    slot = step % full.shape[0]
    mbarrier.wait(full.index(slot), step // full.shape[0] & 1)
    return slot


@gluon.jit
def release(ring, slot, wanted=True):
    tl.debug_barrier()  # one thread arrives for all four warps
    mbarrier.arrive(ring.free.index(slot), pred=wanted)


@gluon.jit
def publish(buffer, values):
    """Stores what the tensor cores or TMA read next."""
    buffer.store(values)
    fence_async_shared()
    tl.debug_barrier()


@gluon.constexpr_function
def _turn_ptx(action, consumer):
    return f"bar.{action} {14 + consumer}, 256; mov.b32 $0, 0;"  # the compiler numbers its own barriers from 0


@gluon.jit
def await_turn(CONSUMER: gl.constexpr, CONSUMERS: gl.constexpr):
    """Two consumers that run in step want the tensor cores at once, and leave them idle at once. So they take turns."""
    if CONSUMERS == 2:
        tl.inline_asm_elementwise(_turn_ptx("sync", CONSUMER), "=r", [], tl.int32, is_pure=False, pack=1)


@gluon.jit
def pass_turn(CONSUMER: gl.constexpr, CONSUMERS: gl.constexpr):
    if CONSUMERS == 2:
        tl.inline_asm_elementwise(_turn_ptx("arrive", 1 - CONSUMER), "=r", [], tl.int32, is_pure=False, pack=1)
