"""The sum over the ranks, in a given order or in the library's."""

import torch
import torch.distributed as dist
from torch import Tensor

from samesum.core.numerics.orders import Order, all_reduce_spans, as_order
from samesum.torch_backend.arrays import describe
from samesum.torch_backend.comm.channel import CHANNELS, Channel
from samesum.torch_backend.ops.gradients import PASSED_ON, Backward
from samesum.torch_backend.ops.library import define

LEAF_ORDER = "pairwise-narrow"  # continues, over the ranks, the tree in which a rank has added its own leaves


def sum_on(channel: Channel, x: Tensor, order: Order, *, in_place: bool = False) -> Tensor:
    """Sum x over a channel's ranks, in `order`."""
    channel.check(x, summed=True, has_rows=False)
    if channel.size == 1:
        return x if in_place else x.clone(memory_format=torch.contiguous_format)
    source = x.contiguous().view(-1)
    out = source if in_place else torch.empty_like(source)

    def move() -> None:
        for start, stop, span_sum in all_reduce_spans(order, channel.size, x.numel(), x.itemsize):
            for chunk in channel.chunks(start, stop, x.itemsize):
                channel.transport.all_reduce(source[chunk], out[chunk], span_sum)

    channel.call(f"all_reduce of {describe(x)}{channel.transport.locate(out)} in order {order}", move)
    return out.view(x.shape)


def _library_all_reduce(x: Tensor, group: str) -> Tensor:
    channel = CHANNELS[group]
    x = x.detach()
    if channel.is_symmetric:
        if channel.placement.sharing > 1:
            # An early rank's waiting blocks could leave no room for the clusters of a late rank's cuBLAS kernel.
            channel.call("a barrier", channel.symmetric.meet)
        return sum_on(channel, x, Order("rank"))
    channel.meet(f"all_reduce of {describe(x)}")
    if channel.transport_name == "nccl" and channel.size > 1:
        out = x.clone(memory_format=torch.contiguous_format)
        dist.all_reduce(out, group=channel.process_group)
        return out
    return channel.peers.all_reduce(x).to(x.device)


# Sums x over the ranks, in `order`.
all_reduce = define(
    "all_reduce(Tensor x, str order, str group) -> Tensor",
    cpu=lambda x, order, group: sum_on(CHANNELS[group], x.detach(), as_order(order)),
    fake=lambda x, *_: x.new_empty(x.shape),
    backward=PASSED_ON,
    collective=True,
)
# The transport's fastest all-reduce, in whatever order that has.
library_all_reduce = define(
    "library_all_reduce(Tensor x, str group) -> Tensor",
    cpu=_library_all_reduce,
    fake=lambda x, *_: x.new_empty(x.shape),
    backward=PASSED_ON,
    collective=True,
)
# Copies a tensor that all ranks hold, for a step that differs between them. Its gradient is the sum of theirs.
vary = define(
    "vary(Tensor x, str order, str group) -> Tensor",
    cpu=lambda x, *_: x.clone(),
    fake=lambda x, *_: torch.empty_like(x),
    backward=Backward(lambda grad, order, group: {"x": all_reduce(grad, order=order, group=group)}),
)


def finish_leaf_sum(partial: Tensor, group: str) -> Tensor:
    """Add a rank's sum of leaves to those of the other ranks. An empty `group` means that there are none."""
    return all_reduce(partial, order=LEAF_ORDER, group=group) if group else partial


def finish_wide_sum(partial: Tensor, group: str) -> Tensor:
    """Do as `finish_leaf_sum`, for an fp32 sum that belongs to a weight which several leaves share."""
    return all_reduce(partial, order="pairwise", group=group) if group else partial
