"""Finds a process's place in a process group that its own program has made."""

import json
import os
import socket
import time
from collections import Counter
from itertools import permutations
from typing import Any, NamedTuple

import torch
import torch.distributed as dist
from torch.distributed.device_mesh import DeviceMesh

from samesum.core.errors import InputError, RankError, require_choice
from samesum.core.numerics.formats import ceil_div
from samesum.core.settings.placement import Machine, View
from samesum.core.settings.settings import DEVICES, MAX_SYMMETRIC_RANKS, check_ranks
from samesum.torch_backend.comm.channel import Placement
from samesum.torch_backend.comm.peers import time_left
from samesum.torch_backend.comm.transport import Transport

_JOINED: Counter[str] = Counter()  # how often, by process group


class Member(NamedTuple):
    view: View
    gpu: str  # its UUID, or "" on a CPU
    transport: str | None
    symmetric_buffers: int


def default_transport(device: str, size: int, local_size: int) -> str:
    if device == "cpu":
        return "gloo"
    return "symmetric" if size <= min(local_size, MAX_SYMMETRIC_RANKS) else "nccl"


def count_gpus() -> int:
    """Without starting CUDA."""
    if not (gpus := torch.cuda.device_count()):
        raise InputError("device cuda needs an NVIDIA GPU, and none was found; use device cpu")
    if torch.version.hip:
        raise InputError("ROCm is not supported; use device cpu")
    return gpus


def without_peer_access() -> list[tuple[int, int]]:
    """Return the pairs of visible GPUs of which the first cannot reach the second."""
    return [pair for pair in permutations(range(count_gpus()), 2) if not torch.cuda.can_device_access_peer(*pair)]


def view_of_gpus(node: str) -> View:
    """Describe the GPUs that this process sees."""
    gpus = [str(torch.cuda.get_device_properties(index).uuid) for index in range(count_gpus())]
    return View(node, gpus, [(gpus[a], gpus[b]) for a, b in without_peer_access()])


def allow_shared_gpu() -> None:
    os.environ["TORCH_SYMM_MEM_ALLOW_OVERLAPPING_DEVICES"] = "1"


def _process_group(given: Any) -> dist.ProcessGroup:
    if not dist.is_initialized():
        raise InputError("torch.distributed is not initialised; call init_process_group first, or use launch")
    if isinstance(given, DeviceMesh):
        if given.ndim != 1:
            raise InputError(f'the mesh has {given.ndim} dimensions; give one of them, like mesh["tp"]')
        given = dist.GroupMember.NON_GROUP_MEMBER if given.get_coordinate() is None else given.get_group()
    if given is dist.GroupMember.NON_GROUP_MEMBER:
        raise InputError(f"rank {dist.get_rank()} is not in this process group; call this only on its members")
    if not isinstance(found := dist.group.WORLD if given is None else given, dist.ProcessGroup):
        raise InputError(f"the process group is a {type(given).__name__}; give a ProcessGroup or a DeviceMesh")
    return found


def _device(given: str | torch.device) -> torch.device:
    require_choice("device", kind := str(given).partition(":")[0], DEVICES)
    if kind == "cpu":
        return torch.device("cpu")
    count_gpus()
    current = torch.device("cuda", torch.cuda.current_device())
    if str(given) not in ("cuda", str(current)):
        raise InputError(f"the device is {given}, but the current one is {current}; call torch.cuda.set_device first")
    return current


def _members(store: dist.Store, numbers: list[int], own: Member, timeout: float) -> list[Member]:
    store.set(str(dist.get_rank()), json.dumps(own))
    deadline = time.monotonic() + timeout
    for number in numbers:
        try:
            store.wait([str(number)], time_left(deadline))
        except RuntimeError:
            raise RankError(
                f"rank {number} stalled: rank {dist.get_rank()} waited {timeout:g} s for it in from_process_group; "
                "if it is only slow, raise the timeout"
            ) from None
    members = [Member(*json.loads(store.get(str(number)))) for number in numbers]
    if len({(bool(member.gpu), member.transport) for member in members}) > 1:
        raise InputError("the ranks gave from_process_group different devices or transports")
    return members


def _check_transport(transport: str, members: list[Member], backend: str) -> None:
    if transport == "nccl" and "nccl" not in backend and len(members) > 1:
        raise InputError(f"the nccl transport needs a process group with NCCL, and this one has {backend}")
    # PyTorch numbers each rendezvous with a counter in each process (pytorch/pytorch#196082).
    if transport == "symmetric" and len({member.symmetric_buffers for member in members}) > 1:
        raise InputError(
            "some of these ranks have shared symmetric memory without the others, so they cannot share it now; "
            'make the larger group first, or give transport="nccl"'
        )


def join(
    given: Any, device: str | torch.device | None, transport: str | None, timeout: float
) -> tuple[dist.ProcessGroup, dist.Store, Placement, str]:
    """The arguments of a `Group`."""
    group = _process_group(given)
    numbers, backend = dist.get_process_group_ranks(group), str(dist.get_backend_config(group))
    usual = given.device_type if isinstance(given, DeviceMesh) else "cuda" if "nccl" in backend else "cpu"
    own = _device(device or usual)
    check_ranks(len(numbers), own.type, transport, timeout)
    _JOINED[name := f"samesum-{group.group_name}-{numbers}"] += 1
    store = dist.PrefixStore(f"{name}-{_JOINED[name]}", group.get_group_store())
    gpu = str(torch.cuda.get_device_properties(own).uuid) if own.type == "cuda" else ""
    view = view_of_gpus(socket.gethostname()) if gpu else View("", [])
    members = _members(store, numbers, Member(view, gpu, transport, Transport.symmetric_buffers), timeout)
    machine = Machine([View(*member.view) for member in members], [member.gpu for member in members])
    transport = machine.transport([range(len(members))], transport) if gpu else "gloo"
    _check_transport(transport, members, backend)
    sharing = machine.sharing(len(members)) if gpu else 1
    if sharing > 1:
        allow_shared_gpu()
        # Ranks outside the group then share these GPUs too, and need room for their waiting blocks.
        sharing = max(sharing, ceil_div(int(os.environ.get("LOCAL_WORLD_SIZE", dist.get_world_size())), count_gpus()))
    return group, store, Placement(dist.get_rank(group), numbers, own, sharing), transport
