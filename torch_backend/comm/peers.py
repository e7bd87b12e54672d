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

PATIENCE = 600.0  # seconds, where a peer may be loading weights or compiling
HEADER_BYTES = 256


def time_left(deadline: float) -> timedelta:
    """Return a wait for PyTorch, which takes 0 for no limit, and overflows past some centuries."""
    return timedelta(seconds=min(max(deadline - time.monotonic(), 0) + 0.01, 1e9))


class Peers:
    def __init__(self, store: dist.Store, rank: int, numbers: Sequence[int]) -> None:
        self.rank, self.size = rank, len(numbers)
        self._numbers = numbers  # messages count ranks as the launcher does
        self.timeout = DEFAULT_TIMEOUT
        self.call = ""  # what this rank is doing, for error messages
        self.failure: str | None = None
        self._store, self._connections = store, 0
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
        """Retires the group: after a failure, the ranks' messages no longer pair up."""
        self.failure = self.failure or message
        raise RankError(message) from None

    def require_usable(self) -> None:
        if self.failure:
            raise RankError(f"the group was retired: {self.failure}")

    def stalled(self, peer: int, call: str) -> str:
        peer, own = self._numbers[peer], self._numbers[self.rank]
        return (
            f"rank {peer} stalled: rank {own} waited {self.timeout:g} s for it in {call}; "
            "if it is only slow, raise the timeout"
        )

    def lost(self, peer: int, call: str) -> str:
        peer, own = self._numbers[peer], self._numbers[self.rank]
        return f"rank {peer} died or gave up: rank {own} lost contact with it in {call}"

    def exchange(self, sends: Sequence[torch.Tensor], receives: Sequence[torch.Tensor]) -> None:
        """Sends `sends[r]` to each rank r, and fills `receives[r]` from it. All are contiguous and on the CPU."""
        receives[self.rank].copy_(sends[self.rank])
        deadline, peer, pending = time.monotonic() + self.timeout, self.rank, []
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
        """On the CPU, in gloo's own order."""
        out = x.to("cpu", copy=True, memory_format=torch.contiguous_format)
        self._gloo.allreduce([out]).wait()
        return out

    def share(self, call: str, numbers: Sequence[int]) -> list[list[int]]:
        """Every rank's `numbers`."""
        self.require_usable()
        self.call, theirs = call, torch.empty(self.size, len(numbers), dtype=torch.int64, device="cpu")
        self.exchange([torch.tensor(numbers, dtype=torch.int64, device="cpu")] * self.size, theirs.unbind())
        return theirs.tolist()

    def agree(self, call: str) -> None:
        """Waits for all ranks, and fails on all of them unless they describe the same call."""
        if disagreement := self.compare(call):
            self.fail(disagreement)

    def compare(self, call: str) -> str | None:
        """Wait for all ranks. If they describe different calls, return the message for that, and stay usable."""
        self.require_usable()
        self.call, text = call, call.encode()
        if self.size == 1:
            return None
        if len(text) > HEADER_BYTES:
            text = b"%s... (%08x)" % (text[: HEADER_BYTES - 16], zlib.crc32(text))
        ours = torch.frombuffer(bytearray(text.ljust(HEADER_BYTES)), dtype=torch.uint8)
        theirs = torch.empty(self.size, HEADER_BYTES, dtype=torch.uint8, device="cpu")
        self.exchange([ours] * self.size, theirs.unbind())
        calls = [header.tobytes().decode(errors="replace").rstrip() for header in theirs.numpy()]
        usual = Counter(calls).most_common(1)[0][0]
        if odd := [f"rank {n} is at {other}" for n, other in zip(self._numbers, calls, strict=True) if other != usual]:
            usual_rank = self._numbers[calls.index(usual)]
            return f"the ranks disagree: {' and '.join(odd)}, while rank {usual_rank} is at {usual}"
        return None
