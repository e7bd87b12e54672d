# mypy: disable-error-code="no-untyped-def"
"""A matmul's gradients. The weight's has a kernel of its own. The input's is a matmul with the weight [N K]."""

from collections.abc import Sequence
from functools import lru_cache
from itertools import pairwise

import torch
import triton
import triton.language as tl

from samesum.core.numerics.formats import ceil_div
from samesum.torch_backend.kernels import chaining, descriptors, device, launcher
from samesum.torch_backend.kernels.hopper import matmul as specialised
from samesum.torch_backend.kernels.products import load_tile, store_rows, suits_tma, tile_position
from samesum.torch_backend.kernels.tiles import gradient_tile, within_shared_memory
from samesum.torch_backend.lora import LoraTerm

SQUARE = 64  # the side of a tile that is transposed
# From so many rows on, Hopper's kernel may compute an input's gradient from the weight as it is stored.
MIN_ROWS_WITHOUT_COPY = 65


@triton.jit
def _transposed(weight, out, height, width, out_stride, SQUARE: tl.constexpr):
    """Transpose one square of one group's [height width], and round it to the dtype of `out`."""
    chaining.follow_and_lead()
    column_tiles = tl.cdiv(width, SQUARE)
    group = tl.program_id(1).to(tl.int64)
    rows = tl.program_id(0) // column_tiles * SQUARE + tl.arange(0, SQUARE)[:, None]
    columns = tl.program_id(0) % column_tiles * SQUARE + tl.arange(0, SQUARE)[None, :]
    inside = (rows < height) & (columns < width)
    values = tl.load(weight + (group * height + rows) * width + columns, inside)
    tl.store(out + (group * width + columns) * out_stride + rows, values, inside)


def transposed(weights: Sequence[torch.Tensor], groups: int, dtype: torch.dtype) -> torch.Tensor:
    """Transpose each group of each weight [groups * N, K], and return them side by side as [groups * K, all N]."""
    width = weights[0].shape[1]
    heights = [len(weight) // groups for weight in weights]
    out_stride = sum(heights)
    out = weights[0].new_empty((groups * width, out_stride), dtype=dtype)
    for weight, height, part in zip(weights, heights, out.split(heights, dim=1), strict=True):
        grid = (ceil_div(height, SQUARE) * ceil_div(width, SQUARE), groups)
        contiguous = weight.contiguous()
        launcher.run(_transposed, grid, contiguous, part, height, width, out_stride, SQUARE, **chaining.early())
    return out


@triton.jit(do_not_specialize=["height"])
def _gather_columns(x, sources, out, height, width, out_width, SQUARE: tl.constexpr):
    """Fill one square of `out` with the columns `sources` of x [height width]. A negative source gives zeros."""
    chaining.follow_and_lead()
    column_tiles = out_width // SQUARE
    rows = (tl.program_id(0) // column_tiles).to(tl.int64) * SQUARE + tl.arange(0, SQUARE)[:, None]
    columns = tl.program_id(0) % column_tiles * SQUARE + tl.arange(0, SQUARE)[None, :]
    source = tl.load(sources + columns)
    values = tl.load(x + rows * width + source, (rows < height) & (source >= 0), other=0.0)
    tl.store(out + rows * out_width + columns, values, rows < height)


def gather_columns(x: torch.Tensor, sources: torch.Tensor) -> torch.Tensor:
    """Return the columns `sources` of x, with zeros for a negative one. Their number is a multiple of 64."""
    height, width = x.shape
    out_width = len(sources)
    out = x.new_empty((height, out_width))
    grid = (ceil_div(height, SQUARE) * (out_width // SQUARE),)
    x = x.contiguous()
    launcher.run(_gather_columns, grid, x, sources, out, height, width, out_width, SQUARE, **chaining.early())
    return out


def _specialised_product(
    grad: torch.Tensor,
    weight: torch.Tensor,
    borders: Sequence[int],
    *,
    parts: tuple[int, ...] | None,
    lora: LoraTerm | None,
    n_major: bool,
) -> torch.Tensor | None:
    """Return the product that Hopper's kernel computes for these arguments, or None if it does not take them."""
    out = grad.new_empty((grad.shape[0], weight.shape[1 if n_major else 0]))
    has_run = specialised.multiply(
        grad.contiguous(), weight, None, borders, None, [out], parts=parts, lora=lora, n_major=n_major
    )
    return out if has_run else None


@lru_cache(maxsize=256)
def _leaf_widths(cuts: tuple[int, ...], leaves: int) -> tuple[int, ...] | None:
    """Return the width of the leaves in each part, or None if those of a part differ or are empty."""
    widths = [stop - start for start, stop in pairwise(cuts)]
    parts = tuple(widths[::leaves])
    return parts if all(parts) and widths == [width for width in parts for _ in range(leaves)] else None


def linear_in_parts(
    grad: torch.Tensor,
    weight: torch.Tensor,
    cuts: Sequence[int],
    leaves: int,
    lora: LoraTerm | None = None,
    *,
    n_major: bool = False,
) -> torch.Tensor | None:
    """Compute `ops.input_gradient` [T K] from `grad` [T N] and the transposed `weight` [K N], and move no column.

    `cuts` cut N into parts, and each part into `leaves`. Returns None unless all leaves of a part are equally wide,
    none is empty, and Hopper's kernel takes the shapes. With `n_major`, the weight is not transposed.
    """
    parts = _leaf_widths(tuple(cuts), leaves)
    if parts is None:
        return None
    leaf_width = sum(parts)
    borders = range(0, (leaves + 1) * leaf_width, leaf_width)
    return _specialised_product(grad, weight, borders, parts=parts, lora=lora, n_major=n_major)


def linear_without_transposing(
    grad: torch.Tensor, weights: Sequence[torch.Tensor], cuts: Sequence[int], leaves: int, lora: LoraTerm | None = None
) -> torch.Tensor | None:
    """Compute `ops.input_gradient` [T K] from `grad` [T N] and `weights` that together are [N K], and transpose none.

    Several weights are joined first, which takes one launch where transposing takes one for each. Returns None unless
    all have the 16-bit dtype of `grad`, and Hopper's kernel takes the shapes.
    """
    if grad.shape[0] < MIN_ROWS_WITHOUT_COPY or grad.itemsize != 2 or not device.is_hopper():
        return None
    if any(weight.dtype != grad.dtype or not weight.is_contiguous() for weight in weights):
        return None
    weight = weights[0] if len(weights) == 1 else torch.cat(list(weights))
    if len(cuts) == leaves + 1:
        return _specialised_product(grad, weight, cuts, parts=None, lora=lora, n_major=True)
    return linear_in_parts(grad, weight, cuts, leaves, lora, n_major=True)


@triton.jit(do_not_specialize=["tokens"])
def _weight_gradient(grad, x, bounds, out, tokens, n, k, TILE: tl.constexpr, BY_TMA: tl.constexpr):
    """Compute a tile of grad^T x as one fp32 chain over a group's tokens, from its first on, and round it once."""
    ROWS: tl.constexpr = TILE.rows
    COLUMNS: tl.constexpr = TILE.columns
    DEPTH: tl.constexpr = TILE.depth
    chaining.follow_and_lead()
    group = tl.program_id(1).to(tl.int64)
    start, stop = 0, tokens
    row, column = tile_position(tl.program_id(0), n, k, 0, TILE)
    if bounds is not None:
        start = tl.load(bounds + group)
        stop = tl.load(bounds + group + 1)

    acc = tl.zeros((ROWS, COLUMNS), tl.float32)
    steps = tl.maximum(tl.cdiv(stop - start, DEPTH), 1)
    tl.assume(steps > 0)  # A path round the loop would make ptxas wait after every wgmma.
    for step in range(steps):
        first_token = start + step * DEPTH
        grad_tile = load_tile(grad, None if BY_TMA else n, first_token, stop, row, n, DEPTH, ROWS)
        x_tile = load_tile(x, None if BY_TMA else k, first_token, stop, column, k, DEPTH, COLUMNS)
        acc = tl.dot(grad_tile.T, x_tile, acc, input_precision="ieee")
    if grad.dtype == tl.pointer_type(tl.float32):
        acc += 0.0  # A chain of FMAs can underflow to -0.0.
    rows = row + tl.arange(0, ROWS)
    store_rows(out + (group * n + rows) * k, acc, rows < n, column, k)


def weight_gradient(
    grad: torch.Tensor, x: torch.Tensor, bounds: torch.Tensor | None, dtype: torch.dtype
) -> torch.Tensor:
    """Return grad^T x for each group of tokens, as [groups * N, K] of `dtype`, from `grad` [T N] and `x` [T K].

    A group is the tokens between two neighbours in `bounds` [groups + 1]. Without `bounds` all tokens are one group.
    """
    grad = grad.contiguous()
    x = x.contiguous()
    tokens, n = grad.shape
    k = x.shape[1]
    groups = 1 if bounds is None else len(bounds) - 1
    card = device.card()
    # TMA cannot mask, so it serves only a chain over all tokens.
    by_tma = card.has_tma and bounds is None and x.itemsize == 2 and suits_tma(grad) and suits_tma(x)
    tile = within_shared_memory(gradient_tile(n, k, groups, x.itemsize, by_tma), x.itemsize, card)
    out = x.new_empty((groups * n, k), dtype=dtype)
    launcher.run(
        _weight_gradient,
        (tile.grid(n, k), groups),
        descriptors.for_triton(grad, [tile.depth, tile.rows]) if by_tma else grad,
        descriptors.for_triton(x, [tile.depth, tile.columns]) if by_tma else x,
        bounds,
        out,
        tokens,
        n,
        k,
        BY_TMA=by_tma,
        **tile.options,
        **chaining.early(),
    )
    return out
