# mypy: disable-error-code="no-untyped-def"
"""Log-softmax over a vocabulary that is split between ranks. All that crosses a tile or a rank is an integer."""

import torch
import triton
import triton.language as tl

from samesum.core.numerics.constants import EXP_SUM_BITS, EXP_SUM_DROPPED_BITS
from samesum.core.numerics.formats import ceil_div
from samesum.torch_backend.kernels import launcher
from samesum.torch_backend.kernels.functions import LOG2_E, exp2, log

TILE = 2048
_ONE = tl.constexpr(2.0**EXP_SUM_BITS)
_DROPPED = tl.constexpr(EXP_SUM_DROPPED_BITS)
_UNIT = tl.constexpr(2.0 ** (EXP_SUM_DROPPED_BITS - EXP_SUM_BITS))
_WHOLE = tl.constexpr(2.0**23)  # from here on, every fp32 number is an integer


@triton.jit
def _ordered(bits):
    """Maps a float's bits to an integer with the same order, and back."""
    return bits ^ ((bits >> 31) & 0x7FFFFFFF)


@triton.jit
def _largest_logit(best):
    return _ordered((best >> 32).to(tl.int32)).to(tl.float32, bitcast=True)


@triton.jit
def ranking_keys(x, ids):
    """int64, with the order of x, and among equals the lowest id on top. A NaN beats every number."""
    bits = tl.where(x == x, x.to(tl.int32, bitcast=True), 0x7FC00000)
    return _ordered(bits).to(tl.int64) << 32 | (0x7FFFFFFF - ids)


@triton.jit
def _fixed_point_exp2(x):
    """Whole numbers, in fp32."""
    terms = exp2(x, False) * _ONE
    return tl.where(terms < _WHOLE, (terms + _WHOLE) - _WHOLE, terms)


@triton.jit
def _sampling_weights(logits, best, scales, out, width, TILE: tl.constexpr):
    row, columns = tl.program_id(0).to(tl.int64), tl.program_id(1) * TILE + tl.arange(0, TILE)
    shifted = tl.load(logits + row * width + columns, columns < width) - _largest_logit(tl.load(best + row))
    tl.store(out + row * width + columns, _fixed_point_exp2(shifted * tl.load(scales + row)), columns < width)


@triton.jit
def _kept_sums(logits, best, scales, lightest, out, width, TILE: tl.constexpr):
    row, columns = tl.program_id(0).to(tl.int64), tl.program_id(1) * TILE + tl.arange(0, TILE)
    shifted = tl.load(logits + row * width + columns, columns < width) - _largest_logit(tl.load(best + row))
    weights = _fixed_point_exp2(shifted * tl.load(scales + row)).to(tl.int64)
    kept = tl.where((columns < width) & (weights >= tl.load(lightest + row)), weights, 0)
    tl.store(out + row * tl.num_programs(1) + tl.program_id(1), tl.sum(kept))


@triton.jit(do_not_specialize=["first"])
def _best_logit(logits, out, width, first, TILE: tl.constexpr):
    row, columns = tl.program_id(0).to(tl.int64), tl.program_id(1) * TILE + tl.arange(0, TILE)
    x = tl.load(logits + row * width + columns, columns < width, other=-float("inf"))
    tl.atomic_max(out + row, tl.max(ranking_keys(x, first + columns)), sem="relaxed")


@triton.jit(do_not_specialize=["first"])
def _softmax_terms(logits, best, tokens, out, width, first, TILE: tl.constexpr):
    row, columns = tl.program_id(0).to(tl.int64), tl.program_id(1) * TILE + tl.arange(0, TILE)
    x = tl.load(logits + row * width + columns, columns < width, other=-float("inf"))
    shifted = x - _largest_logit(tl.load(best + row))
    tl.atomic_add(out + 2 * row, tl.sum(_fixed_point_exp2(shifted * LOG2_E).to(tl.int64)), sem="relaxed")
    chosen = (columns < width) & (first + columns == tl.load(tokens + row))
    tl.store(out + 2 * row + 1 + 0 * columns, shifted.to(tl.int32, bitcast=True), chosen)


@triton.jit(do_not_specialize=["rows"])
def _logprobs(terms, out, rows, TILE: tl.constexpr):
    row = tl.program_id(0) * TILE + tl.arange(0, TILE)
    total = (tl.load(terms + 2 * row, row < rows) >> _DROPPED).to(tl.float32) * _UNIT
    shifted = tl.load(terms + 2 * row + 1, row < rows).to(tl.int32).to(tl.float32, bitcast=True)
    tl.store(out + row, shifted - log(total), row < rows)


def best_logit(logits: torch.Tensor, first: int) -> torch.Tensor:
    rows, width = logits.shape
    out = logits.new_full((rows,), torch.iinfo(torch.int64).min, dtype=torch.int64)
    launcher.run(_best_logit, (rows, ceil_div(width, TILE)), logits.contiguous(), out, width, first, TILE)
    return out


def softmax_terms(logits: torch.Tensor, best: torch.Tensor, tokens: torch.Tensor, first: int) -> torch.Tensor:
    rows, width = logits.shape
    out = logits.new_zeros((rows, 2), dtype=torch.int64)
    grid = (rows, ceil_div(width, TILE))
    launcher.run(_softmax_terms, grid, logits.contiguous(), best, tokens, out, width, first, TILE)
    return out


def sampling_weights(
    logits: torch.Tensor, best: torch.Tensor, scales: torch.Tensor, dtype: torch.dtype = torch.int64
) -> torch.Tensor:
    (rows, width), out = logits.shape, best.new_empty(logits.shape, dtype=dtype)
    grid = (rows, ceil_div(width, TILE))
    launcher.run(_sampling_weights, grid, logits.contiguous(), best, scales.contiguous(), out, width, TILE)
    return out


def kept_sums(
    logits: torch.Tensor, best: torch.Tensor, scales: torch.Tensor, lightest: torch.Tensor, tile: int
) -> torch.Tensor:
    out = best.new_empty(grid := (len(logits), ceil_div(width := logits.shape[1], tile)))
    launcher.run(
        _kept_sums, grid, logits.contiguous(), best, scales.contiguous(), lightest.contiguous(), out, width, tile
    )
    return out


def logprobs(terms: torch.Tensor) -> torch.Tensor:
    out = terms.new_empty(len(terms), dtype=torch.float32)
    launcher.run(_logprobs, (ceil_div(len(out), 128),), terms.contiguous(), out, len(out), 128)
    return out
