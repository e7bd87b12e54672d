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

_JOINED: Counter[str] = Counter()  # how often this process has joined each process group


class Member(NamedTuple):
    """What each rank tells the others as it joins."""

    view: View
    gpu: str  # its UUID, or "" on a CPU
    transport: str | None
    symmetric_buffers: int


def default_transport(device: str, size: int, local_size: int) -> str:
    """Return the fastest transport for a group of `size` ranks, with `local_size` ranks on this node."""
    if device == "cpu":
        return "gloo"
    return "symmetric" if size <= min(local_size, MAX_SYMMETRIC_RANKS) else "nccl"


def count_gpus() -> int:
    """Count the GPUs without starting CUDA. Raises `InputError` if there is no NVIDIA GPU."""
    gpus = torch.cuda.device_count()
    if not gpus:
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


def _process_group(group_or_mesh: Any) -> dist.ProcessGroup:
    """Return the process group that the user means, or raise `InputError` if this rank is not in one."""
    if not dist.is_initialized():
        raise InputError("torch.distributed is not initialised; call init_process_group first, or use launch")
    if isinstance(group_or_mesh, DeviceMesh):
        if group_or_mesh.ndim != 1:
            raise InputError(f'the mesh has {group_or_mesh.ndim} dimensions; give one of them, like mesh["tp"]')
        is_member = group_or_mesh.get_coordinate() is not None
        group_or_mesh = group_or_mesh.get_group() if is_member else dist.GroupMember.NON_GROUP_MEMBER
    if group_or_mesh is dist.GroupMember.NON_GROUP_MEMBER:
        raise InputError(f"rank {dist.get_rank()} is not in this process group; call this only on its members")
    group = dist.group.WORLD if group_or_mesh is None else group_or_mesh
    if not isinstance(group, dist.ProcessGroup):
        raise InputError(f"the process group is a {type(group_or_mesh).__name__}; give a ProcessGroup or a DeviceMesh")
    return group


def _device(requested: str | torch.device) -> torch.device:
    """Return this rank's device. A GPU must be the current one."""
    kind = str(requested).partition(":")[0]
    require_choice("device", kind, DEVICES)
    if kind == "cpu":
        return torch.device("cpu")
    count_gpus()
    current = torch.device("cuda", torch.cuda.current_device())
    if str(requested) not in ("cuda", str(current)):
        raise InputError(
            f"the device is {requested}, but the current one is {current}; call torch.cuda.set_device first"
        )
    return current


def _members(store: dist.Store, numbers: list[int], this_member: Member, timeout: float) -> list[Member]:
    """Tell the other ranks of this one, and return what all of them told. They must ask for the same set-up."""
    store.set(str(dist.get_rank()), json.dumps(this_member))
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
    """Raise `InputError` if these ranks cannot use the transport."""
    if transport == "nccl" and "nccl" not in backend and len(members) > 1:
        raise InputError(f"the nccl transport needs a process group with NCCL, and this one has {backend}")
    # PyTorch numbers each rendezvous with a counter in each process (pytorch/pytorch#196082).
    if transport == "symmetric" and len({member.symmetric_buffers for member in members}) > 1:
        raise InputError(
            "some of these ranks have shared symmetric memory without the others, so they cannot share it now; "
            'make the larger group first, or give transport="nccl"'
        )


def join(
    group_or_mesh: Any, device: str | torch.device | None, transport: str | None, timeout: float
) -> tuple[dist.ProcessGroup, dist.Store, Placement, str]:
    """Meet the other members of a process group, and return the arguments for a `Group` of them."""
    group = _process_group(group_or_mesh)
    numbers = dist.get_process_group_ranks(group)
    backend = str(dist.get_backend_config(group))
    if isinstance(group_or_mesh, DeviceMesh):
        default_device = group_or_mesh.device_type
    else:
        default_device = "cuda" if "nccl" in backend else "cpu"
    rank_device = _device(device or default_device)
    check_ranks(len(numbers), rank_device.type, transport, timeout)

    name = f"samesum-{group.group_name}-{numbers}"
    _JOINED[name] += 1
    store = dist.PrefixStore(f"{name}-{_JOINED[name]}", group.get_group_store())
    gpu = str(torch.cuda.get_device_properties(rank_device).uuid) if rank_device.type == "cuda" else ""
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
    return group, store, Placement(dist.get_rank(group), numbers, rank_device, sharing), transport
