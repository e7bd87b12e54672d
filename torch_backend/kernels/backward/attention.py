# mypy: disable-error-code="no-untyped-def, assignment"
"""Attention's gradients, as `ops.attention_backward` defines them: a kernel for dQ, and one for dK and dV.

Each computes the weights and their gradient for itself, so that no program adds to another's result.
"""

from collections.abc import Sequence
from functools import lru_cache
from typing import NamedTuple

import torch
import triton
import triton.language as tl

from samesum.core.model.shards import kv_copies
from samesum.core.numerics.constants import KEY_BLOCK, LN_2, fp32
from samesum.core.numerics.formats import dtype_name, next_power_of_two
from samesum.core.numerics.versions import softmax_power
from samesum.core.scheduling.steps import pages_for
from samesum.torch_backend.arrays import table_on
from samesum.torch_backend.kernels import chaining, launcher
from samesum.torch_backend.kernels.backward import specialised
from samesum.torch_backend.kernels.backward.tiles import Job, masked, numbers_at, of_keys, of_queries, tile_at
from samesum.torch_backend.kernels.functions import LOG2_E, log, pairwise_sum
from samesum.torch_backend.kernels.online_softmax import BLOCK, raw_weights

_VARYING = ["heads", "kv_heads", "count", "group", "skipped", "window"]


class Shape(NamedTuple):
    size: int
    padded: int
    tile: int  # a program's own queries or keys, and the others at a time


@triton.jit
def _load(starts, real, SHAPE: tl.constexpr):
    columns = tl.arange(0, SHAPE.padded)[None, :]
    return tl.load(starts[:, None] + columns, real[:, None] & (columns < SHAPE.size), other=0)


@triton.jit
def _of_tokens(x, tile, positions, head, heads, SHAPE: tl.constexpr):
    starts = x + ((tile.first + positions).to(tl.int64) * heads + head) * SHAPE.size
    return _load(starts, positions < tile.length, SHAPE)


@triton.jit
def _keys_and_values(cache, job, tile, kv, keys, SHAPE: tl.constexpr):
    pages = (tile.page + keys // BLOCK).to(tl.int64)
    starts, real = cache + ((pages * 2 * job.kv_heads + kv) * BLOCK + keys % BLOCK) * SHAPE.size, keys < tile.length
    return _load(starts, real, SHAPE), _load(starts + job.kv_heads * BLOCK * SHAPE.size, real, SHAPE)


@triton.jit
def _store(job, tile, positions, head, chain, factor, SHAPE: tl.constexpr):
    rows, columns = (tile.first + positions[:, None]).to(tl.int64), tl.arange(0, SHAPE.padded)[None, :]
    places = job.out + (rows * (job.heads + 2 * job.count) + head) * SHAPE.size + columns
    values = (chain + 0.0) * factor  # a chain of FMAs can underflow to -0.0
    tl.store(places, values, (positions[:, None] < tile.length) & (columns < SHAPE.size))


@triton.jit(do_not_specialize=["heads"])
def _row_numbers(grads, results, sums, numbers, pages, heads, SHAPE: tl.constexpr):
    chaining.follow_and_lead()
    head, tile = tl.program_id(0) % heads, tile_at(pages, tl.program_id(0) // heads)
    positions = tile.start + tl.arange(0, BLOCK)
    grad, result = (
        _of_tokens(grads, tile, positions, head, heads, SHAPE),
        _of_tokens(results, tile, positions, head, heads, SHAPE),
    )
    pairs, real = sums + 2 * ((tile.first + positions).to(tl.int64) * heads + head), positions < tile.length
    own = numbers + numbers_at(tile, positions, head, heads)
    tl.store(own, tl.load(pairs, real, other=0.0) + log(tl.load(pairs + 1, real, other=1.0)) * LOG2_E)
    tl.store(own[:, None] + BLOCK, pairwise_sum(grad.to(tl.float32) * result.to(tl.float32)))


@triton.jit
def _numbers(job, tile, positions, head):
    own, real = job.numbers + numbers_at(tile, positions, head, job.heads), positions < tile.length
    return tl.load(own, real, other=0.0), tl.load(own + BLOCK, real, other=0.0)


@triton.jit(do_not_specialize=_VARYING)
def _of_queries(
    grads, queries, cache, numbers, out, tiles, copies, heads, kv_heads, count, group, skipped, scale, factor, window,
    SHAPE: tl.constexpr, POWER: tl.constexpr,
):  # fmt: skip
    chaining.follow_and_lead()
    TILE: tl.constexpr = SHAPE.tile
    job = Job(numbers, out, tiles, copies, heads, kv_heads, count, group, skipped, scale, factor, window)
    tile, work = of_queries(job, TILE, TILE)
    positions = tile.start + tl.arange(0, TILE)
    grad, q = (
        _of_tokens(grads, tile, positions, work.head, heads, SHAPE),
        _of_tokens(queries, tile, positions, work.head, heads, SHAPE),
    )
    top, along = _numbers(job, tile, positions, work.head)
    acc = tl.zeros(q.shape, tl.float32)
    for key in range(work.begin, work.end, TILE):
        keys = key + tl.arange(0, TILE)
        k, v = _keys_and_values(cache, job, tile, work.kv, keys, SHAPE)
        dots, of_weights = tl.dot(q, k.T, input_precision="ieee"), tl.dot(grad, v.T, input_precision="ieee")
        dots = masked(dots, key, tile.start, keys[None, :], positions[:, None], window)
        scores = raw_weights(dots, scale, top[:, None], POWER) * (of_weights - along[:, None])
        acc = tl.dot(scores.to(q.dtype), k, acc, input_precision="ieee")
    _store(job, tile, positions, work.head, acc, factor, SHAPE)


@triton.jit(do_not_specialize=_VARYING)
def _of_keys(
    grads, queries, cache, numbers, out, tiles, copies, heads, kv_heads, count, group, skipped, scale, factor, window,
    SHAPE: tl.constexpr, POWER: tl.constexpr,
):  # fmt: skip
    """The scores are transposed, so that the keys are the rows of every product."""
    chaining.follow_and_lead()
    TILE: tl.constexpr = SHAPE.tile
    job = Job(numbers, out, tiles, copies, heads, kv_heads, count, group, skipped, scale, factor, window)
    tile, work = of_keys(job, TILE)
    keys, each = tile.start + tl.arange(0, TILE), tl.cdiv(work.end - work.begin, TILE)
    k, v = _keys_and_values(cache, job, tile, work.kv, keys, SHAPE)
    of_k, of_v = tl.zeros(k.shape, tl.float32), tl.zeros(k.shape, tl.float32)
    for step in range(work.heads * each):
        head, position = work.head + step // each, work.begin + step % each * TILE
        positions = position + tl.arange(0, TILE)
        grad, q = (
            _of_tokens(grads, tile, positions, head, heads, SHAPE),
            _of_tokens(queries, tile, positions, head, heads, SHAPE),
        )
        top, along = _numbers(job, tile, positions, head)
        dots, of_weights = tl.dot(k, q.T, input_precision="ieee"), tl.dot(v, grad.T, input_precision="ieee")
        dots = masked(dots, tile.start, position, keys[:, None], positions[None, :], window)
        weights = raw_weights(dots, scale, top[None, :], POWER)  # past the end they meet only zeros
        of_v = tl.dot(weights.to(q.dtype), grad, of_v, input_precision="ieee")
        of_k = tl.dot((weights * (of_weights - along[None, :])).to(q.dtype), q, of_k, input_precision="ieee")
    _store(job, tile, keys, work.output, of_k, factor, SHAPE)
    _store(job, tile, keys, work.output + count, of_v, 1.0, SHAPE)


@lru_cache(maxsize=8)
def _tiles(lengths: tuple[int, ...], size: int, device: torch.device) -> torch.Tensor:
    """[2 tiles 4], as `tile_at` reads them: of the queries and of the keys. Those with the most work come first."""
    tiles, row, page = [], 0, 0
    for length in lengths:
        tiles += [(row, length, page, start) for start in range(0, length, size)]
        row, page = row + length, page + pages_for(length)
    both = [sorted(tiles, key=lambda tile: -tile[3]), sorted(tiles, key=lambda tile: tile[3] - tile[1])]
    return torch.tensor(both, dtype=torch.int32, device=device)


def attention_backward(
    grad: torch.Tensor, q: torch.Tensor, cache: torch.Tensor, results: torch.Tensor, sums: torch.Tensor,
    host_extents: torch.Tensor, borders: Sequence[int], group: int, scale: float, version: int, window: int | None,
) -> torch.Tensor:  # fmt: skip
    (tokens, heads, size), skipped, grad, q = q.shape, borders[0], grad.contiguous(), q.contiguous()
    copies = tuple((own.kv_head, own.first - skipped, own.stop - own.first) for own in kv_copies(borders, group))
    if not (out := q.new_empty((tokens, heads + 2 * len(copies), size))).numel():
        return out
    lengths, power = tuple(host_extents[:, 2].tolist()), softmax_power(dtype_name(q.dtype), version)
    padded = max(next_power_of_two(size), 16)
    shape = Shape(size, padded, 16 if q.itemsize == 4 else 32 if padded > 128 else 64)
    numbers, pages = sums.new_empty((len(cache), heads, 2, KEY_BLOCK)), _tiles(lengths, KEY_BLOCK, q.device)[0]
    launcher.run(
        _row_numbers, (len(pages) * heads,), grad, results.contiguous(), sums, numbers, pages, heads, shape,
        num_warps=8, **chaining.early(),
    )  # fmt: skip
    is_fast = specialised.takes(grad, q, cache)
    for index, tiles in enumerate(_tiles(lengths, specialised.TILE.value if is_fast else shape.tile, q.device)):
        job = Job(
            numbers, out, tiles, table_on(q.device, copies), heads, cache.shape[2], len(copies), group, skipped, scale,
            fp32(scale * LN_2), window and min(window, tokens),
        )  # fmt: skip
        grid = (len(tiles) * (heads, len(copies))[index],)
        if is_fast:
            specialised.run(grid, grad, q, cache, job, power, for_keys=bool(index))
        else:
            options = {"num_warps": 8 if padded > 128 else 4, "num_stages": 1 if q.itemsize == 4 else 2}
            launcher.run(
                (_of_queries, _of_keys)[index], grid, grad, q, cache, *job, shape, power, **options, **chaining.early()
            )
    return out
