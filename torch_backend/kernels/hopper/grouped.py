# mypy: disable-error-code="no-untyped-def"
"""The experts' matmul in 16 bits, where they have many rows. A block for each SM walks through the experts' tiles."""

from typing import Any, NamedTuple

import torch
from triton.experimental import gluon
from triton.experimental.gluon import language as gl

from samesum.core.numerics.formats import ceil_div
from samesum.torch_backend.kernels import chaining, device, launcher
from samesum.torch_backend.kernels.hopper import results, ring
from samesum.torch_backend.kernels.hopper.leaves import chain
from samesum.torch_backend.kernels.hopper.matmul import REGISTERS, load_step
from samesum.torch_backend.kernels.hopper.ring import PRODUCER_REGISTERS, ROWS, Stages
from samesum.torch_backend.kernels.nodes import from_node, to_node
from samesum.torch_backend.kernels.products import paired, suits_tma
from samesum.torch_backend.kernels.tiles import free_sms, specialised_grouped_tile

PIECE = gl.constexpr(128)


class Job(NamedTuple):
    stages: Any
    out: Any
    bounds: Any
    experts: Any
    n: Any  # an expert's rows of the weight
    steps: Any
    apart: Any


class Walk(NamedTuple):
    """A block's tile is the `index`-th of `expert`, which has the rows from `start` up to `stop`."""

    expert: Any
    index: Any
    start: Any
    stop: Any


@gluon.jit
def _settle(job, walk, TILE: gl.constexpr):
    """On to the expert that has the tile, or past the last."""
    expert, index, start, stop = walk
    across = job.n // TILE.columns
    while (expert < job.experts) & (index >= gl.cdiv(stop - start, TILE.rows) * across):
        expert, index = expert + 1, index - gl.cdiv(stop - start, TILE.rows) * across
        start, stop = stop, gl.load(job.bounds + gl.minimum(expert + 1, job.experts))
    return Walk(expert, index, start, stop)


@gluon.jit
def _first(job, TILE: gl.constexpr):
    return _settle(job, Walk(gl.to_tensor(0), gl.program_id(0), gl.load(job.bounds), gl.load(job.bounds + 1)), TILE)


@gluon.jit
def _next(job, walk, TILE: gl.constexpr):
    return _settle(job, Walk(walk.expert, walk.index + gl.num_programs(0), walk.start, walk.stop), TILE)


@gluon.jit
def _position(job, walk, TILE: gl.constexpr):
    across = job.n // TILE.columns
    return walk.start + walk.index // across * TILE.rows, walk.index % across * TILE.columns


@gluon.jit
def _produce(x, w, job, TILE: gl.constexpr):
    step, walk = 0, _first(job, TILE)
    while walk.expert < job.experts:
        row, column = _position(job, walk, TILE)
        column = walk.expert * job.n + paired(column, job.apart)
        for k in range(0, job.steps * TILE.depth, TILE.depth):
            load_step(x, w, job.stages, step, row, column, k, job.apart)
            step += 1
        walk = _next(job, walk, TILE)


@gluon.jit
def _consume(job, buffer, CONSUMER: gl.constexpr, TILE: gl.constexpr):
    step, walk = 0, _first(job, TILE)
    if CONSUMER == 1:
        ring.pass_turn(CONSUMER, 2)
    while walk.expert < job.experts:
        node = [to_node(piece, buffer.dtype) for piece in chain(job.stages, step, job.steps, CONSUMER)]
        row, column = _position(job, walk, TILE)
        rows = results.row_numbers(buffer, row + CONSUMER * ROWS)
        if job.apart is None:
            for piece in gl.static_range(len(node)):
                starts = job.out + rows.to(gl.int64) * job.n + column + piece * PIECE
                results.store_rows(buffer, from_node(node[piece], buffer.dtype), starts, rows < walk.stop)
        else:
            starts = job.out + rows.to(gl.int64) * job.apart + column // 2
            results.store_rows(buffer, results.gated(node, buffer.dtype), starts, rows < walk.stop)
        step, walk = step + job.steps, _next(job, walk, TILE)
    if CONSUMER == 0:
        ring.await_turn(CONSUMER, 2)  # the last that was passed


@gluon.jit(do_not_specialize=["experts", "steps"])
def _specialised_grouped(x, w, out, bounds, experts, n, steps, apart, STAGES: gl.constexpr, TILE: gl.constexpr):
    stages = Stages(ring.barriers(STAGES, 2), ring.buffers(x, STAGES * 2), ring.buffers(w, STAGES, TILE.columns))
    chaining.follow_and_lead()
    job = Job(stages, out, bounds, experts, n, steps, apart)
    gl.warp_specialize(
        [
            (_consume, (job, gl.allocate_shared_memory(x.dtype, [ROWS, PIECE], x.layout), 0, TILE)),
            (_consume, (job, gl.allocate_shared_memory(x.dtype, [ROWS, PIECE], x.layout), 1, TILE)),
            (_produce, (x, w, job, TILE)),
        ],
        [4, 1],
        [REGISTERS, PRODUCER_REGISTERS],
    )


def multiply(x: torch.Tensor, bounds: torch.Tensor, weight: torch.Tensor, out: torch.Tensor, gated: bool) -> bool:
    """Returns False, and does nothing, where the Triton kernel must run."""
    experts = len(bounds) - 1
    tile, n = specialised_grouped_tile(ceil_div(len(x), experts), weight.itemsize), len(weight) // experts
    if not tile or n % tile.columns or not device.is_hopper() or not (suits_tma(x) and suits_tma(weight)):
        return False
    launcher.run(
        _specialised_grouped, (free_sms(),),
        ring.descriptor(x, ROWS.value, tile.depth), ring.descriptor(weight, tile.columns // (1 + gated), tile.depth),
        out, bounds, experts, n, ceil_div(weight.shape[1], tile.depth), n // 2 if gated else None, tile.stages,
        tile.shape, **ring.options(2, REGISTERS.value), **chaining.early(),
    )  # fmt: skip
    return True
