# mypy: disable-error-code="no-untyped-def, assignment"
"""Attention's gradients, as `ops.attention_backward` defines them: a kernel for dQ, and one for dK and dV.

Each computes the weights P and the scores' gradient dS for itself, so that no program adds to another's result:

    P = 2^(scale q.k - lse)    dP = grad v^T    dS = P (dP - delta)
    dQ = dS k                  dK = dS^T q      dV = P^T grad

P and dS are fp32, and are rounded to the dtype where they enter a product. Each gradient is one fp32 chain. dQ and dK
are then multiplied by `grad_scale`, and all three are rounded once. `specialised` has the same kernels for Hopper.
"""

from collections.abc import Sequence
from typing import NamedTuple

import torch
import triton
import triton.language as tl

from samesum.core.model.shards import kv_copies
from samesum.core.numerics.constants import KEY_BLOCK, LN_2, fp32
from samesum.core.numerics.formats import dtype_name, next_power_of_two
from samesum.core.numerics.versions import softmax_power
from samesum.core.training.prefix_tree import PrefixTree
from samesum.torch_backend.arrays import table_on
from samesum.torch_backend.kernels import chaining, device, launcher
from samesum.torch_backend.kernels.backward import specialised
from samesum.torch_backend.kernels.backward.tile_tables import page_tiles, tile_tables
from samesum.torch_backend.kernels.backward.tiles import (
    UNSPECIALISED,
    Job,
    Tensors,
    dkv_work,
    dq_work,
    load_tile_entry,
    masked,
    stats_offsets,
    visited,
)
from samesum.torch_backend.kernels.functions import LOG2_E, log, pairwise_sum
from samesum.torch_backend.kernels.online_softmax import BLOCK, raw_weights


class Shape(NamedTuple):
    """Holds the sizes that the kernels are compiled for."""

    size: int  # of a head
    padded: int  # that size as a power of two
    tile: int  # a program's own queries or keys, and the others that it takes at a time
    padded_values: int  # a power of two, past which the columns of the values and of `grad` are zeros, and are not read


@triton.jit
def _load_rows(row_starts, exists, SHAPE: tl.constexpr, COLUMNS: tl.constexpr):
    columns = tl.arange(0, COLUMNS)[None, :]
    return tl.load(row_starts[:, None] + columns, exists[:, None] & (columns < SHAPE.size), other=0)


@triton.jit
def _load_head(x, tile, positions, head, heads, SHAPE: tl.constexpr, COLUMNS: tl.constexpr):
    """Load one head of `x` [T heads d] at these positions of the tile's branch, with zeros past its `length`."""
    row_starts = x + ((tile.first_token + positions).to(tl.int64) * heads + head) * SHAPE.size
    return _load_rows(row_starts, positions < tile.length, SHAPE, COLUMNS)


@triton.jit
def _load_keys_and_values(cache, job, tile, kv_head, keys, SHAPE: tl.constexpr):
    pages = (tile.first_page + keys // BLOCK).to(tl.int64)
    row_starts = cache + ((pages * 2 * job.kv_heads + kv_head) * BLOCK + keys % BLOCK) * SHAPE.size
    exists = keys < tile.length
    k = _load_rows(row_starts, exists, SHAPE, SHAPE.padded)
    v = _load_rows(row_starts + job.kv_heads * BLOCK * SHAPE.size, exists, SHAPE, SHAPE.padded_values)
    return k, v


@triton.jit
def _load_stats(job, tile, positions, head):
    """Return the `lse` and `delta` of these positions, with zeros past the tile's `length`."""
    pointers = job.tensors.row_stats + stats_offsets(tile, positions, head, job.heads)
    exists = positions < tile.length
    return tl.load(pointers, exists, other=0.0), tl.load(pointers + BLOCK, exists, other=0.0)


@triton.jit
def _store(job, tile, positions, out_head, chain, factor, SHAPE: tl.constexpr):
    """Multiply a finished chain by `factor`, and round it into one head of the result."""
    rows = (tile.first_token + positions[:, None]).to(tl.int64)
    columns = tl.arange(0, chain.shape[1])[None, :]
    pointers = job.tensors.out + (rows * (job.heads + 2 * job.copies) + out_head) * SHAPE.size + columns
    values = (chain + 0.0) * factor  # A chain of FMAs can underflow to -0.0.
    tl.store(pointers, values, (positions[:, None] < tile.length) & (columns < SHAPE.size))
    if chain.shape[1] < SHAPE.padded:  # Narrow values fill half of a head.
        is_stored = (positions[:, None] < tile.length) & (chain.shape[1] + columns < SHAPE.size)
        tl.store(pointers + chain.shape[1], tl.zeros_like(chain), is_stored)


@triton.jit(do_not_specialize=["heads"])
def _row_stats(grads, results, softmax_stats, row_stats, pages, heads, SHAPE: tl.constexpr):
    """Store two fp32 numbers for each row of one page and head.

    `lse` is the largest score plus log2 of the weights' sum. `delta` is the pairwise sum of grad * result.
    """
    chaining.follow_and_lead()
    head = tl.program_id(0) % heads
    tile = load_tile_entry(pages, tl.program_id(0) // heads)
    positions = tile.start + tl.arange(0, BLOCK)
    grad = _load_head(grads, tile, positions, head, heads, SHAPE, SHAPE.padded_values)
    result = _load_head(results, tile, positions, head, heads, SHAPE, SHAPE.padded_values)
    pairs = softmax_stats + 2 * ((tile.first_token + positions).to(tl.int64) * heads + head)
    exists = positions < tile.length
    pointers = row_stats + stats_offsets(tile, positions, head, heads)
    top = tl.load(pairs, exists, other=0.0)
    total = tl.load(pairs + 1, exists, other=1.0)
    tl.store(pointers, top + log(total) * LOG2_E)
    tl.store(pointers[:, None] + BLOCK, pairwise_sum(grad.to(tl.float32) * result.to(tl.float32)))


@triton.jit(do_not_specialize=UNSPECIALISED)
def _attention_dq(
    grads,
    queries,
    cache,
    tensors,
    heads,
    kv_heads,
    copies,
    group,
    skipped,
    scale,
    grad_scale,
    window,
    SHAPE: tl.constexpr,
    POWER: tl.constexpr,
):
    """Compute dQ for a tile of one head's queries, as a chain over the keys in ascending order."""
    chaining.follow_and_lead()
    TILE: tl.constexpr = SHAPE.tile
    job = Job(tensors, heads, kv_heads, copies, group, skipped, scale, grad_scale, window)
    tile, work = dq_work(job, TILE, TILE)
    positions = tile.start + tl.arange(0, TILE)
    grad = _load_head(grads, tile, positions, work.first_head, heads, SHAPE, SHAPE.padded_values)
    q = _load_head(queries, tile, positions, work.first_head, heads, SHAPE, SHAPE.padded)
    lse, delta = _load_stats(job, tile, positions, work.first_head)
    dq = tl.zeros(q.shape, tl.float32)
    for first_key in range(work.start, work.stop, TILE):
        keys = first_key + tl.arange(0, TILE)
        key_tile = visited(job, tile, work, first_key, TILE)
        k, v = _load_keys_and_values(cache, job, key_tile, work.kv_head, keys, SHAPE)
        dots = tl.dot(q, k.T, input_precision="ieee")
        dp = tl.dot(grad, v.T, input_precision="ieee")
        dots = masked(dots, first_key, tile.start, keys[None, :], positions[:, None], window)
        p = raw_weights(dots, scale, lse[:, None], POWER)
        ds = p * (dp - delta[:, None])
        dq = tl.dot(ds.to(q.dtype), k, dq, input_precision="ieee")
    _store(job, tile, positions, work.out_head, dq, grad_scale, SHAPE)


@triton.jit(do_not_specialize=UNSPECIALISED)
def _attention_dkv(
    grads,
    queries,
    cache,
    tensors,
    heads,
    kv_heads,
    copies,
    group,
    skipped,
    scale,
    grad_scale,
    window,
    SHAPE: tl.constexpr,
    POWER: tl.constexpr,
    WITH_DK: tl.constexpr,
    WITH_DV: tl.constexpr,
):
    """Compute dK and dV for a tile of keys, as chains over the copy's query heads, and within each over the queries.

    The scores are transposed, so that the keys are the rows of every product. A launch may compute only one of the two.
    """
    chaining.follow_and_lead()
    TILE: tl.constexpr = SHAPE.tile
    job = Job(tensors, heads, kv_heads, copies, group, skipped, scale, grad_scale, window)
    tile, work = dkv_work(job, TILE, TILE)
    keys = tile.start + tl.arange(0, TILE)
    steps_per_head = tl.cdiv(work.stop - work.start, TILE)
    k, v = _load_keys_and_values(cache, job, tile, work.kv_head, keys, SHAPE)
    dk = tl.zeros(k.shape, tl.float32)
    dv = tl.zeros(v.shape, tl.float32)
    for step in range(work.heads * steps_per_head):
        head = work.first_head + step // steps_per_head
        query_tile = visited(job, tile, work, work.start + step % steps_per_head * TILE, TILE)
        positions = query_tile.start + tl.arange(0, TILE)
        grad = _load_head(grads, query_tile, positions, head, heads, SHAPE, SHAPE.padded_values)
        q = _load_head(queries, query_tile, positions, head, heads, SHAPE, SHAPE.padded)
        lse, delta = _load_stats(job, query_tile, positions, head)
        dots = tl.dot(k, q.T, input_precision="ieee")
        dp = tl.dot(v, grad.T, input_precision="ieee")
        dots = masked(dots, tile.start, query_tile.start, keys[:, None], positions[None, :], window)
        p = raw_weights(dots, scale, lse[None, :], POWER)  # Past `length` they meet only zeros.
        if WITH_DV:
            dv = tl.dot(p.to(q.dtype), grad, dv, input_precision="ieee")
        if WITH_DK:
            ds = p * (dp - delta[None, :])
            dk = tl.dot(ds.to(q.dtype), q, dk, input_precision="ieee")
    if WITH_DK:
        _store(job, tile, keys, work.out_head, dk, grad_scale, SHAPE)
    if WITH_DV:
        _store(job, tile, keys, work.out_head + copies, dv, 1.0, SHAPE)


def _shape_for(head_size: int, value_size: int, itemsize: int) -> Shape:
    """Choose the tiles. With narrow values, Hopper has room for the 64 rows of a wgmma even in the widest heads."""
    padded = max(next_power_of_two(head_size), 16)
    if itemsize == 4:
        return Shape(head_size, padded, tile=16, padded_values=padded)
    if padded > 128 and value_size <= padded // 2 and device.is_hopper():
        return Shape(head_size, padded, tile=64, padded_values=padded // 2)
    return Shape(head_size, padded, tile=32 if padded > 128 else 64, padded_values=padded)


def attention_backward(
    grad: torch.Tensor,
    q: torch.Tensor,
    cache: torch.Tensor,
    results: torch.Tensor,
    softmax_stats: torch.Tensor,
    host_extents: torch.Tensor,
    borders: Sequence[int],
    group: int,
    scale: float,
    version: int,
    window: int | None,
    value_size: int | None = None,
) -> torch.Tensor:
    """Return dQ, dK and dV as [T, heads + 2 copies, d], with a dK and a dV for each of `kv_copies(borders, group)`.

    Args:
        grad: [T heads d], the gradient of `results`.
        q: [T heads d].
        cache: [pages 2 kv_heads 64 d], with the branches of a `PrefixTree`, or whole sequences, on consecutive pages.
        results: [T heads d], from the forward pass.
        softmax_stats: fp32 [T heads 2], each row's largest score and sum of weights in the forward pass.
        host_extents: int32 [S 3] on the CPU, with each branch's first row, its rows, and its length with them.
        borders: The borders of this rank's leaves in query heads, counted from the start of its first KV head's group.
        group: The query heads that share a KV head.
        scale: The factor that turns q.k into an exponent of 2.
        version: The bits version.
        window: The most keys that a query sees, or None for all.
        value_size: If set, the columns of the values and of `grad` are zeros from this one on.
    """
    grad = grad.contiguous()
    q = q.contiguous()
    tokens, heads, head_size = q.shape
    skipped = borders[0]
    copies = tuple((copy.kv_head, copy.first - skipped, copy.stop - copy.first) for copy in kv_copies(borders, group))
    out = q.new_empty((tokens, heads + 2 * len(copies), head_size))
    if not out.numel():
        return out
    tree = PrefixTree.of_extents(host_extents.tolist())
    window = window and min(window, tokens)
    power = softmax_power(dtype_name(q.dtype), version)
    shape = _shape_for(head_size, value_size or head_size, q.itemsize)

    row_stats = softmax_stats.new_empty((len(cache), heads, 2, KEY_BLOCK))
    pages = page_tiles(tree, q.device)
    launcher.run(
        _row_stats,
        (len(pages) * heads,),
        grad,
        results.contiguous(),
        softmax_stats,
        row_stats,
        pages,
        heads,
        shape,
        num_warps=8,
        **chaining.early(),
    )

    is_specialised = specialised.takes(grad, q, cache)
    tile_size = specialised.TILE.value if is_specialised else shape.tile
    step_size = KEY_BLOCK if is_specialised else shape.tile
    query_table, key_table = tile_tables(tree, tile_size, step_size, window, q.device)
    tensors = Tensors(row_stats=row_stats, out=out, **query_table._asdict(), copy_table=table_on(q.device, copies))
    dq_job = Job(
        tensors=tensors,
        heads=heads,
        kv_heads=cache.shape[2],
        copies=len(copies),
        group=group,
        skipped=skipped,
        scale=scale,
        grad_scale=fp32(scale * LN_2),
        window=window,
    )
    dkv_job = dq_job._replace(tensors=tensors._replace(**key_table._asdict()))
    dq_grid = (len(query_table.tiles) * heads,)
    dkv_grid = (len(key_table.tiles) * len(copies),)
    if is_specialised:
        specialised.run(dq_grid, grad, q, cache, dq_job, power, for_keys=False)
        specialised.run(dkv_grid, grad, q, cache, dkv_job, power, for_keys=True)
    else:
        has_narrow_values = shape.padded_values < shape.padded
        warps = 8 if shape.padded > 128 and not has_narrow_values else 4
        stages = 1 if q.itemsize == 4 else 2
        options = {"num_warps": warps, "num_stages": stages, **chaining.early()}
        launcher.run(_attention_dq, dq_grid, grad, q, cache, *dq_job, shape, power, **options)
        # With narrow values the tiles are so large that a thread's registers hold only one of dK and dV.
        for with_dk, with_dv in [(True, False), (False, True)] if has_narrow_values else [(True, True)]:
            launcher.run(_attention_dkv, dkv_grid, grad, q, cache, *dkv_job, shape, power, with_dk, with_dv, **options)
    return out
