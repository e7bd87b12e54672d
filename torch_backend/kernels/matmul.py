# mypy: disable-error-code="no-untyped-def"
"""x w^T, with one tensor-core chain for each leaf of K.

A leaf's chain is rounded to the output dtype, and the leaves meet pairwise with a rounding after each add. The bias
joins the first leaf before its rounding, and an empty leaf is -0.0. Tiles do not change the bits, so they are chosen
by the token count.
"""

from collections.abc import Sequence
from itertools import pairwise
from typing import Any, NamedTuple

import torch
import triton
import triton.language as tl
from triton.tools.tensor_descriptor import TensorDescriptor

from samesum.core.numerics.formats import ceil_div, next_power_of_two
from samesum.torch_backend.kernels import launcher
from samesum.torch_backend.kernels.functions import negative_zero

SMS = 132
_BAND = tl.constexpr(1024)  # rows that go through the columns together, to share the weight in the L2 cache


class Tile(NamedTuple):
    rows: int
    columns: int
    depth: int
    warps: int
    stages: int

    def grid(self, m: int, n: int) -> int:
        return ceil_div(m, self.rows) * ceil_div(n, self.columns)

    @property
    def options(self) -> dict[str, int]:
        sizes = {"ROWS": self.rows, "COLUMNS": self.columns, "DEPTH": self.depth}
        return sizes | {"num_warps": self.warps, "num_stages": self.stages}


def choose_tile(rows: int, columns: int, leaves: int, itemsize: int) -> Tile:
    """The choice changes only above a power of two of rows, so a few token counts compile all kernels."""
    rows = next_power_of_two(rows)
    squares = rows * columns / (128 * 128 * SMS)  # for each SM
    if itemsize == 4:
        return Tile(32, 64, 32, 4, 2)
    if rows <= 16:
        return Tile(16, 32, 256, 4, 5) if not 4224 < columns <= 8192 else Tile(16, 64, 128, 4, 4)
    if rows <= 64:
        return Tile(64, 32, 256, 4, 4) if columns <= 4224 else Tile(64, 64, 128, 4, 4)
    if rows <= 128 or squares <= 0.5:
        return Tile(64, 128, 128, 4, 4)
    if leaves > 2:  # the tree's open nodes take registers: with more than one, a larger tile spills
        return Tile(128, 128, 128, 8, 3)
    return Tile(128, 128, 64, 8, 5) if squares <= 1 else Tile(128, 256, 64, 8, 4)


@triton.jit
def _load(source, stride, first, count, k, stop, ROWS: tl.constexpr, DEPTH: tl.constexpr):
    if stride is None:
        return source.load([first, k])
    else:
        rows, columns = first + tl.arange(0, ROWS), k + tl.arange(0, DEPTH)
        inside = (rows < count)[:, None] & (columns < stop)[None, :]
        return tl.load(source + rows[:, None].to(tl.int64) * stride + columns[None, :], inside, other=0)


@triton.jit
def _leaf_borders(borders, leaf, LEAVES: tl.constexpr):
    start, stop = borders[0], borders[1]
    for i in tl.static_range(1, LEAVES):
        start, stop = tl.where(leaf == i, borders[i], start), tl.where(leaf == i, borders[i + 1], stop)
    return start, stop


@triton.jit
def _cleared(acc):
    """Plain zeros would leave their branch as a select, which reads the accumulator while a wgmma is in flight."""
    return tl.inline_asm_elementwise("mov.b32 $0, 0;", "=f,f", [acc], tl.float32, is_pure=False, pack=1)


@triton.jit
def _close_leaf(acc, bias, leaf, empty, MAY_BE_EMPTY: tl.constexpr, DTYPE: tl.constexpr, FP32: tl.constexpr):
    if FP32:
        acc += 0.0  # a chain of FMAs can underflow to -0.0
    if MAY_BE_EMPTY:
        acc = tl.where(empty, negative_zero(), acc)
    if bias is not None:
        acc = tl.where(leaf == 0, tl.fma(acc, 1.0, bias), acc)  # `acc + bias` could be folded into the chain
    return acc.to(DTYPE)


@triton.jit
def tile_product(
    x, w, extras, row, column, m, n, borders, steps,
    ROWS: tl.constexpr, COLUMNS: tl.constexpr, DEPTH: tl.constexpr, DTYPE: tl.constexpr,
):  # fmt: skip
    """The tile at (row, column). Every leaf takes `steps` steps, in one loop, so that the loads never pause."""
    x_stride, w_stride, biases = extras
    LEAVES: tl.constexpr = len(borders) - 1
    FP32: tl.constexpr = x.dtype == tl.pointer_type(tl.float32)
    bias = None
    if biases is not None:
        columns = column + tl.arange(0, COLUMNS)
        bias = tl.load(biases + columns, columns < n).to(tl.float32)[None, :]
    acc = tl.zeros((ROWS, COLUMNS), tl.float32)
    one = tl.zeros((ROWS, COLUMNS), DTYPE)  # the open nodes of the tree, by the leaves that they hold
    two, four = one, one
    tl.assume(LEAVES * steps > 0)  # a path round the loop would make ptxas wait after every wgmma
    for i in range(LEAVES * steps):
        leaf = i // steps if LEAVES > 1 else 0
        step = i - leaf * steps
        start, stop = _leaf_borders(borders, leaf, LEAVES)
        k = start + step * DEPTH
        if LEAVES > 1:
            k = tl.where(k < stop, k, borders[LEAVES])  # past a short leaf's end, load the zeros beyond K
        a = _load(x, x_stride, row, m, k, stop, ROWS, DEPTH)
        b = _load(w, w_stride, column, n, k, stop, COLUMNS, DEPTH)
        acc = tl.dot(a, b.T, acc, input_precision="ieee")
        if LEAVES > 1:  # noqa: SIM102 (decided at compile time)
            if (step == steps - 1) & (leaf < LEAVES - 1):
                node = _close_leaf(acc, bias, leaf, start == stop, True, DTYPE, FP32)
                if LEAVES > 4:
                    four = tl.where(leaf == 3, two + (one + node), four)
                if LEAVES > 2:
                    two = tl.where(leaf % 4 == 1, one + node, two)
                one = node
                acc = _cleared(acc)
    empty = borders[LEAVES - 1] == borders[LEAVES]
    node = _close_leaf(acc, bias, LEAVES - 1, empty, LEAVES > 1 or x_stride is not None, DTYPE, FP32)
    if LEAVES > 1:
        node = one + node
    if LEAVES > 2:
        node = two + node
    if LEAVES > 4:
        node = four + node
    return node


@triton.jit
def tile_position(index, row_tiles, column_tiles, ROWS: tl.constexpr):
    BAND: tl.constexpr = _BAND // ROWS
    band, place = index // (BAND * column_tiles), index % (BAND * column_tiles)
    height = tl.minimum(row_tiles - band * BAND, BAND)
    return band * BAND + place % height, place // height


@triton.jit
def store_rows(starts, tile, real, column, n):
    columns = column + tl.arange(0, tile.shape[1])[None, :]
    tl.store(starts[:, None] + columns, tile, real[:, None] & (columns < n))


@triton.jit(do_not_specialize=["m", "steps"])
def _matmul(
    x, w, extras, out, m, n, borders, steps,
    ROWS: tl.constexpr, COLUMNS: tl.constexpr, DEPTH: tl.constexpr,
):  # fmt: skip
    row, column = tile_position(tl.program_id(0), tl.cdiv(m, ROWS), tl.cdiv(n, COLUMNS), ROWS)
    row, column = row * ROWS, column * COLUMNS
    tile = tile_product(x, w, extras, row, column, m, n, borders, steps, ROWS, COLUMNS, DEPTH, out.dtype.element_ty)
    rows = row + tl.arange(0, ROWS)
    store_rows(out + rows.to(tl.int64) * n, tile, rows < m, column, n)


def operands(
    x: torch.Tensor, weight: torch.Tensor, bias: torch.Tensor | None, borders: Sequence[int]
) -> tuple[tuple[Any, ...], Tile, int]:
    """`tile_product`'s arguments `x, w, extras`, with the tile and the steps a leaf.

    TMA cannot mask, so it serves only where every leaf ends at a step's end or at the end of K.
    """
    tile = choose_tile(len(x), len(weight), len(borders) - 1, x.itemsize)
    aligned = x.itemsize == 2 and all(
        t.numel() and t.data_ptr() % 16 == 0 and t.stride(0) % 8 == 0 for t in (x, weight)
    )
    inner = [border for border in borders if border < borders[-1]]
    depths = [depth for depth in (256, 128, 64) if depth <= tile.depth and all(b % depth == 0 for b in inner)]
    if aligned and depths and borders[-1] % 8 == 0:
        tile = tile._replace(depth=depths[0])
        sides = ((x, tile.rows), (weight, tile.columns))
        factors = (*(TensorDescriptor.from_tensor(t, [rows, tile.depth]) for t, rows in sides), (None, None, bias))
    else:
        tile = tile._replace(depth=min(tile.depth, 64), stages=min(tile.stages, 3))
        factors = (x, weight, (x.stride(0), weight.stride(0), bias))
    return factors, tile, ceil_div(max(1, *(stop - start for start, stop in pairwise(borders))), tile.depth)


def multiply(
    x: torch.Tensor, weight: torch.Tensor, bias: torch.Tensor | None, borders: Sequence[int], dtype: torch.dtype
) -> torch.Tensor:
    """[... K], [N K] -> [... N] of `dtype`."""
    out = x.new_empty((*x.shape[:-1], len(weight)), dtype=dtype)
    if not (out.numel() and x.numel()):
        return out.fill_(-0.0) if bias is None else out.copy_(bias)
    rows = x.contiguous().view(-1, x.shape[-1])
    m, n = len(rows), len(weight)
    factors, tile, steps = operands(rows, weight.contiguous(), None if bias is None else bias.contiguous(), borders)
    launcher.run(_matmul, (tile.grid(m, n),), *factors, out, m, n, tuple(borders), steps, **tile.options)
    return out


def linear(x: torch.Tensor, weight: torch.Tensor, bias: torch.Tensor | None, borders: Sequence[int]) -> torch.Tensor:
    return multiply(x, weight, bias, borders, x.dtype)


def logits(x: torch.Tensor, head: torch.Tensor) -> torch.Tensor:
    return multiply(x, head, None, (0, x.shape[-1]), torch.float32)
