# mypy: disable-error-code="no-untyped-def"
"""A matmul for each head, with its own part of one weight. An output is one chain, rounded to the dtype."""

from typing import NamedTuple

import torch
import triton
import triton.language as tl

from samesum.core.numerics.formats import ceil_div
from samesum.torch_backend.kernels import chaining, launcher
from samesum.torch_backend.kernels.latent.compress import Angles, End, turn_end


class Sizes(NamedTuple):
    """For one head. Its weight is [K N] for the keys and [N K] for the values, in rows of `rank`."""

    inputs: int
    outputs: int
    turned: int  # columns that follow both
    rank: int
    rows: int  # of the weight, with those of the other projection
    first_row: int


class Tile(NamedTuple):
    rows: int
    columns: int
    depth: int


@triton.jit(do_not_specialize=["tokens", "heads"])
def _by_head(x, weight, out, tokens, heads, angles, SIZES: tl.constexpr, END: tl.constexpr, TILE: tl.constexpr):
    """With `angles` it has the keys' weight, and a head's last program turns the end of its queries."""
    chaining.follow_and_lead()
    PARTS: tl.constexpr = (SIZES.outputs + TILE.columns - 1) // TILE.columns + (1 if SIZES.turned else 0)
    part, head = tl.program_id(0) % PARTS, tl.program_id(0) // PARTS % heads
    rows = (tl.program_id(0) // PARTS // heads * TILE.rows + tl.arange(0, TILE.rows)[:, None]).to(tl.int64)
    sources = x + (rows * heads + head) * (SIZES.inputs + SIZES.turned)
    targets = out + (rows * heads + head) * (SIZES.outputs + SIZES.turned)
    if part * TILE.columns < SIZES.outputs:
        columns = part * TILE.columns + tl.arange(0, TILE.columns)[None, :]
        own = weight + (head * SIZES.rows + SIZES.first_row) * SIZES.rank
        acc = tl.full((TILE.rows, TILE.columns), 0.0, tl.float32)
        for first in range(0, SIZES.inputs, TILE.depth):
            across, down = first + tl.arange(0, TILE.depth)[None, :], first + tl.arange(0, TILE.depth)[:, None]
            left = tl.load(sources + across, (rows < tokens) & (across < SIZES.inputs), other=0)
            places = columns * SIZES.rank + down if angles is None else down * SIZES.rank + columns
            right = tl.load(own + places, (down < SIZES.inputs) & (columns < SIZES.outputs), other=0)
            acc = tl.dot(left, right, acc, input_precision="ieee")
        if x.dtype.element_ty == tl.float32:
            acc += 0.0  # a chain of FMAs can underflow to -0.0
        tl.store(targets + columns, acc, (rows < tokens) & (columns < SIZES.outputs))
    elif angles is not None:
        turn_end(sources + SIZES.inputs, targets + SIZES.outputs, rows, rows < tokens, angles, END)


def _multiply(
    x: torch.Tensor, weight: torch.Tensor, heads: int, sizes: Sizes, angles: Angles | None, end: End | None
) -> torch.Tensor:
    out = x.new_empty((len(x), heads, sizes.outputs + sizes.turned))
    tile = Tile(32, 64, 32) if x.itemsize == 4 else Tile(16, 64, 128) if len(x) <= 64 else Tile(64, 128, 64)
    parts = ceil_div(sizes.outputs, tile.columns) + bool(sizes.turned)
    launcher.run(
        _by_head, (ceil_div(len(x), tile.rows) * heads * parts,),
        x.contiguous(), weight.contiguous(), out, len(x), heads, angles, sizes, end, tile, num_stages=4,
        **chaining.early(),
    )  # fmt: skip
    return out


def absorb(
    q: torch.Tensor, weight: torch.Tensor, size: int,
    positions: torch.Tensor, cos: torch.Tensor, sin: torch.Tensor, interleaved: bool,
) -> torch.Tensor:  # fmt: skip
    heads, end, rank = q.shape[1] // size, End.of(cos, interleaved), weight.shape[1]
    sizes = Sizes(size - end.size, rank, end.size, rank, len(weight) // max(heads, 1), 0)
    return _multiply(q, weight, heads, sizes, Angles(positions, cos, sin), end)


def head_values(x: torch.Tensor, weight: torch.Tensor, size: int) -> torch.Tensor:
    _, heads, rank = x.shape
    rows = len(weight) // max(heads, 1)
    return _multiply(x, weight, heads, Sizes(rank, size, 0, rank, rows, rows - size), None, None).flatten(1)
