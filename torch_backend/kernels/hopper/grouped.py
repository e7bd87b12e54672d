# mypy: disable-error-code="no-untyped-def"
"""The experts' matmul in 16 bits, where they have many rows. A block for each SM walks through the experts' tiles."""

from typing import Any, NamedTuple

import torch
from triton.experimental import gluon
from triton.experimental.gluon import language as gl

from samesum.core.numerics.formats import ceil_div
from samesum.torch_backend.kernels import chaining, device, launcher
from samesum.torch_backend.kernels.hopper import results, ring
from samesum.torch_backend.kernels.hopper.chains import chain
from samesum.torch_backend.kernels.hopper.matmul import REGISTERS
from samesum.torch_backend.kernels.hopper.matmul_warps import load_step
from samesum.torch_backend.kernels.hopper.ring import PRODUCER_REGISTERS, ROWS, Stages
from samesum.torch_backend.kernels.nodes import from_node, to_node
from samesum.torch_backend.kernels.products import paired, suits_tma
from samesum.torch_backend.kernels.tiles import free_sms, specialised_grouped_tile

CONSUMERS = gl.constexpr(2)
PIECE = gl.constexpr(128)  # columns that are stored at a time


class Job(NamedTuple):
    """Holds what the producer and the consumers need to know of the product."""

    stages: Any
    out: Any
    bounds: Any  # Expert e has the rows of x from `bounds[e]` up to `bounds[e + 1]`.
    experts: Any
    n: Any  # an expert's rows of the weight
    steps: Any  # in K
    apart: Any  # the distance from a column of the gate to its up column, or None without SwiGLU


class Cursor(NamedTuple):
    """Points to a block's tile: the `index`-th of `expert`, which has the rows from `start` up to `stop`."""

    expert: Any
    index: Any
    start: Any
    stop: Any


@gluon.jit
def _find_expert(job, cursor, TILE: gl.constexpr):
    """Move a cursor whose index may be past its expert's tiles to the expert that has the tile, or past the last."""
    expert, index, start, stop = cursor
    column_tiles = job.n // TILE.columns
    while (expert < job.experts) & (index >= gl.cdiv(stop - start, TILE.rows) * column_tiles):
        expert += 1
        index -= gl.cdiv(stop - start, TILE.rows) * column_tiles
        start = stop
        stop = gl.load(job.bounds + gl.minimum(expert + 1, job.experts))
    return Cursor(expert, index, start, stop)


@gluon.jit
def _first_tile(job, TILE: gl.constexpr):
    cursor = Cursor(
        expert=gl.to_tensor(0), index=gl.program_id(0), start=gl.load(job.bounds), stop=gl.load(job.bounds + 1)
    )
    return _find_expert(job, cursor, TILE)


@gluon.jit
def _next_tile(job, cursor, TILE: gl.constexpr):
    index = cursor.index + gl.num_programs(0)
    return _find_expert(job, Cursor(cursor.expert, index, cursor.start, cursor.stop), TILE)


@gluon.jit
def _position(job, cursor, TILE: gl.constexpr):
    """Return the tile's first row in x, and its first column in the expert's product."""
    column_tiles = job.n // TILE.columns
    row = cursor.start + cursor.index // column_tiles * TILE.rows
    column = cursor.index % column_tiles * TILE.columns
    return row, column


@gluon.jit
def _produce(x_desc, w_desc, job, TILE: gl.constexpr):
    """Load all steps of this block's tiles."""
    step = 0
    cursor = _first_tile(job, TILE)
    while cursor.expert < job.experts:
        row, column = _position(job, cursor, TILE)
        weight_row = cursor.expert * job.n + paired(column, job.apart)
        for k in range(0, job.steps * TILE.depth, TILE.depth):
            load_step(x_desc, w_desc, job.stages, step, row, weight_row, k, k, job.apart)
            step += 1
        cursor = _next_tile(job, cursor, TILE)


@gluon.jit
def _consume(job, buffer, CONSUMER: gl.constexpr, TILE: gl.constexpr):
    """Compute this consumer's 64 rows of each of the block's tiles, and store those that are the expert's."""
    step = 0
    cursor = _first_tile(job, TILE)
    if CONSUMER == 1:
        ring.pass_turn(CONSUMER, CONSUMERS)  # Consumer 0 goes first.
    while cursor.expert < job.experts:
        pieces = chain(job.stages, step, job.steps, CONSUMER)
        node = [to_node(piece, buffer.dtype) for piece in pieces]
        row, column = _position(job, cursor, TILE)
        rows = results.row_numbers(buffer, row + CONSUMER * ROWS)
        if job.apart is None:
            for piece in gl.static_range(len(node)):
                row_starts = job.out + rows.to(gl.int64) * job.n + column + piece * PIECE
                results.store_rows(buffer, from_node(node[piece], buffer.dtype), row_starts, rows < cursor.stop)
        else:
            row_starts = job.out + rows.to(gl.int64) * job.apart + column // 2
            results.store_rows(buffer, results.swiglu(node, buffer.dtype), row_starts, rows < cursor.stop)
        step += job.steps
        cursor = _next_tile(job, cursor, TILE)
    if CONSUMER == 0:
        ring.await_turn(CONSUMER, CONSUMERS)  # Take the last turn that was passed.


@gluon.jit(do_not_specialize=["experts", "steps"])
def _specialised_grouped(
    x_desc, w_desc, out, bounds, experts, n, steps, apart, STAGES: gl.constexpr, TILE: gl.constexpr
):
    """Multiply each expert's rows by its weight, as one tensor-core chain that is rounded to the dtype.

    With `apart`, SwiGLU follows that rounding.
    """
    barriers = ring.barriers(STAGES, CONSUMERS)
    x_buffers = ring.buffers(x_desc, STAGES * CONSUMERS)
    w_buffers = ring.buffers(w_desc, STAGES, TILE.columns)
    stages = Stages(barriers, x_buffers, w_buffers)
    chaining.follow_and_lead()
    job = Job(stages=stages, out=out, bounds=bounds, experts=experts, n=n, steps=steps, apart=apart)
    gl.warp_specialize(
        [
            (_consume, (job, gl.allocate_shared_memory(x_desc.dtype, [ROWS, PIECE], x_desc.layout), 0, TILE)),
            (_consume, (job, gl.allocate_shared_memory(x_desc.dtype, [ROWS, PIECE], x_desc.layout), 1, TILE)),
            (_produce, (x_desc, w_desc, job, TILE)),
        ],
        worker_num_warps=[4, 1],
        worker_num_regs=[REGISTERS, PRODUCER_REGISTERS],
    )


def multiply(x: torch.Tensor, bounds: torch.Tensor, weight: torch.Tensor, out: torch.Tensor, gated: bool) -> bool:
    """Write each expert's product to `out`. Return False, and do nothing, where the Triton kernel must run.

    Args:
        x: [M K], sorted by expert.
        bounds: int32 [experts + 1], the borders of the experts' rows.
        weight: [experts * N, K].
        out: [M N], or [M N/2] if `gated`.
        gated: Whether SwiGLU follows. The first half of an expert's weight is then the gate.
    """
    experts = len(bounds) - 1
    n = len(weight) // experts
    tile = specialised_grouped_tile(ceil_div(len(x), experts), weight.itemsize)
    if not tile or n % tile.columns or not device.is_hopper() or not (suits_tma(x) and suits_tma(weight)):
        return False
    loaded_columns = tile.columns // 2 if gated else tile.columns
    steps = ceil_div(weight.shape[1], tile.depth)
    apart = n // 2 if gated else None
    launcher.run(
        _specialised_grouped,
        (free_sms(),),
        ring.descriptor(x, ROWS.value, tile.depth),
        ring.descriptor(weight, loaded_columns, tile.depth),
        out,
        bounds,
        experts,
        n,
        steps,
        apart,
        tile.stages,
        tile.shape,
        **ring.options(CONSUMERS.value, REGISTERS.value),
        **chaining.early(),
    )
    return True
