"""The ranks' link on the host. Every wait has a deadline, and every failure names a rank and a call."""

import time
import zlib
from collections import Counter
from collections.abc import Sequence
from datetime import timedelta
from typing import Any, NoReturn

import torch
import torch.distributed as dist

from samesum.core.errors import RankError
from samesum.core.settings.settings import DEFAULT_TIMEOUT

PATIENCE = 600.0  # the seconds to wait where a peer may be loading weights or compiling
HEADER_BYTES = 256  # the size at which ranks compare the descriptions of a call


def time_left(deadline: float) -> timedelta:
    """Return a wait for PyTorch, which takes 0 for no limit, and overflows past some centuries."""
    return timedelta(seconds=min(max(deadline - time.monotonic(), 0) + 0.01, 1e9))


class Peers:
    """Connects one rank's host to those of its peers, over gloo. `failure` says why it is unusable, if it is."""

    def __init__(self, store: dist.Store, rank: int, numbers: Sequence[int]) -> None:
        self.rank = rank
        self.size = len(numbers)
        self._numbers = numbers  # messages count ranks as the launcher does
        self.timeout = DEFAULT_TIMEOUT
        self.call = ""  # what this rank is doing, for error messages
        self.failure: str | None = None
        self._store = store
        self._connections = 0
        self.connect()

    def connect(self) -> None:
        """Open new connections to all peers, which must do the same. No earlier message arrives on them."""
        self._connections += 1
        store = dist.PrefixStore(f"connection-{self._connections}", self._store)
        self._gloo: Any = dist.ProcessGroupGloo(store, self.rank, self.size, timedelta(seconds=PATIENCE))
        self.failure = None

    def hang_up(self) -> None:
        """Close the connections, so that each peer's wait for this rank fails at once."""
        self.failure = self.failure or "this rank gave up a call"
        self._gloo = None

    def fail(self, message: str) -> NoReturn:
        """Raise `RankError`, and retire the group, because after a failure the ranks' messages no longer pair up."""
        self.failure = self.failure or message
        raise RankError(message) from None

    def require_usable(self) -> None:
        """Raise `RankError` if an earlier failure has retired the group."""
        if self.failure:
            raise RankError(f"the group was retired: {self.failure}")

    def stalled(self, peer: int, call: str) -> str:
        """Return the message for a peer that did not come to a call in time."""
        waiting_rank = self._numbers[self.rank]
        return (
            f"rank {self._numbers[peer]} stalled: rank {waiting_rank} waited {self.timeout:g} s for it in {call}; "
            "if it is only slow, raise the timeout"
        )

    def lost(self, peer: int, call: str) -> str:
        """Return the message for a peer whose connection closed during a call."""
        waiting_rank = self._numbers[self.rank]
        return f"rank {self._numbers[peer]} died or gave up: rank {waiting_rank} lost contact with it in {call}"

    def exchange(self, sends: Sequence[torch.Tensor], receives: Sequence[torch.Tensor]) -> None:
        """Send `sends[r]` to each rank r, and fill `receives[r]` from it. All are contiguous and on the CPU."""
        receives[self.rank].copy_(sends[self.rank])
        deadline = time.monotonic() + self.timeout
        peer = self.rank
        pending = []
        try:
            for post, tensors in ((self._gloo.recv, receives), (self._gloo.send, sends)):
                for peer, tensor in enumerate(tensors):
                    if peer != self.rank and tensor.numel():
                        pending.append((peer, post([tensor], peer, 0)))
            for peer, work in pending:  # noqa: B007 (the handler names the peer)
                work.wait(time_left(deadline))
        except RuntimeError:
            if time.monotonic() >= deadline:
                self.fail(self.stalled(peer, self.call))
            self.fail(self.lost(peer, self.call))
        finally:
            pending.clear()  # a traceback would keep them, and with them the connections
            work = None

    def all_reduce(self, x: torch.Tensor) -> torch.Tensor:
        """Return the sum of `x` over the ranks, on the CPU and in gloo's own order."""
        out = x.to("cpu", copy=True, memory_format=torch.contiguous_format)
        self._gloo.allreduce([out]).wait()
        return out

    def share(self, call: str, numbers: Sequence[int]) -> list[list[int]]:
        """Send `numbers` to all ranks, and return those of every rank. All must give equally many."""
        self.require_usable()
        self.call = call
        sent = torch.tensor(numbers, dtype=torch.int64, device="cpu")
        received = torch.empty(self.size, len(numbers), dtype=torch.int64, device="cpu")
        self.exchange([sent] * self.size, received.unbind())
        return received.tolist()

    def agree(self, call: str) -> None:
        """Wait for all ranks, and fail on all of them unless they describe the same call."""
        if disagreement := self.compare(call):
            self.fail(disagreement)

    def compare(self, call: str) -> str | None:
        """Wait for all ranks. If they describe different calls, return the message for that, and stay usable."""
        self.require_usable()
        self.call = call
        if self.size == 1:
            return None
        text = call.encode()
        if len(text) > HEADER_BYTES:
            text = b"%s... (%08x)" % (text[: HEADER_BYTES - 16], zlib.crc32(text))
        sent = torch.frombuffer(bytearray(text.ljust(HEADER_BYTES)), dtype=torch.uint8)
        received = torch.empty(self.size, HEADER_BYTES, dtype=torch.uint8, device="cpu")
        self.exchange([sent] * self.size, received.unbind())
        calls = [header.tobytes().decode(errors="replace").rstrip() for header in received.numpy()]
        usual_call = Counter(calls).most_common(1)[0][0]
        dissenters = [
            f"rank {number} is at {rank_call}"
            for number, rank_call in zip(self._numbers, calls, strict=True)
            if rank_call != usual_call
        ]
        if not dissenters:
            return None
        usual_rank = self._numbers[calls.index(usual_call)]
        return f"the ranks disagree: {' and '.join(dissenters)}, while rank {usual_rank} is at {usual_call}"
