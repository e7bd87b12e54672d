# mypy: disable-error-code="no-untyped-def"
"""A slow link and random delays, for experiments and stress tests on one GPU.

A group turns them on by passing its state words as unsigned. With signed words, all of this compiles to nothing.

The link is a queue in front of each rank. A sender books its bytes, which moves the time at which the link is free, and
the signal that ends a transfer waits for that time, as a release waits for earlier stores.
The data itself moves at the speed of memory.
"""

import triton
import triton.language as tl

from samesum.torch_backend.kernels import launcher
from samesum.torch_backend.kernels.state import DELAY, LINK_FREE, PACE

# Half of an H100's SMs can have this many bytes on their way out of shared memory.
BUFFERED_BYTES = tl.constexpr(2 << 20)

# Both the time slice, which the rank's warps share, and a warp's own clock choose how often the delay is halved.
_DAWDLE = tl.constexpr(f"""{{
    .reg .b32 most, seed, slice, own;
    .reg .b64 now;
    ld.relaxed.gpu.global.v2.b32 {{most, seed}}, [$1+{8 * DELAY}];
    mov.u64 now, %globaltimer;
    shr.u64 now, now, 17;
    cvt.u32.u64 slice, now;
    add.u32 slice, slice, seed;
    mul.lo.u32 slice, slice, 0x9E3779B1;
    shr.u32 slice, slice, 29;
    mov.u32 own, %clock;
    mul.lo.u32 own, own, 0x9E3779B1;
    shr.u32 own, own, 28;
    add.u32 own, own, slice;
    shr.u32 most, most, own;
    nanosleep.u32 most;
    mov.b32 $0, 0;
}}""")
_BOOK = tl.constexpr(f"""{{
    .reg .pred first;
    .reg .b32 thread;
    .reg .b64 now, cost;
    mov.u32 thread, %tid.x;
    rem.u32 thread, thread, $3;
    setp.eq.u32 first, thread, 0;
    ld.relaxed.gpu.global.b64 cost, [$1+{8 * PACE}];
    mul.lo.u64 cost, cost, $2;
    shr.u64 cost, cost, 20;
    mov.u64 now, %globaltimer;
    @first red.relaxed.gpu.global.max.u64 [$1+{8 * LINK_FREE}], now;
    @first red.relaxed.gpu.global.add.u64 [$1+{8 * LINK_FREE}], cost;
    mov.b32 $0, 0;
}}""")
_AWAIT = tl.constexpr(f"""{{
    .reg .pred early;
    .reg .b64 now, end, slack;
    ld.relaxed.gpu.global.b64 end, [$1+{8 * LINK_FREE}];
    ld.relaxed.gpu.global.b64 slack, [$1+{8 * PACE}];
    mul.lo.u64 slack, slack, $2;
    shr.u64 slack, slack, 20;
    sub.s64 end, end, slack;
    mov.u64 now, %globaltimer;
    add.s64 now, now, 1000000000;
    min.s64 end, end, now;
PAUSE:
    mov.u64 now, %globaltimer;
    setp.lt.s64 early, now, end;
    @early nanosleep.u32 100;
    @early bra PAUSE;
    mov.b32 $0, 0;
}}""")


@triton.jit
def dawdle(state):
    """Delay each warp by a random time."""
    if state.dtype.element_ty == tl.uint64:
        tl.inline_asm_elementwise(_DAWDLE, "=r,l", [state.to(tl.int64)], tl.int32, is_pure=False, pack=1)


@triton.jit
def book(state, count, THREADS: tl.constexpr):
    """Queue `count` bytes on the link, once for every `THREADS` threads that call this."""
    if state.dtype.element_ty == tl.uint64:
        operands = [state.to(tl.int64), tl.cast(count, tl.int64), tl.cast(THREADS, tl.int32)]
        tl.inline_asm_elementwise(_BOOK, "=r,l,l,r", operands, tl.int32, is_pure=False, pack=1)


@triton.jit
def await_link(state, pending_bytes):
    """Wait until only `pending_bytes` of the bytes booked so far are still queued, or for a second at most."""
    if state.dtype.element_ty == tl.uint64:
        operands = [state.to(tl.int64), tl.cast(pending_bytes, tl.int64)]
        tl.inline_asm_elementwise(_AWAIT, "=r,l,l", operands, tl.int32, is_pure=False, pack=1)


@triton.jit
def send_tile(state, count, THREADS: tl.constexpr):
    """Imitate a matmul's store of `count` bytes to a peer, which stalls only when the buffers are full."""
    dawdle(state)
    await_link(state, BUFFERED_BYTES)
    book(state, count, THREADS)


@triton.jit(do_not_specialize=["count"])
def _book(state, count):
    """Queue `count` bytes on the link, from a single warp."""
    book(state, count, THREADS=32)


def book_next(state: object, count: int) -> None:
    """Queue `count` bytes for the next collective, whose blocks then stay on their SMs until those have gone."""
    launcher.run(_book, (1,), state, count, num_warps=1)
