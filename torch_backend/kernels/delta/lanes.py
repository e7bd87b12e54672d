# mypy: disable-error-code="no-untyped-def, assignment"
"""Holds a state's lines in registers, for the scans. A line is a column or a row of a head's matrix.

Every tensor here has one element for each thread of the block, and a thread's several values are a tuple. That leaves
the compiler no layout to choose. Eight threads of a warp hold a line, one for each chain of its dot products, and the
same eight hold `LINES` lines, so that one load of a token's vector serves all of them.

Each of the eight is responsible for one of those lines, which is its first. Its line i is that of the thread whose
chain differs from its own by the bits of i. So the threads add the chains of all lines, and hand the results back,
with a few exchanges and no selection.
"""

from typing import NamedTuple

import triton
import triton.language as tl
from triton.language.target_info import cuda_capability_geq

from samesum.core.numerics.constants import DELTA_CHAINS, DELTA_RUN
from samesum.torch_backend import delta
from samesum.torch_backend.kernels import launcher, tiles

CHAINS = tl.constexpr(DELTA_CHAINS)
RUN = tl.constexpr(DELTA_RUN)
TURN = tl.constexpr(delta.TURN)
BLOCK_LINES = tl.constexpr(32)  # the lines of one block
AHEAD = tl.constexpr(8)  # how many rows before its use a row is prefetched
_SECTOR_BYTES = tl.constexpr(32)
_WARPS_TO_FILL_AN_SM = 7


class Lanes(NamedTuple):
    """Says what each thread of a block holds."""

    thread: tl.tensor
    chain: tl.tensor
    line: tl.tensor  # the one that it is responsible for, among its head's
    stores: tl.tensor  # whether it is the first thread with that line


def line_counts(lines: int) -> tuple[int, ...]:
    """Return the `LINES` of each launch for a scan of so many lines. There is one, unless kernels are only loaded.

    With 4 a scan takes fewer instructions. With 2 it has twice the warps, which is faster while SMs would be idle.
    """
    if launcher.is_loading_only():
        return (2, 4)
    return (4,) if lines // 16 >= _WARPS_TO_FILL_AN_SM * tiles.count_sms() else (2,)


def warps_for(line_count: int) -> int:
    """Return the warps of a block whose threads hold so many lines."""
    return BLOCK_LINES.value * DELTA_CHAINS // line_count // 32


@triton.constexpr_function
def _ptx(text, number):
    """Put a number in the place of N."""
    return text.replace("N", str(number))


@triton.jit
def lanes_of(block, LINES: tl.constexpr):
    """Return the `Lanes` of a head's block. Neighbouring threads have the same chain, and so the same addresses."""
    thread = tl.arange(0, BLOCK_LINES * CHAINS // LINES)
    chain = thread % 32 // 4
    group = thread // 32 * 4 + thread % 4
    return Lanes(thread, chain, block * BLOCK_LINES + group * LINES + chain % LINES, chain < LINES)


@triton.jit
def _exchange(x, BITS: tl.constexpr):
    """Return the x of the thread that has the same lines, and whose chain differs by `BITS`."""
    if cuda_capability_geq(8):
        ptx: tl.constexpr = _ptx("shfl.sync.bfly.b32 $0, $1, N, 31, -1;", 4 * BITS)
        return tl.inline_asm_elementwise(ptx, "=f,f", [x], tl.float32, is_pure=False, pack=1)
    else:  # Triton's interpreter runs no PTX.
        return tl.gather(x, tl.arange(0, x.shape[0]) ^ (4 * BITS), 0)


@triton.jit
def load_vector(start, lanes, SIZE: tl.constexpr):
    """Load each thread's chain of an fp32 vector that is aligned to 16 bytes, as a tuple."""
    pointers = start + lanes.chain * RUN
    values = ()
    for offset in tl.static_range(0, SIZE, TURN):
        if cuda_capability_geq(8):
            run = tl.inline_asm_elementwise(
                _ptx("ld.global.v4.f32 {$0, $1, $2, $3}, [$4 + N];", 4 * offset),
                "=f,=f,=f,=f,l",
                [pointers.to(tl.int64)],
                (tl.float32, tl.float32, tl.float32, tl.float32),
                is_pure=False,
                pack=1,
            )
            values += (run[0], run[1], run[2], run[3])
        else:
            for index in tl.static_range(RUN):
                values += (tl.load(pointers + offset + index),)
    return values


@triton.jit
def _store_vector(start, values, lanes):
    """Store what `load_vector` loads."""
    pointers = start + lanes.chain * RUN
    for first in tl.static_range(0, len(values), RUN):
        if cuda_capability_geq(8):
            tl.inline_asm_elementwise(
                _ptx("st.global.v4.f32 [$1 + N], {$2, $3, $4, $5}; mov.b32 $0, 0;", 4 * CHAINS * first),
                "=r,l,f,f,f,f",
                [pointers.to(tl.int64), values[first], values[first + 1], values[first + 2], values[first + 3]],
                tl.int32,
                is_pure=False,
                pack=1,
            )
        else:
            for index in tl.static_range(RUN):
                tl.store(pointers + CHAINS * first + index, values[first + index])


@triton.jit
def _line_start(matrix, lanes, index, SIZE: tl.constexpr):
    """Return the line of the stored matrix that has a thread's line `index`.

    A chain's part of a line is stored in the line that differs from it by the chain's low bits. So the eight threads
    move whole sectors together, and the layout is the same for any `LINES`.
    """
    return matrix + (lanes.line ^ index ^ (lanes.chain % 4)) * SIZE


@triton.jit
def zero_lines(lanes, SIZE: tl.constexpr, LINES: tl.constexpr):
    """Return a state of +0: a tuple of lines, each like a result of `load_vector`."""
    line = ()
    for _ in tl.static_range(SIZE // CHAINS):
        line += (tl.zeros(lanes.thread.shape, tl.float32),)
    lines = ()
    for _ in tl.static_range(LINES):
        lines += (line,)
    return lines


@triton.jit
def load_lines(matrix, lanes, SIZE: tl.constexpr, LINES: tl.constexpr):
    """Load the block's lines of a head's matrix, which `store_lines` has stored."""
    lines = ()
    for index in tl.static_range(LINES):
        lines += (load_vector(_line_start(matrix, lanes, index, SIZE), lanes, SIZE),)
    return lines


@triton.jit
def store_lines(matrix, lines, lanes):
    """Store the block's lines of a head's matrix."""
    for index in tl.static_range(len(lines)):
        _store_vector(_line_start(matrix, lanes, index, CHAINS * len(lines[0])), lines[index], lanes)


@triton.jit
def added(lines, other_lines):
    """Add two states."""
    sums = ()
    for index in tl.static_range(len(lines)):
        line = ()
        for element in tl.static_range(len(lines[0])):
            line += (lines[index][element] + other_lines[index][element],)
        sums += (line,)
    return sums


@triton.jit
def decayed(lines, decay):
    """Multiply a state by a number."""
    products = ()
    for index in tl.static_range(len(lines)):
        line = ()
        for element in tl.static_range(len(lines[0])):
            line += (lines[index][element] * decay,)
        products += (line,)
    return products


@triton.jit
def plus_outer(lines, vector, factor):
    """Add to each line the vector times that line's factor, with an FMA. A thread has the factor of its first line."""
    sums = ()
    for index in tl.static_range(len(lines)):
        line_factor = factor if index == 0 else _exchange(factor, index)
        line = ()
        for element in tl.static_range(len(vector)):
            line += (tl.fma(vector[element], line_factor, lines[index][element]),)
        sums += (line,)
    return sums


@triton.jit
def dot(lines, vector):
    """Return for each thread the product of its first line and the vector: 8 chains from +0, added as neighbours."""
    sums = ()
    for index in tl.static_range(len(lines)):
        chain = tl.zeros(vector[0].shape, tl.float32)
        for element in tl.static_range(len(vector)):
            chain = tl.fma(lines[index][element], vector[element], chain)
        sums += (chain,)
    for level in tl.static_range(3):
        # A thread keeps every second line, and gives the others to its neighbour in the tree, who keeps those.
        kept = ()
        for index in tl.static_range(0, len(sums), 2):
            kept += (sums[index] + _exchange(sums[(index + 1) % len(sums)], 1 << level),)
        sums = kept
    return sums[0]


@triton.jit
def start_prefetching(lanes):
    """Return a plan for `prefetch` that has no stream yet: each thread's address and stride, and its place in line."""
    return tl.zeros(lanes.thread.shape, tl.int64), tl.zeros(lanes.thread.shape, tl.int32), lanes.thread


@triton.jit
def with_stream(plan, start, COUNT: tl.constexpr, STRIDE: tl.constexpr):
    """Give the next threads a sector each of the `COUNT` elements at `start`, whose rows lie `STRIDE` apart.

    The threads that are left get the last of those sectors, so every thread has an address in some tensor.
    """
    address, stride, place = plan
    ITEMSIZE: tl.constexpr = start.dtype.element_ty.primitive_bitwidth // 8
    SECTORS: tl.constexpr = (COUNT * ITEMSIZE + _SECTOR_BYTES - 1) // _SECTOR_BYTES
    address = tl.where(place >= 0, start.to(tl.int64) + tl.minimum(place, SECTORS - 1) * _SECTOR_BYTES, address)
    return address, tl.where(place >= 0, STRIDE * ITEMSIZE, stride), place - SECTORS


@triton.jit
def prefetch(plan, row):
    """Ask the L1 cache for all that the block reads of a row, with one instruction."""
    if cuda_capability_geq(8):
        ptx: tl.constexpr = "{ .reg .b64 a; mad.wide.s32 a, $2, $3, $1; prefetch.global.L1 [a]; mov.b32 $0, 0; }"
        tl.inline_asm_elementwise(ptx, "=r,l,r,r", [plan[0], plan[1], row], tl.int32, is_pure=False, pack=1)
