# mypy: disable-error-code="no-untyped-def"
"""A ring of buffers in shared memory, which one producer warp fills by TMA and up to three consumers empty.

A consumer is four warps with 64 rows of their own. While it works on its accumulator, another keeps the tensor cores
busy. Both sides count the steps of their loops, and step i uses slot i modulo the number of slots. The producer calls
`reserve` and then `load`. A consumer calls `take`, reads the slot, and calls `release`.

These waits are within a block, and end unless a kernel is wrong.
"""

from functools import cache
from typing import Any, NamedTuple

import torch
import triton.language as tl
from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import fence_async_shared, mbarrier, tma
from triton.experimental.gluon.nvidia.hopper import TensorDescriptor

from samesum.torch_backend.kernels import descriptors

ROWS = gl.constexpr(64)  # of one consumer
PRODUCER_REGISTERS = gl.constexpr(40)

# Triton 3.6 has only the long names, and 3.9 only the short ones.
load = getattr(tma, "async_load", None) or tma.async_copy_global_to_shared
store = getattr(tma, "async_store", None) or tma.async_copy_shared_to_global


class Ring(NamedTuple):
    """Holds two barriers for each slot."""

    full: Any  # keeps the consumers from reading a slot before its copies have landed
    free: Any  # keeps the producer from overwriting a slot that a consumer still reads


class Stages(NamedTuple):
    """Holds a ring's barriers and each slot's two buffers: x and the weight, or the keys and the values."""

    ring: Ring
    left: Any
    right: Any


@cache
def _shared_layout(columns: int, itemsize: int) -> gl.NVMMASharedLayout:
    swizzle_bytes = min(columns * itemsize, 128)
    return gl.NVMMASharedLayout(swizzle_bytes, 8 * itemsize, rank=2)


def descriptor(x: torch.Tensor, rows: int, columns: int) -> TensorDescriptor:
    """Return a TMA descriptor that moves blocks [rows columns] of the matrix `x`."""
    return descriptors.for_gluon(x, [rows, columns], _shared_layout(columns, x.itemsize))


def options(consumers: int, registers: int) -> dict[str, int]:
    """Return the launch options that leave each thread of a consumer this many registers.

    A block takes the registers of four warps for its producer too.
    """
    mean_registers = (consumers * registers + PRODUCER_REGISTERS.value) // (consumers + 1)
    return {"num_warps": 4, "maxnreg": mean_registers // 8 * 8}


@gluon.constexpr_function
def product_layout(columns, dtype):
    """Return the layout in which wgmma leaves a product with this many columns, for factors of `dtype`."""
    depth = 256 // dtype.primitive_bitwidth
    return gl.NVMMADistributedLayout(version=[3, 0], warps_per_cta=[4, 1], instr_shape=[16, columns, depth])


@gluon.constexpr_function
def vectors(size):
    """Return a layout for rows of `size` elements, in which a thread has 8 neighbours and moves them as one vector."""
    return gl.BlockedLayout(
        size_per_thread=[1, 8], threads_per_warp=[256 // size, size // 8], warps_per_cta=[4, 1], order=[1, 0]
    )


@gluon.jit
def buffers(like, COUNT: gl.constexpr, HEIGHT: gl.constexpr = ROWS):
    """Allocate `COUNT` buffers of `HEIGHT` rows, with the dtype, width and layout of the descriptor `like`."""
    return gl.allocate_shared_memory(like.dtype, [COUNT, HEIGHT, like.block_shape[1]], like.layout)


@gluon.jit
def barriers(STAGES: gl.constexpr, CONSUMERS: gl.constexpr):
    """Allocate the barriers of a ring with `STAGES` slots, each of which all consumers must release."""
    full = gl.allocate_shared_memory(gl.int64, [STAGES, 1], mbarrier.MBarrierLayout())
    free = gl.allocate_shared_memory(gl.int64, [STAGES, 1], mbarrier.MBarrierLayout())
    for slot in gl.static_range(STAGES):
        mbarrier.init(full.index(slot), count=1)
        mbarrier.init(free.index(slot), count=CONSUMERS)
    return Ring(full, free)


@gluon.jit
def reserve(ring, step, BYTES: gl.constexpr):
    """Wait until this step's slot is free. Return it, and the barrier that its `BYTES` of copies must report to."""
    SLOTS: gl.constexpr = ring.full.shape[0]
    slot = step % SLOTS
    free = ring.free.index(slot)
    phase = step // SLOTS & 1
    mbarrier.wait(free, phase ^ 1)  # for the lap before this one, so the first lap does not wait
    mbarrier.expect(ring.full.index(slot), BYTES)
    return slot, ring.full.index(slot)


@gluon.jit
def take(ring, step):
    """Wait until this step's copies have landed, and return their slot."""
    SLOTS: gl.constexpr = ring.full.shape[0]
    slot = step % SLOTS
    full = ring.full.index(slot)
    phase = step // SLOTS & 1
    mbarrier.wait(full, phase)
    return slot


@gluon.jit
def release(ring, slot, wanted=True):
    """Tell the producer that this consumer has finished reading a slot, if `wanted`."""
    tl.debug_barrier()  # One thread arrives for all four warps, so all must be done with the slot.
    mbarrier.arrive(ring.free.index(slot), pred=wanted)


@gluon.jit
def publish(buffer, values):
    """Store `values` in a shared buffer that the tensor cores or TMA read next."""
    buffer.store(values)
    fence_async_shared()  # They read by another path than ordinary stores take.
    tl.debug_barrier()  # No warp may start that read before all have stored their part.


@gluon.constexpr_function
def _turn_ptx(action, consumer):
    barrier = 14 + consumer  # The compiler numbers its own barriers from 0.
    return f"bar.{action} {barrier}, 256; mov.b32 $0, 0;"


@gluon.jit
def await_turn(CONSUMER: gl.constexpr, CONSUMERS: gl.constexpr):
    """Wait until the other of two consumers calls `pass_turn`. One consumer, or three, do not wait.

    Two consumers that run in step want the tensor cores at once, and leave them idle at once. So they take turns.
    """
    if CONSUMERS == 2:
        tl.inline_asm_elementwise(_turn_ptx("sync", CONSUMER), "=r", [], tl.int32, is_pure=False, pack=1)


@gluon.jit
def pass_turn(CONSUMER: gl.constexpr, CONSUMERS: gl.constexpr):
    """Let the other of two consumers start its next wgmma."""
    if CONSUMERS == 2:
        tl.inline_asm_elementwise(_turn_ptx("arrive", 1 - CONSUMER), "=r", [], tl.int32, is_pure=False, pack=1)
