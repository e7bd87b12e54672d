# mypy: disable-error-code="no-untyped-def"
"""A tile of x w^T, with one tensor-core chain for each leaf of K.

A leaf's chain is rounded to the output dtype, and the leaves meet pairwise with a rounding after each add. The bias
joins the first leaf before its rounding, and an empty leaf is -0.0. Tiles do not change the bits, so they are chosen
by the token count.

In FP8 the chain restarts each 128 columns. Under block scales, each chain joins by an FMA with the product of its two
scales. Otherwise the chains are added, and their sum is multiplied by that product at the leaf's end.
"""

from collections.abc import Sequence
from functools import lru_cache
from itertools import pairwise
from typing import Any, NamedTuple

import torch
import triton
import triton.language as tl
from triton.tools.tensor_descriptor import TensorDescriptor

from samesum.core.cards import Card, require_fp8
from samesum.core.numerics.formats import ceil_div
from samesum.torch_backend.kernels import chaining, device
from samesum.torch_backend.kernels.functions import negative_zero
from samesum.torch_backend.kernels.nodes import add_nodes, from_node, to_node
from samesum.torch_backend.kernels.quantize import BLOCK, leaf_borders
from samesum.torch_backend.kernels.tiles import Tile, choose_tile, within_shared_memory
from samesum.torch_backend.packing import unpack_for


class Extras(NamedTuple):
    """What a product reads beside its two factors. In FP8, the weight has one of the three kinds of scale."""

    x_stride: int | None = None  # None where TMA loads
    w_stride: int | None = None
    bias: torch.Tensor | None = None
    x_scales: torch.Tensor | None = None
    x_step: int | None = None  # their stride
    by_channel: torch.Tensor | None = None
    by_row: torch.Tensor | None = None  # and by block of K
    by_block: torch.Tensor | None = None
    w_step: int | None = None  # the stride of the last two
    apart: int | None = None  # given: a tile's second half has the columns this far from those of its first


class Prefetch(NamedTuple):
    start: torch.Tensor
    row_bytes: int
    wanted: int  # bytes of each row


@triton.jit
def load_tile(source, stride, first, count, k, stop, ROWS: tl.constexpr, DEPTH: tl.constexpr):
    if stride is None:
        return source.load([first, k])
    else:
        rows, columns = first + tl.arange(0, ROWS), k + tl.arange(0, DEPTH)
        inside = (rows < count)[:, None] & (columns < stop)[None, :]
        return tl.load(source + rows[:, None].to(tl.int64) * stride + columns[None, :], inside, other=0.0)


@triton.jit
def _block_scale(extras, rows, columns, column, m, n, k, stop):
    """The product of the two scales for the block at `k`: [rows, 1] where a tile lies in one block of the weight."""
    by_row, by_block, w_step = extras.by_row, extras.by_block, extras.w_step
    x_scales = extras.x_scales + rows.to(tl.int64) * extras.x_step
    left = tl.load(x_scales + k // BLOCK, (rows < m) & (k < stop), other=0)[:, None]
    if by_block is not None:
        return left * tl.load(by_block + column // BLOCK * w_step + k // BLOCK, (k < stop) & (column < n), other=0)
    else:
        return left * tl.load(by_row + columns * w_step + k // BLOCK, (columns < n) & (k < stop), other=0)[None, :]


@triton.jit
def scale_leaf(acc, extras, rows, columns, m, n, leaf):
    if extras.by_channel is not None:
        left = tl.load(extras.x_scales + rows.to(tl.int64) * extras.x_step + leaf, rows < m)
        acc *= left[:, None] * tl.load(extras.by_channel + columns, columns < n)[None, :]
    return acc


@triton.jit
def _cleared(acc):
    """Plain zeros would leave their branch as a select, which reads the accumulator while a wgmma is in flight."""
    return tl.inline_asm_elementwise("mov.b32 $0, 0;", "=f,f", [acc], tl.float32, is_pure=False, pack=1)


@triton.jit
def _close_leaf(acc, bias, leaf, empty, MAY_BE_EMPTY: tl.constexpr, FMAS: tl.constexpr):
    if FMAS:
        acc += 0.0  # a chain of FMAs can underflow to -0.0
    if MAY_BE_EMPTY:
        acc = tl.where(empty, negative_zero(), acc)
    if bias is not None:
        acc = tl.where(leaf == 0, tl.fma(acc, 1.0, bias), acc)  # `acc + bias` could be folded into the chain
    return acc


@triton.jit
def tile_columns(first, offsets, apart, TILE: tl.constexpr):
    if apart is None:
        return first + offsets
    else:
        return first + offsets % (TILE.columns // 2) + offsets // (TILE.columns // 2) * apart


@triton.jit
def paired(column, apart):
    """The first column of a tile in two halves, from that of a plain one. The halves fill `apart`."""
    return column if apart is None else column // (2 * apart) * 2 * apart + column % (2 * apart) // 2


@triton.jit
def halves(tile):
    return tl.split(tl.permute(tl.reshape(tile, (tile.shape[0], 2, tile.shape[1] // 2)), (0, 2, 1)))


@triton.jit
def tile_product(x, w, extras, row, column, m, n, borders, steps, TILE: tl.constexpr, DTYPE: tl.constexpr):
    """The tile at (row, column). Every leaf takes `steps` steps, in one loop, so that the loads never pause."""
    ROWS: tl.constexpr = TILE.rows
    COLUMNS: tl.constexpr = TILE.columns
    DEPTH: tl.constexpr = TILE.depth
    EVEN: tl.constexpr = TILE.even
    LEAVES: tl.constexpr = len(borders) - 1
    SCALED: tl.constexpr = extras.x_scales is not None
    FMAS: tl.constexpr = SCALED or x.dtype == tl.pointer_type(tl.float32)
    rows, columns = row + tl.arange(0, ROWS), tile_columns(column, tl.arange(0, COLUMNS), extras.apart, TILE)
    bias = None
    if extras.bias is not None:
        bias = tl.load(extras.bias + columns, columns < n).to(tl.float32)[None, :]
    acc = tl.zeros((ROWS, COLUMNS), tl.float32)
    one = to_node(acc, DTYPE)  # the open nodes of the tree, by the leaves that they hold
    two, four = one, one
    closed, end = 0, steps - 1
    tl.assume(LEAVES * steps > 0)  # a path round the loop would make ptxas wait after every wgmma
    for i in tl.range(LEAVES * steps, num_stages=TILE.stages):
        k, stop = i * DEPTH, borders[LEAVES]
        if not EVEN:
            start, stop = leaf_borders(borders, i // steps)
            k = start + i % steps * DEPTH
            k = tl.where(k < stop, k, borders[LEAVES])  # past a short leaf's end, load the zeros beyond K
        a = load_tile(x, extras.x_stride, row, m, k, stop, ROWS, DEPTH)
        if extras.apart is None:
            b = load_tile(w, extras.w_stride, column, n, k, stop, COLUMNS, DEPTH)
        else:
            b = w.load([column // extras.apart, column % extras.apart, k]).reshape(COLUMNS, DEPTH)
        if not SCALED:
            acc = tl.dot(a, b.T, acc, input_precision="ieee")
        elif extras.by_channel is not None:
            acc = tl.fma(tl.dot(a, b.T), 1.0, acc)  # `acc + dot` would be folded into one chain
        else:
            scale = _block_scale(extras, rows, columns, column, m, n, k, stop)
            acc = tl.fma(tl.dot(a, b.T), scale, acc)
        if LEAVES > 1:  # noqa: SIM102 (decided at compile time)
            if (i == end) & (closed < LEAVES - 1):
                whole, empty = scale_leaf(acc, extras, rows, columns, m, n, closed), False if EVEN else start == stop
                node = to_node(_close_leaf(whole, bias, closed, empty, not EVEN, FMAS), DTYPE)
                pair = add_nodes(one, node, DTYPE)
                if LEAVES > 4:
                    four = tl.where(closed == 3, add_nodes(two, pair, DTYPE), four)
                if LEAVES > 2:
                    two = tl.where(closed % 4 == 1, pair, two)
                one, acc, closed, end = node, _cleared(acc), closed + 1, end + steps
    whole, empty = scale_leaf(acc, extras, rows, columns, m, n, LEAVES - 1), borders[LEAVES - 1] == borders[LEAVES]
    whole = _close_leaf(whole, bias, LEAVES - 1, empty, not EVEN or extras.x_stride is not None, FMAS)
    if LEAVES == 1:
        return whole.to(DTYPE)
    else:
        node = add_nodes(one, to_node(whole, DTYPE), DTYPE)
        if LEAVES > 2:
            node = add_nodes(two, node, DTYPE)
        if LEAVES > 4:
            node = add_nodes(four, node, DTYPE)
        return from_node(node, DTYPE)


@triton.jit
def tile_position(index, m, n, first_row, TILE: tl.constexpr):
    """The first row and column of a tile. Rows go round from `first_row`. With no columns there is still one tile."""
    BAND: tl.constexpr = TILE.band // TILE.rows
    row_tiles, column_tiles = tl.cdiv(m, TILE.rows), tl.maximum(tl.cdiv(n, TILE.columns), 1)
    band, place = index // (BAND * column_tiles), index % (BAND * column_tiles)
    height = tl.minimum(row_tiles - band * BAND, BAND)
    return (
        band * BAND + place % height + first_row // TILE.rows
    ) % row_tiles * TILE.rows, place // height * TILE.columns


@triton.jit
def store_rows(starts, tile, real, column, n):
    columns = column + tl.arange(0, tile.shape[1])[None, :]
    tl.store(starts[:, None] + columns, tile, real[:, None] & (columns < n))


@triton.jit
def prefetch_weight(weight, n, lanes, m, apart, TILE: tl.constexpr):
    """Asks for the start of this block's first rows, which the kernel before this one leaves the memory idle for."""
    EACH: tl.constexpr = max(lanes.shape[0] // TILE.columns, 1)
    first = paired(tile_position(tl.program_id(0), m, n, 0, TILE)[1], apart)
    rows = tl.minimum(tile_columns(first, lanes // EACH, apart, TILE), n - 1).to(tl.int64)
    chaining.prefetch(
        weight.start + rows * weight.row_bytes + lanes % EACH * (weight.wanted // EACH), weight.wanted // EACH
    )


def suits_tma(x: torch.Tensor) -> bool:
    return bool(x.numel()) and (x.data_ptr() | x.stride(0) * x.itemsize) % 16 == 0


def prefetched(weight: torch.Tensor, tile: Tile) -> Prefetch | None:
    row_bytes = weight.stride(0) * weight.itemsize
    if not (suits_tma(weight) and 0 < tile.prefetch <= row_bytes):
        return None
    return Prefetch(weight.view(torch.uint8), row_bytes, tile.prefetch)


@lru_cache(maxsize=1024)
def _fitted(tile: Tile, borders: tuple[int, ...], aligned: bool, itemsize: int, card: Card) -> tuple[Tile, int, bool]:
    """Return the tile for these leaves and this card, its steps a leaf, and whether TMA loads it."""
    inner = [border for border in borders if border < borders[-1]]
    allowed = (128,) if itemsize == 1 else (256, 128, 64)
    depths = [depth for depth in allowed if depth <= tile.depth and all(border % depth == 0 for border in inner)]
    has_whole_steps = aligned and bool(depths)
    if has_whole_steps:
        tile = tile._replace(depth=depths[0])
    else:
        tile = tile._replace(depth=min(tile.depth, allowed[-1]), stages=min(tile.stages, 3))
    tile = within_shared_memory(tile, itemsize, card)
    steps = ceil_div(max(1, *(stop - start for start, stop in pairwise(borders))), tile.depth)
    even = len(borders) == 2 or inner == [leaf * steps * tile.depth for leaf in range(len(borders) - 1)]
    return tile._replace(even=even), steps, has_whole_steps and card.has_tma


def operands(
    x: torch.Tensor,
    weight: torch.Tensor,
    bias: torch.Tensor | None,
    borders: Sequence[int],
    scales: torch.Tensor | None,
    tile: Tile | None = None,
    *,
    describe: bool = True,
) -> tuple[tuple[Any, ...], Tile, int]:
    """`tile_product`'s arguments `x, w, extras`, with the tile and the steps a leaf. With `scales`, `x` is packed.

    TMA cannot mask, so it serves only where every leaf ends at a step's end or at the end of K. Its factors are
    descriptors, unless the caller will `describe` them itself.
    """
    weight, extras = weight.contiguous(), Extras(bias=None if bias is None else bias.contiguous())
    if scales is not None:
        require_fp8(device.card())
        (x, x_scales), scales = unpack_for(x, weight, scales, len(borders) - 1), scales.contiguous()
        extras = extras._replace(x_scales=x_scales, x_step=x_scales.stride(0))
        if scales.dim() == 1:
            extras = extras._replace(by_channel=scales)
        elif len(scales) == len(weight):
            extras = extras._replace(by_row=scales, w_step=scales.shape[1])
        else:
            extras = extras._replace(by_block=scales, w_step=scales.shape[1])
    tile = tile or choose_tile(x.shape[0], weight.shape[0], len(borders) - 1, x.itemsize)
    aligned = x.itemsize < 4 and suits_tma(x) and suits_tma(weight)
    tile, steps, by_tma = _fitted(tile, tuple(borders), aligned, x.itemsize, device.card())
    if not by_tma:
        return (x, weight, extras._replace(x_stride=x.stride(0), w_stride=weight.stride(0))), tile, steps
    sides = ((x, tile.rows), (weight, tile.columns))
    left, right = (TensorDescriptor.from_tensor(a, [rows, tile.depth]) if describe else a for a, rows in sides)
    return (left, right, extras), tile, steps


def in_pairs(factors: tuple[Any, ...], tile: Tile, apart: int) -> tuple[Any, ...] | None:
    """From `operands`, those for tiles in two halves. They need TMA, 16 bits, and halves that fill `apart`."""
    left, right, extras = factors
    if extras.w_stride is not None or extras.x_scales is not None or apart % (tile.columns // 2):
        return None
    blocks = TensorDescriptor.from_tensor(right.base.unflatten(0, (-1, apart)), [2, tile.columns // 2, tile.depth])
    return left, blocks, extras._replace(apart=apart)
