"""One process's place among the ranks, however they were started."""

import os
from collections.abc import Callable
from dataclasses import dataclass
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist

from samesum.core.errors import InputError
from samesum.core.numerics.formats import ceil_div
from samesum.torch_backend.comm.channel import Placement
from samesum.torch_backend.comm.peers import PATIENCE
from samesum.torch_backend.ranks.group import Group
from samesum.torch_backend.ranks.joining import allow_shared_gpu, count_gpus

# Ranks that sit a job out wait this long for its results. A rank that dies ends the wait at once.
IDLE_WAIT = timedelta(days=1)


@dataclass(frozen=True)
class Job:
    """`fn(group)` on the first `size` ranks."""

    fn: Callable[[Group], Any]
    size: int
    transport: str
    timeout: float
    replicas: int


class SymmetricReach:
    """How many ranks can still share symmetric memory.

    PyTorch numbers each rendezvous with a counter in each process, so ranks that sat one out can never join a later
    one (pytorch/pytorch#196082).
    """

    def __init__(self, ranks: int) -> None:
        self.ranks = ranks

    def admit(self, size: int, transport: str) -> bool:
        if transport != "symmetric" or size == 1:
            return True
        if size > self.ranks:
            return False
        self.ranks = size
        return True


def ranks_per_gpu(local_ranks: int) -> int:
    return ceil_div(local_ranks, count_gpus())


def _allow_shared_gpu(rank: int) -> None:
    allow_shared_gpu()
    # NCCL refuses two ranks on one GPU unless they seem to be on different hosts.
    os.environ["NCCL_HOSTID"] = f"samesum-rank-{rank}"
    for name, value in {"NET": "Socket", "IB_DISABLE": "1", "RAS_ENABLE": "0"}.items():
        os.environ.setdefault(f"NCCL_{name}", value)


class World:
    def __init__(self, store: dist.Store, rank: int, size: int, local_rank: int, local_size: int, device: str) -> None:
        self.rank, self.size = rank, size
        self._store, self._local_size = store, local_size
        self._device = torch.device("cpu")
        if device == "cuda":
            if ranks_per_gpu(local_size) > 1:
                _allow_shared_gpu(rank)
            self._device = torch.device("cuda", local_rank % torch.cuda.device_count())
            torch.cuda.set_device(self._device)
        if not dist.is_initialized():
            world_store = dist.PrefixStore("default", store)
            dist.init_process_group(self._backend, store=world_store, rank=rank, world_size=size, timeout=IDLE_WAIT)
        self._reach = SymmetricReach(local_size)
        self._groups: dict[tuple[range, int, str], Group | None] = {}

    @property
    def _backend(self) -> str:
        return "cpu:gloo,cuda:nccl" if self._device.type == "cuda" else "gloo"

    def _admit(self, size: int, transport: str) -> None:
        if transport == "symmetric" and size > self._local_size:
            raise InputError("the symmetric transport stays within one node; use nccl")
        if not self._reach.admit(size, transport):
            raise InputError(
                f"symmetric memory cannot grow from {self._reach.ranks} of the launcher's ranks to {size}; "
                "run the larger job first, or use nccl"
            )

    def _group(self, ranks: range, job: Job) -> Group | None:
        """Every rank calls this, members or not, because `new_group` needs them all."""
        if (key := (ranks, job.size, job.transport)) not in self._groups:
            members = dist.new_group(list(ranks), timedelta(seconds=PATIENCE), self._backend)
            sharing = ranks_per_gpu(min(job.size, self._local_size)) if self._device.type == "cuda" else 1
            store = dist.PrefixStore(str(key), self._store)
            placement = Placement(self.rank - ranks.start, ranks, self._device, sharing)
            self._groups[key] = Group(members, store, placement, job.transport) if self.rank in ranks else None
        return self._groups[key]

    @property
    def failure(self) -> str | None:
        """Why a group was retired, if one was. A job may have caught the error."""
        failures = (group.channel.peers.failure for group in self._groups.values() if group)
        return next(filter(None, failures), None)

    def run(self, job: Job) -> Any:
        self._admit(job.size, job.transport)
        group, each = self._group(range(job.size), job), job.size // job.replicas
        replicas = [self._group(range(first, first + each), job) for first in range(0, job.size, each)]
        if group is None:
            return None
        group.replica = next(filter(None, replicas))
        group.channel.replica = group.replica.channel
        with group.channel.job(job.timeout):
            return job.fn(group)
