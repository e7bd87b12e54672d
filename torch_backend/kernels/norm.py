# mypy: disable-error-code="no-untyped-def"
"""RMSNorm, with or without the residual add before it. The sum is rounded to the dtype, and so is the result, once."""

import torch
import triton
import triton.language as tl

from samesum.torch_backend.kernels import chaining, device, launcher
from samesum.torch_backend.kernels.functions import inverse_rms
from samesum.torch_backend.kernels.quantize import padded_width, store_part
from samesum.torch_backend.packing import packed_like


@triton.jit
def add_and_normalise(values, residual, sums, first, weights, width, eps):
    """One row [1, 2^k] of the dtype, zero past `width`. It starts at `first` in `residual` and `sums`, if given."""
    columns = tl.arange(0, values.shape[1])[None, :]
    if residual is not None:
        values += tl.load(residual + first + columns, columns < width, other=0)
    if sums is not None:
        tl.store(sums + first + columns, values, columns < width)
    weight = tl.load(weights + columns, columns < width).to(tl.float32)
    wide = values.to(tl.float32)
    return (wide * inverse_rms(wide, width, eps) * weight).to(values.dtype)


@triton.jit
def _norm(
    x, residual, weights, out, out_width, new_residual, width, eps, static, SCHEME: tl.constexpr, PADDED: tl.constexpr
):
    chaining.follow_and_lead()
    row, columns = tl.program_id(0).to(tl.int64), tl.arange(0, PADDED)[None, :]
    values = tl.load(x + row * width + columns, columns < width, other=0)
    normed = add_and_normalise(values, residual, new_residual, row * width, weights, width, eps)
    store_part(out + row * out_width, normed, 0, width, width, 0, static, None, SCHEME)


def _run(
    x: torch.Tensor,
    residual: torch.Tensor | None,
    new_residual: torch.Tensor | None,
    weight: torch.Tensor,
    eps: float,
    scheme: str | None = None,
    static: torch.Tensor | None = None,
) -> torch.Tensor:
    device.require_scheme(scheme)
    out, width = packed_like(x, scheme), len(weight)
    padded = padded_width(width, scheme)
    launcher.run(
        _norm, (x.numel() // width,), x.contiguous(), residual, weight.contiguous(), out, out.shape[-1], new_residual,
        width, eps, static, scheme, padded, num_warps=min(max(padded // 512, 1), 16), **chaining.early(),
    )  # fmt: skip
    return out


def norm(x: torch.Tensor, weight: torch.Tensor, eps: float) -> torch.Tensor:
    return _run(x, None, None, weight, eps)


def add_norm(
    x: torch.Tensor,
    residual: torch.Tensor,
    weight: torch.Tensor,
    eps: float,
    scheme: str | None = None,
    static: torch.Tensor | None = None,
) -> tuple[torch.Tensor, torch.Tensor]:
    """With a `scheme`, the norm is quantised."""
    new_residual = x.new_empty(x.shape)
    return _run(x, residual.contiguous(), new_residual, weight, eps, scheme, static), new_residual
