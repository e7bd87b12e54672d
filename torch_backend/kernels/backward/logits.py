# mypy: disable-error-code="no-untyped-def"
"""The gradient of the head's product. One kernel computes each tile of logits again, and the other reads them."""

import torch
import triton
import triton.language as tl

from samesum.core.numerics.constants import to_exponent
from samesum.core.numerics.formats import ceil_div
from samesum.torch_backend.kernels import chaining, launcher, products
from samesum.torch_backend.kernels.activation import capped
from samesum.torch_backend.kernels.functions import decay
from samesum.torch_backend.kernels.softmax import fixed_point, logit_of, total_of
from samesum.torch_backend.kernels.tiles import Tile, choose_tile

# A threshold, a penalty or an entropy keeps more values for each logit, and the largest tile would spill them.
_NARROW_TILE = Tile(128, 128, depth=64, warps=8, stages=4)
_ROW_TILE = 2048  # the logits of one row that a block reads


@triton.jit
def _penalised(values, logits, is_seen, penalty):
    """Where `is_seen`, divide `values` by the penalty if the logit is positive, and otherwise multiply them by it."""
    return tl.where(is_seen, tl.where(logits > 0, tl.div_rn(values, penalty), values * penalty), values)


@triton.jit
def _entropy_gradient(logits, stats, exists, exponent, inverse_temperature):
    """Return softmax * (gap - mean gap) * grad, the gradient that the entropy gives a tile of logits."""
    shifted = logits - tl.load(stats, exists)
    probabilities = decay(shifted * exponent, False) * tl.load(stats + 1, exists)
    gaps = shifted * -inverse_temperature
    return probabilities * (gaps - tl.load(stats + 2, exists)) * tl.load(stats + 3, exists)


@triton.jit(do_not_specialize=["m", "steps", "first_id"])
def _logits_gradient(
    x,
    w,
    extras,
    out,
    m,
    n,
    borders,
    steps,
    targets,
    row_stats,
    first_id,
    exponent,
    scale,
    cap_factor,
    cap,
    lightest,
    penalty,
    first_seen,
    sequences,
    entropy_stats,
    inverse_temperature,
    TILE: tl.constexpr,
):
    """Compute a tile of (one_hot(target) - softmax) * grad, and take it back through the cap and the scale.

    The product is one chain over the model's width. All that follows is in fp32, and the result is rounded once.
    The logprob's gradient goes back through the penalty before the entropy's is added to it.
    """
    chaining.follow_and_lead()
    row, column = products.tile_position(tl.program_id(0), m, n, 0, TILE)
    logits = products.tile_product(x, w, extras, row, column, m, n, borders, steps, TILE, tl.float32) * scale
    if cap is not None:
        logits = capped(logits, cap_factor, cap)

    rows = (row + tl.arange(0, TILE.rows)).to(tl.int64)
    stats = row_stats + 3 * rows[:, None]
    exists = rows[:, None] < m
    target_column = (tl.load(targets + rows[:, None], exists) - first_id - column).to(tl.int32)
    one_hot = (tl.arange(0, TILE.columns)[None, :] == target_column).to(tl.float32)
    best_logit = tl.load(stats, exists)
    drawn_logits = logits
    if penalty is not None:
        columns = column + tl.arange(0, TILE.columns)[None, :]
        sequence = tl.load(sequences + rows[:, None], exists, other=0)
        first_rows = tl.load(first_seen + sequence * n + columns, columns < n)
        is_seen = first_rows <= rows[:, None].to(tl.int32)
        drawn_logits = _penalised(logits, logits, is_seen, penalty)
    powers = decay((drawn_logits - best_logit) * exponent, False)
    if lightest is not None:
        is_dropped = fixed_point(powers) < tl.load(lightest + rows[:, None], exists)
        powers = tl.where(is_dropped & (one_hot == 0), 0.0, powers)
    inverse_sum = tl.load(stats + 1, exists)
    error = one_hot - powers * inverse_sum
    grad_logprob = tl.load(stats + 2, exists)
    grad = error * grad_logprob
    if penalty is not None:
        grad = _penalised(grad, logits, is_seen, penalty)
    if entropy_stats is not None:
        grad += _entropy_gradient(logits, entropy_stats + 4 * rows[:, None], exists, exponent, inverse_temperature)
    if cap is not None:
        tanh = tl.div_rn(logits, cap)
        grad *= 1.0 - tanh * tanh
    products.store_rows(out + rows * n, (grad * scale).to(out.dtype.element_ty), rows < m, column, n)


def logits_gradient(
    hidden: torch.Tensor,
    head: torch.Tensor,
    targets: torch.Tensor,
    row_stats: torch.Tensor,
    first_id: int,
    exponent: float,
    scale: float,
    cap: float | None,
    lightest: torch.Tensor | None = None,
    penalty: float | None = None,
    first_seen: torch.Tensor | None = None,
    sequences: torch.Tensor | None = None,
    entropy_stats: torch.Tensor | None = None,
    inverse_temperature: float | None = None,
    dtype: torch.dtype | None = None,
) -> torch.Tensor:
    """Return the gradient of hidden head^T, as [T n].

    Args:
        hidden: [T D].
        head: [n D], the head's rows for the token ids from `first_id` on.
        targets: [T], the ids whose logprobs were taken.
        row_stats: fp32 [T 3]: the best logit, the reciprocal of the softmax's sum, and the logprob's gradient over the
            temperature.
        first_id: The token id of the first row of `head`.
        exponent: The factor that turns a logit into the softmax's exponent of 2.
        scale: The factor that turns the product into logits.
        cap: The logits' soft cap, or None.
        lightest: fp32 [T]: the least sampling weight that is kept. The target is always kept.
        penalty: The repetition penalty, which needs the next two.
        first_seen: int32 [S n]: the row from which on each token is penalised, in each sequence.
        sequences: int64 [T]: each row's sequence.
        entropy_stats: fp32 [T 4]: the best logit and the reciprocal of the sum with no penalty or threshold, the mean
            gap, and the entropy's gradient over the temperature.
        inverse_temperature: The factor that turns best - logit into a gap, for the entropy.
        dtype: The result's, which defaults to that of `hidden`.
    """
    m, n = len(hidden), len(head)
    out = hidden.new_empty((m, n), dtype=dtype)
    if not out.numel():
        return out
    borders = (0, head.shape[1])
    tile = choose_tile(m, n, 1, hidden.itemsize)
    is_plain = lightest is None and penalty is None and entropy_stats is None
    if tile.fills_an_sm and not is_plain:
        tile = _NARROW_TILE
    factors, tile, steps = products.operands(hidden.contiguous(), head, None, borders, None, tile)
    cap_factor = cap and to_exponent(2 / cap)
    launcher.run(
        _logits_gradient,
        (tile.grid(m, n),),
        *factors,
        out,
        m,
        n,
        borders,
        steps,
        targets.contiguous(),
        row_stats,
        first_id,
        exponent,
        scale,
        cap_factor,
        cap,
        lightest,
        penalty,
        first_seen,
        sequences,
        entropy_stats,
        inverse_temperature,
        **tile.options,
        **chaining.early(),
    )
    return out


@triton.jit(do_not_specialize=["first_id"])
def _gradient_of_logits(
    logits,
    out,
    targets,
    best,
    terms,
    grad_logprobs,
    n,
    logits_stride,
    first_id,
    exponent,
    scale,
    cap,
    TILE: tl.constexpr,
):
    """Compute one tile of a row as `_logits_gradient` does with no threshold, penalty or entropy, from its logits."""
    chaining.follow_and_lead()
    row = tl.program_id(0).to(tl.int64)
    columns = tl.program_id(1) * TILE + tl.arange(0, TILE)
    tile = tl.load(logits + row * logits_stride + columns, columns < n)
    one_hot = (columns == (tl.load(targets + row) - first_id).to(tl.int32)).to(tl.float32)
    powers = decay((tile - logit_of(tl.load(best + row))) * exponent, False)
    inverse_sum = tl.div_rn(1.0, total_of(tl.load(terms + 2 * row)))
    error = one_hot - powers * inverse_sum
    grad = error * tl.load(grad_logprobs + row)
    if cap is not None:
        tanh = tl.div_rn(tile, cap)
        grad *= 1.0 - tanh * tanh
    tl.store(out + row * n + columns, (grad * scale).to(out.dtype.element_ty), columns < n)


def store_gradient_of_logits(
    logits: torch.Tensor,
    out: torch.Tensor,
    targets: torch.Tensor,
    best: torch.Tensor,
    terms: torch.Tensor,
    grad_logprobs: torch.Tensor,
    first_id: int,
    exponent: float,
    scale: float,
    cap: float | None,
) -> None:
    """Store in the contiguous `out` [T n] what `logits_gradient` returns, from the fp32 `logits` [T n].

    The logits have their scale and their cap, and may be some columns of a wider matrix. `best` [T] and `terms` [T 2]
    are those of `softmax`, over all ranks, and `grad_logprobs` [T] is already divided by the temperature. The other
    arguments are those of `logits_gradient`.
    """
    m, n = logits.shape
    launcher.run(
        _gradient_of_logits,
        (m, ceil_div(n, _ROW_TILE)),
        logits,
        out,
        targets.contiguous(),
        best.contiguous(),
        terms.contiguous(),
        grad_logprobs.contiguous(),
        n,
        logits.stride(0),
        first_id,
        exponent,
        scale,
        cap,
        _ROW_TILE,
        **chaining.early(),
    )
