"""The transports over torch.distributed. gloo or NCCL only move the terms; we add them, in order."""

from abc import abstractmethod

import torch
import torch.distributed as dist
from torch.nn.functional import pad

from samesum.core.numerics.formats import ceil_div
from samesum.core.numerics.trees import Sum
from samesum.torch_backend.comm.peers import Peers
from samesum.torch_backend.comm.transport import Transport

ONE_PHASE_BYTES = 64 << 10  # up to here a second round trip costs more than sending everything to everyone


def add_in_order(terms: torch.Tensor, summation: Sum) -> torch.Tensor:
    """Sum the ranks' terms in fp32, with the order and the rounding of `summation`: [ranks ...] -> [...]."""
    return summation.evaluate(terms.unbind(), lambda a, b: a.float() + b.float(), lambda total: total.to(terms.dtype))


class _Distributed(Transport):
    """Builds each collective from an all-to-all, which a subclass provides."""

    @abstractmethod
    def _all_to_all(self, x: torch.Tensor) -> torch.Tensor:
        """Send row r of `x` [ranks, n] to rank r, and return a tensor whose row r came from it."""

    def _gather(self, x: torch.Tensor) -> torch.Tensor:
        """Return all ranks' `x`: [n] -> [ranks, n]."""
        return self._all_to_all(x.expand(self.peers.size, -1))

    def all_reduce(self, x: torch.Tensor, out: torch.Tensor, summation: Sum) -> None:
        if x.nbytes <= ONE_PHASE_BYTES:
            out.copy_(add_in_order(self._gather(x), summation))
            return
        # Each rank sums one slice, and then all gather the sums.
        ranks = self.peers.size
        slices = pad(x, (0, -len(x) % ranks)).view(ranks, ceil_div(len(x), ranks))
        slice_sum = add_in_order(self._all_to_all(slices), summation)
        out.copy_(self._gather(slice_sum).view(-1)[: len(x)])

    def reduce_scatter(self, x: torch.Tensor, out: torch.Tensor, summation: Sum) -> None:
        out.copy_(add_in_order(self._all_to_all(x), summation))

    def all_gather(self, x: torch.Tensor, out: torch.Tensor) -> None:
        out.copy_(self._gather(x))


class Gloo(_Distributed):
    """Moves tensors through the host."""

    def _all_to_all(self, x: torch.Tensor) -> torch.Tensor:
        received = torch.empty(x.shape, dtype=x.dtype)
        self.peers.exchange(x.cpu().unbind(), received.unbind())
        return received.to(x.device)


class Nccl(_Distributed):
    """Moves tensors between GPUs with NCCL's all-to-all."""

    def __init__(self, peers: Peers, device: torch.device, process_group: dist.ProcessGroup) -> None:
        super().__init__(peers, device)
        self._process_group = process_group

    def _all_to_all(self, x: torch.Tensor) -> torch.Tensor:
        received = x.new_empty(x.shape)
        # The values go as bytes, because NCCL has no 16-bit integers.
        sent = torch.empty_like(received).copy_(x).view(torch.uint8)
        dist.all_to_all_single(received.view(torch.uint8), sent, group=self._process_group)
        return received
