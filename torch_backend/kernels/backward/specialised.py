# mypy: disable-error-code="no-untyped-def, assignment"
"""Attention's gradients in 16 bits, for heads of 64 or 128. Two consumers each hold 64 queries, or 64 keys.

They share each block of the other side. Their own rows past the end of the sequence hold anything, and are not stored.
"""

from typing import Any, NamedTuple

import torch
from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import warpgroup_mma, warpgroup_mma_wait
from triton.experimental.gluon.nvidia.hopper import TensorDescriptor

from samesum.torch_backend.kernels import chaining, launcher
from samesum.torch_backend.kernels.backward.tiles import Job, masked, numbers_at, of_keys, of_queries
from samesum.torch_backend.kernels.hopper import pages, results, ring
from samesum.torch_backend.kernels.hopper.ring import PRODUCER_REGISTERS, ROWS, Stages, product_layout
from samesum.torch_backend.kernels.online_softmax import BLOCK, raw_weights

STAGES = 4
CONSUMERS = gl.constexpr(2)
TILE = gl.constexpr(CONSUMERS.value * ROWS.value)
_REGISTERS = gl.constexpr(232)


class Buffers(NamedTuple):
    """A pair is the queries and their results' gradient, or the keys and the values."""

    own: Stages  # a pair for each consumer, filled once
    others: Stages
    numbers: Any  # two for each of the others' slots


@gluon.jit
def _load_queries(of_q, of_grads, tile, position, head, landed, stages, slot):
    place = [tile.first + position, head * stages.left.shape[2]]
    ring.load(of_q, place, landed, stages.left.index(slot))
    ring.load(of_grads, place, landed, stages.right.index(slot))


@gluon.jit
def _load_keys(of_cache, job, tile, key, kv, landed, stages, slot):
    first = ((tile.page + key // BLOCK) * 2 * job.kv_heads + kv) * BLOCK
    ring.load(of_cache, [first, 0], landed, stages.left.index(slot))
    ring.load(of_cache, [first + job.kv_heads * BLOCK, 0], landed, stages.right.index(slot))


@gluon.jit
def _produce(of_grads, of_q, of_cache, of_numbers, job, tile, work, buffers, FOR_KEYS: gl.constexpr):
    PAIR: gl.constexpr = 2 * of_q.block_type.nbytes
    _, landed = ring.reserve(buffers.own.ring, 0, CONSUMERS * PAIR)
    for own in gl.static_range(CONSUMERS):
        if FOR_KEYS:
            _load_keys(of_cache, job, tile, tile.start + own * ROWS, work.kv, landed, buffers.own, own)
        else:
            _load_queries(of_q, of_grads, tile, tile.start + own * ROWS, work.head, landed, buffers.own, own)
    step = 0
    for head in range(work.head, work.head + work.heads):
        for position in range(work.begin, work.end, BLOCK):
            slot, arrived = ring.reserve(buffers.others.ring, step, PAIR + FOR_KEYS * 2 * of_numbers.block_type.nbytes)
            if FOR_KEYS:
                _load_queries(of_q, of_grads, tile, position, head, arrived, buffers.others, slot)
                first = numbers_at(tile, position, head, job.heads)
                for row in gl.static_range(2):
                    ring.load(of_numbers, [first + row * BLOCK], arrived, buffers.numbers.index(2 * slot + row))
            else:
                _load_keys(of_cache, job, tile, position, work.kv, arrived, buffers.others, slot)
            step += 1


@gluon.jit
def _start_products(left, right, others, step, count, LAYOUT: gl.constexpr):
    """The scores, and the gradient of the weights. Only `count` of the others are real."""
    slot, unused = ring.take(others.ring, step), gl.full([ROWS, BLOCK], 0.0, gl.float32, LAYOUT)
    pages.clear_stale(others.left.index(slot), count)
    pages.clear_stale(others.right.index(slot), count)
    dots = warpgroup_mma(left, others.left.index(slot).permute((1, 0)), unused, use_acc=False, is_async=True)
    return (
        slot,
        dots,
        warpgroup_mma(right, others.right.index(slot).permute((1, 0)), unused, use_acc=False, is_async=True),
    )


@gluon.jit
def _as_left(x, buffer, acc):
    return gl.convert_layout(x.to(buffer.dtype), gl.DotOperandLayout(0, acc.type.layout, 2), assert_trivial=True)


@gluon.jit
def _store(buffer, values, job, tile, start, head):
    positions = results.row_numbers(buffer, start)
    places = ((tile.first + positions).to(gl.int64) * (job.heads + 2 * job.count) + head) * buffer.shape[1]
    results.store_rows(buffer, values.to(buffer.dtype), job.out + places, positions < tile.length)


@gluon.jit
def _consume_queries(job, tile, work, buffers, CONSUMER: gl.constexpr, POWER: gl.constexpr):
    own, others, _ = buffers
    DOTS: gl.constexpr = product_layout(BLOCK, own.left.dtype)
    WIDE: gl.constexpr = product_layout(own.left.shape[2], own.left.dtype)
    start = tile.start + CONSUMER * ROWS
    positions = start + gl.arange(0, ROWS, gl.SliceLayout(1, DOTS))[:, None]
    numbers, real = job.numbers + numbers_at(tile, positions, work.head, job.heads), positions < tile.length
    top, along = gl.load(numbers, real, other=0.0), gl.load(numbers + BLOCK, real, other=0.0)
    acc = gl.full([ROWS, own.left.shape[2]], 0.0, gl.float32, WIDE)
    ring.take(own.ring, 0)
    # They stay in shared memory: ptxas reuses the registers of a left factor that the next turn of a loop still needs.
    q, grad = own.left.index(CONSUMER), own.right.index(CONSUMER)
    for key in range(work.begin, gl.minimum(start + ROWS, work.end), BLOCK):  # the last block's slot is not used again
        step = (key - work.begin) // BLOCK
        slot, dots, of_weights = _start_products(q, grad, others, step, tile.length - key, DOTS)
        keys = key + gl.arange(0, BLOCK, gl.SliceLayout(0, DOTS))[None, :]
        dots = masked(warpgroup_mma_wait(1, deps=(dots,)), key, start, keys, positions, job.window)
        weights = raw_weights(dots, job.scale, top, POWER)
        ring.take(others.ring, step)  # it returns at once, but ptxas cannot lift the next wait above it
        of_weights, weights = warpgroup_mma_wait(0, deps=(of_weights, weights))
        acc = warpgroup_mma(_as_left(weights * (of_weights - along), own.left, acc), others.left.index(slot), acc)
        ring.release(others.ring, slot)
    _store(q, acc * job.factor, job, tile, start, work.output)


@gluon.jit
def _consume_keys(job, tile, work, buffers, CONSUMER: gl.constexpr, POWER: gl.constexpr):
    """The scores are transposed, so that the keys are the rows of every product."""
    own, others, numbers = buffers
    DOTS: gl.constexpr = product_layout(BLOCK, own.left.dtype)
    ACROSS: gl.constexpr = gl.SliceLayout(0, DOTS)
    k, v, start = own.left.index(CONSUMER), own.right.index(CONSUMER), tile.start + CONSUMER * ROWS
    of_k = gl.full([ROWS, k.shape[1]], 0.0, gl.float32, product_layout(k.shape[1], k.dtype))
    of_v, position = gl.zeros_like(of_k), work.begin
    ring.take(own.ring, 0)
    for step in range(work.heads * gl.cdiv(work.end - work.begin, BLOCK)):
        slot, dots, of_weights = _start_products(k, v, others, step, tile.length - position, DOTS)
        keys = start - position + gl.arange(0, ROWS, gl.SliceLayout(1, DOTS))[:, None]
        dots = warpgroup_mma_wait(1, deps=(dots,))
        dots = masked(dots, start, position, keys, gl.arange(0, BLOCK, ACROSS)[None, :], job.window)
        weights = raw_weights(dots, job.scale, numbers.index(2 * slot).load(ACROSS)[None, :], POWER)
        rounded = _as_left(weights, v, of_v)  # past the end they meet only zeros
        of_v = warpgroup_mma(rounded, others.right.index(slot), of_v, is_async=True)
        of_weights = warpgroup_mma_wait(1, deps=(of_weights,))
        scores = _as_left(weights * (of_weights - numbers.index(2 * slot + 1).load(ACROSS)[None, :]), k, of_k)
        of_k = warpgroup_mma(scores, others.left.index(slot), of_k, is_async=True)
        of_k, of_v, _scores, _rounded = warpgroup_mma_wait(0, deps=(of_k, of_v, scores, rounded))
        ring.release(others.ring, slot)
        position = gl.where(position + BLOCK < work.end, position + BLOCK, work.begin)
    _store(k, of_k * job.factor, job, tile, start, work.output)
    _store(v, of_v, job, tile, start, work.output + job.count)


@gluon.jit
def _consume(job, tile, work, buffers, CONSUMER: gl.constexpr, FOR_KEYS: gl.constexpr, POWER: gl.constexpr):
    if FOR_KEYS:
        _consume_keys(job, tile, work, buffers, CONSUMER, POWER)
    else:
        _consume_queries(job, tile, work, buffers, CONSUMER, POWER)


@gluon.jit
def _pairs(like, STAGES: gl.constexpr, COUNT: gl.constexpr):
    return Stages(ring.barriers(STAGES, CONSUMERS), ring.buffers(like, COUNT), ring.buffers(like, COUNT))


@gluon.jit(do_not_specialize=["heads", "kv_heads", "count", "group", "skipped", "window"])
def _specialised_backward(
    of_grads, of_q, of_cache, of_numbers, numbers, out, tiles, copies, heads, kv_heads, count, group, skipped, scale,
    factor, window, FOR_KEYS: gl.constexpr, POWER: gl.constexpr, STAGES: gl.constexpr,
):  # fmt: skip
    streamed = gl.allocate_shared_memory(gl.float32, [2 * STAGES, BLOCK], of_numbers.layout)
    buffers = Buffers(_pairs(of_q, 1, CONSUMERS), _pairs(of_q, STAGES, STAGES), streamed)
    chaining.follow_and_lead()
    job = Job(numbers, out, tiles, copies, heads, kv_heads, count, group, skipped, scale, factor, window)
    if FOR_KEYS:
        tile, work = of_keys(job, TILE)
    else:
        tile, work = of_queries(job, TILE, BLOCK)
    gl.warp_specialize(
        [
            (_consume, (job, tile, work, buffers, 0, FOR_KEYS, POWER)),
            (_consume, (job, tile, work, buffers, 1, FOR_KEYS, POWER)),
            (_produce, (of_grads, of_q, of_cache, of_numbers, job, tile, work, buffers, FOR_KEYS)),
        ],
        [4, 1],
        [_REGISTERS, PRODUCER_REGISTERS],
    )


def takes(grad: torch.Tensor, q: torch.Tensor, cache: torch.Tensor) -> bool:
    return pages.takes(cache) and q.shape[2] <= 128 and not (grad.data_ptr() | q.data_ptr()) % 16


def run(
    grid: tuple[int], grad: torch.Tensor, q: torch.Tensor, cache: torch.Tensor, job: Job, power: str, *, for_keys: bool
) -> None:
    of_numbers = TensorDescriptor.from_tensor(job.numbers.view(-1), [BLOCK.value], gl.NVMMASharedLayout(0, 32, rank=1))
    launcher.run(
        _specialised_backward, grid, *(ring.descriptor(x.flatten(1), ROWS.value, q.shape[2]) for x in (grad, q)),
        pages.descriptor(cache), of_numbers, *job, for_keys, power, STAGES,
        **ring.options(CONSUMERS.value, _REGISTERS.value), **chaining.early(),
    )  # fmt: skip
