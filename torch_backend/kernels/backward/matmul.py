# mypy: disable-error-code="no-untyped-def"
"""A weight's gradient, as one tensor-core chain over the tokens, and what an input's needs beside `matmul`."""

from collections.abc import Sequence
from itertools import pairwise

import torch
import triton
import triton.language as tl
from triton.tools.tensor_descriptor import TensorDescriptor

from samesum.core.numerics.formats import ceil_div
from samesum.torch_backend.kernels import chaining, device, launcher
from samesum.torch_backend.kernels.hopper import matmul as specialised
from samesum.torch_backend.kernels.products import load_tile, store_rows, suits_tma, tile_position
from samesum.torch_backend.kernels.tiles import gradient_tile, within_shared_memory

SQUARE = 64


@triton.jit
def _transposed(weight, out, rows, width, stride, SQUARE: tl.constexpr):
    chaining.follow_and_lead()
    tiles, group = tl.cdiv(width, SQUARE), tl.program_id(1).to(tl.int64)
    down = tl.program_id(0) // tiles * SQUARE + tl.arange(0, SQUARE)[:, None]
    across = tl.program_id(0) % tiles * SQUARE + tl.arange(0, SQUARE)[None, :]
    inside = (down < rows) & (across < width)
    values = tl.load(weight + (group * rows + down) * width + across, inside)
    tl.store(out + (group * width + across) * stride + down, values, inside)


def transposed(weights: Sequence[torch.Tensor], groups: int, dtype: torch.dtype) -> torch.Tensor:
    width, counts = weights[0].shape[1], [len(x) // groups for x in weights]
    out = weights[0].new_empty((groups * width, sum(counts)), dtype=dtype)
    for weight, part in zip(weights, out.split(counts, dim=1), strict=True):
        grid = (ceil_div(rows := part.shape[1], SQUARE) * ceil_div(width, SQUARE), groups)
        launcher.run(_transposed, grid, weight.contiguous(), part, rows, width, sum(counts), SQUARE, **chaining.early())
    return out


def linear_in_parts(grad: torch.Tensor, weight: torch.Tensor, cuts: Sequence[int], leaves: int) -> torch.Tensor | None:
    """As `ops.input_gradient`, with the columns left where they are. Or None, unless all leaves are alike."""
    widths, out = [stop - start for start, stop in pairwise(cuts)], grad.new_empty((len(grad), len(weight)))
    parts = tuple(widths[::leaves])
    if widths != [width for width in parts for _ in range(leaves)]:
        return None
    borders = [leaf * sum(parts) for leaf in range(leaves + 1)]
    return out if specialised.multiply(grad.contiguous(), weight, None, borders, None, [out], parts=parts) else None


@triton.jit(do_not_specialize=["count"])
def _weight_gradient(grad, x, bounds, out, count, n, k, TILE: tl.constexpr, DESCRIBED: tl.constexpr):
    chaining.follow_and_lead()
    group, start, stop = tl.program_id(1).to(tl.int64), 0, count
    row, column = tile_position(tl.program_id(0), n, k, 0, TILE)
    if bounds is not None:
        start, stop = tl.load(bounds + group), tl.load(bounds + group + 1)
    ROWS: tl.constexpr = TILE.rows
    COLUMNS: tl.constexpr = TILE.columns
    DEPTH: tl.constexpr = TILE.depth
    acc, steps = tl.zeros((ROWS, COLUMNS), tl.float32), tl.maximum(tl.cdiv(stop - start, DEPTH), 1)
    tl.assume(steps > 0)  # a path round the loop would make ptxas wait after every wgmma
    for step in range(steps):
        first = start + step * DEPTH
        left = load_tile(grad, None if DESCRIBED else n, first, stop, row, n, DEPTH, ROWS)
        right = load_tile(x, None if DESCRIBED else k, first, stop, column, k, DEPTH, COLUMNS)
        acc = tl.dot(left.T, right, acc, input_precision="ieee")
    if grad.dtype == tl.pointer_type(tl.float32):
        acc += 0.0  # a chain of FMAs can underflow to -0.0
    rows = row + tl.arange(0, ROWS)
    store_rows(out + (group * n + rows) * k, acc, rows < n, column, k)


def weight_gradient(
    grad: torch.Tensor, x: torch.Tensor, bounds: torch.Tensor | None, dtype: torch.dtype
) -> torch.Tensor:
    """TMA cannot mask, so it serves only a chain over all rows."""
    grad, x, (count, n), k = grad.contiguous(), x.contiguous(), grad.shape, x.shape[1]
    groups = 1 if bounds is None else len(bounds) - 1
    card = device.card()
    described = card.has_tma and bounds is None and x.itemsize == 2 and suits_tma(grad) and suits_tma(x)
    tile = within_shared_memory(gradient_tile(n, k, groups, x.itemsize, described), x.itemsize, card)
    out = x.new_empty((groups * n, k), dtype=dtype)
    sides = ((grad, tile.rows), (x, tile.columns))
    factors = [TensorDescriptor.from_tensor(a, [tile.depth, columns]) if described else a for a, columns in sides]
    launcher.run(
        _weight_gradient, (tile.grid(n, k), groups), *factors, bounds, out, count, n, k, DESCRIBED=described,
        **tile.options, **chaining.early(),
    )  # fmt: skip
    return out
