# mypy: disable-error-code="no-untyped-def"
"""The gradients of the sigmoid gates. With s the sigmoid, its slope is s * (1 - s)."""

import torch
import triton
import triton.language as tl

from samesum.core.numerics.formats import ceil_div, next_power_of_two
from samesum.torch_backend.kernels import chaining, launcher
from samesum.torch_backend.kernels.activation import TILE
from samesum.torch_backend.kernels.functions import pairwise_sum, sigmoid


@triton.jit
def _gate_heads_backward(grads, heads, gates, grad_heads, grad_gates, width, TILE: tl.constexpr):
    """Compute the gradients of one tile of a token's heads and gates in fp32, and round each once."""
    chaining.follow_and_lead()
    columns = tl.program_id(1) * TILE + tl.arange(0, TILE)
    offsets = tl.program_id(0).to(tl.int64) * width + columns
    inside = columns < width
    grad = tl.load(grads + offsets, inside).to(tl.float32)
    values = tl.load(heads + offsets, inside).to(tl.float32)
    factor = sigmoid(tl.load(gates + offsets, inside))
    tl.store(grad_heads + offsets, grad * factor, inside)
    tl.store(grad_gates + offsets, grad * values * (factor * (1.0 - factor)), inside)


@triton.jit
def _gated_plus_backward(grads, y, logits, grad_y, grad_logits, width, PADDED: tl.constexpr):
    """Store the gradients of one row of y and of its logit. The logit's sums the row's products pairwise."""
    chaining.follow_and_lead()
    row = tl.program_id(0).to(tl.int64)
    columns = tl.arange(0, PADDED)[None, :]
    offsets = row * width + columns
    inside = columns < width
    grad = tl.load(grads + offsets, inside, other=0).to(tl.float32)
    values = tl.load(y + offsets, inside, other=0).to(tl.float32)
    factor = sigmoid(tl.load(logits + row))
    tl.store(grad_y + offsets, grad * factor, inside)
    grad_logit = pairwise_sum(grad * values) * (factor * (1.0 - factor))
    tl.store(grad_logits + row + tl.zeros((1, 1), tl.int32), grad_logit)


def gate_heads_backward(
    grad: torch.Tensor, heads: torch.Tensor, gates: torch.Tensor
) -> tuple[torch.Tensor, torch.Tensor]:
    """Return the gradients of heads [T (H d)] and of gates [T H d], from that of the gated heads."""
    tokens, width = heads.shape
    grad_heads = heads.new_empty(heads.shape)
    grad_gates = gates.new_empty(gates.shape)
    launcher.run(
        _gate_heads_backward,
        (tokens, ceil_div(width, TILE)),
        grad.contiguous(),
        heads.contiguous(),
        gates.contiguous(),
        grad_heads,
        grad_gates,
        width,
        TILE,
        **chaining.early(),
    )
    return grad_heads, grad_gates


def gated_plus_backward(grad: torch.Tensor, y: torch.Tensor, logits: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
    """Return the gradients of y [T D] and of the fp32 logits [T 1], from that of x + y * sigmoid(logits)."""
    rows, width = y.shape
    padded = next_power_of_two(width)
    grad_y = y.new_empty(y.shape)
    grad_logits = logits.new_empty(logits.shape)
    launcher.run(
        _gated_plus_backward,
        (rows,),
        grad.contiguous(),
        y.contiguous(),
        logits.contiguous(),
        grad_y,
        grad_logits,
        width,
        padded,
        num_warps=4 if padded <= 4096 else 16,
        **chaining.early(),
    )
    return grad_y, grad_logits
