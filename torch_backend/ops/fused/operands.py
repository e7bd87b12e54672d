"""What the fused ops share: their arguments, and the local op that each contains."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from samesum.core.numerics.fp8 import BLOCK
from samesum.torch_backend.comm.channel import Channel
from samesum.torch_backend.ops.collectives.shapes import to_dim
from samesum.torch_backend.ops.matmuls.linear import linear
from samesum.torch_backend.ops.matmuls.quantize import quantize
from samesum.torch_backend.ops.matmuls.scaled_linear import scaled_linear
from samesum.torch_backend.ops.rows.norm import add_norm, norm

NORM_ARGUMENTS = "Tensor x, Tensor? residual, Tensor weight, float eps, str? scheme, Tensor? scale"


class Factors(NamedTuple):
    """A matmul's arguments after x. With `scales`, x is packed FP8 and `dtype` is the result's."""

    weight: Tensor
    bias: Tensor | None
    borders: Sequence[int]
    scales: Tensor | None
    dtype: torch.dtype | None

    def of_outputs(self, part: slice) -> "Factors":
        """`part` starts and stops at whole blocks."""
        bias, scales = None if self.bias is None else self.bias[part], self.scales
        if scales is not None:
            scales = scales[part if len(scales) == len(self.weight) else slice(part.start // BLOCK, part.stop // BLOCK)]
        return self._replace(weight=self.weight[part], bias=bias, scales=scales)


def taking_factors(form: Callable[..., Any]) -> Callable[..., Any]:
    """Fits a function of (x, factors, ...) to a schema, which lists the factors one by one."""
    count = len(Factors._fields)
    return lambda x, *arguments: form(x, Factors(*arguments[:count]), *arguments[count:])


def fuses(channel: Channel, x: Tensor) -> bool:
    channel.check(x, summed=False, has_rows=True)
    return channel.is_symmetric and bool(x.shape[:-1].numel())


def as_rows(x: Tensor, dim: int) -> Tensor:
    """[rows width], with `dim` outermost."""
    return x.detach().movedim(dim, 0).contiguous().view(x.shape[:-1].numel(), x.shape[-1])


def from_rows(rows: Tensor, like: Tensor, dim: int, count: int | None = None) -> Tensor:
    """Undoes `as_rows`, for any length along `dim`. Keeps the first `count` there."""
    inner = like.movedim(dim, 0).shape[1:-1]
    return to_dim(rows.view(len(rows) // inner.numel(), *inner, rows.shape[1])[:count], dim)


def local_matmul(x: Tensor, factors: Factors) -> Tensor:
    return linear(x, *factors[:3]) if factors.scales is None else scaled_linear(x, *factors)


def local_norm(
    x: Tensor, residual: Tensor | None, weight: Tensor, eps: float, scheme: str | None, static: Tensor | None
) -> tuple[Tensor, Tensor]:
    if residual is None:
        normed, sums = norm(x, weight, eps), x.clone(memory_format=torch.contiguous_format)
    else:
        normed, sums = add_norm(x, residual, weight, eps)
    return quantize(normed, scheme, [0, len(weight)], static) if scheme else normed, sums
