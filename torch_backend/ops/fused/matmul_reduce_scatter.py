"""A matmul that overlaps the reduce-scatter after it."""

import torch
from torch import Tensor

from samesum.core.numerics.formats import ceil_div, dtype_name
from samesum.core.numerics.fp8 import BLOCK
from samesum.core.numerics.orders import as_order, reduce_scatter_sum
from samesum.torch_backend.comm.channel import CHANNELS
from samesum.torch_backend.ops.collectives.reduce_scatter import reduce_scatter
from samesum.torch_backend.ops.collectives.shapes import scattered_like
from samesum.torch_backend.ops.fused.operands import Factors, as_rows, from_rows, fuses, local_matmul, taking_factors
from samesum.torch_backend.ops.library import define, triton_form
from samesum.torch_backend.ops.matmuls.linear import product_like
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


# linear or scaled_linear, then reduce_scatter
matmul_reduce_scatter = define(
    f"matmul_reduce_scatter(Tensor x, {FACTORS}, str order, str group, int dim) -> Tensor",
    cpu=_matmul_reduce_scatter,
    fake=scattered_product_like,
    collective=True,
)
