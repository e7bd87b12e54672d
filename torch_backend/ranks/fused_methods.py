"""The fused ops as methods of a group, with their arguments checked."""

import torch
from torch import Tensor

from samesum.core.errors import InputError
from samesum.core.model.shards import equal_borders
from samesum.core.numerics.constants import MLP_UNIT
from samesum.core.numerics.fp8 import scales_per_row
from samesum.core.numerics.orders import Order
from samesum.torch_backend import ops
from samesum.torch_backend.comm.channel import Channel
from samesum.torch_backend.ops.checked.dense import check_norm, checked_borders
from samesum.torch_backend.ops.checked.fp8 import check_static_scale, checked_operands
from samesum.torch_backend.ops.fused.operands import Factors
from samesum.torch_backend.ops.gradients import without_backward
from samesum.torch_backend.packing import unpack


def _check_dim(x: Tensor, dim: int) -> None:
    if not (0 <= dim < x.dim() - 1 or -x.dim() <= dim < -1):
        raise InputError(f"cannot split dimension {dim} of {list(x.shape)}; give one before the last")


def _transposed(b: Tensor) -> Tensor:
    if b.dim() != 2:
        raise InputError(f"b has shape {list(b.shape)}; give [K, N]")
    return b.T


class FusedMethods:
    """The methods of `Group` that join a collective with a matmul or a norm.

    Each has the bits of the ops that it joins. The T tokens are split over the r ranks along `dim`, and padded as in
    `reduce_scatter`. A matmul is fastest if `b` is the transpose of a contiguous weight [N, K]. Arguments whose shapes
    do not fit raise `InputError`.
    """

    size: int
    channel: Channel

    def all_gather_matmul(
        self,
        a: Tensor,
        b: Tensor,
        *,
        bias: Tensor | None = None,
        rows: int | None = None,
        dim: int = 0,
        order: str | Order = "rank",
        output_leaves: int = 1,
    ) -> Tensor:
        """Gather `a` from all ranks, and multiply it by `b`: [T/r, ..., K] and [K, N] -> [T, ..., N].

        Args:
            a: This rank's tokens.
            b: This rank's weight.
            bias: A bias [N] to add to the product.
            rows: Keep only the first so many tokens.
            dim: The dimension of the tokens.
            order: The order in which the backward pass sums the gradient of `a`.
            output_leaves: The number of leaves into which the backward pass cuts N for that sum.
        """
        _check_dim(a, dim)
        weight = _transposed(b)
        factors = Factors(weight, bias, checked_borders(a, weight, bias, 1), scales=None, dtype=None)
        product, _ = ops.all_gather_matmul(
            a,
            *factors,
            rows=rows,
            group=self.channel.name,
            dim=dim,
            keep=False,
            order=str(order),
            output_cuts=list(equal_borders(int(b.shape[1]), output_leaves)),
            output_leaves=output_leaves,
        )
        return product

    def matmul_reduce_scatter(
        self,
        a: Tensor,
        b: Tensor,
        *,
        order: str | Order = "rank",
        bias: Tensor | None = None,
        leaves: int = 1,
        unit: int = MLP_UNIT,
        dim: int = 0,
    ) -> Tensor:
        """Multiply `a` by `b`, and reduce-scatter the product: [T, ..., K/r] and [K/r, N] -> [T/r, ..., N].

        Args:
            a: This rank's columns of all tokens.
            b: This rank's rows of the weight.
            order: The order in which the partial products are added.
            bias: A bias [N]. Give it on one rank only.
            leaves: The number of leaves into which this rank's K/r is cut.
            unit: The leaves are cut at multiples of this many columns.
            dim: The dimension of the tokens.
        """
        _check_dim(a, dim)
        weight = _transposed(b)
        factors = Factors(weight, bias, checked_borders(a, weight, bias, leaves, unit), scales=None, dtype=None)
        return ops.matmul_reduce_scatter(a, *factors, order=str(order), group=self.channel.name, dim=dim)

    def all_reduce_norm(
        self, x: Tensor, residual: Tensor | None, weight: Tensor, *, eps: float = 1e-5, order: str | Order = "rank"
    ) -> tuple[Tensor, Tensor]:
        """Return the RMSNorm of `all_reduce(x) + residual`, and that sum.

        `x`, `residual` and both results are [T, ..., D], and `weight` is [D]. `residual` may be None.
        """
        check_norm(x, residual, weight, tuple(x.shape))
        return ops.all_reduce_norm(
            x, residual, weight, eps, scheme=None, scale=None, order=str(order), group=self.channel.name
        )

    def reduce_scatter_norm(
        self,
        x: Tensor,
        residual: Tensor | None,
        weight: Tensor,
        *,
        eps: float = 1e-5,
        order: str | Order = "rank",
        gather: bool = False,
        dim: int = 0,
    ) -> tuple[Tensor, Tensor]:
        """Return the RMSNorm of `reduce_scatter(x) + residual`, and that sum.

        `x` is [T, ..., D] and `weight` is [D]. `residual`, which may be None, and both results are [T/r, ..., D]. With
        `gather`, the norm is gathered again and has all T rows.
        """
        _check_dim(x, dim)
        shard_shape = list(x.shape)
        shard_shape[dim] = (x.shape[dim] + self.size - 1) // self.size
        check_norm(x, residual, weight, tuple(shard_shape))
        rows = x.shape[dim] if gather else None
        return ops.sharded_norm(
            x,
            residual,
            weight,
            eps,
            scheme=None,
            scale=None,
            order=str(order),
            gather=gather,
            rows=rows,
            group=self.channel.name,
            dim=dim,
        )

    def norm_all_gather(
        self,
        x: Tensor,
        residual: Tensor | None,
        weight: Tensor,
        *,
        eps: float = 1e-5,
        rows: int | None = None,
        dim: int = 0,
    ) -> tuple[Tensor, Tensor]:
        """Return the RMSNorm of `x + residual` gathered from all ranks, and this rank's own sum.

        `x`, `residual` and the sum are [T/r, ..., D], and `weight` is [D]. `residual` may be None. The norm is [T, ...,
        D], or the first `rows` of those.
        """
        _check_dim(x, dim)
        check_norm(x, residual, weight, tuple(x.shape))
        return ops.sharded_norm(
            x,
            residual,
            weight,
            eps,
            scheme=None,
            scale=None,
            order=None,
            gather=True,
            rows=rows,
            group=self.channel.name,
            dim=dim,
        )

    @without_backward
    def all_gather_scaled_matmul(
        self,
        a: Tensor,
        b: Tensor,
        a_scale: Tensor,
        b_scale: Tensor,
        *,
        scheme: str,
        dtype: torch.dtype = torch.bfloat16,
        bias: Tensor | None = None,
        rows: int | None = None,
        dim: int = 0,
    ) -> Tensor:
        """Do `all_gather_matmul` on the FP8 operands of `scaled_matmul`. It has no backward pass.

        Each value is sent in 8 bits, along with the scales.
        """
        _check_dim(a, dim)
        packed, factors = checked_operands(a, b, a_scale, b_scale, scheme, bias, 1, dtype)
        product, _ = ops.all_gather_matmul(packed, *factors, rows=rows, group=self.channel.name, dim=dim, keep=False)
        return product

    @without_backward
    def scaled_matmul_reduce_scatter(
        self,
        a: Tensor,
        b: Tensor,
        a_scale: Tensor,
        b_scale: Tensor,
        *,
        scheme: str,
        dtype: torch.dtype = torch.bfloat16,
        order: str | Order = "rank",
        bias: Tensor | None = None,
        leaves: int = 1,
        unit: int = MLP_UNIT,
        dim: int = 0,
    ) -> Tensor:
        """Do `matmul_reduce_scatter` on the FP8 operands of `scaled_matmul`. It has no backward pass."""
        _check_dim(a, dim)
        packed, factors = checked_operands(a, b, a_scale, b_scale, scheme, bias, leaves, dtype, unit)
        return ops.matmul_reduce_scatter(packed, *factors, order=str(order), group=self.channel.name, dim=dim)

    @without_backward
    def all_reduce_norm_quantize(
        self,
        x: Tensor,
        residual: Tensor | None,
        weight: Tensor,
        *,
        scheme: str,
        scale: Tensor | None = None,
        eps: float = 1e-5,
        order: str | Order = "rank",
    ) -> tuple[Tensor, Tensor, Tensor]:
        """Do `all_reduce_norm`, and `quantize` the norm. It has no backward pass.

        Returns the norm's FP8 values, their scales, and the sum before the norm.
        """
        check_norm(x, residual, weight, tuple(x.shape))
        check_static_scale(x, scheme, scale)
        packed, sums = ops.all_reduce_norm(
            x, residual, weight, eps, scheme=scheme, scale=scale, order=str(order), group=self.channel.name
        )
        return *unpack(packed, x.shape[-1], scales_per_row(scheme, x.shape[-1], 1)), sums
