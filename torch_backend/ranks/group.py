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
    """From `launch` or `from_process_group`. All ranks make the same calls, in the same sequence.

    `rank`, `size`, `device` and `transport` describe it. `process_group` has the same ranks for torch.distributed.
    `replica` is the group of this rank's DP replica: by default, this one. `channel` is for samesum's own ops.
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
        self.rank, self.size, self.device = self.channel.rank, self.channel.size, placement.device
        self.process_group, self.transport, self.replica = process_group, transport, self
        self._fork_numbers = itertools.count()

    def __deepcopy__(self, _: object) -> "Group":
        """So that a module which holds one can be copied."""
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
        """For a program that has started its own ranks. All members call it together, and no other rank needs to.

        `process_group` is one of torch.distributed, a one-dimensional `DeviceMesh`, or None for all ranks. `device`
        defaults to the mesh's, or to the current GPU if the group has NCCL. The rest is as for `Ranks`.
        """
        group = cls(*join(process_group, device, transport, timeout))
        group.channel.set_timeout(timeout)
        return group

    def all_reduce(self, x: torch.Tensor, *, order: str | Order = "rank") -> torch.Tensor:
        """The sum of `x` over the ranks, as a new tensor with the same bits on each."""
        return ops.all_reduce(x, str(order), self.channel.name)

    def reduce_scatter(self, x: torch.Tensor, *, order: str | Order = "rank") -> torch.Tensor:
        """[T, ...] -> [ceil(T / size), ...]: this rank's rows of the sum. Rows past T are zero."""
        return ops.reduce_scatter(x, str(order), self.channel.name, 0)

    def all_gather(self, x: torch.Tensor, *, rows: int | None = None) -> torch.Tensor:
        """[n, ...] -> [size * n, ...] in rank order, or the first `rows` of those."""
        return ops.all_gather(x, rows, self.channel.name, 0)

    def vary(self, x: torch.Tensor, *, order: str | Order = "rank") -> torch.Tensor:
        """Hands what all ranks hold to steps that differ between them. Its gradient is an `all_reduce` in `order`."""
        return ops.vary(x, str(order), self.channel.name)

    def all_reduce_(self, x: torch.Tensor, *, order: str | Order = "rank") -> torch.Tensor:
        """`all_reduce` in place. A contiguous tensor from `empty` is reduced with no copy."""
        tracked = x.requires_grad and torch.is_grad_enabled()
        if tracked and not (x if x._base is None else x._base).is_leaf:
            return x.copy_(self.all_reduce(x, order=order))
        if (values := x.detach()).is_contiguous():
            torch.autograd.graph.increment_version(x)  # a backward pass must not read the sum for the old values
            sum_on(self.channel, values, as_order(order), in_place=True)
        else:
            values.copy_(self.all_reduce(values, order=order))
        return x if tracked else values

    def empty(self, shape: Sequence[int], *, dtype: torch.dtype) -> torch.Tensor:
        """A tensor that the peers can reach, for `all_reduce_`. Its memory is held until the ranks end."""
        self.channel.peers.agree(f"empty of {dtype_name(dtype)}{list(shape)}")
        return self.channel.transport.empty(shape, dtype)

    def fork(self, *, workspace_bytes: int = WORKSPACE_BYTES) -> "Group":
        """The same ranks with a workspace of their own, so that its calls can overlap ours on another stream.

        A message above `workspace_bytes` goes in chunks, with the same bits. From now on this group and its forks each
        take half of the SMs, so that any two of them can run at once.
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
        """A context with other protocol limits, or other SMs for async TP's senders. It changes no bit.

        With `overlaps`, for work on two streams, each collective takes only `comm_sms`, and our other kernels the rest.
        """
        tuning = Tuning(comm_sms=comm_sms, one_round_bytes=one_round_bytes, two_round_bytes=two_round_bytes)
        self.channel.peers.agree(f"{tuning}, overlaps={overlaps}")
        return self.channel.tuned(tuning, overlaps=overlaps)

    def imitating(self, *, gb_per_s: float | None = None, delay_us: float = 0) -> AbstractContextManager[None]:
        """A context in which this rank's kernels on symmetric memory send over a slow link, or pause at random.

        `gb_per_s` is in gigabytes. A pause lasts up to `delay_us`, before and after each wait for a peer.
        """
        if gb_per_s is not None:
            require_positive_number("gb_per_s", gb_per_s)
        if not 0 <= delay_us <= MOST_DELAY_US:
            raise InputError(f"delay_us is {delay_us}; use 0 to {MOST_DELAY_US}")
        return self.channel.imitating(gb_per_s, delay_us)

    def agreed(self, description: str) -> AbstractContextManager[None]:
        """Compares `description` between the ranks once, in place of comparing each call inside.

        The host then runs ahead of the GPU. The description must determine the calls and their shapes.
        """
        return self.channel.agreed(description)

    def synchronize(self) -> None:
        """Waits for this rank's GPU, and raises `RankError` if a kernel gave up waiting for a peer."""
        self.channel.synchronize()
