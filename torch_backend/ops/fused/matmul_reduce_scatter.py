"""A matmul that overlaps the reduce-scatter after it."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from samesum.core.numerics.formats import ceil_div, dtype_name
from samesum.core.numerics.fp8 import BLOCK
from samesum.core.numerics.orders import as_order, reduce_scatter_sum
from samesum.torch_backend.comm.channel import CHANNELS
from samesum.torch_backend.ops.collectives.reduce_scatter import reduce_scatter
from samesum.torch_backend.ops.collectives.shapes import scattered_like
from samesum.torch_backend.ops.fused.all_gather_matmul import all_gather_matmul
from samesum.torch_backend.ops.fused.operands import Factors, as_rows, from_rows, fuses, local_matmul, taking_factors
from samesum.torch_backend.ops.gradients import Rule
from samesum.torch_backend.ops.library import define, triton_form
from samesum.torch_backend.ops.matmuls.gradients import transposed, weight_gradient
from samesum.torch_backend.ops.matmuls.linear import product_like
from samesum.torch_backend.ops.matmuls.projection import bias_gradient, flat_rows
from samesum.torch_backend.ops.matmuls.scaled_linear import FACTORS

_scatter_kernel = triton_form("collectives.matmul_reduce_scatter", "matmul_reduce_scatter")


@taking_factors
def _matmul_reduce_scatter(x: Tensor, factors: Factors, order: str, name: str, dim: int) -> Tensor:
    channel, outputs, dtype = CHANNELS[name], len(factors.weight), factors.dtype or x.dtype
    if not (fuses(channel, x) and outputs):
        return reduce_scatter(local_matmul(x, factors), order, name, dim)
    rows = as_rows(x, dim)
    own = ceil_div(x.shape[dim], channel.size) * len(rows) // x.shape[dim]
    how = reduce_scatter_sum(as_order(order), channel.size, len(rows) * outputs * dtype.itemsize, channel.rank)
    chunks = channel.fitting(outputs, channel.size * own * dtype.itemsize, multiple=BLOCK)
    outs = [x.new_empty((own, len(factors.weight[chunk])), dtype=dtype) for chunk in chunks]

    def move() -> None:
        for chunk, out in zip(chunks, outs, strict=True):
            _scatter_kernel(rows, *factors.of_outputs(chunk)[:4], out, how, channel.symmetric.workspace)

    what = f"{dtype_name(dtype)}{[*x.shape[:-1], outputs]}"
    channel.call(f"matmul_reduce_scatter to {what} on dimension {dim} in order {order}", move)
    return from_rows(outs[0] if len(outs) == 1 else torch.cat(outs, dim=1), x, dim)


@taking_factors
def scattered_product_like(x: Tensor, factors: Factors, order: str, name: str, dim: int) -> Tensor:
    return scattered_like(product_like(x, *factors), order, name, dim)


@taking_factors
def _kept(x: Tensor, factors: Factors, _: str, name: str, dim: int) -> tuple[Any, ...] | None:
    return (x, factors.weight, factors.bias, name, dim) if factors.scales is None else None


def _backward(
    needed: Sequence[bool], grad: Tensor, x: Tensor, weight: Tensor, bias: Tensor, name: str, dim: int
) -> tuple[Tensor | None, ...]:
    """An all-gather and a matmul."""
    factors = (transposed([weight], 1, x.dtype), None, [0, len(weight)], None, None)
    of_x, whole = all_gather_matmul(grad, *factors, x.shape[dim], name, dim, True)
    of_weight = weight_gradient(flat_rows(whole), flat_rows(x), None, weight.dtype) if needed[1] else None
    return of_x, of_weight, bias_gradient(whole, bias) if needed[2] else None


# linear or scaled_linear, then reduce_scatter
matmul_reduce_scatter = define(
    f"matmul_reduce_scatter(Tensor x, {FACTORS}, str order, str group, int dim) -> Tensor",
    cpu=_matmul_reduce_scatter,
    fake=scattered_product_like,
    backward=Rule(lambda _, *given: _kept(*given), _backward),
    collective=True,
)
