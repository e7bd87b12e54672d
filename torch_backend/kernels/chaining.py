# mypy: disable-error-code="no-untyped-def"
"""Programmatic dependent launch: a kernel's blocks start while the kernel before it still runs.

A kernel launched with `early()` must call `follow` before it touches what an earlier one may still use. The next
kernel's blocks may fill a shared GPU, so a kernel that waits for peers calls `lead` only once it has heard from them.
"""

import triton
import triton.language as tl
from triton.language.extra.cuda import gdc_launch_dependents, gdc_wait
from triton.language.target_info import cuda_capability_geq

from samesum.core.cards import HOPPER
from samesum.torch_backend.kernels import device


def early() -> dict[str, bool]:
    """Return the launch option that lets a kernel start early, on the cards that can."""
    return {"launch_pdl": device.card().architecture >= HOPPER}


@triton.jit
def follow():
    """Wait until the previous kernel has ended and its writes are visible."""
    if cuda_capability_geq(9):
        gdc_wait()


@triton.jit
def lead():
    """Let the next kernel start, once every block has called this."""
    if cuda_capability_geq(9):
        gdc_launch_dependents()


@triton.jit
def follow_and_lead():
    """Wait for the previous kernel, and then let the next one start."""
    follow()
    lead()


@triton.jit
def prefetch(pointers, count):
    """Ask the L2 cache for `count` bytes at each pointer, both multiples of 16. This may come before `follow`."""
    if cuda_capability_geq(9):
        ptx: tl.constexpr = "cp.async.bulk.prefetch.L2.global [$1], $2; mov.b32 $0, 0;"
        tl.inline_asm_elementwise(ptx, "=r,l,r", [pointers.to(tl.int64), count], tl.int32, is_pure=False, pack=1)
