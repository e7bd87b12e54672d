"""Jobs on ranks that another program has started."""

import atexit
import os
import socket
from datetime import timedelta
from functools import cache
from typing import Any

import torch.distributed as dist

from samesum.core.errors import RankError
from samesum.core.launchers import TORCHRUN, Place
from samesum.torch_backend.comm.peers import PATIENCE
from samesum.torch_backend.ranks.shipping import pack, unpack
from samesum.torch_backend.ranks.world import IDLE_WAIT, Job, World


@cache
def _store(place: Place) -> dist.Store:
    if dist.group.WORLD:
        store = dist.group.WORLD.get_group_store()
    elif TORCHRUN in os.environ:
        store = next(dist.rendezvous("env://"))[0]
    else:
        try:
            wait = timedelta(seconds=PATIENCE)
            store = dist.TCPStore(place.host, place.port, place.size, not place.rank, wait, multi_tenant=True)
        except (RuntimeError, ValueError, TypeError) as error:
            reason = str(error).partition("\n")[0]
            raise RankError(
                f"rank {place.rank} could not meet the others at {place.host}:{place.port} ({reason}); "
                "set MASTER_ADDR and MASTER_PORT"
            ) from None
    return dist.PrefixStore(f"samesum-{os.environ.get('TORCHELASTIC_RESTART_COUNT', 0)}", store)


def _leave() -> None:
    if dist.is_initialized():
        dist.destroy_process_group()


@cache
def _join(place: Place, device: str) -> tuple[World, Any]:
    if not dist.is_initialized():
        atexit.register(_leave)
    node = f"{socket.gethostname()} {os.environ.get('GROUP_RANK')}"  # every agent of torchrun counts as one
    world = World(dist.PrefixStore(device, _store(place)), place.rank, place.size, node, device)
    return world, dist.new_group(timeout=IDLE_WAIT, backend="gloo")


def from_first_process(value: Any, place: Place, device: str) -> Any:
    box = [value]
    dist.broadcast_object_list(box, 0, _join(place, device)[1])
    return box[0]


def run_on_existing_ranks(job: Job, place: Place, device: str) -> list[Any]:
    """Every process gets all results."""
    world, everyone = _join(place, device)
    results: list[Any] = [None] * world.size
    dist.all_gather_object(results, pack(world.run(job)), everyone)
    return [unpack(result) for result in results[: job.size]]
