# mypy: disable-error-code="no-untyped-def"
"""The matmul for large tiles and for FP8: each block loops over tiles, and its loads never pause between them."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from triton.experimental import gluon
from triton.experimental.gluon import language as gl

from samesum.core.numerics import fp8
from samesum.core.numerics.formats import ceil_div, next_power_of_two
from samesum.core.settings.settings import MAX_SYMMETRIC_RANKS
from samesum.torch_backend.kernels import chaining, device, launcher, products
from samesum.torch_backend.kernels.hopper import lora_steps, ring
from samesum.torch_backend.kernels.hopper.matmul_warps import SPILLED_PIECES, Job, consume, produce
from samesum.torch_backend.kernels.hopper.ring import PRODUCER_REGISTERS, ROWS, Stages
from samesum.torch_backend.kernels.rope import RopeTensors
from samesum.torch_backend.kernels.tiles import blocks_beside, free_sms, specialised_tile
from samesum.torch_backend.lora import LoraTerm

REGISTERS = gl.constexpr(232)  # of a thread, with one or two consumers
REGISTERS_OF_THREE = gl.constexpr(152)
NODE_REGISTERS = 192  # for the accumulators and the waiting nodes together


class Arrivals(NamedTuple):
    """Says how to wait for rows of x that are still on their way."""

    wait: Any  # The producer calls `wait(arguments, first row, last row, lanes)` before each tile.
    arguments: tuple[Any, ...]
    senders: int  # the SMs that communication has been given, or 0


@gluon.jit(
    do_not_specialize=[
        "rows_per_out",
        "tiles",
        "m",
        "k_blocks",
        "first_row",
        "steps",
        "extra_steps",
        "heads",
        "kv_heads",
    ]
)
def _specialised_matmul(
    x_desc,
    w_desc,
    h_desc,  # With an adapter, these two load the factors of a `WideTerm`.
    b_desc,
    out0,  # Triton 3.6 takes no tuple of descriptors. The first `OUTS` are used.
    out1,
    out2,
    out3,
    out4,
    out5,
    out6,
    out7,
    prefetch,
    extras,
    spill,
    rows_per_out,
    tiles,
    m,
    n,
    k_blocks,
    first_row,
    steps,
    extra_steps,
    rope_tensors,
    heads,
    kv_heads,
    link,
    wait_arguments,
    WAIT: gl.constexpr,
    OUTS: gl.constexpr,
    LEAVES: gl.constexpr,
    SHARED_LEAVES: gl.constexpr,
    STAGES: gl.constexpr,
    TILE: gl.constexpr,
    PARTS: gl.constexpr,
):
    """Compute x w^T. Each leaf of K is summed in fp32 and rounded, and the leaves are added pairwise in the dtype.

    `chains` and `leaves` have the details of that order, and `Job` describes the arguments.
    """
    outs = (out0, out1, out2, out3, out4, out5, out6, out7)[:OUTS]
    CONSUMERS: gl.constexpr = TILE.rows // ROWS
    BUFFERS: gl.constexpr = TILE.columns // outs[0].block_shape[1] if SHARED_LEAVES < LEAVES else 1
    HEIGHT: gl.constexpr = outs[0].block_shape[0]
    w_buffers = ring.buffers(w_desc, STAGES, TILE.depth if TILE.n_major else TILE.columns)
    stages = Stages(ring.barriers(STAGES, CONSUMERS), ring.buffers(x_desc, STAGES * CONSUMERS), w_buffers)
    if prefetch is not None:
        lanes = gl.arange(0, 128, gl.BlockedLayout([1], [32], [4], [0]))
        products.prefetch_weight(prefetch, n, lanes, m, extras.apart, TILE)
    if WAIT is None:  # Otherwise it runs beside the kernel before it, which sends the rows.
        chaining.follow_and_lead()

    job = Job(
        stages=stages,
        extras=extras,
        outs=outs,
        spill=spill,
        rows_per_out=rows_per_out,
        tiles=tiles,
        m=m,
        n=n,
        k_blocks=k_blocks,
        first_row=first_row,
        steps=steps,
        lora_steps=extra_steps,
        rope_tensors=rope_tensors,
        heads=heads,
        kv_heads=kv_heads,
        link=link,
    )
    if CONSUMERS == 1:
        gl.warp_specialize(
            [
                (consume, (job, ring.buffers(outs[0], BUFFERS, HEIGHT), 0, LEAVES, SHARED_LEAVES, TILE)),
                (produce, (x_desc, w_desc, h_desc, b_desc, job, wait_arguments, WAIT, LEAVES, TILE, PARTS)),
            ],
            worker_num_warps=[1],
            worker_num_regs=[PRODUCER_REGISTERS],
        )
    elif CONSUMERS == 2:
        gl.warp_specialize(
            [
                (consume, (job, ring.buffers(outs[0], BUFFERS, HEIGHT), 0, LEAVES, SHARED_LEAVES, TILE)),
                (consume, (job, ring.buffers(outs[0], BUFFERS, HEIGHT), 1, LEAVES, SHARED_LEAVES, TILE)),
                (produce, (x_desc, w_desc, h_desc, b_desc, job, wait_arguments, WAIT, LEAVES, TILE, PARTS)),
            ],
            worker_num_warps=[4, 1],
            worker_num_regs=[REGISTERS, PRODUCER_REGISTERS],
        )
    else:
        gl.warp_specialize(
            [
                (consume, (job, ring.buffers(outs[0], BUFFERS, HEIGHT), 0, LEAVES, SHARED_LEAVES, TILE)),
                (consume, (job, ring.buffers(outs[0], BUFFERS, HEIGHT), 1, LEAVES, SHARED_LEAVES, TILE)),
                (consume, (job, ring.buffers(outs[0], BUFFERS, HEIGHT), 2, LEAVES, SHARED_LEAVES, TILE)),
                (produce, (x_desc, w_desc, h_desc, b_desc, job, wait_arguments, WAIT, LEAVES, TILE, PARTS)),
            ],
            worker_num_warps=[4, 4, 1],
            worker_num_regs=[REGISTERS_OF_THREE, REGISTERS_OF_THREE, PRODUCER_REGISTERS],
        )

    if WAIT is not None:  # noqa: SIM102 (decided at compile time)
        if gl.program_id(0) == gl.num_programs(0) - 1:
            chaining.follow()  # The kernel after this one must also come after the senders.


def multiply(
    x: torch.Tensor,
    weight: torch.Tensor,
    bias: torch.Tensor | None,
    borders: Sequence[int],
    scales: torch.Tensor | None,
    outs: Sequence[torch.Tensor],
    *,
    first_row: int = 0,
    arrivals: Arrivals | None = None,
    apart: int | None = None,
    rope_tensors: RopeTensors | None = None,
    link: torch.Tensor | None = None,
    parts: tuple[int, ...] | None = None,
    lora: LoraTerm | None = None,
    n_major: bool = False,
) -> bool:
    """Write x weight^T to `outs`. Return False, and do nothing, where the Triton kernel must run.

    Args:
        x: [M K], or packed FP8 rows if there are `scales`.
        weight: [N K].
        bias: [N] or None. With a bias the Triton kernel always runs.
        borders: The borders of K's leaves.
        scales: The scales of an FP8 weight.
        outs: Matrices of one height, which get the result's rows in turn.
        first_row: The row at which the tiles start. They go round from there.
        arrivals: How to wait for rows of `x` that other ranks are still sending.
        apart: Without `rope_tensors`, apply SwiGLU. Each column of the gate lies this far before its up column.
        rope_tensors: Apply RoPE, and store the result in its queries and its KV cache.
        link: The state of an imitated link, which the tiles for other ranks cross.
        parts: For a K that is stored part by part, the columns that a leaf takes of each part.
        lora: The term over which each leaf goes on. In FP8 and with `arrivals`, the Triton kernel runs for one.
        n_major: Whether `weight` is given as its transpose [K N]. It must then have 16 bits, and there is no `apart`.
    """
    m = x.shape[0]
    n = weight.shape[1 if n_major else 0]
    leaves = len(borders) - 1
    if not m or not weight.numel() or bias is not None:
        return False
    if lora is not None and (scales is not None or arrivals):  # No kernel may come between it and the senders.
        return False

    # Choose a tile, and check that TMA can move all of it.
    may_transpose = len(outs) == 1 and not arrivals and not apart and lora is None and not n_major
    tile = specialised_tile(m, n, leaves, weight.itemsize, may_transpose)
    if not (tile and outs[0].itemsize == 2 and device.is_hopper()):
        return False
    rows_per_out = outs[0].shape[0]
    if len(outs) > 1 and rows_per_out % ROWS.value:  # A consumer's rows must have one owner.
        return False
    if arrivals:
        tile = tile._replace(band=tile.band // 2)  # The first tiles then wait for fewer rows.
    (left, right, extras), fitted, steps = products.operands(x, weight, None, borders, scales, tile, describe=False)
    by_tma = extras.x_stride is None and all(map(products.suits_tma, outs))
    if not (by_tma and fitted.even and fitted.depth == tile.depth and extras.by_row is None):
        return False
    if parts and any(width % tile.depth for width in parts):
        return False

    # Fit the tile to the epilogue. A part of a buffer is a buffer only if its rows are no longer than the swizzle.
    can_slice_buffers = tile.depth * x.itemsize == 128
    piece_columns = min(tile.columns, fp8.BLOCK)
    loaded_columns = tile.columns
    heads = kv_heads = None
    if rope_tensors:
        _, heads, head_size = rope_tensors.q.shape
        kv_heads = rope_tensors.cache.shape[2]
        if head_size != piece_columns:
            return False
    elif apart:
        piece_columns = loaded_columns = tile.columns // 2
        if apart % piece_columns or not can_slice_buffers or scales is not None:
            return False
        extras = extras._replace(apart=apart)
    stored_shape = (ROWS.value, piece_columns)
    if tile.transposed:
        stored_shape = (piece_columns, ROWS.value)
        left, right = right, left
        # Here n only counts the tiles. In whole tiles, it needs no kernel for token counts that 16 does not divide.
        m, n = n, ceil_div(m, tile.columns) * tile.columns
    # TMA is slow to fill in rows past the end. Left stale, they reach only rows of the result that are not stored.
    loaded_rows = min(max(next_power_of_two(m), 8), ROWS.value) if can_slice_buffers else ROWS.value
    weight_block = (tile.depth, loaded_columns) if n_major else (loaded_columns, tile.depth)

    # To the consumers, an adapter only makes each leaf longer.
    h_desc = b_desc = extra_steps = None
    if lora is not None:
        term = lora_steps.widened(lora, leaves, steps, tile.depth)
        if term is None:
            return False
        h_desc = ring.descriptor(term.h, loaded_rows, tile.depth)
        b_desc = ring.descriptor(term.b.T.contiguous() if n_major else term.b, *weight_block)
        extra_steps = term.steps
        steps += term.steps

    tiles = tile.grid(m, n)
    blocks = blocks_beside(arrivals.senders, tiles) if arrivals and arrivals.senders else min(tiles, free_sms())
    consumers = tile.rows // ROWS.value
    registers = REGISTERS_OF_THREE.value if consumers == 3 else REGISTERS.value

    # Find where the tree's nodes wait. A thread has an fp32 register for 2 columns, and a node's for 4.
    fp32_columns = tile.columns if scales is None else tile.columns + piece_columns
    nodes_in_registers = (NODE_REGISTERS - fp32_columns // 2) // (tile.columns // 4)
    shared_leaves = min(1 << nodes_in_registers, leaves)
    spill = None
    if 2 * shared_leaves < leaves:
        spill = x.new_empty((blocks, SPILLED_PIECES.value, ROWS.value, piece_columns), dtype=torch.int32)

    out_descs = [ring.descriptor(out, *stored_shape) for out in outs]
    unused_outs = [None] * (MAX_SYMMETRIC_RANKS - len(outs))
    k_blocks = ceil_div(weight.shape[0 if n_major else 1], fp8.BLOCK)
    prefetch = None if n_major else products.prefetched(right, tile)
    shape = fitted.shape._replace(n_major=True) if n_major else fitted.shape

    # A plain product reads only through descriptors, and n is its only integer that Triton specialises.
    is_plain = scales is None and lora is None and prefetch is None and link is None and len(outs) == 1
    variant = None
    if is_plain and not (arrivals or rope_tensors) and apart is None:
        variant = (tile, shape, parts, leaves, loaded_rows, n, x.dtype, weight.dtype, outs[0].dtype)
    launcher.run(
        _specialised_matmul,
        (blocks,),
        ring.descriptor(left, loaded_rows, tile.depth),
        ring.descriptor(right, *weight_block),
        h_desc,
        b_desc,
        *out_descs,
        *unused_outs,
        prefetch,
        extras,
        spill,
        rows_per_out,
        tiles,
        m,
        n,
        k_blocks,
        first_row,
        steps,
        extra_steps,
        rope_tensors,
        heads,
        kv_heads,
        link,
        arrivals.arguments if arrivals else None,
        arrivals.wait if arrivals else None,
        len(outs),
        leaves,
        shared_leaves,
        tile.stages,
        shape,
        parts,
        variant=variant,
        **ring.options(consumers, registers),
        **chaining.early(),
    )
    return True
