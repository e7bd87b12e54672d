# mypy: disable-error-code="no-untyped-def"
"""The producer that the attention kernels share. It loads keys and values a page at a time.

The KV cache is [pages 2 kv_heads 64 d], with a page's keys before its values. TMA sees it as rows of d elements.
"""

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
    """Describes consecutive keys of one sequence and KV head, from the start of a page on."""

    page_table: Any  # points to the entry of their first page
    first_page: Any  # that entry. Loading it along with `count` saves a round trip.
    kv_head: Any
    kv_heads: Any
    count: Any
    first_value_column: Any


def takes(cache: torch.Tensor) -> bool:
    """Return whether Hopper's attention kernels can read this cache."""
    if cache.itemsize != 2 or cache.shape[4] not in HEAD_SIZES:
        return False
    rows = cache.shape[:4].numel()
    return rows < 2**31 and device.is_hopper() and cache.data_ptr() % 16 == 0


def descriptor(cache: torch.Tensor, columns: int | None = None) -> TensorDescriptor:
    """Return a TMA descriptor that loads one head's keys or values in a page: all their columns, or only `columns`."""
    head_size = cache.shape[4]
    return ring.descriptor(cache.view(-1, head_size), BLOCK.value, columns or head_size)


@gluon.jit
def produce(key_desc, value_desc, stages, keys, first_step):
    """Load `keys` and their values into the ring, a page for each step from `first_step` on."""
    barriers, key_buffers, value_buffers = stages
    BYTES: gl.constexpr = key_desc.block_type.nbytes + value_desc.block_type.nbytes
    page = keys.first_page
    for block in range(gl.cdiv(keys.count, BLOCK)):
        key_row = (page * 2 * keys.kv_heads + keys.kv_head) * BLOCK
        page = gl.load(keys.page_table + block + 1, (block + 1) * BLOCK < keys.count)  # for the next step
        slot, landed = ring.reserve(barriers, first_step + block, BYTES)
        ring.load(key_desc, [key_row, 0], landed, key_buffers.index(slot))
        value_row = key_row + keys.kv_heads * BLOCK
        ring.load(value_desc, [value_row, keys.first_value_column], landed, value_buffers.index(slot))


@gluon.jit
def clear_stale(buffer, count):
    """Set a page's rows from `count` on to zero. They have the weight 0, but 0 x NaN would leak a stale entry."""
    if count < BLOCK:
        LAYOUT: gl.constexpr = ring.vectors(buffer.shape[1])
        is_fresh = gl.arange(0, BLOCK, gl.SliceLayout(1, LAYOUT))[:, None] < count
        ring.publish(buffer, gl.where(is_fresh, buffer.load(LAYOUT), 0.0))  # Two consumers write the same values.
