"""Defines `reduce_scatter`, which gives each rank its rows of the sum over the ranks, and `own_rows`."""

import torch
from torch import Tensor

from samesum.core.numerics.formats import ceil_div
from samesum.core.numerics.orders import Order, as_order, reduce_scatter_sum
from samesum.torch_backend.arrays import describe
from samesum.torch_backend.comm.channel import CHANNELS, Channel
from samesum.torch_backend.ops.collectives.all_gather import all_gather
from samesum.torch_backend.ops.collectives.shapes import padded_rows, scattered_like, to_dim, to_front
from samesum.torch_backend.ops.gradients import Backward, Gradients
from samesum.torch_backend.ops.library import define


def _scatter_rows(channel: Channel, x: Tensor, order: Order) -> Tensor:
    """Reduce-scatter along the first dimension."""
    channel.check(x, summed=True, has_rows=True)
    if channel.size == 1:
        return x.clone(memory_format=torch.contiguous_format)
    out = x.new_empty((ceil_div(len(x), channel.size), *x.shape[1:]))
    source = padded_rows(x, channel.size).contiguous().view(channel.size, out.numel())
    rank_sum = reduce_scatter_sum(order, channel.size, x.nbytes, channel.rank)

    def move() -> None:
        for chunk in channel.chunks(0, out.numel(), channel.size * x.itemsize):
            channel.transport.reduce_scatter(source[:, chunk], out.view(-1)[chunk], rank_sum)

    channel.call(f"reduce_scatter of {describe(x)} in order {order}", move)
    return out


def _reduce_scatter(x: Tensor, order: str, group: str, dim: int) -> Tensor:
    return to_dim(_scatter_rows(CHANNELS[group], to_front(x, dim), as_order(order)), dim)


def _backward(grad: Tensor, x_shape: torch.Size, group: str, dim: int) -> Gradients:
    return {"x": all_gather(grad, rows=x_shape[dim], group=group, dim=dim)}


def _own_rows(x: Tensor, group: str, dim: int) -> Tensor:
    channel = CHANNELS[group]
    shard = padded_rows(x.detach(), channel.size, dim).tensor_split(channel.size, dim)[channel.rank]
    return shard.clone(memory_format=torch.contiguous_format)


# Sums x over the ranks in `order`, and gives each rank ceil(T / r) of the T rows along `dim`, padded with zeros.
reduce_scatter = define(
    "reduce_scatter(Tensor x, str order, str group, int dim) -> Tensor",
    cpu=_reduce_scatter,
    fake=scattered_like,
    backward=Backward(_backward),
    collective=True,
)
# Takes, from a tensor that all ranks hold, the rows that `reduce_scatter` would give this rank.
own_rows = define(
    "own_rows(Tensor x, str group, int dim) -> Tensor",
    cpu=_own_rows,
    fake=lambda x, group, dim: scattered_like(x, None, group, dim),
    backward=Backward(_backward),
)
