"""A rank's rows of the sum over the ranks."""

import torch
from torch import Tensor

from samesum.core.numerics.formats import ceil_div
from samesum.core.numerics.orders import Order, as_order, reduce_scatter_sum
from samesum.torch_backend.arrays import describe
from samesum.torch_backend.comm.channel import CHANNELS, Channel
from samesum.torch_backend.ops.collectives.all_gather import all_gather
from samesum.torch_backend.ops.collectives.shapes import padded_rows, scattered_like, to_dim, to_front
from samesum.torch_backend.ops.gradients import Rule
from samesum.torch_backend.ops.library import define


def _scatter(channel: Channel, x: Tensor, order: Order) -> Tensor:
    channel.check(x, summed=True, has_rows=True)
    if channel.size == 1:
        return x.clone(memory_format=torch.contiguous_format)
    out = x.new_empty((ceil_div(len(x), channel.size), *x.shape[1:]))
    source = padded_rows(x, channel.size).contiguous().view(channel.size, out.numel())
    how = reduce_scatter_sum(order, channel.size, x.nbytes, channel.rank)

    def move() -> None:
        for chunk in channel.chunks(0, out.numel(), channel.size * x.itemsize):
            channel.transport.reduce_scatter(source[:, chunk], out.view(-1)[chunk], how)

    channel.call(f"reduce_scatter of {describe(x)} in order {order}", move)
    return out


def _own_rows(x: Tensor, name: str, dim: int) -> Tensor:
    channel = CHANNELS[name]
    own = padded_rows(x.detach(), channel.size, dim).tensor_split(channel.size, dim)[channel.rank]
    return own.clone(memory_format=torch.contiguous_format)


reduce_scatter = define(
    "reduce_scatter(Tensor x, str order, str group, int dim) -> Tensor",
    cpu=lambda x, order, group, dim: to_dim(_scatter(CHANNELS[group], to_front(x, dim), as_order(order)), dim),
    fake=scattered_like,
    backward=Rule(lambda _, x, __, group, dim: (x.shape[dim], group, dim), lambda _, *given: (all_gather(*given),)),
    collective=True,
)
# The rows that reduce_scatter would give this rank, of a tensor that all ranks hold.
own_rows = define(
    "own_rows(Tensor x, str group, int dim) -> Tensor",
    cpu=_own_rows,
    fake=lambda x, group, dim: scattered_like(x, None, group, dim),
)
