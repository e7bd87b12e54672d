# mypy: disable-error-code="no-untyped-def"
"""Quantises activations to e4m3, in the packed rows of `packing`.

A dynamic scale is the largest magnitude over 448. A value is divided by its scale in fp32, and rounded to the nearest
e4m3 number, or to 448 if it lies beyond.
"""

from collections.abc import Sequence
from itertools import pairwise

import torch
import triton
import triton.language as tl

from samesum.core.numerics import fp8
from samesum.core.numerics.formats import next_power_of_two
from samesum.torch_backend.kernels import chaining, device, launcher
from samesum.torch_backend.kernels.activation import gated
from samesum.torch_backend.packing import packed_like

BLOCK = tl.constexpr(fp8.BLOCK)
TOKEN = tl.constexpr(fp8.TOKEN)
_BLOCKWISE = tl.constexpr(fp8.BLOCKWISE)
_LARGEST = tl.constexpr(fp8.LARGEST)
_LEAST = tl.constexpr(fp8.LEAST_MAGNITUDE)
_BLOCKS_AT_ONCE = 16


@triton.jit
def largest_bits(x):
    """Return the bits of each row's largest magnitude: fp32 [rows n] -> int32 [rows 1]. As integers, a NaN wins."""
    return tl.max(x.to(tl.int32, bitcast=True) & 0x7FFFFFFF, axis=1, keep_dims=True)


@triton.jit
def _dynamic_scale(bits):
    """Return the scale for the largest magnitude with these bits. A floor keeps it above zero."""
    return tl.div_rn(tl.maximum(bits.to(tl.float32, bitcast=True), _LEAST, tl.PropagateNan.ALL), _LARGEST)


@triton.jit
def store_part(row, values, start, stop, width, leaf, static_scale, leaf_largest, SCHEME: tl.constexpr):
    """Store `values` [1 2^k] as the columns [start, stop) of a row of `width`, quantised if there is a `SCHEME`.

    Under block scales, each 128 columns get a scale. Otherwise the row has one for each leaf, and this part lies in
    `leaf`. `leaf_largest` is `largest_bits` of that whole leaf as a scalar, or None if this part is all of it.
    """
    columns = start + tl.arange(0, values.shape[1])[None, :]
    if SCHEME is None:
        tl.store(row + columns, values, columns < stop)
    else:
        values_fp32 = tl.where(columns < stop, values.to(tl.float32), 0.0)
        scales = (row + (width + 15) // 16 * 16).to(tl.pointer_type(tl.float32))  # as in `packing.scales_offset`
        if SCHEME == _BLOCKWISE:
            blocks = tl.reshape(values_fp32, (values_fp32.shape[1] // BLOCK, BLOCK))
            scale = _dynamic_scale(largest_bits(blocks))
            block_starts = start + tl.arange(0, blocks.shape[0])[:, None] * BLOCK
            tl.store(scales + block_starts // BLOCK, scale, block_starts < stop)
            scaled = tl.reshape(tl.div_rn(blocks, scale), values_fp32.shape)
        else:
            if static_scale is not None:
                scale = tl.load(static_scale)
            else:
                scale = _dynamic_scale(tl.max(largest_bits(values_fp32)) if leaf_largest is None else leaf_largest)
            tl.store(scales + leaf, scale)
            scaled = tl.div_rn(values_fp32, scale)
        tl.store(row + columns, scaled.to(tl.float8e4nv).to(tl.uint8, bitcast=True), columns < stop)


@triton.jit
def store_row(row, values, width, static_scale, SCHEME: tl.constexpr):
    """Store `values` [1 2^k] as a whole row of one leaf, quantised if there is a `SCHEME`."""
    store_part(
        row,
        values,
        start=0,
        stop=width,
        width=width,
        leaf=0,
        static_scale=static_scale,
        leaf_largest=None,
        SCHEME=SCHEME,
    )


@triton.jit
def leaf_borders(borders, leaf):
    """Return the start and the end of a leaf whose index is known only at run time."""
    start, stop = borders[0], borders[1]
    for i in tl.static_range(1, len(borders) - 1):
        start = tl.where(leaf == i, borders[i], start)
        stop = tl.where(leaf == i, borders[i + 1], stop)
    return start, stop


@triton.jit
def _quantize(
    x, out, out_width, width, borders, static_scale, SCHEME: tl.constexpr, PART_WIDTH: tl.constexpr, GATED: tl.constexpr
):
    """Quantise one part of a row: a leaf, or under block scales `PART_WIDTH` columns.

    If `GATED`, the row is the SwiGLU of x, rounded to the dtype first.
    """
    chaining.follow_and_lead()
    row = tl.program_id(0).to(tl.int64)
    part = tl.program_id(1)
    if SCHEME == _BLOCKWISE:
        start, stop = part * PART_WIDTH, width
    else:
        start, stop = leaf_borders(borders, part)
    columns = start + tl.arange(0, PART_WIDTH)[None, :]
    if GATED:
        gate_pointers = x + 2 * row * width + columns
        gate = tl.load(gate_pointers, columns < stop)
        up = tl.load(gate_pointers + width, columns < stop)
        values = gated(gate, up)
    else:
        values = tl.load(x + row * width + columns, columns < stop)
    store_part(out + row * out_width, values, start, stop, width, part, static_scale, leaf_largest=None, SCHEME=SCHEME)


def padded_width(width: int, scheme: str | None) -> int:
    """Round a width up to a power of two, and to at least one FP8 block if there is a `scheme`."""
    return max(next_power_of_two(width), fp8.BLOCK if scheme else 1)


def quantize(
    x: torch.Tensor, scheme: str, borders: Sequence[int], static_scale: torch.Tensor | None, is_gated: bool = False
) -> torch.Tensor:
    """Quantise x [... K] into packed rows, or if it `is_gated`, the SwiGLU of x [... 2K].

    Unless the scheme has block scales, each leaf between two `borders` gets a scale: `static_scale`, or a dynamic one.
    """
    device.require_scheme(scheme)
    width = x.shape[-1] // 2 if is_gated else x.shape[-1]
    leaves = len(borders) - 1
    out = packed_like(x[..., :width], scheme, leaves)
    if scheme == fp8.BLOCKWISE:
        part_width = _BLOCKS_AT_ONCE * fp8.BLOCK
        parts = triton.cdiv(width, part_width)
        borders = (0, width)
    else:
        part_width = padded_width(max(stop - start for start, stop in pairwise(borders)), scheme)
        parts = leaves
    launcher.run(
        _quantize,
        (x.shape[:-1].numel(), parts),
        x.contiguous(),
        out,
        out.shape[-1],
        width,
        tuple(borders),
        static_scale,
        scheme,
        part_width,
        is_gated,
        num_warps=min(max(part_width // 512, 1), 16),
        **chaining.early(),
    )
    return out


def swiglu_quantize(
    x: torch.Tensor, scheme: str, borders: Sequence[int], static_scale: torch.Tensor | None
) -> torch.Tensor:
    """Apply SwiGLU to x [... 2F], and quantise the result [... F] into packed rows."""
    return quantize(x, scheme, borders, static_scale, is_gated=True)
