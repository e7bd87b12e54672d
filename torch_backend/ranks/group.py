"""A rank's handle on its peers, with collectives whose order of summation is fixed."""

import itertools
from collections.abc import Sequence
from contextlib import AbstractContextManager
from typing import Any

import torch
import torch.distributed as dist

from samesum.core.errors import InputError, require_positive_number
from samesum.core.numerics.formats import dtype_name
from samesum.core.numerics.orders import Order, as_order
from samesum.core.settings.protocols import Tuning
from samesum.core.settings.settings import DEFAULT_TIMEOUT
from samesum.torch_backend import ops
from samesum.torch_backend.comm.channel import Channel, Placement
from samesum.torch_backend.ops.collectives.all_reduce import sum_on
from samesum.torch_backend.ranks.fused_methods import FusedMethods
from samesum.torch_backend.ranks.joining import join

WORKSPACE_BYTES = 64 << 20
WORKSPACE_UNIT = 1 << 10  # gives each of 8 ranks whole, aligned vectors
MOST_DELAY_US = 1000  # the longest that a warp can sleep


class Group(FusedMethods):
    """One rank's handle on a group of ranks, with collectives that add in a fixed order.

    `launch` and `Ranks.run` pass one to your function, and `from_process_group` makes one for ranks that you started.
    All ranks must make the same calls, in the same sequence. A call raises `RankError` if the ranks disagree, or if a
    peer dies or stalls.

    Attributes:
        rank: This rank's number in the group, from 0.
        size: The number of ranks.
        device: The device that this rank's tensors must be on.
        transport: What moves the data: `symmetric`, `gloo` or `nccl`.
        process_group: The same ranks, for torch.distributed.
        replica: The group of this rank's DP replica. By default it is this group.
        channel: The connection that samesum's own ops use.
    """

    def __init__(
        self,
        process_group: Any,
        store: dist.Store,
        placement: Placement,
        transport: str,
        workspace_bytes: int = WORKSPACE_BYTES,
    ) -> None:
        self.channel = Channel(process_group, store, placement, transport, workspace_bytes)
        self.rank = self.channel.rank
        self.size = self.channel.size
        self.device = placement.device
        self.process_group = process_group
        self.transport = transport
        self.replica: Group = self
        self._fork_numbers = itertools.count()

    def __deepcopy__(self, _: object) -> "Group":
        """Return this very group, so that a module which holds one can be copied."""
        return self

    @classmethod
    def from_process_group(
        cls,
        process_group: Any = None,
        *,
        device: str | torch.device | None = None,
        transport: str | None = None,
        timeout: float = DEFAULT_TIMEOUT,
    ) -> "Group":
        """Make a group from ranks that your program has started.

        All members call this together, and no other rank needs to.

        Args:
            process_group: A group of torch.distributed, a one-dimensional `DeviceMesh`, or None for all ranks.
            device: This rank's device. It defaults to the mesh's, or to the current GPU if the group has NCCL.
            transport: `symmetric`, `gloo` or `nccl`. It defaults to the fastest that applies.
            timeout: The seconds that a collective waits for a peer.
        """
        group = cls(*join(process_group, device, transport, timeout))
        group.channel.set_timeout(timeout)
        return group

    def all_reduce(self, x: torch.Tensor, *, order: str | Order = "rank") -> torch.Tensor:
        """Return the sum of `x` over the ranks, as a new tensor with the same bits on each.

        Args:
            x: This rank's term, with the same shape and dtype on every rank.
            order: The order in which the terms are added, as an `Order` or its name.

        Raises:
            InputError: `x` is on another device than the group or has a dtype that cannot be summed, or the order is
                unknown.
        """
        return ops.all_reduce(x, order=str(order), group=self.channel.name)

    def reduce_scatter(self, x: torch.Tensor, *, order: str | Order = "rank") -> torch.Tensor:
        """Sum `x` over the ranks in `order`, and return this rank's rows of the sum.

        The shapes are [T, ...] -> [ceil(T / size), ...]. Rows past T are zero.
        """
        return ops.reduce_scatter(x, order=str(order), group=self.channel.name, dim=0)

    def all_gather(self, x: torch.Tensor, *, rows: int | None = None) -> torch.Tensor:
        """Concatenate all ranks' `x` in rank order: [n, ...] -> [size * n, ...].

        With `rows`, return only the first so many rows, which drops the padding of a `reduce_scatter`. Raises
        `InputError` if the ranks hold fewer.
        """
        return ops.all_gather(x, rows=rows, group=self.channel.name, dim=0)

    def vary(self, x: torch.Tensor, *, order: str | Order = "rank") -> torch.Tensor:
        """Mark the point where `x`, which is the same on all ranks, enters work that differs between them.

        The values do not change. In the backward pass, the ranks' gradients are summed by an `all_reduce` in `order`.
        """
        return ops.vary(x, order=str(order), group=self.channel.name)

    def all_reduce_(self, x: torch.Tensor, *, order: str | Order = "rank") -> torch.Tensor:
        """Replace `x` with its sum over the ranks, with the bits of `all_reduce`, and return it.

        A contiguous tensor from `empty` is reduced with no copy.
        """
        tracked = x.requires_grad and torch.is_grad_enabled()
        base = x if x._base is None else x._base
        if tracked and not base.is_leaf:
            return x.copy_(self.all_reduce(x, order=order))
        values = x.detach()
        if values.is_contiguous():
            torch.autograd.graph.increment_version(x)  # a backward pass must not read the sum for the old values
            sum_on(self.channel, values, as_order(order), in_place=True)
        else:
            values.copy_(self.all_reduce(values, order=order))
        return x if tracked else values

    def empty(self, shape: Sequence[int], *, dtype: torch.dtype) -> torch.Tensor:
        """Allocate a tensor that the peers can reach, for `all_reduce_`.

        All ranks must ask for the same shape and dtype. The memory is held until the ranks end.
        """
        self.channel.peers.agree(f"empty of {dtype_name(dtype)}{list(shape)}")
        return self.channel.transport.empty(shape, dtype)

    def fork(self, *, workspace_bytes: int = WORKSPACE_BYTES) -> "Group":
        """Return a group of the same ranks with its own workspace, whose calls can overlap ours on another stream.

        From now on this group and its forks each take half of the SMs, so that any two of them can run at once.

        Args:
            workspace_bytes: The size of the new workspace. A larger message goes in chunks, with the same bits.

        Raises:
            InputError: `workspace_bytes` is not a positive multiple of 1024.
        """
        if workspace_bytes < 1 or workspace_bytes % WORKSPACE_UNIT:
            raise InputError(f"the workspace is {workspace_bytes} bytes; use a multiple of {WORKSPACE_UNIT}")
        channel = self.channel
        channel.peers.agree(f"a fork with {workspace_bytes} bytes")
        store = dist.PrefixStore(f"fork-{next(self._fork_numbers)}", channel.store)
        fork = Group(self.process_group, store, channel.placement, self.transport, workspace_bytes)
        channel.add_fork(fork.channel)
        return fork

    def tuned(
        self,
        *,
        comm_sms: int | None = None,
        one_round_bytes: int | None = None,
        two_round_bytes: int | None = None,
        overlaps: bool = False,
    ) -> AbstractContextManager[None]:
        """Return a context in which the collectives on symmetric memory are tuned otherwise. No bit changes.

        All ranks must give the same arguments. One that is None keeps its current value.

        Args:
            comm_sms: The SMs that async TP's senders take.
            one_round_bytes: The largest all-reduce that takes the one-round protocol.
            two_round_bytes: The largest all-reduce that takes the two-round protocol.
            overlaps: Whether work runs on two streams. Each collective then takes only `comm_sms`, and our other
                kernels take the rest.
        """
        tuning = Tuning(comm_sms=comm_sms, one_round_bytes=one_round_bytes, two_round_bytes=two_round_bytes)
        self.channel.peers.agree(f"{tuning}, overlaps={overlaps}")
        return self.channel.tuned(tuning, overlaps=overlaps)

    def imitating(self, *, gb_per_s: float | None = None, delay_us: float = 0) -> AbstractContextManager[None]:
        """Return a context in which this rank's kernels on symmetric memory imitate a slow or uneven link.

        Args:
            gb_per_s: The speed at which they send, in gigabytes a second. None sets no limit.
            delay_us: The longest random pause, in microseconds, before and after each wait for a peer.

        Raises:
            InputError: `gb_per_s` is not positive, or `delay_us` is not from 0 to 1000.
        """
        if gb_per_s is not None:
            require_positive_number("gb_per_s", gb_per_s)
        if not 0 <= delay_us <= MOST_DELAY_US:
            raise InputError(f"delay_us is {delay_us}; use 0 to {MOST_DELAY_US}")
        return self.channel.imitating(gb_per_s, delay_us)

    def agreed(self, description: str) -> AbstractContextManager[None]:
        """Return a context in which the ranks compare `description` once, in place of comparing each call.

        The host can then run ahead of the GPU. The description must determine the calls inside and their shapes.
        """
        return self.channel.agreed(description)

    def synchronize(self) -> None:
        """Wait for this rank's GPU. Raises `RankError` if a kernel gave up waiting for a peer."""
        self.channel.synchronize()
