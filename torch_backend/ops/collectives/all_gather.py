"""The ranks' rows, one after the other."""

import torch
from torch import Tensor

from samesum.torch_backend.arrays import INTEGERS, describe
from samesum.torch_backend.comm.channel import CHANNELS, Channel
from samesum.torch_backend.ops.collectives.shapes import gathered_like, resized_rows, to_dim, to_front
from samesum.torch_backend.ops.gradients import Backward, Gradients
from samesum.torch_backend.ops.library import define


def _gather_rows(channel: Channel, x: Tensor, rows: int | None) -> Tensor:
    """Gather along the first dimension. The values travel as integers, so that any dtype can."""
    channel.check(x, summed=False, has_rows=True)
    channel.check_rows(rows, len(x))
    if channel.size == 1:
        return x[:rows].clone(memory_format=torch.contiguous_format)
    out = x.new_empty((channel.size * len(x), *x.shape[1:]))
    bits = INTEGERS[x.itemsize]
    source = x.contiguous().view(-1).view(bits)
    target = out.view(bits).view(channel.size, x.numel())

    def move() -> None:
        for chunk in channel.chunks(0, x.numel(), x.itemsize):
            channel.transport.all_gather(source[chunk], target[:, chunk])

    channel.call(f"all_gather of {describe(x)}", move)
    return out[:rows]


def _all_gather(x: Tensor, rows: int | None, group: str, dim: int) -> Tensor:
    return to_dim(_gather_rows(CHANNELS[group], to_front(x, dim), rows), dim)


def shard_of(whole: Tensor, shard_rows: int, group: str, dim: int) -> Tensor:
    """Return this rank's `shard_rows` rows of a gathered tensor, with zeros for those past its end."""
    channel = CHANNELS[group]
    return resized_rows(whole, channel.size * shard_rows, dim).narrow(dim, channel.rank * shard_rows, shard_rows)


def _backward(grad: Tensor, x_shape: torch.Size, group: str, dim: int) -> Gradients:
    return {"x": shard_of(grad, x_shape[dim], group, dim)}


# Joins the ranks' tensors along `dim`, and keeps the first `rows` there, or all.
all_gather = define(
    "all_gather(Tensor x, SymInt? rows, str group, int dim) -> Tensor",
    cpu=_all_gather,
    fake=gathered_like,
    backward=Backward(_backward),
    collective=True,
)
