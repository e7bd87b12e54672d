# mypy: disable-error-code="no-untyped-def"
"""The sigmoid gates of attention's result and of a shared expert. Each computes in fp32, and rounds once."""

import torch
import triton
import triton.language as tl

from samesum.core.numerics.formats import ceil_div
from samesum.torch_backend.kernels import chaining, launcher
from samesum.torch_backend.kernels.activation import TILE
from samesum.torch_backend.kernels.functions import sigmoid


@triton.jit
def _gate_heads(heads, gates, out, width, token_stride, head_stride, HEAD_SIZE: tl.constexpr, TILE: tl.constexpr):
    """Store one tile of a token's heads, times the sigmoids of their gates. The strides are those of the gates."""
    chaining.follow_and_lead()
    token = tl.program_id(0).to(tl.int64)
    columns = tl.program_id(1) * TILE + tl.arange(0, TILE)
    inside = columns < width
    gate = tl.load(gates + token * token_stride + columns // HEAD_SIZE * head_stride + columns % HEAD_SIZE, inside)
    values = tl.load(heads + token * width + columns, inside).to(tl.float32)
    tl.store(out + token * width + columns, values * sigmoid(gate), inside)


@triton.jit
def _gated_plus(x, y, logits, out, width, TILE: tl.constexpr):
    """Store one tile of a row of x + y * sigmoid(logit). The product is rounded to fp32 before it is added."""
    chaining.follow_and_lead()
    row = tl.program_id(0).to(tl.int64)
    columns = tl.program_id(1) * TILE + tl.arange(0, TILE)
    offsets = row * width + columns
    inside = columns < width
    gated = tl.load(y + offsets, inside).to(tl.float32) * sigmoid(tl.load(logits + row))
    tl.store(out + offsets, tl.load(x + offsets, inside).to(tl.float32) + gated, inside)


def gate_heads(heads: torch.Tensor, gates: torch.Tensor) -> torch.Tensor:
    """Multiply heads [T (H d)] by the sigmoids of gates [T H d], which are read where they lie in a wider tensor."""
    tokens, width = heads.shape
    if gates.stride(2) != 1:
        gates = gates.contiguous()
    out = heads.new_empty(heads.shape)
    launcher.run(
        _gate_heads,
        (tokens, ceil_div(width, TILE)),
        heads.contiguous(),
        gates,
        out,
        width,
        gates.stride(0),
        gates.stride(1),
        gates.shape[2],
        TILE,
        **chaining.early(),
    )
    return out


def gated_plus(x: torch.Tensor, y: torch.Tensor, logits: torch.Tensor) -> torch.Tensor:
    """Return x + y * sigmoid(logits), for x and y [T D] and fp32 logits [T 1]."""
    rows, width = x.shape
    out = x.new_empty(x.shape)
    launcher.run(
        _gated_plus,
        (rows, ceil_div(width, TILE)),
        x.contiguous(),
        y.contiguous(),
        logits.contiguous(),
        out,
        width,
        TILE,
        **chaining.early(),
    )
    return out
