# mypy: disable-error-code="no-untyped-def"
"""What the attention kernels share: the producer of keys and values, a page at a time."""

import torch
from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.nvidia.hopper import TensorDescriptor

from samesum.torch_backend.kernels import chaining
from samesum.torch_backend.kernels.hopper import ring
from samesum.torch_backend.kernels.online_softmax import BLOCK

HEAD_SIZES = (64, 128)


def takes(cache: torch.Tensor) -> bool:
    shaped = cache.itemsize == 2 and cache.shape[4] in HEAD_SIZES and cache.shape[:4].numel() < 2**31
    return shaped and chaining.architecture() == 90 and not cache.data_ptr() % 16


def descriptor(cache: torch.Tensor) -> TensorDescriptor:
    return ring.descriptor(cache.view(-1, cache.shape[4]), BLOCK.value, cache.shape[4])


@gluon.constexpr_function
def vectors(size):
    return gl.BlockedLayout([1, 8], [256 // size, size // 8], [4, 1], [1, 0])


@gluon.jit
def produce(cache, stages, pages, page, kv, kv_heads, count):
    """Of the first `count` keys. The caller loads the first `page` along with `count`, which saves a round trip."""
    barriers, ks, vs = stages
    for block in range(gl.cdiv(count, BLOCK)):
        first = (page * 2 * kv_heads + kv) * BLOCK
        page = gl.load(pages + block + 1, (block + 1) * BLOCK < count)
        slot, landed = ring.reserve(barriers, block, 2 * cache.block_type.nbytes)
        ring.load(cache, [first, 0], landed, ks.index(slot))
        ring.load(cache, [first + kv_heads * BLOCK, 0], landed, vs.index(slot))


@gluon.jit
def take(stages, key, length):
    """The slot of the page at `key`. Values from `length` on become zeros, or 0 x NaN would leak a stale entry."""
    slot = ring.take(stages.ring, key // BLOCK)
    if key + BLOCK > length:
        values = stages.right.index(slot)
        LAYOUT: gl.constexpr = vectors(values.shape[1])
        fresh = key + gl.arange(0, BLOCK, gl.SliceLayout(1, LAYOUT))[:, None] < length
        ring.publish(values, gl.where(fresh, values.load(LAYOUT), 0.0))  # two consumers write the same
    return slot
