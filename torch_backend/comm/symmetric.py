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
    """Keep PyTorch from setting up multicast in the block, which takes time and can fail.

    We never use it, because the switch would add in an order of its own.
    """
    previous = os.environ.get(_NO_MULTICAST)
    os.environ[_NO_MULTICAST] = "1"
    try:
        yield
    finally:
        if previous is None:
            os.environ.pop(_NO_MULTICAST)
        else:
            os.environ[_NO_MULTICAST] = previous


class Symmetric(Transport):
    """Runs collectives as kernels that read and write the peers' GPU memory."""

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
        self._sharing = sharing
        self._tuning = Tuning.default(peers.size, shared=sharing > 1)
        self.workspace.comm_sms = self._tuning.comm_sms
        self._timeout = math.nan
        self._stream = torch.cuda.current_stream()
        # A kernel that gives up reports its call's number. These give the description for the error.
        self._recent_calls: OrderedDict[int, str] = OrderedDict()
        self._captured_calls: dict[int, str] = {}
        torch.cuda.synchronize()

    def _allocate(self, size: int) -> Buffer:
        """Allocate zeroed bytes on every rank. The caller must let the ranks meet before any writes to a peer."""
        local = symmetric_memory.empty(size, dtype=torch.uint8, device=self.device).zero_()
        with _without_multicast():
            handle = symmetric_memory.rendezvous(local, self._process_group)
        self._handles.append(handle)
        Transport.symmetric_buffers += 1
        by_rank = [
            local if rank == self.peers.rank else handle.get_buffer(rank, (size,), torch.uint8)
            for rank in range(self.peers.size)
        ]
        return Buffer(by_rank)

    def empty(self, shape: Sequence[int], dtype: torch.dtype) -> torch.Tensor:
        count = math.prod(shape)
        buffer = self._allocate((count * dtype.itemsize // 16 + 1) * 16)
        self._user_buffers.append(buffer)
        return buffer.views(dtype)[self.peers.rank][:count].view(tuple(shape))

    def _find(self, x: torch.Tensor) -> tuple[int, int] | None:
        """Return the index of the buffer from `empty` that holds `x`, and the element where `x` starts."""
        for index, buffer in enumerate(self._user_buffers):
            local = buffer.views(torch.uint8)[self.peers.rank]
            offset = x.data_ptr() - local.data_ptr()
            if 0 <= offset < len(local):
                return index, offset // x.itemsize
        return None

    def locate(self, x: torch.Tensor) -> str:
        if place := self._find(x):
            index, start = place
            return f" in buffer {index} at {start}"
        return ""

    def prepare(self, move: Callable[[], None]) -> None:
        with launcher.loading_only():
            move()

    def begin(self, number: int) -> None:
        self.workspace.call = number % 2**31
        capturing = torch.cuda.is_current_stream_capturing()
        stream = torch.cuda.current_stream()
        descriptions = self._captured_calls if capturing else self._recent_calls
        descriptions[self.workspace.call] = self.peers.call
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
        """Pass a changed timeout on to the kernels."""
        if self._timeout != self.peers.timeout:
            self._timeout = self.peers.timeout
            self.workspace.set_deadline(self._timeout)

    @contextmanager
    def tuned(self, tuning: Tuning, *, overlaps: bool) -> Iterator[None]:
        """Apply the tuning for the block. With `overlaps`, our other kernels leave SMs free for the collectives."""
        workspace = self.workspace
        outer_tuning = self._tuning
        outer_overlaps = workspace.overlaps
        overlaps = overlaps or outer_overlaps
        self._tuning = tuning.over(outer_tuning)
        workspace.comm_sms = self._tuning.comm_sms
        workspace.overlaps = overlaps
        try:
            reserved_sms = self._sharing * workspace.senders if overlaps and workspace.comm_sms else 0
            with leaving_sms(reserved_sms):
                yield
        finally:
            self._tuning = outer_tuning
            workspace.overlaps = outer_overlaps
            workspace.comm_sms = outer_tuning.comm_sms

    def release_peers(self) -> None:
        self.workspace.end_all_waits()

    def reset(self) -> None:
        self.workspace.reset()
        torch.cuda.synchronize(self.device)

    def meet(self) -> None:
        """Launch a barrier between the ranks' GPUs."""
        staged.meet(self.workspace)

    def rounds_for(self, size: int) -> int:
        """Return the rounds in which an all-reduce of `size` bytes is pushed, or 0 if it is staged."""
        return push_rounds(size, self._tuning)

    def all_reduce(self, x: torch.Tensor, out: torch.Tensor, summation: Sum) -> None:
        if rounds := self.rounds_for(x.nbytes):
            push.all_reduce(x, out, summation, self.workspace, rounds)
        elif out.data_ptr() == x.data_ptr() and (place := self._find(x)):
            index, start = place
            staged.all_reduce_in_place(self._user_buffers[index], start, x, summation, self.workspace)
        else:
            staged.all_reduce(x, out, summation, self.workspace)

    def reduce_scatter(self, x: torch.Tensor, out: torch.Tensor, summation: Sum) -> None:
        staged.reduce_scatter(x, out, summation, self.workspace)

    def all_gather(self, x: torch.Tensor, out: torch.Tensor) -> None:
        staged.all_gather(x, out, self.workspace)

    def synchronize(self) -> None:
        super().synchronize()
        wait = self.mark()  # it raises if a kernel has given up
        wait()

    def mark(self) -> Callable[[], None]:
        self._update_deadline()  # for the graphs that are replayed next
        expired_wait = self.workspace.expired_wait()
        wait_for_stream = super().mark()

        def wait() -> None:
            wait_for_stream()
            if expired := expired_wait():
                peer, number = expired
                call = self._captured_calls.get(number) or self._recent_calls.get(number, f"call {number}")
                self.peers.fail(self.peers.stalled(peer, call))

        return wait
