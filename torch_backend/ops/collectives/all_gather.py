"""The ranks' rows, one after the other."""

import torch
from torch import Tensor

from samesum.torch_backend.arrays import INTEGERS, describe
from samesum.torch_backend.comm.channel import CHANNELS, Channel
from samesum.torch_backend.ops.collectives.shapes import gathered_like, resized_rows, to_dim, to_front
from samesum.torch_backend.ops.gradients import Rule
from samesum.torch_backend.ops.library import define


def _gather(channel: Channel, x: Tensor, rows: int | None) -> Tensor:
    channel.check(x, summed=False, has_rows=True)
    channel.check_rows(rows, len(x))
    if channel.size == 1:
        return x[:rows].clone(memory_format=torch.contiguous_format)
    out = x.new_empty((channel.size * len(x), *x.shape[1:]))
    bits = INTEGERS[x.itemsize]
    source, target = x.contiguous().view(-1).view(bits), out.view(bits).view(channel.size, x.numel())

    def move() -> None:
        for chunk in channel.chunks(0, x.numel(), x.itemsize):
            channel.transport.all_gather(source[chunk], target[:, chunk])

    channel.call(f"all_gather of {describe(x)}", move)
    return out[:rows]


def own_part(whole: Tensor, rows: int, group: str, dim: int) -> Tensor:
    """This rank's `rows`, with zeros past the end."""
    channel = CHANNELS[group]
    return resized_rows(whole, channel.size * rows, dim).narrow(dim, channel.rank * rows, rows)


all_gather = define(
    "all_gather(Tensor x, SymInt? rows, str group, int dim) -> Tensor",
    cpu=lambda x, rows, group, dim: to_dim(_gather(CHANNELS[group], to_front(x, dim), rows), dim),
    fake=gathered_like,
    backward=Rule(lambda _, x, __, group, dim: (x.shape[dim], group, dim), lambda _, *given: (own_part(*given),)),
    collective=True,
)
