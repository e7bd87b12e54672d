# mypy: disable-error-code="no-untyped-def"
"""The gradient of the head's product. A block computes its tile of logits again, and never stores them."""

import torch
import triton
import triton.language as tl

from samesum.core.numerics.constants import to_exponent
from samesum.torch_backend.kernels import chaining, launcher, products
from samesum.torch_backend.kernels.activation import capped
from samesum.torch_backend.kernels.functions import decay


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
    TILE: tl.constexpr,
):
    """Compute a tile of (one_hot(target) - softmax) * grad, and take it back through the cap and the scale.

    The product is one chain over the model's width. All that follows is in fp32, and the result is rounded once.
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
    powers = decay((logits - best_logit) * exponent, False)
    inverse_sum = tl.load(stats + 1, exists)
    error = one_hot - powers * inverse_sum
    grad_logprob = tl.load(stats + 2, exists)
    grad = error * grad_logprob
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
) -> torch.Tensor:
    """Return the gradient of hidden head^T, as [T n] of the dtype.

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
    """
    m, n = len(hidden), len(head)
    out = hidden.new_empty((m, n))
    if not out.numel():
        return out
    borders = (0, head.shape[1])
    factors, tile, steps = products.operands(hidden.contiguous(), head, None, borders, None)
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
        **tile.options,
        **chaining.early(),
    )
    return out
