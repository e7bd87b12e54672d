# mypy: disable-error-code="no-untyped-def"
"""The gradient of RoPE, which turns the other way, and then of the heads' norms. Each rounds once."""

import torch
import triton
import triton.language as tl

from samesum.core.numerics.constants import GRADIENT_ROWS
from samesum.core.numerics.formats import ceil_div, next_power_of_two
from samesum.torch_backend.kernels import chaining, launcher
from samesum.torch_backend.kernels.backward.norm import unnormed
from samesum.torch_backend.kernels.backward.sums import pairwise_rows, sum_rows

ROWS = 16


@triton.jit(do_not_specialize=["tokens", "heads", "count"])
def _rope_backward(
    grads, qkv, q_norm, k_norm, eps, positions, cosines, sines, out, sums, tokens, heads, count,
    SIZE: tl.constexpr, PADDED: tl.constexpr, ROWS: tl.constexpr,
):  # fmt: skip
    """A program takes one of `count` heads, of some tokens."""
    chaining.follow_and_lead()
    tile, head, turning = (tl.program_id(0) // count).to(tl.int64), tl.program_id(0) % count, (count + heads) // 2
    rows, columns = tile * ROWS + tl.arange(0, ROWS)[:, None], tl.arange(0, PADDED)[None, :]
    starts, inside = (rows * count + head) * SIZE, (rows < tokens) & (columns < SIZE)
    grad = tl.load(grads + starts + columns, inside, other=0)
    if head < turning:
        other = tl.load(grads + starts + (columns + SIZE // 2) % SIZE, inside, other=0).to(tl.float32)
        if qkv is not None:  # early, so that the loads wait together
            x = tl.load(qkv + starts + columns, inside, other=0).to(tl.float32)
        angles = tl.load(positions + rows, rows < tokens, other=0) * (SIZE // 2) + columns % (SIZE // 2)
        straight, across = grad.to(tl.float32) * tl.load(cosines + angles), other * tl.load(sines + angles)
        grad = tl.where(columns < SIZE // 2, straight + across, straight - across).to(grad.dtype)
        if qkv is not None:
            weight = tl.load(tl.where(head < heads, q_norm, k_norm) + columns, columns < SIZE, other=0).to(tl.float32)
            own, terms = unnormed(tl.where(inside, grad.to(tl.float32), 0.0), x, weight, SIZE, eps)
            total = pairwise_rows(tl.where(inside, terms, 0.0))
            tl.store(sums + (tile * turning + head) * SIZE + columns, total, columns < SIZE)
            grad = own.to(grad.dtype)
    tl.store(out + starts + columns, grad, inside)


def rope_backward(
    grad: torch.Tensor, qkv: torch.Tensor | None, q_norm: torch.Tensor | None, k_norm: torch.Tensor | None, eps: float,
    positions: torch.Tensor, cos: torch.Tensor, sin: torch.Tensor, heads: int,
) -> tuple[torch.Tensor, torch.Tensor]:  # fmt: skip
    (tokens, count, size), out = grad.shape, grad.new_empty(grad.shape)
    tiles, normed = ceil_div(tokens, ROWS), 0 if qkv is None else (count + heads) // 2
    sums = grad.new_empty((tiles, normed * size), dtype=torch.float32)
    launcher.run(
        _rope_backward, (tiles * count,), grad.contiguous(), None if qkv is None else qkv.contiguous(), q_norm, k_norm,
        eps, positions, cos, sin, out, sums, tokens, heads, count, size, next_power_of_two(size), ROWS,
        **chaining.early(),
    )  # fmt: skip
    return out.flatten(1), sum_rows(sums, None, GRADIENT_ROWS // ROWS, torch.float32).view(normed, size)
