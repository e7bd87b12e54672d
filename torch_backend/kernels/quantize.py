# mypy: disable-error-code="no-untyped-def"
"""Activations to e4m3, in the rows of `packing`.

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
    """[rows, n] fp32 -> the bits of each row's largest magnitude [rows, 1]. As integers, a NaN wins."""
    return tl.max(x.to(tl.int32, bitcast=True) & 0x7FFFFFFF, axis=1, keep_dims=True)


@triton.jit
def _scale(bits):
    return tl.div_rn(tl.maximum(bits.to(tl.float32, bitcast=True), _LEAST, tl.PropagateNan.ALL), _LARGEST)


@triton.jit
def store_part(row, values, start, stop, width, leaf, static, largest, SCHEME: tl.constexpr):
    """Stores `values` [1, 2^k] as the columns [start, stop) of a row, quantised if there is a scheme.

    `largest` is `largest_bits` of the whole leaf as a scalar, or None if this part is all of it.
    """
    columns = start + tl.arange(0, values.shape[1])[None, :]
    if SCHEME is None:
        tl.store(row + columns, values, columns < stop)
    else:
        wide = tl.where(columns < stop, values.to(tl.float32), 0.0)
        scales = (row + (width + 15) // 16 * 16).to(tl.pointer_type(tl.float32))
        if SCHEME == _BLOCKWISE:
            blocks = tl.reshape(wide, (wide.shape[1] // BLOCK, BLOCK))
            scale, firsts = _scale(largest_bits(blocks)), start + tl.arange(0, blocks.shape[0])[:, None] * BLOCK
            tl.store(scales + firsts // BLOCK, scale, firsts < stop)
            scaled = tl.reshape(tl.div_rn(blocks, scale), wide.shape)
        else:
            if static is not None:
                scale = tl.load(static)
            else:
                scale = _scale(tl.max(largest_bits(wide)) if largest is None else largest)
            tl.store(scales + leaf, scale)
            scaled = tl.div_rn(wide, scale)
        tl.store(row + columns, scaled.to(tl.float8e4nv).to(tl.uint8, bitcast=True), columns < stop)


@triton.jit
def leaf_borders(borders, leaf):
    start, stop = borders[0], borders[1]
    for i in tl.static_range(1, len(borders) - 1):
        start, stop = tl.where(leaf == i, borders[i], start), tl.where(leaf == i, borders[i + 1], stop)
    return start, stop


@triton.jit
def _quantize(
    x, out, out_width, width, borders, static, SCHEME: tl.constexpr, PADDED: tl.constexpr, GATED: tl.constexpr
):
    chaining.follow_and_lead()
    row, part = tl.program_id(0).to(tl.int64), tl.program_id(1)
    if SCHEME == _BLOCKWISE:
        start, stop = part * PADDED, width
    else:
        start, stop = leaf_borders(borders, part)
    columns = start + tl.arange(0, PADDED)[None, :]
    if GATED:
        gates = x + 2 * row * width + columns
        values = gated(tl.load(gates, columns < stop), tl.load(gates + width, columns < stop))
    else:
        values = tl.load(x + row * width + columns, columns < stop)
    store_part(out + row * out_width, values, start, stop, width, part, static, None, SCHEME)


def padded_width(width: int, scheme: str | None) -> int:
    return max(next_power_of_two(width), fp8.BLOCK if scheme else 1)


def quantize(
    x: torch.Tensor, scheme: str, borders: Sequence[int], static: torch.Tensor | None, is_gated: bool = False
) -> torch.Tensor:
    """If it `is_gated`, of `swiglu(x)`."""
    device.require_scheme(scheme)
    width = x.shape[-1] // 2 if is_gated else x.shape[-1]
    out = packed_like(x[..., :width], scheme, len(borders) - 1)
    if scheme == fp8.BLOCKWISE:
        padded = _BLOCKS_AT_ONCE * fp8.BLOCK
        parts, borders = triton.cdiv(width, padded), (0, width)
    else:
        parts, padded = len(borders) - 1, padded_width(max(b - a for a, b in pairwise(borders)), scheme)
    launcher.run(
        _quantize, (x.shape[:-1].numel(), parts), x.contiguous(), out, out.shape[-1], width, tuple(borders), static,
        scheme, padded, is_gated, num_warps=min(max(padded // 512, 1), 16), **chaining.early(),
    )  # fmt: skip
    return out


def swiglu_quantize(x: torch.Tensor, scheme: str, borders: Sequence[int], static: torch.Tensor | None) -> torch.Tensor:
    return quantize(x, scheme, borders, static, is_gated=True)
