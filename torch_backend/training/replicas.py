"""Moves slices between the ranks that hold the same shard in each DP replica. It adds nothing."""

from collections.abc import Sequence

import torch
import torch.distributed as dist
from torch import Tensor

from samesum.torch_backend.ranks.group import Group


def exchange(group: Group, sends: Sequence[Tensor], receives: Sequence[Tensor], what: str) -> None:
    """Send `sends[i]` to replica i, and fill `receives[i]` from it. The tensors are flat.

    All ranks call this together, and `what` names the call in errors. GPUs use NCCL, unless the group has gloo.
    """
    tp = group.replica.size
    nothing = sends[0].new_empty(0, dtype=torch.uint8)
    sent = [nothing] * group.size
    received = [nothing] * group.size
    for replica, rank in enumerate(range(group.rank % tp, group.size, tp)):
        sent[rank] = sends[replica].view(torch.uint8)
        received[rank] = receives[replica].view(torch.uint8)
    group.channel.meet(what)
    if group.transport != "gloo":
        dist.all_to_all(received, sent, group=group.process_group)
        return
    on_host = [tensor.cpu() for tensor in received]
    group.channel.peers.exchange([tensor.cpu() for tensor in sent], on_host)
    for target, values in zip(received, on_host, strict=True):
        target.copy_(values)
