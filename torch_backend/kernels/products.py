# mypy: disable-error-code="no-untyped-def"
"""A tile of x w^T, with one tensor-core chain for each leaf of K.

A leaf's chain is rounded to the output dtype, and the leaves meet pairwise with a rounding after each add. The bias
joins the first leaf before its rounding, and an empty leaf is -0.0. Tiles do not change the bits, so they are chosen
by the token count.

In FP8 the chain restarts each 128 columns. Under block scales, each chain joins by an FMA with the product of its two
scales. Otherwise the chains are added, and their sum is multiplied by that product at the leaf's end.

With an adapter, a leaf's chain goes on over h B^T before the bias. In FP8 that is a chain of its own, which is added to
the leaf's scaled sum.

A paired tile serves an epilogue that combines each column with the one `apart` columns further on, such as a gate with
its up projection. The first half of the tile holds some columns, and the second half their partners.
"""

from collections.abc import Sequence
from functools import lru_cache
from itertools import pairwise
from typing import Any, Literal, NamedTuple

import torch
import triton
import triton.language as tl

from samesum.core.adapters.adapter import RANK_GROUP
from samesum.core.cards import Card, require_fp8
from samesum.core.numerics.formats import ceil_div
from samesum.torch_backend.kernels import chaining, descriptors, device, lora_chain
from samesum.torch_backend.kernels.functions import negative_zero
from samesum.torch_backend.kernels.nodes import add_nodes, from_node, to_node
from samesum.torch_backend.kernels.quantize import BLOCK, leaf_borders
from samesum.torch_backend.kernels.tiles import Tile, choose_tile, within_shared_memory
from samesum.torch_backend.lora import LoraTerm
from samesum.torch_backend.packing import unpack_for


class Extras(NamedTuple):
    """What a product reads beside its two factors. In FP8, the weight has one of the three kinds of scale."""

    x_stride: int | None = None  # between the rows of x, or None where TMA loads them
    w_stride: int | None = None  # the same for the weight
    bias: torch.Tensor | None = None  # [N]
    x_scales: torch.Tensor | None = None  # for each row of x, one for each leaf or for each block of K
    x_step: int | None = None  # the stride between the rows of `x_scales`
    by_channel: torch.Tensor | None = None  # the weight's scales, if they are [N]
    by_row: torch.Tensor | None = None  # if they are [N K/128]
    by_block: torch.Tensor | None = None  # if they are [N/128 K/128]
    w_step: int | None = None  # the stride between the rows of `by_row` or `by_block`
    apart: int | None = None  # for paired tiles, the distance from a column to its partner
    lora: lora_chain.Term | None = None
    has_lora: Literal[1] | None = None  # Triton 3.6 cannot ask `lora is None` if one of its fields is a constant
    beside_shrink: Literal[1] | None = None  # if set, the block waits for the kernel before it only where it needs h


class Prefetch(NamedTuple):
    """The part of a weight that `prefetch_weight` brings into the L2 cache."""

    start: torch.Tensor  # the weight as bytes
    row_bytes: int
    wanted_bytes: int  # from the start of each row


@triton.jit
def load_tile(source, stride, first_row, row_count, k, stop, ROWS: tl.constexpr, DEPTH: tl.constexpr):
    """Load [ROWS DEPTH] from (first_row, k), with zeros from row `row_count` and from column `stop` on.

    Without a `stride`, `source` is a TMA descriptor, which gives zeros only past the ends of its tensor.
    """
    if stride is None:
        return source.load([first_row, k])
    else:
        rows = first_row + tl.arange(0, ROWS)
        columns = k + tl.arange(0, DEPTH)
        mask = (rows < row_count)[:, None] & (columns < stop)[None, :]
        return tl.load(source + rows[:, None].to(tl.int64) * stride + columns[None, :], mask, other=0.0)


@triton.jit
def _block_scale(extras, rows, columns, first_column, m, n, k, stop):
    """Return the product of the scales of x and of the weight, for the block of K at `k`.

    It is [rows 1] where the tile lies in one block of the weight, and otherwise [rows columns].
    """
    row_scales = extras.x_scales + rows.to(tl.int64) * extras.x_step
    x_scale = tl.load(row_scales + k // BLOCK, (rows < m) & (k < stop), other=0)[:, None]
    if extras.by_block is not None:
        pointer = extras.by_block + first_column // BLOCK * extras.w_step + k // BLOCK
        return x_scale * tl.load(pointer, (k < stop) & (first_column < n), other=0)
    else:
        pointers = extras.by_row + columns * extras.w_step + k // BLOCK
        return x_scale * tl.load(pointers, (columns < n) & (k < stop), other=0)[None, :]


@triton.jit
def scale_leaf(acc, extras, rows, columns, m, n, leaf):
    """Multiply a leaf's fp32 sum by the product of its two scales, if the weight is scaled by channel."""
    if extras.by_channel is not None:
        x_scale = tl.load(extras.x_scales + rows.to(tl.int64) * extras.x_step + leaf, rows < m)
        acc *= x_scale[:, None] * tl.load(extras.by_channel + columns, columns < n)[None, :]
    return acc


@triton.jit
def _cleared(acc):
    """Return zeros in the shape of `acc`.

    Plain zeros would leave their branch as a select, which reads the accumulator while a wgmma is in flight.
    """
    return tl.inline_asm_elementwise("mov.b32 $0, 0;", "=f,f", [acc], tl.float32, is_pure=False, pack=1)


@triton.jit
def _close_leaf(acc, bias, leaf, is_empty, MAY_BE_EMPTY: tl.constexpr, USES_FMAS: tl.constexpr):
    """Finish a leaf's fp32 sum before it is rounded: make an empty leaf -0.0, and add the bias to leaf 0."""
    if USES_FMAS:
        acc += 0.0  # a chain of FMAs can underflow to -0.0
    if MAY_BE_EMPTY:
        acc = tl.where(is_empty, negative_zero(), acc)
    if bias is not None:
        acc = tl.where(leaf == 0, tl.fma(acc, 1.0, bias), acc)  # `acc + bias` could be folded into the chain
    return acc


@triton.jit
def tile_columns(first_column, offsets, apart, TILE: tl.constexpr):
    """Return the product's columns at these offsets into a tile, which is paired unless `apart` is None."""
    if apart is None:
        return first_column + offsets
    else:
        HALF: tl.constexpr = TILE.columns // 2
        return first_column + offsets % HALF + offsets // HALF * apart


@triton.jit
def _with_adapter(leaf_sum, extras, tile_rows, columns, first_column, n, leaf, TILE: tl.constexpr):
    """Return a leaf's fp32 sum with the term of each row's adapter."""
    if extras.beside_shrink is not None:
        chaining.follow()
    last_column = tile_columns(first_column, TILE.columns - 1, extras.apart, TILE)
    if extras.x_scales is None:
        return lora_chain.continued(leaf_sum, extras.lora, tile_rows, columns, first_column, last_column, n, leaf)
    else:
        zeros = tl.zeros_like(leaf_sum)
        chain = lora_chain.continued(zeros, extras.lora, tile_rows, columns, first_column, last_column, n, leaf)
        return tl.fma(chain, 1.0, leaf_sum)  # `leaf_sum + chain` could be folded into one chain


@triton.jit
def paired(column, apart):
    """Map the first column of a plain tile to that of a paired one. Half a tile must divide `apart`."""
    return column if apart is None else column // (2 * apart) * 2 * apart + column % (2 * apart) // 2


@triton.jit
def halves(tile):
    """Split a tile [rows columns] into its left and right halves."""
    return tl.split(tl.permute(tl.reshape(tile, (tile.shape[0], 2, tile.shape[1] // 2)), (0, 2, 1)))


@triton.jit
def tile_product(x, w, extras, row, column, m, n, borders, steps, TILE: tl.constexpr, DTYPE: tl.constexpr):
    """Return the tile of x w^T [m n] that starts at (row, column), in `DTYPE`.

    Each leaf between two `borders` is one fp32 chain. It is rounded to `DTYPE`, and so is each pairwise sum of leaves.
    Every leaf takes `steps` steps, and all leaves share one loop, so that the loads never pause.
    """
    ROWS: tl.constexpr = TILE.rows
    COLUMNS: tl.constexpr = TILE.columns
    DEPTH: tl.constexpr = TILE.depth
    EVEN: tl.constexpr = TILE.even
    LEAVES: tl.constexpr = len(borders) - 1
    SCALED: tl.constexpr = extras.x_scales is not None
    USES_FMAS: tl.constexpr = SCALED or x.dtype == tl.pointer_type(tl.float32)
    rows = row + tl.arange(0, ROWS)
    columns = tile_columns(column, tl.arange(0, COLUMNS), extras.apart, TILE)
    bias = None
    if extras.bias is not None:
        bias = tl.load(extras.bias + columns, columns < n).to(tl.float32)[None, :]
    if extras.has_lora is not None:
        tile_rows = lora_chain.tile_rows(extras.lora, rows, m)
    if extras.beside_shrink is not None:
        lora_chain.prefetch_b(extras.lora, tile_rows, columns, n)
    acc = tl.zeros((ROWS, COLUMNS), tl.float32)
    # These are the tree's open nodes: sums of one, two and four leaves that wait for their right sibling.
    open_one = to_node(acc, DTYPE)
    open_two = open_one
    open_four = open_one
    leaf = 0
    last_step_of_leaf = steps - 1

    tl.assume(LEAVES * steps > 0)  # a path round the loop would make ptxas wait after every wgmma
    for step in tl.range(LEAVES * steps, num_stages=TILE.stages):
        # Load this step's columns of K.
        k = step * DEPTH
        stop = borders[LEAVES]
        if not EVEN:
            start, stop = leaf_borders(borders, step // steps)
            k = start + step % steps * DEPTH
            k = tl.where(k < stop, k, borders[LEAVES])  # past a short leaf's end, load the zeros beyond K
        x_tile = load_tile(x, extras.x_stride, row, m, k, stop, ROWS, DEPTH)
        if extras.apart is None:
            w_tile = load_tile(w, extras.w_stride, column, n, k, stop, COLUMNS, DEPTH)
        else:
            w_tile = w.load([column // extras.apart, column % extras.apart, k]).reshape(COLUMNS, DEPTH)

        # Add their product to the leaf's sum.
        if not SCALED:
            acc = tl.dot(x_tile, w_tile.T, acc, input_precision="ieee")
        elif extras.by_channel is not None:
            acc = tl.fma(tl.dot(x_tile, w_tile.T), 1.0, acc)  # `acc + dot` would be folded into one chain
        else:
            scale = _block_scale(extras, rows, columns, column, m, n, k, stop)
            acc = tl.fma(tl.dot(x_tile, w_tile.T), scale, acc)

        # At the end of each leaf but the last, round its sum and update the open nodes.
        if LEAVES > 1:  # noqa: SIM102 (decided at compile time)
            if (step == last_step_of_leaf) & (leaf < LEAVES - 1):
                leaf_sum = scale_leaf(acc, extras, rows, columns, m, n, leaf)
                if extras.has_lora is not None:
                    leaf_sum = _with_adapter(leaf_sum, extras, tile_rows, columns, column, n, leaf, TILE)
                is_empty = False if EVEN else start == stop
                leaf_sum = _close_leaf(leaf_sum, bias, leaf, is_empty, MAY_BE_EMPTY=not EVEN, USES_FMAS=USES_FMAS)
                node = to_node(leaf_sum, DTYPE)
                pair = add_nodes(open_one, node, DTYPE)  # used only after an odd leaf
                if LEAVES > 4:
                    open_four = tl.where(leaf == 3, add_nodes(open_two, pair, DTYPE), open_four)
                if LEAVES > 2:
                    open_two = tl.where(leaf % 4 == 1, pair, open_two)
                open_one = node
                acc = _cleared(acc)
                leaf += 1
                last_step_of_leaf += steps

    # Close the last leaf, and add the open nodes to it from the smallest up.
    leaf_sum = scale_leaf(acc, extras, rows, columns, m, n, LEAVES - 1)
    if extras.has_lora is not None:
        leaf_sum = _with_adapter(leaf_sum, extras, tile_rows, columns, column, n, LEAVES - 1, TILE)
    is_empty = borders[LEAVES - 1] == borders[LEAVES]
    MAY_BE_EMPTY: tl.constexpr = not EVEN or extras.x_stride is not None
    leaf_sum = _close_leaf(leaf_sum, bias, LEAVES - 1, is_empty, MAY_BE_EMPTY, USES_FMAS)
    if LEAVES == 1:
        return leaf_sum.to(DTYPE)
    else:
        node = add_nodes(open_one, to_node(leaf_sum, DTYPE), DTYPE)
        if LEAVES > 2:
            node = add_nodes(open_two, node, DTYPE)
        if LEAVES > 4:
            node = add_nodes(open_four, node, DTYPE)
        return from_node(node, DTYPE)


@triton.jit
def tile_position(index, m, n, first_row, TILE: tl.constexpr):
    """Return the first row and column of the tile with this index, in a result [m n].

    Tiles are numbered band by band, and within a band column by column. The rows start at `first_row` and wrap around.
    With no columns, each row of tiles still has one.
    """
    BAND: tl.constexpr = TILE.band // TILE.rows
    row_tiles = tl.cdiv(m, TILE.rows)
    column_tiles = tl.maximum(tl.cdiv(n, TILE.columns), 1)
    band = index // (BAND * column_tiles)
    index_in_band = index % (BAND * column_tiles)
    band_height = tl.minimum(row_tiles - band * BAND, BAND)
    row_tile = (band * BAND + index_in_band % band_height + first_row // TILE.rows) % row_tiles
    return row_tile * TILE.rows, index_in_band // band_height * TILE.columns


@triton.jit
def store_rows(row_pointers, tile, row_mask, first_column, n):
    """Store the tile's rows that are in `row_mask` at their pointers, from `first_column` up to column `n`."""
    columns = first_column + tl.arange(0, tile.shape[1])[None, :]
    tl.store(row_pointers[:, None] + columns, tile, row_mask[:, None] & (columns < n))


@triton.jit
def prefetch_weight(prefetch, n, lanes, m, apart, TILE: tl.constexpr):
    """Ask the L2 cache for the start of the weight's rows in this block's first tile, with a request from each lane.

    The previous kernel is still running, but leaves the memory idle.
    """
    LANES_PER_ROW: tl.constexpr = max(lanes.shape[0] // TILE.columns, 1)
    _, column = tile_position(tl.program_id(0), m, n, first_row=0, TILE=TILE)
    columns = tile_columns(paired(column, apart), lanes // LANES_PER_ROW, apart, TILE)
    weight_rows = tl.minimum(columns, n - 1).to(tl.int64)
    row_pointers = prefetch.start + weight_rows * prefetch.row_bytes
    lane_in_row = lanes % LANES_PER_ROW
    lane_bytes = prefetch.wanted_bytes // LANES_PER_ROW
    chaining.prefetch(row_pointers + lane_in_row * lane_bytes, lane_bytes)


@triton.jit
def start_block(extras):
    """Wait for the kernel before, unless `tile_product` will do that later, and let the next one start."""
    if extras.beside_shrink is None:
        chaining.follow()
    chaining.lead()


def suits_tma(x: torch.Tensor) -> bool:
    """Return whether TMA can load this matrix: it is not empty, and each row starts at a multiple of 16 bytes."""
    return bool(x.numel()) and (x.data_ptr() | x.stride(0) * x.itemsize) % 16 == 0


def prefetched(weight: torch.Tensor, tile: Tile) -> Prefetch | None:
    """Return what this tile prefetches of the weight [N K], or None if it prefetches nothing."""
    if not tile.prefetch:
        return None
    row_bytes = weight.stride(0) * weight.itemsize
    if not (suits_tma(weight) and tile.prefetch <= row_bytes):
        return None
    return Prefetch(weight.view(torch.uint8), row_bytes, tile.prefetch)


@lru_cache(maxsize=1024)
def _fitted(
    tile: Tile, borders: tuple[int, ...], aligned: bool, itemsize: int, card: Card, has_lora: bool
) -> tuple[Tile, int, bool]:
    """Fit the tile to these leaves and this card. Return it, the steps in each leaf, and whether TMA loads it."""
    starts = [border for border in borders if border < borders[-1]]
    allowed = (128,) if itemsize == 1 else (256, 128, 64)
    depths = [depth for depth in allowed if depth <= tile.depth and all(start % depth == 0 for start in starts)]
    has_whole_steps = aligned and bool(depths)
    if has_whole_steps:
        tile = tile._replace(depth=depths[0])
    else:
        tile = tile._replace(depth=min(tile.depth, allowed[-1]), stages=min(tile.stages, 3))
    lora_group_bytes = (tile.rows + tile.columns) * RANK_GROUP * max(itemsize, 2) if has_lora else 0
    tile = within_shared_memory(tile, itemsize, card, lora_group_bytes)
    longest_leaf = max(1, *(stop - start for start, stop in pairwise(borders)))
    steps = ceil_div(longest_leaf, tile.depth)
    leaves = len(borders) - 1
    even = leaves == 1 or starts == [leaf * steps * tile.depth for leaf in range(leaves)]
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
    lora: LoraTerm | None = None,
) -> tuple[tuple[Any, ...], Tile, int]:
    """Return `tile_product`'s arguments `(x, w, extras)`, the fitted tile, and the steps in each leaf.

    x is [M K], or packed rows if the weight [N K] has FP8 `scales`. TMA cannot mask, so it serves only where every leaf
    ends at a step's end or at the end of K. The factors are then descriptors, unless `describe` is False.
    """
    leaves = len(borders) - 1
    weight = weight.contiguous()
    extras = Extras(bias=None if bias is None else bias.contiguous())
    if lora is not None:
        extras = extras._replace(lora=lora_chain.kernel_term(lora), has_lora=1)
    if scales is not None:
        require_fp8(device.card())
        x, x_scales = unpack_for(x, weight, scales, leaves)
        scales = scales.contiguous()
        extras = extras._replace(x_scales=x_scales, x_step=x_scales.stride(0))
        if scales.dim() == 1:
            extras = extras._replace(by_channel=scales)
        elif len(scales) == len(weight):
            extras = extras._replace(by_row=scales, w_step=scales.shape[1])
        else:
            extras = extras._replace(by_block=scales, w_step=scales.shape[1])
    tile = tile or choose_tile(x.shape[0], weight.shape[0], leaves, x.itemsize)
    aligned = x.itemsize < 4 and suits_tma(x) and suits_tma(weight)
    tile, steps, by_tma = _fitted(tile, tuple(borders), aligned, x.itemsize, device.card(), lora is not None)
    if not by_tma:
        extras = extras._replace(x_stride=x.stride(0), w_stride=weight.stride(0))
    elif describe:
        x_descriptor = descriptors.for_triton(x, [tile.rows, tile.depth])
        w_descriptor = descriptors.for_triton(weight, [tile.columns, tile.depth])
        return (x_descriptor, w_descriptor, extras), tile, steps
    return (x, weight, extras), tile, steps


def beside_shrink(
    factors: tuple[Any, ...], tile: Tile, x: torch.Tensor, lora: LoraTerm | None
) -> tuple[tuple[Any, ...], Tile]:
    """Adapt the `(x, w, extras)` and the tile from `operands` to run beside the adapter's shrink, if they may.

    The kernel must begin with `start_block`.
    """
    *matrices, extras = factors
    is_plain = extras.x_stride is None and extras.x_scales is None  # 16 bits, by TMA
    if is_plain and lora is not None and lora.b.data_ptr() % 16 == 0 and lora_chain.may_run_beside_shrink(x, lora):
        return (*matrices, extras._replace(beside_shrink=1)), tile.beside_shrink
    return factors, tile


def in_pairs(factors: tuple[Any, ...], tile: Tile, apart: int) -> tuple[Any, ...] | None:
    """Convert the `(x, w, extras)` from `operands` to those for paired tiles, or return None if that is impossible.

    Paired tiles need TMA and 16 bits, and half a tile must divide `apart`.
    """
    x, w, extras = factors
    half = tile.columns // 2
    if extras.w_stride is not None or extras.x_scales is not None or apart % half:
        return None
    paired_w = descriptors.for_triton(w.base.unflatten(0, (-1, apart)), [2, half, tile.depth])
    return x, paired_w, extras._replace(apart=apart)
