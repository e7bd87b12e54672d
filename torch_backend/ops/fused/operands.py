"""What the fused ops share: their arguments, and the local op that each contains."""

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from samesum.core.numerics.fp8 import BLOCK
from samesum.torch_backend.comm.channel import Channel
from samesum.torch_backend.lora import LoraTerm
from samesum.torch_backend.ops.collectives.shapes import resized_rows, to_dim
from samesum.torch_backend.ops.matmuls.linear import linear
from samesum.torch_backend.ops.matmuls.products import rounded_like
from samesum.torch_backend.ops.matmuls.quantize import quantize
from samesum.torch_backend.ops.matmuls.scaled_linear import scaled_linear
from samesum.torch_backend.ops.rows.norm import add_norm, norm

# A norm with an optional residual, whose result is quantised if there is a `scheme`. `scale` is `quantize`'s.
NORM_ARGUMENTS = "Tensor x, Tensor? residual, Tensor weight, float eps, str? scheme, Tensor? scale"
NORM_RESULTS = "(Tensor normed, Tensor total)"


class Factors(NamedTuple):
    """A matmul's arguments after x. With `scales`, x is packed FP8 and `dtype` is the result's."""

    weight: Tensor
    bias: Tensor | None
    borders: Sequence[int]
    scales: Tensor | None
    dtype: torch.dtype | None

    def rounded_like(self, x: Tensor) -> "Factors":
        """Round a wider weight and bias to the dtype of x, as `linear` does."""
        if self.scales is not None or self.weight.dtype == x.dtype:
            return self
        return self._replace(weight=rounded_like(x, self.weight), bias=rounded_like(x, self.bias))

    def for_outputs(self, outputs: slice) -> "Factors":
        """Return the factors of some outputs, which start and stop at whole blocks."""
        scales = self.scales
        if scales is not None:
            is_by_row = len(scales) == len(self.weight)
            scales = scales[outputs if is_by_row else slice(outputs.start // BLOCK, outputs.stop // BLOCK)]
        bias = None if self.bias is None else self.bias[outputs]
        return self._replace(weight=self.weight[outputs], bias=bias, scales=scales)

    def multiply(self, x: Tensor, lora: LoraTerm | None = None) -> Tensor:
        """Run the matmul alone."""
        if self.scales is None:
            return linear(x, self.weight, self.bias, self.borders, *lora or ())
        return scaled_linear(x, *self, *lora or ())


def fuses(channel: Channel, x: Tensor) -> bool:
    """Check x, and say whether the fused kernels run: they need symmetric memory, and at least one row."""
    channel.check(x, summed=False, has_rows=True)
    return channel.is_symmetric and bool(x.shape[:-1].numel())


def as_rows(x: Tensor, dim: int) -> Tensor:
    """Flatten x to contiguous [rows width], with `dim` outermost."""
    return x.detach().movedim(dim, 0).contiguous().view(x.shape[:-1].numel(), x.shape[-1])


def term_as_rows(term: LoraTerm, dim: int, count: int) -> LoraTerm:
    """Pad an adapter's rows to `count` along `dim`, and order them as `as_rows` does."""
    h = as_rows(resized_rows(term.h, count, dim), dim)
    if term.slots is None:
        return term._replace(h=h)
    slots = term.slots.reshape(*term.h.shape[:-1], 1)
    return term._replace(h=h, slots=as_rows(resized_rows(slots, count, dim), dim)[:, 0])


def term_of_shard_rows(term: LoraTerm, ranks: int, rows: slice) -> LoraTerm:
    """Return an adapter's term for these rows of each rank's shard."""

    def select(tensor: Tensor) -> Tensor:
        return tensor.unflatten(0, (ranks, -1))[:, rows].flatten(0, 1)

    return term._replace(h=select(term.h), slots=None if term.slots is None else select(term.slots))


def term_for_outputs(term: LoraTerm, outputs: slice) -> LoraTerm:
    """Return an adapter's term for some outputs. A projection that has none of them becomes empty."""
    b = term.b[:, outputs]
    return term._replace(b=b, cuts=[min(max(cut - outputs.start, 0), b.shape[1]) for cut in term.cuts])


def from_rows(rows: Tensor, like: Tensor, dim: int, count: int | None = None) -> Tensor:
    """Undo `as_rows(like, dim)`, for any length along `dim`, and keep the first `count` there."""
    inner = like.movedim(dim, 0).shape[1:-1]
    return to_dim(rows.view(len(rows) // inner.numel(), *inner, rows.shape[1])[:count], dim)


def local_norm(
    x: Tensor, residual: Tensor | None, weight: Tensor, eps: float, scheme: str | None, scale: Tensor | None
) -> tuple[Tensor, Tensor]:
    """Run the norm of `NORM_ARGUMENTS` alone, and return `NORM_RESULTS`."""
    if residual is None:
        normed = norm(x, weight, eps)
        total = x.clone(memory_format=torch.contiguous_format)
    else:
        normed, total = add_norm(x, residual, weight, eps)
    if scheme:
        normed = quantize(normed, scheme=scheme, borders=[0, len(weight)], scale=scale)
    return normed, total
