"""What a group asks of a transport."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence

import torch

from samesum.core.numerics.trees import Sum
from samesum.torch_backend.comm.peers import Peers


class Transport(ABC):
    """Moves one chunk that fits the workspace. Tensors are flat, or [ranks, n] with contiguous rows."""

    symmetric_buffers = 0  # that this process has shared, in any group

    def __init__(self, peers: Peers, device: torch.device) -> None:
        self.peers, self.device = peers, device

    @abstractmethod
    def all_reduce(self, x: torch.Tensor, out: torch.Tensor, how: Sum) -> None:
        """[n] -> [n]. `out` may be `x`."""

    @abstractmethod
    def reduce_scatter(self, x: torch.Tensor, out: torch.Tensor, how: Sum) -> None:
        """[ranks, n] -> [n]"""

    @abstractmethod
    def all_gather(self, x: torch.Tensor, out: torch.Tensor) -> None:
        """[n] -> [ranks, n], of integers."""

    def prepare(self, move: Callable[[], None]) -> None:  # noqa: B027 (optional)
        """Does the slow part of `move` that needs no peer, before the ranks meet."""

    def begin(self, number: int) -> None:  # noqa: B027 (optional)
        """The chunks that follow belong to this call."""

    def release_peers(self) -> None:  # noqa: B027 (optional)
        """End the waits for this rank that its peers have on their devices."""

    def reset(self) -> None:  # noqa: B027 (optional)
        """Forget an unfinished call. No rank's device may be working, and the ranks must meet afterwards."""

    def empty(self, shape: Sequence[int], dtype: torch.dtype) -> torch.Tensor:
        return torch.empty(shape, dtype=dtype, device=self.device)

    def locate(self, x: torch.Tensor) -> str:
        """Where `x` lies in memory from `empty`, if that changes how it is moved."""
        return ""

    def synchronize(self) -> None:
        if self.device.type == "cuda":
            torch.cuda.synchronize(self.device)

    def mark(self) -> Callable[[], None]:
        """Gives a `synchronize` for the current stream's work so far, which does not wait for what follows."""
        return (
            torch.cuda.current_stream(self.device).record_event().synchronize
            if self.device.type == "cuda"
            else lambda: None
        )
