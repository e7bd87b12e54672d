# mypy: disable-error-code="no-untyped-def"
"""Multiplies each head by its own part of one weight. An output is one chain, rounded to the dtype."""

from typing import NamedTuple

import torch
import triton
import triton.language as tl

from samesum.core.numerics.formats import ceil_div
from samesum.torch_backend.kernels import chaining, launcher
from samesum.torch_backend.kernels.latent.compress import Angles, Rotary, rotate_and_store


class Sizes(NamedTuple):
    """The sizes of one head's matmul. Its weight is [inputs outputs] for keys, and [outputs inputs] for values."""

    inputs: int
    outputs: int
    rotary: int  # the columns that follow both the inputs and the outputs, and are only rotated
    rank: int  # the length of the weight's rows
    head_rows: int  # the weight's rows for one head, over both projections
    first_row: int  # of this projection, among those


class Tile(NamedTuple):
    """The tokens and outputs that a block computes, and the inputs that it takes in each step."""

    rows: int
    columns: int
    depth: int


_FP32_TILE = Tile(rows=32, columns=64, depth=32)
_SMALL_TILE = Tile(rows=16, columns=64, depth=128)
_LARGE_TILE = Tile(rows=64, columns=128, depth=64)


@triton.jit(do_not_specialize=["tokens", "heads"])
def _by_head(x, weight, out, tokens, heads, angles, SIZES: tl.constexpr, ROTARY: tl.constexpr, TILE: tl.constexpr):
    """Store one tile of one head's product, which is one fp32 chain over the inputs, rounded to the dtype.

    With `angles` this is the key projection, and each head has one more program, which rotates the rotary dimensions.
    """
    chaining.follow_and_lead()
    PARTS: tl.constexpr = (SIZES.outputs + TILE.columns - 1) // TILE.columns + (1 if SIZES.rotary else 0)
    part = tl.program_id(0) % PARTS
    head = tl.program_id(0) // PARTS % heads
    row_tile = tl.program_id(0) // PARTS // heads
    rows = (row_tile * TILE.rows + tl.arange(0, TILE.rows)[:, None]).to(tl.int64)
    sources = x + (rows * heads + head) * (SIZES.inputs + SIZES.rotary)
    targets = out + (rows * heads + head) * (SIZES.outputs + SIZES.rotary)
    if part * TILE.columns < SIZES.outputs:
        columns = part * TILE.columns + tl.arange(0, TILE.columns)[None, :]
        head_weight = weight + (head * SIZES.head_rows + SIZES.first_row) * SIZES.rank
        acc = tl.full((TILE.rows, TILE.columns), 0.0, tl.float32)
        for start in range(0, SIZES.inputs, TILE.depth):
            x_inputs = start + tl.arange(0, TILE.depth)[None, :]
            w_inputs = start + tl.arange(0, TILE.depth)[:, None]
            x_tile = tl.load(sources + x_inputs, (rows < tokens) & (x_inputs < SIZES.inputs), other=0)
            offsets = columns * SIZES.rank + w_inputs if angles is None else w_inputs * SIZES.rank + columns
            w_tile = tl.load(head_weight + offsets, (w_inputs < SIZES.inputs) & (columns < SIZES.outputs), other=0)
            acc = tl.dot(x_tile, w_tile, acc, input_precision="ieee")
        if x.dtype.element_ty == tl.float32:
            acc += 0.0  # a chain of FMAs can underflow to -0.0
        tl.store(targets + columns, acc, (rows < tokens) & (columns < SIZES.outputs))
    elif angles is not None:
        rotate_and_store(sources + SIZES.inputs, targets + SIZES.outputs, rows, rows < tokens, angles, ROTARY)


def _multiply(
    x: torch.Tensor, weight: torch.Tensor, heads: int, sizes: Sizes, angles: Angles | None, rotary: Rotary | None
) -> torch.Tensor:
    """Launch `_by_head` on x, which holds [T heads inputs+rotary], giving [T heads outputs+rotary]."""
    tokens = x.shape[0]
    out = x.new_empty((tokens, heads, sizes.outputs + sizes.rotary))
    if x.itemsize == 4:
        tile = _FP32_TILE
    elif tokens <= 64:
        tile = _SMALL_TILE
    else:
        tile = _LARGE_TILE
    parts = ceil_div(sizes.outputs, tile.columns) + bool(sizes.rotary)
    launcher.run(
        _by_head,
        (ceil_div(tokens, tile.rows) * heads * parts,),
        x.contiguous(),
        weight.to(x.dtype).contiguous(),
        out,
        tokens,
        heads,
        angles,
        sizes,
        rotary,
        tile,
        num_stages=4,
        **chaining.early(),
    )
    return out


def absorb(
    q: torch.Tensor,
    weight: torch.Tensor,
    head_size: int,
    positions: torch.Tensor,
    cos: torch.Tensor,
    sin: torch.Tensor,
    interleaved: bool,
) -> torch.Tensor:
    """Multiply the queries [T (heads head_size)] by the key projection and apply RoPE, giving [T heads rank+r].

    The weight is [(heads rows) rank], and each head's rows start with its key projection.
    """
    heads = q.shape[1] // head_size
    rotary = Rotary.from_table(cos, interleaved)
    weight_rows, rank = weight.shape
    head_rows = weight_rows // max(heads, 1)
    sizes = Sizes(
        inputs=head_size - rotary.size, outputs=rank, rotary=rotary.size, rank=rank, head_rows=head_rows, first_row=0
    )
    return _multiply(q, weight, heads, sizes, Angles(positions, cos, sin), rotary)


def head_values(x: torch.Tensor, weight: torch.Tensor, value_size: int) -> torch.Tensor:
    """Multiply the attended latents [T heads rank] by the value projection, giving [T (heads value_size)].

    The weight is [(heads rows) rank], and each head's rows end with its value projection.
    """
    _, heads, rank = x.shape
    head_rows = weight.shape[0] // max(heads, 1)
    first_row = head_rows - value_size
    sizes = Sizes(inputs=rank, outputs=value_size, rotary=0, rank=rank, head_rows=head_rows, first_row=first_row)
    return _multiply(x, weight, heads, sizes, angles=None, rotary=None).flatten(1)
