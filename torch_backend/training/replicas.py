"""Moves slices between the ranks that hold the same shard in each DP replica. It adds nothing."""

from collections.abc import Sequence

import torch
import torch.distributed as dist
from torch import Tensor

from samesum.torch_backend.ranks.group import Group


def exchange(group: Group, sends: Sequence[Tensor], receives: Sequence[Tensor], what: str) -> None:
    """Flat tensors, by replica. All ranks call it together. Between GPUs it takes NCCL, unless the group has gloo."""
    tp, bits = group.replica.size, torch.uint8
    nothing = sends[0].new_empty(0, dtype=bits)
    sent, received = (
        [own[rank // tp].view(bits) if rank % tp == group.rank % tp else nothing for rank in range(group.size)]
        for own in (sends, receives)
    )
    group.channel.meet(what)
    if group.transport != "gloo":
        dist.all_to_all(received, sent, group=group.process_group)
        return
    on_host = [x.cpu() for x in received]
    group.channel.peers.exchange([x.cpu() for x in sent], on_host)
    for target, values in zip(received, on_host, strict=True):
        target.copy_(values)
