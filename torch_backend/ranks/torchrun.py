"""Jobs on ranks that torchrun has started."""

import atexit
import os
from functools import cache
from typing import Any

import torch.distributed as dist

from samesum.core.errors import InputError
from samesum.torch_backend.ranks.shipping import pack, unpack
from samesum.torch_backend.ranks.world import IDLE_WAIT, Job, World


@cache
def _store() -> dist.Store:
    store = dist.group.WORLD.get_group_store() if dist.group.WORLD else next(dist.rendezvous("env://"))[0]
    return dist.PrefixStore(f"samesum-{os.environ.get('TORCHELASTIC_RESTART_COUNT', 0)}", store)


def _leave() -> None:
    if dist.is_initialized():
        dist.destroy_process_group()


@cache
def _join(device: str) -> tuple[World, Any]:
    if not dist.is_initialized():
        atexit.register(_leave)
    rank, size, local_rank, local_size = (
        int(os.environ[name]) for name in ("RANK", "WORLD_SIZE", "LOCAL_RANK", "LOCAL_WORLD_SIZE")
    )
    world = World(dist.PrefixStore(device, _store()), rank, size, local_rank, local_size, device)
    return world, dist.new_group(timeout=IDLE_WAIT, backend="gloo")


def from_first_process(value: Any, device: str) -> Any:
    box = [value]
    dist.broadcast_object_list(box, 0, _join(device)[1])
    return box[0]


def run_on_existing_ranks(job: Job, device: str) -> list[Any]:
    """Every process gets all results."""
    world, everyone = _join(device)
    if job.size > world.size:
        raise InputError(f"{job.size} ranks are needed, but torchrun started {world.size}; raise --nproc-per-node")
    results: list[Any] = [None] * world.size
    dist.all_gather_object(results, pack(world.run(job)), everyone)
    return [unpack(result) for result in results[: job.size]]
