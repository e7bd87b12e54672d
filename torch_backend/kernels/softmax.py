# mypy: disable-error-code="no-untyped-def"
"""Log-softmax over a vocabulary that is split between ranks, in three steps: `best_logit`, `softmax_terms`, `logprobs`.

All that crosses a tile or a rank is an integer, so no maximum or sum depends on its order.
"""

import torch
import triton
import triton.language as tl

from samesum.core.numerics.constants import EXP_SUM_BITS, EXP_SUM_DROPPED_BITS
from samesum.core.numerics.formats import ceil_div
from samesum.torch_backend.kernels import launcher
from samesum.torch_backend.kernels.functions import LOG2_E, exp2, log

TILE = 2048
_LOGPROB_ROWS = 128  # in one block
_FIXED_POINT_ONE = tl.constexpr(2.0**EXP_SUM_BITS)
_DROPPED_BITS = tl.constexpr(EXP_SUM_DROPPED_BITS)
_UNIT = tl.constexpr(2.0 ** (EXP_SUM_DROPPED_BITS - EXP_SUM_BITS))  # of a sum whose low bits are dropped
_WHOLE = tl.constexpr(2.0**23)  # from here on, every fp32 number is an integer


@triton.jit
def _ordered(bits):
    """Map a float's bits to an integer with the same order, or back."""
    return bits ^ ((bits >> 31) & 0x7FFFFFFF)


@triton.jit
def logit_of(key):
    """Recover the logit from its ranking key."""
    return _ordered((key >> 32).to(tl.int32)).to(tl.float32, bitcast=True)


@triton.jit
def ranking_keys(x, ids):
    """Return int64 keys with the order of fp32 x. Among equals the lowest id wins, and a NaN beats every number."""
    bits = tl.where(x == x, x.to(tl.int32, bitcast=True), 0x7FC00000)
    return _ordered(bits).to(tl.int64) << 32 | (0x7FFFFFFF - ids)


@triton.jit
def _nearest_whole(x):
    """Round an fp32 number that is not negative to the nearest whole number, with ties to even."""
    return tl.where(x < _WHOLE, (x + _WHOLE) - _WHOLE, x)


@triton.jit
def fixed_point(x):
    """Return a softmax's term in fixed point, rounded to the nearest whole number and held in fp32."""
    return _nearest_whole(x * _FIXED_POINT_ONE)


@triton.jit
def total_of(fixed_point_sum):
    """Return a softmax's denominator from its integer sum, which drops its low bits and is then rounded to fp32."""
    return (fixed_point_sum >> _DROPPED_BITS).to(tl.float32) * _UNIT


@triton.jit
def _fixed_point_exp2(x):
    """Return 2^x as `fixed_point` gives it."""
    return fixed_point(exp2(x, CUBIC=False))


@triton.jit
def _sampling_weights(logits, best, scales, out, width, TILE: tl.constexpr):
    """Store 2^((logit - best) * scale) in fixed point, for one tile of a row."""
    row = tl.program_id(0).to(tl.int64)
    columns = tl.program_id(1) * TILE + tl.arange(0, TILE)
    shifted = tl.load(logits + row * width + columns, columns < width) - logit_of(tl.load(best + row))
    tl.store(out + row * width + columns, _fixed_point_exp2(shifted * tl.load(scales + row)), columns < width)


@triton.jit
def _kept_sums(logits, best, scales, lightest, out, width, TILE: tl.constexpr):
    """Store the integer sum of one tile's sampling weights, without those below the row's `lightest`."""
    row = tl.program_id(0).to(tl.int64)
    columns = tl.program_id(1) * TILE + tl.arange(0, TILE)
    shifted = tl.load(logits + row * width + columns, columns < width) - logit_of(tl.load(best + row))
    weights = _fixed_point_exp2(shifted * tl.load(scales + row)).to(tl.int64)
    kept = tl.where((columns < width) & (weights >= tl.load(lightest + row)), weights, 0)
    tl.store(out + row * tl.num_programs(1) + tl.program_id(1), tl.sum(kept))


@triton.jit(do_not_specialize=["first_token"])
def _best_logit(logits, out, width, first_token, TILE: tl.constexpr):
    """Raise a row's entry in `out` to the largest ranking key of one tile."""
    row = tl.program_id(0).to(tl.int64)
    columns = tl.program_id(1) * TILE + tl.arange(0, TILE)
    tile = tl.load(logits + row * width + columns, columns < width, other=-float("inf"))
    tl.atomic_max(out + row, tl.max(ranking_keys(tile, first_token + columns)), sem="relaxed")


@triton.jit(do_not_specialize=["first_token"])
def _softmax_terms(logits, best, tokens, out, width, first_token, TILE: tl.constexpr):
    """Add one tile's e^(logit - best) to the row's integer sum. If the row's token is here, store its logit - best."""
    row = tl.program_id(0).to(tl.int64)
    columns = tl.program_id(1) * TILE + tl.arange(0, TILE)
    tile = tl.load(logits + row * width + columns, columns < width, other=-float("inf"))
    shifted = tile - logit_of(tl.load(best + row))
    row_out = out + 2 * row
    terms = _fixed_point_exp2(shifted * LOG2_E).to(tl.int64)
    tl.atomic_add(row_out, tl.sum(terms), sem="relaxed")
    is_target = (columns < width) & (first_token + columns == tl.load(tokens + row))
    # Every column points at the same word, and the mask lets at most one store.
    tl.store(row_out + 1 + 0 * columns, shifted.to(tl.int32, bitcast=True), is_target)


@triton.jit
def _entropy_terms(logits, best, scales, inverse_temperatures, out, width, TILE: tl.constexpr):
    """Add one tile's sampling weights to a row's first integer sum, and each weight times its gap to the second.

    A gap is (best - logit) / temperature. Each product is rounded to fp32, and then to a whole number.
    """
    row = tl.program_id(0).to(tl.int64)
    columns = tl.program_id(1) * TILE + tl.arange(0, TILE)
    tile = tl.load(logits + row * width + columns, columns < width, other=-float("inf"))
    shifted = tile - logit_of(tl.load(best + row))
    weights = _fixed_point_exp2(shifted * tl.load(scales + row))
    gaps = shifted * -tl.load(inverse_temperatures + row)
    weighted_gaps = _nearest_whole(tl.where(weights > 0, weights * gaps, 0.0))
    tl.atomic_add(out + 2 * row, tl.sum(weights.to(tl.int64)), sem="relaxed")
    tl.atomic_add(out + 2 * row + 1, tl.sum(weighted_gaps.to(tl.int64)), sem="relaxed")


@triton.jit(do_not_specialize=["row_count"])
def _logprobs(terms, out, row_count, TILE: tl.constexpr):
    """Store (logit - best) - log(sum) for a tile of rows."""
    rows = tl.program_id(0) * TILE + tl.arange(0, TILE)
    total = total_of(tl.load(terms + 2 * rows, rows < row_count))
    shifted = tl.load(terms + 2 * rows + 1, rows < row_count).to(tl.int32).to(tl.float32, bitcast=True)
    tl.store(out + rows, shifted - log(total), rows < row_count)


def best_logit(logits: torch.Tensor, first_token: int) -> torch.Tensor:
    """Return each row's largest ranking key: fp32 [T V/r] -> int64 [T]. Column 0 belongs to `first_token`."""
    rows, width = logits.shape
    out = logits.new_full((rows,), torch.iinfo(torch.int64).min, dtype=torch.int64)
    launcher.run(_best_logit, (rows, ceil_div(width, TILE)), logits.contiguous(), out, width, first_token, TILE)
    return out


def softmax_terms(logits: torch.Tensor, best: torch.Tensor, tokens: torch.Tensor, first_token: int) -> torch.Tensor:
    """Return this rank's terms, int64 [T 2], from its logits [T V/r], all ranks' `best` keys [T] and `tokens` [T].

    A row holds the sum of e^(logit - best) in fixed point, and the bits of its token's logit - best, or 0 if another
    rank has that token.
    """
    rows, width = logits.shape
    out = logits.new_zeros((rows, 2), dtype=torch.int64)
    grid = (rows, ceil_div(width, TILE))
    launcher.run(_softmax_terms, grid, logits.contiguous(), best, tokens, out, width, first_token, TILE)
    return out


def sampling_weights(
    logits: torch.Tensor, best: torch.Tensor, scales: torch.Tensor, dtype: torch.dtype = torch.int64
) -> torch.Tensor:
    """Return 2^((logit - best) * scale) in fixed point [T V], from logits [T V], `best` keys [T] and `scales` [T]."""
    rows, width = logits.shape
    out = best.new_empty(logits.shape, dtype=dtype)
    grid = (rows, ceil_div(width, TILE))
    launcher.run(_sampling_weights, grid, logits.contiguous(), best, scales.contiguous(), out, width, TILE)
    return out


def kept_sums(
    logits: torch.Tensor, best: torch.Tensor, scales: torch.Tensor, lightest: torch.Tensor, tile: int
) -> torch.Tensor:
    """Sum the `sampling_weights` that are at least `lightest` [T] in each `tile` columns, giving int64 [T tiles]."""
    rows, width = logits.shape
    grid = (rows, ceil_div(width, tile))
    out = best.new_empty(grid)
    launcher.run(
        _kept_sums, grid, logits.contiguous(), best, scales.contiguous(), lightest.contiguous(), out, width, tile
    )
    return out


def entropy_terms(
    logits: torch.Tensor, best: torch.Tensor, scales: torch.Tensor, inverse_temperatures: torch.Tensor
) -> torch.Tensor:
    """Return int64 [T 2]: the sum of each row's `sampling_weights`, and that of each weight times its gap."""
    rows, width = logits.shape
    out = logits.new_zeros((rows, 2), dtype=torch.int64)
    grid = (rows, ceil_div(width, TILE))
    factors = scales.contiguous(), inverse_temperatures.contiguous()
    launcher.run(_entropy_terms, grid, logits.contiguous(), best, *factors, out, width, TILE)
    return out


def logprobs(terms: torch.Tensor) -> torch.Tensor:
    """Turn `softmax_terms` [T 2], summed over the ranks, into the tokens' logprobs, fp32 [T]."""
    rows = terms.shape[0]
    out = terms.new_empty(rows, dtype=torch.float32)
    launcher.run(_logprobs, (ceil_div(rows, _LOGPROB_ROWS),), terms.contiguous(), out, rows, _LOGPROB_ROWS)
    return out
