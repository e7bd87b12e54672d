"""What a group asks of a transport."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence

import torch

from samesum.core.numerics.trees import Sum
from samesum.torch_backend.comm.peers import Peers


class Transport(ABC):
    """Moves one chunk of a collective, which fits the workspace.

    Tensors are flat, or [ranks, n] with contiguous rows. A `summation` gives the order in which the ranks' terms are
    added, and where they are rounded.
    """

    symmetric_buffers = 0  # how many this process has shared, in any group

    def __init__(self, peers: Peers, device: torch.device) -> None:
        self.peers = peers
        self.device = device

    @abstractmethod
    def all_reduce(self, x: torch.Tensor, out: torch.Tensor, summation: Sum) -> None:
        """Write the sum of all ranks' `x` [n] to `out` [n], which may be `x`."""

    @abstractmethod
    def reduce_scatter(self, x: torch.Tensor, out: torch.Tensor, summation: Sum) -> None:
        """Sum all ranks' `x` [ranks, n], and write this rank's row of the sum to `out` [n]."""

    @abstractmethod
    def all_gather(self, x: torch.Tensor, out: torch.Tensor) -> None:
        """Write all ranks' `x` [n] to `out` [ranks, n]. Both hold integers."""

    def prepare(self, move: Callable[[], None]) -> None:  # noqa: B027 (optional)
        """Do the slow part of `move` that needs no peer, before the ranks meet."""

    def begin(self, number: int) -> None:  # noqa: B027 (optional)
        """Start the call with this number, to which the following chunks belong."""

    def release_peers(self) -> None:  # noqa: B027 (optional)
        """End the waits for this rank that its peers have on their devices."""

    def reset(self) -> None:  # noqa: B027 (optional)
        """Forget an unfinished call. No rank's device may be working, and the ranks must meet afterwards."""

    def empty(self, shape: Sequence[int], dtype: torch.dtype) -> torch.Tensor:
        """Allocate a tensor that this transport can reduce in place."""
        return torch.empty(shape, dtype=dtype, device=self.device)

    def locate(self, x: torch.Tensor) -> str:
        """Describe where `x` lies in memory from `empty`, if that changes how it is moved. Otherwise return ""."""
        return ""

    def synchronize(self) -> None:
        """Wait for all work on this rank's device."""
        if self.device.type == "cuda":
            torch.cuda.synchronize(self.device)

    def mark(self) -> Callable[[], None]:
        """Return a function that waits for the current stream's work so far, and not for what follows it."""
        if self.device.type != "cuda":
            return lambda: None
        return torch.cuda.current_stream(self.device).record_event().synchronize
