# mypy: disable-error-code="no-untyped-def"
"""What the attention kernels share: the producer of keys and values, a page at a time."""

from typing import Any, NamedTuple

import torch
from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.nvidia.hopper import TensorDescriptor

from samesum.torch_backend.kernels import device
from samesum.torch_backend.kernels.hopper import ring
from samesum.torch_backend.kernels.online_softmax import BLOCK

HEAD_SIZES = (64, 128, 256)


class Keys(NamedTuple):
    """The first `count` of a sequence. Loading the first `page` along with `count` saves a round trip."""

    pages: Any
    page: Any
    kv: Any
    kv_heads: Any
    count: Any
    first_column: Any  # of the values


def takes(cache: torch.Tensor) -> bool:
    shaped = cache.itemsize == 2 and cache.shape[4] in HEAD_SIZES and cache.shape[:4].numel() < 2**31
    return shaped and device.is_hopper() and not cache.data_ptr() % 16


def descriptor(cache: torch.Tensor, columns: int | None = None) -> TensorDescriptor:
    return ring.descriptor(cache.view(-1, cache.shape[4]), BLOCK.value, columns or cache.shape[4])


@gluon.jit
def produce(of_keys, of_values, stages, keys, step):
    """From the ring's `step` on. The first two are descriptors of the cache."""
    barriers, ks, vs = stages
    page = keys.page
    for block in range(gl.cdiv(keys.count, BLOCK)):
        first = (page * 2 * keys.kv_heads + keys.kv) * BLOCK
        page = gl.load(keys.pages + block + 1, (block + 1) * BLOCK < keys.count)
        slot, landed = ring.reserve(barriers, step + block, of_keys.block_type.nbytes + of_values.block_type.nbytes)
        ring.load(of_keys, [first, 0], landed, ks.index(slot))
        ring.load(of_values, [first + keys.kv_heads * BLOCK, keys.first_column], landed, vs.index(slot))


@gluon.jit
def clear_stale(values, count):
    """A page's values from `count` on become zeros, or 0 x NaN would leak a stale entry."""
    if count < BLOCK:
        LAYOUT: gl.constexpr = ring.vectors(values.shape[1])
        fresh = gl.arange(0, BLOCK, gl.SliceLayout(1, LAYOUT))[:, None] < count
        ring.publish(values, gl.where(fresh, values.load(LAYOUT), 0.0))  # two consumers write the same
