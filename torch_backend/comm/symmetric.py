"""The transport within a node: our kernels on PyTorch's symmetric memory."""

import math
import os
from collections import OrderedDict
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager

import torch
import torch.distributed as dist
import torch.distributed._symmetric_memory as symmetric_memory

from samesum.core.numerics.trees import Sum
from samesum.core.settings.protocols import Tuning, push_rounds
from samesum.torch_backend.comm.peers import Peers
from samesum.torch_backend.comm.transport import Transport
from samesum.torch_backend.kernels import launcher
from samesum.torch_backend.kernels.collectives import push, staged
from samesum.torch_backend.kernels.collectives.workspace import Buffer, Workspace
from samesum.torch_backend.kernels.tiles import leaving_sms

REMEMBERED_CALLS = 4096  # more than CUDA queues before it blocks the host
_NO_MULTICAST = "TORCH_SYMM_MEM_DISABLE_MULTICAST"


@contextmanager
def _without_multicast() -> Iterator[None]:
    """The switch would add in an order of its own, so we never use it. Setting it up takes time, and can fail."""
    before = os.environ.get(_NO_MULTICAST)
    os.environ[_NO_MULTICAST] = "1"
    try:
        yield
    finally:
        os.environ.pop(_NO_MULTICAST) if before is None else os.environ.update({_NO_MULTICAST: before})


class Symmetric(Transport):
    def __init__(
        self, peers: Peers, device: torch.device, process_group: dist.ProcessGroup, sharing: int, stage_bytes: int
    ) -> None:
        super().__init__(peers, device)
        self._process_group = process_group
        self._handles: list[object] = []
        self._user_buffers: list[Buffer] = []
        # Blocks that wait for a peer must all be on the GPU at once, those of the ranks that share it too.
        blocks = torch.cuda.get_device_properties(device).multi_processor_count // sharing
        self.workspace = Workspace(self._allocate, peers.rank, peers.size, blocks, stage_bytes)
        self._sharing, self._tuning = sharing, Tuning.default(peers.size, shared=sharing > 1)
        self.workspace.comm_sms = self._tuning.comm_sms
        self._timeout = math.nan
        self._stream = torch.cuda.current_stream()
        self._recent_calls: OrderedDict[int, str] = OrderedDict()
        self._captured_calls: dict[int, str] = {}
        torch.cuda.synchronize()

    def _allocate(self, size: int) -> Buffer:
        """Zeroed. The caller lets the ranks meet before any of them writes to a peer."""
        own = symmetric_memory.empty(size, dtype=torch.uint8, device=self.device).zero_()
        with _without_multicast():
            handle = symmetric_memory.rendezvous(own, self._process_group)
        self._handles.append(handle)
        Transport.symmetric_buffers += 1
        ranks = range(self.peers.size)
        return Buffer([own if r == self.peers.rank else handle.get_buffer(r, (size,), torch.uint8) for r in ranks])

    def empty(self, shape: Sequence[int], dtype: torch.dtype) -> torch.Tensor:
        count = math.prod(shape)
        self._user_buffers.append(buffer := self._allocate((count * dtype.itemsize // 16 + 1) * 16))
        return buffer.views(dtype)[self.peers.rank][:count].view(tuple(shape))

    def _find(self, x: torch.Tensor) -> tuple[int, int] | None:
        """The buffer from `empty` that holds `x`, and the element where `x` starts."""
        for index, buffer in enumerate(self._user_buffers):
            own = buffer.views(torch.uint8)[self.peers.rank]
            if 0 <= (offset := x.data_ptr() - own.data_ptr()) < len(own):
                return index, offset // x.itemsize
        return None

    def locate(self, x: torch.Tensor) -> str:
        return " in buffer {} at {}".format(*found) if (found := self._find(x)) else ""

    def prepare(self, move: Callable[[], None]) -> None:
        with launcher.loading_only():
            move()

    def begin(self, number: int) -> None:
        self.workspace.call = number % 2**31
        capturing, stream = torch.cuda.is_current_stream_capturing(), torch.cuda.current_stream()
        (self._captured_calls if capturing else self._recent_calls)[self.workspace.call] = self.peers.call
        if len(self._recent_calls) > REMEMBERED_CALLS:
            self._recent_calls.popitem(last=False)
        if stream != self._stream:
            # The workspace serves one kernel at a time. A capture cannot wait for work outside it, nor needs to.
            with torch.cuda.stream(self._stream):
                same_capture = torch.cuda.is_current_stream_capturing() == capturing
            if same_capture:
                stream.wait_stream(self._stream)
            self._stream = stream
        if not capturing:
            self._update_deadline()

    def _update_deadline(self) -> None:
        if self._timeout != self.peers.timeout:
            self._timeout = self.peers.timeout
            self.workspace.set_deadline(self._timeout)

    @contextmanager
    def tuned(self, tuning: Tuning, *, overlaps: bool) -> Iterator[None]:
        space, before = self.workspace, (self._tuning, self.workspace.overlaps)
        self._tuning, overlaps = tuning.over(self._tuning), overlaps or space.overlaps
        space.comm_sms, space.overlaps = self._tuning.comm_sms, overlaps
        try:
            with leaving_sms(self._sharing * space.senders if overlaps and space.comm_sms else 0):
                yield
        finally:
            self._tuning, space.overlaps = before
            space.comm_sms = self._tuning.comm_sms

    def release_peers(self) -> None:
        self.workspace.end_all_waits()

    def reset(self) -> None:
        self.workspace.reset()
        torch.cuda.synchronize(self.device)

    def meet(self) -> None:
        staged.meet(self.workspace)

    def rounds_for(self, size: int) -> int:
        return push_rounds(size, self._tuning)

    def all_reduce(self, x: torch.Tensor, out: torch.Tensor, how: Sum) -> None:
        if rounds := self.rounds_for(x.nbytes):
            push.all_reduce(x, out, how, self.workspace, rounds)
        elif out.data_ptr() == x.data_ptr() and (found := self._find(x)):
            staged.all_reduce_in_place(self._user_buffers[found[0]], found[1], x, how, self.workspace)
        else:
            staged.all_reduce(x, out, how, self.workspace)

    def reduce_scatter(self, x: torch.Tensor, out: torch.Tensor, how: Sum) -> None:
        staged.reduce_scatter(x, out, how, self.workspace)

    def all_gather(self, x: torch.Tensor, out: torch.Tensor) -> None:
        staged.all_gather(x, out, self.workspace)

    def synchronize(self) -> None:
        super().synchronize()
        self.mark()()

    def mark(self) -> Callable[[], None]:
        self._update_deadline()  # for the graphs that are replayed next
        expired_wait, reached = self.workspace.expired_wait(), super().mark()

        def wait() -> None:
            reached()
            if expired := expired_wait():
                peer, number = expired
                call = self._captured_calls.get(number) or self._recent_calls.get(number, f"call {number}")
                self.peers.fail(self.peers.stalled(peer, call))

        return wait
