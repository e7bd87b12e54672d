"""A rank's handle on its peers, with collectives whose order of summation is fixed."""

import itertools
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import TYPE_CHECKING, Any, NamedTuple, cast

import torch
import torch.distributed as dist

from samesum.core.errors import InputError, require_choice
from samesum.core.numerics.formats import DTYPES, ceil_div, dtype_name
from samesum.core.numerics.orders import Order, all_reduce_spans, as_order, reduce_scatter_sum
from samesum.torch_backend.arrays import INTEGERS, describe
from samesum.torch_backend.comm import collective_ops
from samesum.torch_backend.comm.distributed import Gloo, Nccl
from samesum.torch_backend.comm.fused_methods import FusedMethods
from samesum.torch_backend.comm.peers import PATIENCE, Peers
from samesum.torch_backend.comm.transport import Transport
from samesum.torch_backend.gradients import tied
from samesum.torch_backend.kernels import launcher

if TYPE_CHECKING:
    from samesum.torch_backend.comm.symmetric import Symmetric

WORKSPACE_BYTES = 64 << 20
WORKSPACE_UNIT = 1 << 10  # gives each of 8 ranks whole, aligned vectors


class Placement(NamedTuple):
    rank: int
    size: int
    device: torch.device
    sharing: int  # ranks on the fullest GPU
    first: int = 0  # the launcher's number for its rank 0


class Group(FusedMethods):
    """Given to the function that `launch` runs. All ranks make the same calls, in the same sequence.

    `rank`, `size`, `device` and `transport` describe it. `process_group` has the same ranks for torch.distributed.
    `replica` is the group of this rank's DP replica: by default, this one.
    """

    def __init__(
        self,
        process_group: Any,
        store: dist.Store,
        placement: Placement,
        transport: str,
        workspace_bytes: int = WORKSPACE_BYTES,
    ) -> None:
        self.rank, self.size, self.device = placement.rank, placement.size, placement.device
        self.process_group, self.transport = process_group, transport
        self._store, self._placement, self._workspace_bytes = store, placement, workspace_bytes
        self._peers = Peers(store, self.rank, self.size, placement.first)
        self._transport = self._open_transport()
        self._name = collective_ops.register(self)
        self._calls, self._agreed = 0, False
        self._forks: list[Group] = []
        self.replica = self
        self._fork_numbers = itertools.count()
        with self._patiently():
            self._peers.agree("the group's set-up")

    def _open_transport(self) -> Transport:
        if self.transport == "gloo" or self.size == 1:
            return Gloo(self._peers, self.device)
        if self.transport == "nccl":
            return Nccl(self._peers, self.device, self.process_group)
        from samesum.torch_backend.comm.symmetric import Symmetric

        return Symmetric(self._peers, self.device, self.process_group, self._placement.sharing, self._workspace_bytes)

    @property
    def _device_name(self) -> str:
        return "CPU" if self.device.type == "cpu" else torch.cuda.get_device_name()

    @property
    def _symmetric(self) -> "Symmetric":
        return cast("Symmetric", self._transport)

    def all_reduce(self, x: torch.Tensor, *, order: str | Order = "rank") -> torch.Tensor:
        """The sum of `x` over the ranks, as a new tensor with the same bits on each."""
        return torch.ops.samesum.all_reduce(x, str(order), self._name)

    def reduce_scatter(self, x: torch.Tensor, *, order: str | Order = "rank") -> torch.Tensor:
        """[T, ...] -> [ceil(T / size), ...]: this rank's rows of the sum. Rows past T are zero."""
        return torch.ops.samesum.reduce_scatter(x, str(order), self._name, 0)

    def all_gather(self, x: torch.Tensor, *, rows: int | None = None) -> torch.Tensor:
        """[n, ...] -> [size * n, ...] in rank order, or the first `rows` of those."""
        return torch.ops.samesum.all_gather(x, rows, self._name, 0)

    def all_reduce_(self, x: torch.Tensor, *, order: str | Order = "rank") -> torch.Tensor:
        """`all_reduce` in place. A contiguous tensor from `empty` is reduced with no copy."""
        tracked = x.requires_grad and torch.is_grad_enabled()
        if tracked and not (x if x._base is None else x._base).is_leaf:
            return x.copy_(self.all_reduce(x, order=order))
        if (values := x.detach()).is_contiguous():
            torch.autograd.graph.increment_version(x)  # a backward pass must not read the sum for the old values
            self._all_reduce(values, as_order(order), in_place=True)
        else:
            values.copy_(self.all_reduce(values, order=order))
        return tied(values, [x], "all_reduce_") if tracked else values

    def empty(self, shape: Sequence[int], *, dtype: torch.dtype) -> torch.Tensor:
        """A tensor that the peers can reach, for `all_reduce_`. Its memory is held until the ranks end."""
        self._peers.agree(f"empty of {dtype_name(dtype)}{list(shape)}")
        return self._transport.empty(shape, dtype)

    def fork(self, *, workspace_bytes: int = WORKSPACE_BYTES) -> "Group":
        """The same ranks with a workspace of their own, so that its calls can overlap ours on another stream.

        A message above `workspace_bytes` goes in chunks, with the same bits.
        """
        if workspace_bytes < 1 or workspace_bytes % WORKSPACE_UNIT:
            raise InputError(f"the workspace is {workspace_bytes} bytes; use a multiple of {WORKSPACE_UNIT}")
        self._peers.agree(f"a fork with {workspace_bytes} bytes")
        store = dist.PrefixStore(f"fork-{next(self._fork_numbers)}", self._store)
        fork = Group(self.process_group, store, self._placement, self.transport, workspace_bytes)
        fork._peers.timeout = self._peers.timeout
        self._forks.append(fork)
        return fork

    @contextmanager
    def agreed(self, description: str) -> Iterator[None]:
        """Compares `description` between the ranks once, in place of comparing each call inside.

        The host then runs ahead of the GPU. The description must determine the calls and their shapes.
        """
        self._peers.agree(description)
        outer, self._agreed = self._agreed, self.transport != "nccl"  # NCCL's own waits would name no rank
        try:
            yield
        finally:
            self._agreed = outer

    def synchronize(self) -> None:
        """Waits for this rank's GPU, and raises `RankError` if a kernel gave up waiting for a peer."""
        self._peers.require_usable()
        self._transport.synchronize()

    @contextmanager
    def _patiently(self) -> Iterator[None]:
        """For waits in which a peer may be loading weights or compiling."""
        timeout = self._peers.timeout
        self._set_timeout(max(timeout, PATIENCE))
        try:
            yield
        finally:
            self._set_timeout(timeout)

    def _set_timeout(self, timeout: float) -> None:
        self._peers.timeout = self.replica._peers.timeout = timeout

    def _family(self) -> list["Group"]:
        children = self._forks + [self.replica] * (self.replica is not self)
        return [self, *(group for child in children for group in child._family())]

    @contextmanager
    def _job(self, timeout: float) -> Iterator[None]:
        """A rank that returns early meets its peers' next call here, which names it."""
        self._calls = self.replica._calls = 0
        self._set_timeout(timeout)
        with self._patiently():
            self._peers.agree("the start of its function")
        for group in dict.fromkeys((self, self.replica)):
            group.synchronize()
        yield
        if not self._peers.failure:
            for group in self._family():
                if not group._peers.failure:
                    group.synchronize()
            with self._patiently():
                self._peers.agree("the end of its function")

    @property
    def _capturing(self) -> bool:
        return self.device.type == "cuda" and torch.cuda.is_current_stream_capturing()

    def _meet(self, what: str) -> None:
        """Before a library's collective, whose own wait would name no rank."""
        self._calls += 1
        if not self._capturing:
            self._peers.agree(f"call {self._calls}, {what}")

    def _call(self, what: str, move: Callable[[], None]) -> None:
        """One collective. Unless they have agreed or a graph is being captured, the ranks first compare `what`."""
        if launcher.is_loading_only():
            self._transport.prepare(move)
            return
        self._peers.require_usable()
        self._calls += 1
        self._peers.call = f"call {self._calls}, {what}"
        if not (self._agreed or self._capturing):
            self._transport.prepare(move)
            self._peers.agree(self._peers.call)
        self._transport.begin(self._calls)
        move()

    def _check(self, x: torch.Tensor, *, summed: bool, has_rows: bool) -> None:
        if x.device != self.device:
            raise InputError(f"the tensor is on {x.device}, but the group is on {self.device}; use group.device")
        if summed:
            require_choice("dtype", dtype_name(x.dtype), DTYPES)
        if has_rows and not x.dim():
            raise InputError("the tensor has no dimension 0 to scatter or gather on")

    def _check_rows(self, rows: int | None, each: int) -> None:
        if rows is not None and not 0 <= rows <= self.size * each:
            raise InputError(f"{rows} rows were asked for, and the ranks hold {self.size * each}")

    def _chunks(self, start: int, stop: int, element_bytes: int) -> list[slice]:
        step = max(self._workspace_bytes // element_bytes // 16 * 16, 1)
        return [slice(first, min(first + step, stop)) for first in range(start, stop, step)]

    def _all_reduce(self, x: torch.Tensor, order: Order, *, in_place: bool = False) -> torch.Tensor:
        self._check(x, summed=True, has_rows=False)
        if self.size == 1:
            return x if in_place else x.clone(memory_format=torch.contiguous_format)
        source = x.contiguous().view(-1)
        out = source if in_place else torch.empty_like(source)

        def move() -> None:
            for start, stop, how in all_reduce_spans(order, self.size, x.numel(), x.itemsize):
                for chunk in self._chunks(start, stop, x.itemsize):
                    self._transport.all_reduce(source[chunk], out[chunk], how)

        self._call(f"all_reduce of {describe(x)}{self._transport.locate(out)} in order {order}", move)
        return out.view(x.shape)

    def _library_all_reduce(self, x: torch.Tensor) -> torch.Tensor:
        """The transport's fastest all-reduce, in whatever order that has."""
        if self.transport == "symmetric":
            if min(self.size, self._placement.sharing) > 1:
                # An early rank's waiting blocks could leave no room for the clusters of a late rank's cuBLAS kernel.
                self._call("a barrier", self._symmetric.meet)
            return self._all_reduce(x, Order("rank"))
        out = x.clone(memory_format=torch.contiguous_format) if self.transport == "nccl" else x.to("cpu", copy=True)
        self._meet(f"all_reduce of {describe(x)}")
        dist.all_reduce(out, group=self.process_group)
        return out.to(x.device)

    def _reduce_scatter(self, x: torch.Tensor, order: Order) -> torch.Tensor:
        self._check(x, summed=True, has_rows=True)
        if self.size == 1:
            return x.clone(memory_format=torch.contiguous_format)
        out = x.new_empty((ceil_div(len(x), self.size), *x.shape[1:]))
        source = collective_ops.padded_rows(x, self.size).contiguous().view(self.size, out.numel())
        how = reduce_scatter_sum(order, self.size, x.nbytes, self.rank)

        def move() -> None:
            for chunk in self._chunks(0, out.numel(), self.size * x.itemsize):
                self._transport.reduce_scatter(source[:, chunk], out.view(-1)[chunk], how)

        self._call(f"reduce_scatter of {describe(x)} in order {order}", move)
        return out

    def _all_gather(self, x: torch.Tensor, rows: int | None) -> torch.Tensor:
        self._check(x, summed=False, has_rows=True)
        self._check_rows(rows, len(x))
        if self.size == 1:
            return x[:rows].clone(memory_format=torch.contiguous_format)
        out = x.new_empty((self.size * len(x), *x.shape[1:]))
        bits = INTEGERS[x.itemsize]
        source, target = x.contiguous().view(-1).view(bits), out.view(bits).view(self.size, x.numel())

        def move() -> None:
            for chunk in self._chunks(0, x.numel(), x.itemsize):
                self._transport.all_gather(source[chunk], target[:, chunk])

        self._call(f"all_gather of {describe(x)}", move)
        return out[:rows]
