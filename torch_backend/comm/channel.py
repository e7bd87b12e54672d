"""What an op needs of its group: the transport, and the check that all ranks make the same call."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from typing import TYPE_CHECKING, Any, NamedTuple, cast

import torch
import torch.distributed as dist

from samesum.core.errors import InputError, require_choice
from samesum.core.numerics.formats import DTYPES, ceil_div, dtype_name
from samesum.core.settings.protocols import Tuning
from samesum.torch_backend.comm.distributed import Gloo, Nccl
from samesum.torch_backend.comm.peers import PATIENCE, Peers
from samesum.torch_backend.comm.transport import Transport
from samesum.torch_backend.kernels import launcher

if TYPE_CHECKING:
    from samesum.torch_backend.comm.symmetric import Symmetric

CHANNELS: dict[str, "Channel"] = {}  # by name, which is how an op takes its group


class Placement(NamedTuple):
    """Says where a rank stands in its group, and on which device."""

    rank: int
    numbers: Sequence[int]  # the ranks of all members, as the launcher counts them
    device: torch.device
    sharing: int  # the number of ranks on the fullest GPU


class Channel:
    """The part of a `Group` that ops use. `transport` moves tensors, and `peers` links the ranks on the host."""

    def __init__(
        self, process_group: Any, store: dist.Store, placement: Placement, transport: str, workspace_bytes: int
    ) -> None:
        self.rank = placement.rank
        self.size = len(placement.numbers)
        self.device = placement.device
        self.process_group = process_group
        self.store = store
        self.placement = placement
        self.transport_name = transport
        self.workspace_bytes = workspace_bytes
        self.is_symmetric = transport == "symmetric" and self.size > 1
        self.peers = Peers(store, self.rank, placement.numbers)
        self.transport = self._open_transport()
        self.name = f"{len(CHANNELS)}-of-{self.size}"
        CHANNELS[self.name] = self
        self.replica: Channel = self
        self.forks: list[Channel] = []
        self._calls = 0  # numbers the calls, for error messages
        self._has_agreed = False
        self.barrier("the group's set-up")

    def _open_transport(self) -> Transport:
        """Open the named transport. A single rank moves nothing, so it always takes gloo."""
        if self.transport_name == "gloo" or self.size == 1:
            return Gloo(self.peers, self.device)
        if self.transport_name == "nccl":
            return Nccl(self.peers, self.device, self.process_group)
        from samesum.torch_backend.comm.symmetric import Symmetric

        return Symmetric(self.peers, self.device, self.process_group, self.placement.sharing, self.workspace_bytes)

    @property
    def symmetric(self) -> "Symmetric":
        """Return the transport, for a caller that has checked `is_symmetric`."""
        return cast("Symmetric", self.transport)

    @property
    def device_name(self) -> str:
        """Return the GPU's name, or "CPU"."""
        return "CPU" if self.device.type == "cpu" else torch.cuda.get_device_name()

    def set_timeout(self, timeout: float) -> None:
        """Set the seconds that this group and its replica wait for a peer."""
        self.peers.timeout = self.replica.peers.timeout = timeout

    @contextmanager
    def patiently(self, times: int = 1) -> Iterator[None]:
        """Raise the timeout for a block in which a peer may be loading weights or compiling."""
        timeout = self.peers.timeout
        self.set_timeout(max(timeout, times * PATIENCE))
        try:
            yield
        finally:
            self.set_timeout(timeout)

    def _symmetric_transports(self) -> list["Symmetric"]:
        """Return the transports of this group and of its replica, if they use symmetric memory."""
        return [channel.symmetric for channel in dict.fromkeys((self, self.replica)) if channel.is_symmetric]

    @contextmanager
    def tuned(self, tuning: Tuning, *, overlaps: bool = False) -> Iterator[None]:
        """Apply the tuning to this group and its replica for the block. All ranks must give the same."""
        with ExitStack() as stack:
            for transport in self._symmetric_transports():
                stack.enter_context(transport.tuned(tuning, overlaps=overlaps))
            yield

    @contextmanager
    def imitating(self, gb_per_s: float | None, delay_us: float) -> Iterator[None]:
        """Imitate a slow or uneven link for the block, as `Group.imitating` describes."""
        with ExitStack() as stack:
            for transport in self._symmetric_transports():
                stack.enter_context(transport.workspace.imitating(gb_per_s, delay_us))
            yield

    def add_fork(self, fork: "Channel") -> None:
        """Adopt a fork. On symmetric memory, both then leave SMs free for the other."""
        fork.set_timeout(self.peers.timeout)
        self.forks.append(fork)
        if self.is_symmetric:
            self.symmetric.workspace.is_forked = fork.symmetric.workspace.is_forked = True

    def barrier(self, what: str) -> None:
        """Wait for all ranks, with the long timeout. `what` names the place in errors."""
        with self.patiently():
            self.peers.agree(what)

    @contextmanager
    def agreed(self, description: str) -> Iterator[None]:
        """Compare `description` between the ranks, and then skip the comparison of each call in the block."""
        self.peers.agree(description)
        had_agreed = self._has_agreed
        # Over NCCL each call is still compared, because NCCL's own waits would name no rank.
        self._has_agreed = self.transport_name != "nccl"
        try:
            yield
        finally:
            self._has_agreed = had_agreed

    def synchronize(self) -> None:
        """Wait for this rank's device. Raises `RankError` if the group has failed."""
        self.peers.require_usable()
        self.transport.synchronize()

    def mark(self) -> Callable[[], None]:
        """Return a function that waits for the work that has been launched so far on the current stream."""
        self.peers.require_usable()
        return self.transport.mark()

    def _related_channels(self) -> Iterator["Channel"]:
        """Yield this channel, its forks and its replica, and theirs in turn."""
        yield self
        for fork in self.forks:
            yield from fork._related_channels()
        if self.replica is not self:
            yield from self.replica._related_channels()

    def hang_up(self) -> None:
        """Give up the current call, and make every peer that waits for this rank give it up too."""
        for channel in self._related_channels():
            channel.peers.hang_up()
            with suppress(RuntimeError):  # a broken GPU must not hide the error that broke it
                channel.transport.release_peers()

    def reconnect(self) -> None:
        """Make the group usable again after a failed call. All ranks call this together."""
        self.hang_up()
        if self.device.type == "cuda":
            torch.cuda.synchronize(self.device)
        for channel in self._related_channels():
            channel.peers.connect()  # so every peer's device is idle too
            channel.transport.reset()
            channel.barrier("the end of reconnecting")

    @contextmanager
    def job(self, timeout: float) -> Iterator[None]:
        """Start and end a job's function together on all ranks.

        If one rank returns early, its barrier at the end meets its peers' next call, and the error names it.
        """
        self._calls = self.replica._calls = 0
        self.set_timeout(timeout)
        self.barrier("the start of its function")
        for channel in dict.fromkeys((self, self.replica)):
            channel.synchronize()
        yield
        if not self.peers.failure:
            for channel in self._related_channels():
                if not channel.peers.failure:
                    channel.synchronize()
            self.barrier("the end of its function")

    @property
    def _is_capturing(self) -> bool:
        return self.device.type == "cuda" and torch.cuda.is_current_stream_capturing()

    def meet(self, what: str) -> None:
        """Compare a call between the ranks before a library's collective, whose own wait would name no rank."""
        self._calls += 1
        if not self._is_capturing:
            self.peers.agree(f"call {self._calls}, {what}")

    def call(self, what: str, move: Callable[[], None]) -> None:
        """Run one collective, which `move` launches and `what` describes.

        The ranks first compare `what`, unless they have agreed already or a graph is being captured.
        """
        if launcher.is_loading_only():
            self.transport.prepare(move)
            return
        self.peers.require_usable()
        self._calls += 1
        self.peers.call = f"call {self._calls}, {what}"
        if not (self._has_agreed or self._is_capturing):
            self.transport.prepare(move)
            self.peers.agree(self.peers.call)
        self.transport.begin(self._calls)
        move()

    def check(self, x: torch.Tensor, *, summed: bool, has_rows: bool) -> None:
        """Raise `InputError` unless `x` can go into a collective that sums it, or that cuts or joins its rows."""
        if x.device != self.device:
            raise InputError(f"the tensor is on {x.device}, but the group is on {self.device}; use group.device")
        if summed:
            require_choice("dtype", dtype_name(x.dtype), DTYPES)
        if has_rows and not x.dim():
            raise InputError("the tensor has no dimension 0 to scatter or gather on")

    def check_rows(self, rows: int | None, each: int) -> None:
        """Raise `InputError` unless a gather of `each` rows from every rank has as many as `rows`."""
        if rows is not None and not 0 <= rows <= self.size * each:
            raise InputError(f"{rows} rows were asked for, and the ranks hold {self.size * each}")

    def chunks(self, start: int, stop: int, element_bytes: int) -> list[slice]:
        """Cut the elements from `start` to `stop` into chunks that each fit the workspace."""
        step = max(self.workspace_bytes // element_bytes // 16 * 16, 1)
        return [slice(first, min(first + step, stop)) for first in range(start, stop, step)]

    def fitting(self, total: int, bytes_each: int, multiple: int = 1) -> list[slice]:
        """Cut `total` rows or columns into chunks that fit the workspace, at multiples of `multiple`.

        The chunks have about one size, so that all take the same kernel.
        """
        max_chunk = self.workspace_bytes // bytes_each // multiple * multiple
        if not max_chunk:
            raise InputError(
                f"this call needs a workspace of {bytes_each * multiple} bytes, and the group has "
                f"{self.workspace_bytes}; use group.fork(workspace_bytes=...)"
            )
        chunk_count = ceil_div(total, max_chunk)
        step = ceil_div(total, chunk_count * multiple) * multiple
        return [slice(first, first + step) for first in range(0, total, step)]
