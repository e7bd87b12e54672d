"""The fused ops as methods of a group, with their arguments checked."""

from torch import Tensor

from samesum.core.errors import InputError
from samesum.core.numerics.orders import Order
from samesum.torch_backend.comm import fused_ops
from samesum.torch_backend.functional import check_norm, checked_borders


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
    _name: str

    def all_gather_matmul(
        self, a: Tensor, b: Tensor, *, bias: Tensor | None = None, rows: int | None = None, dim: int = 0
    ) -> Tensor:
        """[T/r, ..., K] and [K, N] -> [T, ..., N], or the first `rows` of those."""
        _check_dim(a, dim)
        borders = checked_borders(a, weight := _transposed(b), bias, 1)
        return fused_ops.all_gather_matmul(a, weight, bias, borders, rows, self._name, dim, False)[0]

    def matmul_reduce_scatter(
        self,
        a: Tensor,
        b: Tensor,
        *,
        order: str | Order = "rank",
        bias: Tensor | None = None,
        leaves: int = 1,
        dim: int = 0,
    ) -> Tensor:
        """[T, ..., K/r] and [K/r, N] -> [T/r, ..., N]. Give the bias on one rank only."""
        _check_dim(a, dim)
        borders = checked_borders(a, weight := _transposed(b), bias, leaves)
        return fused_ops.matmul_reduce_scatter(a, weight, bias, borders, str(order), self._name, dim)

    def all_reduce_norm(
        self, x: Tensor, residual: Tensor | None, weight: Tensor, *, eps: float = 1e-5, order: str | Order = "rank"
    ) -> tuple[Tensor, Tensor]:
        """The RMSNorm of `all_reduce(x) + residual`, and that sum."""
        check_norm(x, residual, weight, tuple(x.shape))
        return fused_ops.all_reduce_norm(x, residual, weight, eps, str(order), self._name)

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
        return fused_ops.sharded_norm(x, residual, weight, eps, str(order), gather, rows, self._name, dim)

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
        return fused_ops.sharded_norm(x, residual, weight, eps, None, True, rows, self._name, dim)
