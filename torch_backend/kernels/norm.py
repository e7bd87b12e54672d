# mypy: disable-error-code="no-untyped-def"
"""RMSNorm, with or without the residual add before it. The sum is rounded to the dtype, and so is the result, once."""

import torch
import triton
import triton.language as tl

from samesum.torch_backend.kernels import chaining, device, launcher
from samesum.torch_backend.kernels.functions import inverse_rms
from samesum.torch_backend.kernels.quantize import padded_width, store_row
from samesum.torch_backend.packing import packed_like


@triton.jit
def add_and_normalise(values, residual, new_residual, row_offset, weights, width, eps):
    """Add the residual to one row, and return the RMSNorm of the sum. The row is [1 2^k], and zero past `width`.

    The sum is rounded to the dtype and stored in `new_residual`. Its squares are summed pairwise in fp32, and
    (sum * 1/RMS) * weight is rounded once. The row starts at `row_offset` in both residuals, and either may be None.
    """
    columns = tl.arange(0, values.shape[1])[None, :]
    if residual is not None:
        values += tl.load(residual + row_offset + columns, columns < width, other=0)
    if new_residual is not None:
        tl.store(new_residual + row_offset + columns, values, columns < width)
    weight = tl.load(weights + columns, columns < width).to(tl.float32)
    values_fp32 = values.to(tl.float32)
    return (values_fp32 * inverse_rms(values_fp32, width, eps) * weight).to(values.dtype)


@triton.jit
def _norm(
    x,
    residual,
    weights,
    out,
    out_width,
    new_residual,
    width,
    eps,
    static_scale,
    SCHEME: tl.constexpr,
    PADDED_WIDTH: tl.constexpr,
):
    """Store `add_and_normalise` of one row, quantised if there is a `SCHEME`."""
    chaining.follow_and_lead()
    row = tl.program_id(0).to(tl.int64)
    columns = tl.arange(0, PADDED_WIDTH)[None, :]
    values = tl.load(x + row * width + columns, columns < width, other=0)
    normed = add_and_normalise(values, residual, new_residual, row * width, weights, width, eps)
    store_row(out + row * out_width, normed, width, static_scale, SCHEME)


def _launch(
    x: torch.Tensor,
    residual: torch.Tensor | None,
    new_residual: torch.Tensor | None,
    weight: torch.Tensor,
    eps: float,
    scheme: str | None = None,
    static_scale: torch.Tensor | None = None,
) -> torch.Tensor:
    """Launch `_norm` with a block for each row of x, and return the normed rows."""
    device.require_scheme(scheme)
    out = packed_like(x, scheme)
    width = weight.shape[0]
    padded = padded_width(width, scheme)
    launcher.run(
        _norm,
        (x.numel() // width,),
        x.contiguous(),
        residual,
        weight.contiguous(),
        out,
        out.shape[-1],
        new_residual,
        width,
        eps,
        static_scale,
        scheme,
        padded,
        num_warps=min(max(padded // 512, 1), 16),
        **chaining.early(),
    )
    return out


def norm(x: torch.Tensor, weight: torch.Tensor, eps: float) -> torch.Tensor:
    """Return the RMSNorm of x [... D], with a weight [D]."""
    return _launch(x, residual=None, new_residual=None, weight=weight, eps=eps)


def add_norm(
    x: torch.Tensor,
    residual: torch.Tensor,
    weight: torch.Tensor,
    eps: float,
    scheme: str | None = None,
    static_scale: torch.Tensor | None = None,
) -> tuple[torch.Tensor, torch.Tensor]:
    """Return the RMSNorm of x + residual, and that sum. Both are [... D], and the weight is [D].

    With a `scheme`, the norm is quantised into packed rows, by `static_scale` if there is one.
    """
    new_residual = x.new_empty(x.shape)
    normed = _launch(x, residual.contiguous(), new_residual, weight, eps, scheme, static_scale)
    return normed, new_residual
