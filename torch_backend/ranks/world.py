"""One process's place among the ranks, however they were started."""

import json
import os
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist

from samesum.core.errors import InputError
from samesum.core.numerics.formats import ceil_div
from samesum.core.settings.placement import Machine, View
from samesum.core.settings.settings import DEFAULT_TIMEOUT
from samesum.torch_backend.comm.channel import Placement
from samesum.torch_backend.comm.peers import PATIENCE
from samesum.torch_backend.ranks.group import Group
from samesum.torch_backend.ranks.joining import allow_shared_gpu, count_gpus, view_of_gpus

# Ranks that sit a job out wait this long for its results. A rank that dies ends the wait at once.
IDLE_WAIT = timedelta(days=1)


def patience(timeout: float) -> float:
    """Scale the long wait for a busy rank as the user has scaled the ordinary `timeout`."""
    return PATIENCE * timeout / DEFAULT_TIMEOUT


@dataclass(frozen=True)
class Job:
    """A request to run `fn(group)` on the first `size` ranks, which form `replicas` equal groups."""

    fn: Callable[[Group], Any]
    size: int
    transport: str | None  # with None, each group takes the fastest that applies
    timeout: float
    replicas: int
    keep_alive: bool = False  # the ranks hold something of value, so an error in `fn` must not end them
    reconnects: bool = False  # the job before ended in such an error, so the ranks must reconnect first
    results_to_first: bool = False  # under another launcher, only the first process needs the results

    @property
    def patience(self) -> float:
        """The seconds to wait for a rank that may be starting, loading or compiling."""
        return patience(self.timeout)


class SymmetricReach:
    """Tracks how many ranks can still share symmetric memory.

    PyTorch numbers each rendezvous with a counter in each process, so ranks that sat one out can never join a later one
    (pytorch/pytorch#196082).
    """

    def __init__(self, ranks: int) -> None:
        self.ranks = ranks

    def admit(self, size: int, transport: str) -> bool:
        """Say whether a job on the first `size` ranks can run. One on symmetric memory limits later ones there."""
        if transport != "symmetric" or size == 1:
            return True
        if size > self.ranks:
            return False
        self.ranks = size
        return True


def ranks_per_gpu(local_ranks: int) -> int:
    return ceil_div(local_ranks, count_gpus())


def _allow_shared_gpu(rank: int) -> None:
    """Set the variables that let symmetric memory and NCCL work between ranks on one GPU."""
    allow_shared_gpu()
    # NCCL refuses two ranks on one GPU unless they seem to be on different hosts.
    os.environ["NCCL_HOSTID"] = f"samesum-rank-{rank}"
    for name, value in {"NET": "Socket", "IB_DISABLE": "1", "RAS_ENABLE": "0"}.items():
        os.environ.setdefault(f"NCCL_{name}", value)


@contextmanager
def _with_variables(variables: Mapping[str, str]) -> Iterator[None]:
    """Set environment variables for the block."""
    earlier = {name: os.environ[name] for name in variables if name in os.environ}
    os.environ.update(variables)
    try:
        yield
    finally:
        for name in variables:
            del os.environ[name]
        os.environ.update(earlier)


def _machine(store: dist.Store, rank: int, size: int, node: str) -> Machine:
    """Tell the other ranks which GPUs this one sees, and return what all of them see."""
    store.set(f"view {rank}", json.dumps(view_of_gpus(node)))
    return Machine([View(*json.loads(store.get(f"view {peer}"))) for peer in range(size)])


class World:
    """Chooses this process's device, starts torch.distributed, and runs jobs. Groups are kept for later jobs."""

    def __init__(self, store: dist.Store, rank: int, size: int, node: str, device: str) -> None:
        self.rank = rank
        self.size = size
        self._store = store
        self._device = torch.device("cpu")
        self._machine = _machine(store, rank, size, node) if device == "cuda" else None
        if self._machine:
            if self._machine.sharing(size) > 1:
                _allow_shared_gpu(rank)
            self._device = torch.device("cuda", self._machine.index(rank))
            torch.cuda.set_device(self._device)
        if not dist.is_initialized():
            world_store = dist.PrefixStore("default", store)
            with _with_variables(self.local_rank_variable):
                dist.init_process_group(self._backend, store=world_store, rank=rank, world_size=size, timeout=IDLE_WAIT)
        self._reach = SymmetricReach(size)
        self._groups: dict[tuple[range, int, str], Group | None] = {}

    @property
    def local_rank_variable(self) -> dict[str, str]:
        """The environment variable `LOCAL_RANK`, set to this rank's GPU.

        From torch 2.16 on, a new NCCL group takes the GPU that this variable names, and not the current one.
        """
        return {"LOCAL_RANK": str(self._device.index)} if self._device.type == "cuda" else {}

    @property
    def _backend(self) -> str:
        return "cpu:gloo,cuda:nccl" if self._device.type == "cuda" else "gloo"

    def _transport(self, groups: list[range], job: Job) -> str:
        """Choose the transport for groups of these ranks. Raises `InputError` if it cannot reach them any more."""
        transport = self._machine.transport(groups, job.transport) if self._machine else "gloo"
        if len(groups[0]) > 1 and not self._reach.admit(job.size, transport):
            raise InputError(
                f"symmetric memory cannot grow from {self._reach.ranks} of the launcher's ranks to {job.size}; "
                "run the larger job first, or use nccl"
            )
        return transport

    def _group(self, ranks: range, job: Job, transport: str) -> Group | None:
        """Return the group of these ranks, or None if this rank is no member.

        Every rank must call this, member or not, because `new_group` needs them all.
        """
        key = (ranks, job.size, transport)
        if key not in self._groups:
            with _with_variables(self.local_rank_variable):
                process_group = dist.new_group(list(ranks), timedelta(seconds=PATIENCE), self._backend)
            sharing = self._machine.sharing(job.size) if self._machine else 1
            store = dist.PrefixStore(str(key), self._store)
            placement = Placement(self.rank - ranks.start, ranks, self._device, sharing)
            self._groups[key] = Group(process_group, store, placement, transport) if self.rank in ranks else None
        return self._groups[key]

    @property
    def failure(self) -> str | None:
        """Why a group was retired, if one was. A job may have caught the error."""
        failures = (group.channel.peers.failure for group in self._groups.values() if group)
        return next(filter(None, failures), None)

    def run(self, job: Job) -> Any:
        """Run a job, and return its result. A rank that the job leaves out returns None."""
        all_ranks = range(job.size)
        replica_size = job.size // job.replicas
        ranks_by_replica = [range(first, first + replica_size) for first in range(0, job.size, replica_size)]
        group_transport = self._transport([all_ranks], job)
        replica_transport = self._transport(ranks_by_replica, job)
        group = self._group(all_ranks, job, group_transport)
        replicas = [self._group(ranks, job, replica_transport) for ranks in ranks_by_replica]
        if group is None:
            return None
        group.replica = next(filter(None, replicas))
        group.channel.replica = group.replica.channel
        try:
            if job.reconnects:
                group.channel.reconnect()
            with group.channel.job(job.timeout):
                return job.fn(group)
        except Exception:
            if job.keep_alive:
                group.channel.hang_up()
            raise
