"""Jobs on ranks that another program has started."""

import atexit
import hashlib
import os
import socket
import time
from collections.abc import Callable, Mapping
from datetime import timedelta
from functools import partial
from typing import Any, NamedTuple

import torch.distributed as dist

from samesum.core.errors import InputError, RankError, some_of, warn
from samesum.core.launchers import TORCHRUN, Place
from samesum.core.serving.settings import DEFAULT_TIMEOUT
from samesum.torch_backend.comm.peers import PATIENCE, Peers
from samesum.torch_backend.ranks.shipping import pack, unpack
from samesum.torch_backend.ranks.world import IDLE_WAIT, Job, World

JOINING = PATIENCE / DEFAULT_TIMEOUT  # timeouts that ranks wait for each other to start
QUIET_SECONDS = 10  # after which a rank says whom it is waiting for
_joined: dict[tuple[Place, str], "_Joined"] = {}
_stores: dict[Place, dist.Store] = {}


class _Joined(NamedTuple):
    world: World
    everyone: Any
    peers: Peers


def _await(absent: Callable[[], list[int]], place: Place, timeout: float) -> None:
    started, has_said = time.monotonic(), False
    while ranks := absent():
        whom = f"rank {some_of(list(map(str, ranks)))} of {place.size} at {place.host}:{place.port}"
        if (waited := time.monotonic() - started) > JOINING * timeout:
            raise RankError(
                f"rank {place.rank} waited {waited:.0f} s for {whom}; see that it has started with the same "
                "MASTER_ADDR and MASTER_PORT, or raise the timeout"
            )
        if waited > QUIET_SECONDS and not has_said:
            has_said = True
            warn(f"rank {place.rank} is still waiting for {whom}")
        time.sleep(0.05)


def _without_listener(place: Place) -> list[int]:
    """PyTorch would print a C++ stack for each attempt."""
    try:
        socket.create_connection((place.host, place.port), timeout=QUIET_SECONDS).close()
    except OSError:
        return [0]
    return []


def _meet(place: Place, timeout: float) -> dist.Store:
    if place.rank:
        _await(partial(_without_listener, place), place, timeout)
    try:
        wait, keys = timedelta(seconds=PATIENCE), [f"samesum-size-{rank}" for rank in range(place.size)]
        store = dist.TCPStore(place.host, place.port, None, not place.rank, wait, False, multi_tenant=True)
        store.set(keys[place.rank], str(place.size))

        def absent() -> list[int]:
            sizes = {rank: int(store.get(key)) for rank, key in enumerate(keys) if store.check([key])}
            for rank, size in sizes.items():
                if size != place.size:
                    raise InputError(f"rank {rank} counts {size} ranks, and rank {place.rank} counts {place.size}")
            return sorted(set(range(place.size)) - sizes.keys())

        _await(absent, place, timeout)
    except dist.DistError as error:
        reason = str(error).partition("\n")[0]
        raise RankError(f"rank {place.rank} could not meet the others at {place.host}:{place.port}: {reason}") from None
    return store


def _store(place: Place, timeout: float) -> dist.Store:
    if place not in _stores:
        if dist.group.WORLD:
            store = dist.group.WORLD.get_group_store()
        else:
            store = next(dist.rendezvous("env://"))[0] if TORCHRUN in os.environ else _meet(place, timeout)
        _stores[place] = dist.PrefixStore(f"samesum-{os.environ.get('TORCHELASTIC_RESTART_COUNT', 0)}", store)
    return _stores[place]


def _leave() -> None:
    if dist.is_initialized():
        dist.destroy_process_group()


def _join(place: Place, device: str, timeout: float) -> _Joined:
    if (place, device) not in _joined:
        store = dist.PrefixStore(device, _store(place, timeout))
        if not dist.is_initialized():
            atexit.register(_leave)
        node = f"{socket.gethostname()} {os.environ.get('GROUP_RANK')}"  # every agent of torchrun counts as one
        world = World(store, place.rank, place.size, node, device)
        peers = Peers(dist.PrefixStore("processes", store), place.rank, range(place.size))
        peers.timeout = PATIENCE
        _joined[place, device] = _Joined(world, dist.new_group(timeout=IDLE_WAIT, backend="gloo"), peers)
    return _joined[place, device]


def from_first_process(value: Any, place: Place, device: str, timeout: float) -> Any:
    box = [value]
    dist.broadcast_object_list(box, 0, _join(place, device, timeout).everyone)
    return box[0]


def require_same(texts: Mapping[str, str], place: Place, device: str, timeout: float) -> None:
    """In every process. They are named for the error."""
    digests = [int.from_bytes(hashlib.blake2b(text.encode(), digest_size=7).digest()) for text in texts.values()]
    by_rank = _join(place, device, timeout).peers.share(f"the comparison of {' and '.join(texts)}", digests)
    for name, (first, *others) in zip(texts, zip(*by_rank, strict=True), strict=True):
        if odd := [str(rank) for rank, digest in enumerate(others, 1) if digest != first]:
            raise RankError(
                f"rank {some_of(odd)} has other {name} than rank 0. A launcher's processes run one engine together; "
                'for an engine in each, use launcher="own"'
            )


def run_on_existing_ranks(job: Job, place: Place, device: str) -> list[Any]:
    """Every process gets all results."""
    world, everyone, _ = _join(place, device, job.timeout)
    results: list[Any] = [None] * world.size
    dist.all_gather_object(results, pack(world.run(job)), everyone)
    return [unpack(result) for result in results[: job.size]]
