# mypy: disable-error-code="no-untyped-def"
"""The producer and the consumers of the kernel in `matmul`. All of them loop over the same tiles."""

from typing import Any, NamedTuple

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import tma

from samesum.torch_backend.kernels import imitation
from samesum.torch_backend.kernels.hopper import results, ring
from samesum.torch_backend.kernels.hopper.chains import Origin, first_scales
from samesum.torch_backend.kernels.hopper.leaves import Tree, subtree
from samesum.torch_backend.kernels.hopper.ring import ROWS
from samesum.torch_backend.kernels.nodes import from_node
from samesum.torch_backend.kernels.products import paired, tile_position

SPILLED_PIECES = gl.constexpr(4)  # by each consumer


class Job(NamedTuple):
    """Holds what the producer and the consumers need to know of a product [m n]."""

    stages: Any
    extras: Any
    outs: Any  # descriptors, which share the result's rows between them
    spill: Any  # global memory for the tree's largest nodes, or None
    rows_per_out: Any
    tiles: Any
    m: Any
    n: Any
    k_blocks: Any  # the number of blocks of 128 in K
    first_row: Any  # the tiles start here, and go round
    steps: Any  # in a leaf, with those of an adapter
    lora_steps: Any  # those of an adapter, which come last in each leaf, or None
    rope_tensors: Any  # RoPE's tensors. This and the next two are None without RoPE.
    heads: Any
    kv_heads: Any
    link: Any  # the state of an imitated link to the owners of the other `outs`, or None


@gluon.jit
def load_step(x_desc, w_desc, stages, step, row, column, x_k, w_k, apart, N_MAJOR: gl.constexpr = False):
    """Load one step of the tile at (row, column), from column `x_k` of x and `w_k` of the weight on.

    With `apart`, the tile has two halves whose rows of the weight lie that far apart, and `w_desc` loads one half.
    With `N_MAJOR`, `w_desc` describes the weight's transpose.
    """
    barriers, x_buffers, w_buffers = stages
    CONSUMERS: gl.constexpr = x_buffers.shape[0] // barriers.full.shape[0]
    COLUMNS: gl.constexpr = w_desc.block_shape[0]
    W_LOADS: gl.constexpr = w_buffers.shape[1] // COLUMNS
    BYTES: gl.constexpr = CONSUMERS * x_desc.block_type.nbytes + W_LOADS * w_desc.block_type.nbytes
    slot, landed = ring.reserve(barriers, step, BYTES)
    for consumer in gl.static_range(CONSUMERS):
        buffer = x_buffers.index(slot * CONSUMERS + consumer)
        if x_desc.block_shape[0] < ROWS:
            buffer = buffer.slice(0, x_desc.block_shape[0])
        ring.load(x_desc, [row + consumer * ROWS, x_k], landed, buffer)
    if N_MAJOR:
        ring.load(w_desc, [w_k, column], landed, w_buffers.index(slot))
    elif apart is None:
        ring.load(w_desc, [column, w_k], landed, w_buffers.index(slot))
    else:
        ring.load(w_desc, [column, w_k], landed, w_buffers.index(slot).slice(0, COLUMNS))
        ring.load(w_desc, [column + apart, w_k], landed, w_buffers.index(slot).slice(COLUMNS, COLUMNS))


@gluon.jit
def _stored_column(k, leaf_width, LEAVES: gl.constexpr, PARTS: gl.constexpr):
    """Return where column `k` of the chains is stored.

    K is stored part by part, such as the gate and then the up projection. A leaf takes `PARTS[i]` columns of part i.
    """
    leaf = k // leaf_width
    offset = k % leaf_width
    stored = offset + leaf * PARTS[0]
    part_start = PARTS[0]  # within the leaf
    for part in gl.static_range(1, len(PARTS)):
        stored = gl.where(offset >= part_start, offset + (LEAVES - 1) * part_start + leaf * PARTS[part], stored)
        part_start += PARTS[part]
    return stored


@gluon.jit
def produce(
    x_desc,
    w_desc,
    h_desc,
    b_desc,
    job,
    wait_arguments,
    WAIT: gl.constexpr,
    LEAVES: gl.constexpr,
    TILE: gl.constexpr,
    PARTS: gl.constexpr,
):
    """Load all steps of this block's tiles. With `WAIT`, first wait for each tile's rows to arrive."""
    N_MAJOR: gl.constexpr = TILE.n_major
    step = 0
    for index in range(gl.program_id(0), job.tiles, gl.num_programs(0)):
        row, column = tile_position(index, job.m, job.n, job.first_row, TILE)
        column = paired(column, job.extras.apart)
        if WAIT is not None:
            lanes = gl.arange(0, 32, gl.BlockedLayout([1], [32], [1], [0]))
            last_row = gl.minimum(row + TILE.rows, job.m) - 1
            WAIT(wait_arguments, row, last_row, lanes)
        if job.lora_steps is None:
            for k in range(0, LEAVES * job.steps * TILE.depth, TILE.depth):
                stored_k = k if PARTS is None else _stored_column(k, job.steps * TILE.depth, LEAVES, PARTS)
                load_step(x_desc, w_desc, job.stages, step, row, column, stored_k, stored_k, job.extras.apart, N_MAJOR)
                step += 1
        else:
            lora_width = job.lora_steps * TILE.depth
            leaf_width = job.steps * TILE.depth - lora_width
            for leaf in range(LEAVES):
                for k in range(leaf * leaf_width, (leaf + 1) * leaf_width, TILE.depth):
                    stored_k = k if PARTS is None else _stored_column(k, leaf_width, LEAVES, PARTS)
                    load_step(
                        x_desc, w_desc, job.stages, step, row, column, stored_k, stored_k, job.extras.apart, N_MAJOR
                    )
                    step += 1
                for b_k in range(0, lora_width, TILE.depth):
                    h_k = leaf * lora_width + b_k
                    load_step(h_desc, b_desc, job.stages, step, row, column, h_k, b_k, job.extras.apart, N_MAJOR)
                    step += 1


@gluon.jit
def _store(job, buffers, node, row, column, TILE: gl.constexpr):
    """Store a finished node, after RoPE or SwiGLU if the job has one."""
    if job.heads is not None:
        results.rope_and_store(buffers.index(0), node, job.rope_tensors, row, column, job.m, job.heads, job.kv_heads)
    elif job.extras.apart is not None:
        buffer = buffers.index(0)
        values = results.swiglu(node, buffers.dtype)
        results.store_tile(buffer, values, job.outs, job.rows_per_out, row, column // 2, IS_REUSED=True)
    elif TILE.transposed:
        values = from_node(node[0], buffers.dtype).permute(1, 0)
        results.store_tile(buffers.index(0), values, job.outs, job.rows_per_out, column, row, IS_REUSED=True)
    else:
        BUFFERS: gl.constexpr = buffers.shape[0]
        for piece in gl.static_range(len(node)):
            buffer = buffers.index(piece % BUFFERS)
            values = from_node(node[piece], buffers.dtype)
            start = column + piece * buffers.shape[2]
            results.store_tile(buffer, values, job.outs, job.rows_per_out, row, start, IS_REUSED=piece % BUFFERS == 0)


@gluon.jit
def consume(
    job, buffers, CONSUMER: gl.constexpr, LEAVES: gl.constexpr, SHARED_LEAVES: gl.constexpr, TILE: gl.constexpr
):
    """Compute and store this consumer's 64 rows of each of the block's tiles."""
    CONSUMERS: gl.constexpr = TILE.rows // ROWS
    spill = job.spill
    if spill is not None:
        spill += (2 * gl.program_id(0) + CONSUMER) * SPILLED_PIECES * ROWS * buffers.shape[2] // 2
    first_step = 0
    if CONSUMER == 1:
        ring.pass_turn(CONSUMER, CONSUMERS)  # Consumer 0 goes first.

    for index in range(gl.program_id(0), job.tiles, gl.num_programs(0)):
        row, column = tile_position(index, job.m, job.n, job.first_row, TILE)
        row += CONSUMER * ROWS
        origin = Origin(job.extras, row, paired(column, job.extras.apart), job.m, job.n, job.k_blocks)
        scales = first_scales(job.stages, first_step, origin)
        tree = Tree(job.stages, first_step, job.steps, origin, buffers, spill)
        node, scales = subtree(tree, scales, 0, LEAVES, SHARED_LEAVES, CONSUMER, TILE.n_major)
        if job.link is not None:
            owner = row // job.rows_per_out
            rank = job.first_row // job.rows_per_out - 1  # A rank starts with the rows of the next.
            if owner != rank:
                imitation.send_tile(job.link, ROWS * TILE.columns * 2, 128)
        _store(job, buffers, node, row, column, TILE)
        first_step += LEAVES * job.steps

    if CONSUMER == 0:
        ring.await_turn(CONSUMER, CONSUMERS)  # Take the last turn that was passed.
    tma.store_wait(0)  # The buffers must last until TMA has read them.
    if len(job.outs) > 1:  # They may be a peer's memory.
        results.await_writes()
