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
    """Each has the bits of the ops that it joins. Tokens are split along `dim`, and padded as in `reduce_scatter`.

    A matmul is fastest if `b` is the transpose of a contiguous weight [N, K].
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
        """[T/r, ..., K] and [K, N] -> [T, ..., N], or the first `rows` of those. The last two are the gradient's."""
        _check_dim(a, dim)
        factors = (weight := _transposed(b), bias, checked_borders(a, weight, bias, 1), None, None)
        backward = (str(order), list(equal_borders(int(b.shape[1]), output_leaves)))
        return ops.all_gather_matmul(a, *factors, rows, self.channel.name, dim, False, *backward)[0]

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
        """[T, ..., K/r] and [K/r, N] -> [T/r, ..., N]. Give the bias on one rank only."""
        _check_dim(a, dim)
        borders = checked_borders(a, weight := _transposed(b), bias, leaves, unit)
        return ops.matmul_reduce_scatter(a, weight, bias, borders, None, None, str(order), self.channel.name, dim)

    def all_reduce_norm(
        self, x: Tensor, residual: Tensor | None, weight: Tensor, *, eps: float = 1e-5, order: str | Order = "rank"
    ) -> tuple[Tensor, Tensor]:
        """The RMSNorm of `all_reduce(x) + residual`, and that sum."""
        check_norm(x, residual, weight, tuple(x.shape))
        return ops.all_reduce_norm(x, residual, weight, eps, None, None, str(order), self.channel.name)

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
        """The RMSNorm of `reduce_scatter(x) + residual`, and that sum. With `gather`, all T rows of the norm."""
        _check_dim(x, dim)
        own = [(size + self.size - 1) // self.size if i == dim % x.dim() else size for i, size in enumerate(x.shape)]
        check_norm(x, residual, weight, tuple(own))
        rows = x.shape[dim] if gather else None
        return ops.sharded_norm(x, residual, weight, eps, None, None, str(order), gather, rows, self.channel.name, dim)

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
        """`all_gather` of the RMSNorm of `x + residual`, and this rank's sum."""
        _check_dim(x, dim)
        check_norm(x, residual, weight, tuple(x.shape))
        return ops.sharded_norm(x, residual, weight, eps, None, None, None, True, rows, self.channel.name, dim)

    @without_backward
    def all_gather_scaled_matmul(
        self, a: Tensor, b: Tensor, a_scale: Tensor, b_scale: Tensor, *,
        scheme: str, dtype: torch.dtype = torch.bfloat16, bias: Tensor | None = None,
        rows: int | None = None, dim: int = 0,
    ) -> Tensor:  # fmt: skip
        """`all_gather_matmul` with the operands of `scaled_matmul`. 8 bits a value cross the wire, with the scales."""
        _check_dim(a, dim)
        operands = checked_operands(a, b, a_scale, b_scale, scheme, bias, 1, dtype)
        return ops.all_gather_matmul(*operands, rows, self.channel.name, dim, False)[0]

    @without_backward
    def scaled_matmul_reduce_scatter(
        self, a: Tensor, b: Tensor, a_scale: Tensor, b_scale: Tensor, *,
        scheme: str, dtype: torch.dtype = torch.bfloat16, order: str | Order = "rank",
        bias: Tensor | None = None, leaves: int = 1, unit: int = MLP_UNIT, dim: int = 0,
    ) -> Tensor:  # fmt: skip
        """`matmul_reduce_scatter` with the operands of `scaled_matmul`."""
        _check_dim(a, dim)
        operands = checked_operands(a, b, a_scale, b_scale, scheme, bias, leaves, dtype, unit)
        return ops.matmul_reduce_scatter(*operands, str(order), self.channel.name, dim)

    @without_backward
    def all_reduce_norm_quantize(
        self, x: Tensor, residual: Tensor | None, weight: Tensor, *,
        scheme: str, scale: Tensor | None = None, eps: float = 1e-5, order: str | Order = "rank",
    ) -> tuple[Tensor, Tensor, Tensor]:  # fmt: skip
        """`all_reduce_norm`, then `quantize` of the norm -> its values and scales, and the sum."""
        check_norm(x, residual, weight, tuple(x.shape))
        check_static_scale(x, scheme, scale)
        packed, sums = ops.all_reduce_norm(x, residual, weight, eps, scheme, scale, str(order), self.channel.name)
        return *unpack(packed, x.shape[-1], scales_per_row(scheme, x.shape[-1], 1)), sums
