# mypy: disable-error-code="no-untyped-def"
"""RMSNorm's gradients.

The weight's is a sum over the rows. A program sums its own rows' terms pairwise, and `sum_rows` finishes that tree.
"""

from typing import Any, NamedTuple

import torch
import triton
import triton.language as tl

from samesum.core.numerics.constants import GRADIENT_ROWS
from samesum.core.numerics.formats import ceil_div, next_power_of_two
from samesum.torch_backend.kernels import chaining, launcher
from samesum.torch_backend.kernels.backward.sums import pairwise_rows, sum_rows
from samesum.torch_backend.kernels.functions import inverse_root_of_mean, pairwise_sum

TILES = 4  # of a program
TILE_ELEMENTS = 4096


class Job(NamedTuple):
    """Holds the kernel's arguments that each tile needs."""

    grad: Any
    x: Any
    grad_residual: Any
    grad_x: Any
    rows: Any
    width: Any
    eps: Any


@triton.jit
def norm_gradients(grad, x, weight, width, eps, SUM: tl.constexpr):
    """Return the gradient of x, and each element's term of the weight's gradient.

    All are fp32 [rows 2^k], and zero past `width`. `SUM` adds each row pairwise.
    """
    inverse_rms = inverse_root_of_mean(SUM(x * x), width, eps)
    grad_normed = grad * weight
    normed = x * inverse_rms
    projection = tl.div_rn(SUM(grad_normed * normed), tl.cast(width, tl.float32))
    grad_x = (grad_normed - normed * projection) * inverse_rms
    return grad_x, grad * normed


@triton.jit
def _process_tiles(job, weight, first_row, ROWS: tl.constexpr, TILES: tl.constexpr):
    """Store the gradient of x for `TILES` tiles, and return the pairwise sum of their rows' terms for the weight."""
    if TILES > 1:
        left = _process_tiles(job, weight, first_row, ROWS, TILES // 2)
        right = _process_tiles(job, weight, first_row + TILES // 2 * ROWS, ROWS, TILES // 2)
        return left + right
    else:
        rows = first_row + tl.arange(0, ROWS)[:, None]
        columns = tl.arange(0, weight.shape[1])[None, :]
        offsets = rows * job.width + columns
        inside = (rows < job.rows) & (columns < job.width)
        grad = tl.load(job.grad + offsets, inside, other=0)
        x = tl.load(job.x + offsets, inside, other=0)
        grad_x, terms = norm_gradients(grad.to(tl.float32), x.to(tl.float32), weight, job.width, job.eps, pairwise_sum)
        grad_x = grad_x.to(x.dtype)
        if job.grad_residual is not None:
            grad_x += tl.load(job.grad_residual + offsets, inside)
        tl.store(job.grad_x + offsets, grad_x, inside)
        return pairwise_rows(tl.where(rows < job.rows, terms, 0.0))


@triton.jit(do_not_specialize=["rows"])
def _norm_backward(
    grad,
    x,
    grad_residual,
    grad_x,
    rows,
    width,
    eps,
    weights,
    partial_sums,
    ROWS: tl.constexpr,
    TILES: tl.constexpr,
    PADDED: tl.constexpr,
):
    """Store the gradient of `TILES * ROWS` rows of x, and their fp32 part of the weight's gradient.

    The gradient of x is computed in fp32 and rounded. Then the residual's is added, which rounds again. Without
    `partial_sums`, only the gradient of x is stored.
    """
    chaining.follow_and_lead()
    program = tl.program_id(0).to(tl.int64)
    columns = tl.arange(0, PADDED)[None, :]
    weight = tl.load(weights + columns, columns < width, other=0).to(tl.float32)
    job = Job(grad=grad, x=x, grad_residual=grad_residual, grad_x=grad_x, rows=rows, width=width, eps=eps)
    total = _process_tiles(job, weight, program * TILES * ROWS, ROWS, TILES)
    if partial_sums is not None:
        tl.store(partial_sums + program * width + columns, total, columns < width)


def norm_backward(
    grad: torch.Tensor,
    x: torch.Tensor,
    weight: torch.Tensor,
    eps: float,
    grad_residual: torch.Tensor | None,
    bounds: torch.Tensor | None = None,
    is_frozen: bool = False,
) -> tuple[torch.Tensor, torch.Tensor]:
    """Return the gradients of `x` and `weight`.

    Args:
        grad: [... D], the gradient of the norm's result.
        x: [... D].
        weight: [D].
        eps: The norm's epsilon.
        grad_residual: [... D] or None. It reached `x` by another way, and is added to its gradient.
        bounds: [groups + 1], counted in blocks of `GRADIENT_ROWS` rows. The weight then gets a gradient for each
            group, as [groups * D].
        is_frozen: Whether the weight needs no gradient. It then gets an empty one.
    """
    width = len(weight)
    padded = next_power_of_two(width)
    rows = x.shape[:-1].numel()
    tile_rows = min(max(TILE_ELEMENTS // padded, 1), GRADIENT_ROWS // TILES)
    programs = ceil_div(rows, TILES * tile_rows)
    grad_x = x.new_empty(x.shape)
    partial_sums = None if is_frozen else x.new_empty((programs, width), dtype=torch.float32)
    launcher.run(
        _norm_backward,
        (programs,),
        grad.contiguous(),
        x.contiguous(),
        None if grad_residual is None else grad_residual.contiguous(),
        grad_x,
        rows,
        width,
        eps,
        weight.contiguous(),
        partial_sums,
        tile_rows,
        TILES,
        padded,
        num_warps=min(max(tile_rows * padded // 512, 1), 16),
        **chaining.early(),
    )
    if partial_sums is None:
        return grad_x, weight.new_empty(0)
    programs_per_block = GRADIENT_ROWS // (TILES * tile_rows)
    program_bounds = None if bounds is None else bounds * programs_per_block
    grad_weight = sum_rows(partial_sums, program_bounds, programs_per_block, weight.dtype)
    return grad_x, grad_weight.flatten()
