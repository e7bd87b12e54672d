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
from samesum.core.launchers import TORCHRUN, Place, keep_sockets_local
from samesum.torch_backend.comm.peers import PATIENCE, Peers
from samesum.torch_backend.ranks.replies import SurvivedFailure, first_cause, packed_failure
from samesum.torch_backend.ranks.shipping import pack, unpack
from samesum.torch_backend.ranks.world import IDLE_WAIT, Job, World, patience

QUIET_SECONDS = 10  # after this long, a rank says whom it is waiting for
_joined: dict[tuple[Place, str], "_Joined"] = {}
_stores: dict[Place, dist.Store] = {}


class _Joined(NamedTuple):
    """This process's connections to the launcher's other processes."""

    world: World
    everyone: Any  # a gloo process group, for pickled objects
    peers: Peers


def _await(absent: Callable[[], list[int]], place: Place, timeout: float) -> None:
    """Wait until `absent` lists no rank. Warn once of a long wait, and raise `RankError` for one that is too long."""
    started = time.monotonic()
    has_warned = False
    while ranks := absent():
        whom = f"rank {some_of(list(map(str, ranks)))} of {place.size} at {place.host}:{place.port}"
        waited = time.monotonic() - started
        if waited > patience(timeout):
            raise RankError(
                f"rank {place.rank} waited {waited:.0f} s for {whom}; see that it has started with the same "
                "MASTER_ADDR and MASTER_PORT, or raise the timeout"
            )
        if waited > QUIET_SECONDS and not has_warned:
            has_warned = True
            warn(f"rank {place.rank} is still waiting for {whom}")
        time.sleep(0.05)


def _without_listener(place: Place) -> list[int]:
    """Return [0] while rank 0's store does not listen yet, and then [].

    This tries a plain socket, because PyTorch would print a C++ stack for each failed attempt.
    """
    try:
        socket.create_connection((place.host, place.port), timeout=QUIET_SECONDS).close()
    except OSError:
        return [0]
    return []


def _loopback_listener(place: Place) -> int:
    """Open the store's socket. PyTorch's own would listen on every interface, whatever the address is."""
    family, *_, address = socket.getaddrinfo(place.host, place.port, type=socket.SOCK_STREAM)[0]
    return socket.create_server(address[:2], family=family).detach()


def _meet(place: Place, timeout: float) -> dist.Store:
    """Open the store at rank 0's address, and wait until all ranks have written the same world size to it."""
    if place.is_on_loopback:
        keep_sockets_local()
    if place.rank:
        _await(partial(_without_listener, place), place, timeout)
    try:
        wait = timedelta(seconds=PATIENCE)
        keys = [f"samesum-size-{rank}" for rank in range(place.size)]
        is_server = place.rank == 0
        listener = _loopback_listener(place) if place.is_on_loopback and is_server else None
        store = dist.TCPStore(
            place.host, place.port, None, is_server, wait, False, multi_tenant=True, master_listen_fd=listener
        )
        store.set(keys[place.rank], str(place.size))

        def absent() -> list[int]:
            sizes = {rank: int(store.get(key)) for rank, key in enumerate(keys) if store.check([key])}
            for rank, size in sizes.items():
                if size != place.size:
                    raise InputError(f"rank {rank} counts {size} ranks, and rank {place.rank} counts {place.size}")
            return sorted(set(range(place.size)) - sizes.keys())

        _await(absent, place, timeout)
    except (dist.DistError, OSError) as error:
        reason = str(error).partition("\n")[0]
        raise RankError(f"rank {place.rank} could not meet the others at {place.host}:{place.port}: {reason}") from None
    return store


def _store(place: Place, timeout: float) -> dist.Store:
    """Return the store that the processes share: that of torch.distributed or of torchrun, or else a new one."""
    if place not in _stores:
        if dist.group.WORLD:
            store = dist.group.WORLD.get_group_store()
        elif TORCHRUN in os.environ:
            store = next(dist.rendezvous("env://"))[0]
        else:
            store = _meet(place, timeout)
        _stores[place] = dist.PrefixStore(f"samesum-{os.environ.get('TORCHELASTIC_RESTART_COUNT', 0)}", store)
    return _stores[place]


def _leave() -> None:
    if dist.is_initialized():
        dist.destroy_process_group()


def _join(place: Place, device: str, timeout: float) -> _Joined:
    """Connect to the other processes, unless an earlier call has done so."""
    if (place, device) not in _joined:
        store = dist.PrefixStore(device, _store(place, timeout))
        if not dist.is_initialized():
            atexit.register(_leave)
        node = f"{socket.gethostname()} {os.environ.get('GROUP_RANK')}"  # every agent of torchrun counts as one
        world = World(store, place.rank, place.size, node, device)
        peers = Peers(dist.PrefixStore("processes", store), place.rank, range(place.size))
        _joined[place, device] = _Joined(world, dist.new_group(timeout=IDLE_WAIT, backend="gloo"), peers)
    return _joined[place, device]


def _gather_at(call: str, place: Place, device: str, timeout: float) -> _Joined:
    """Wait until all processes make this call.

    Between two calls a process may do anything for any time, such as write a save or evaluate a model. So this wait is
    long. It ends at once if a process dies, or makes another call.
    """
    joined = _join(place, device, timeout)
    joined.peers.timeout = max(IDLE_WAIT.total_seconds(), patience(timeout))
    if disagreement := joined.peers.compare(call):
        raise RankError(f"{disagreement}. Under a launcher, all processes must make the same calls")
    return joined


def all_come_to(call: str, place: Place, device: str, timeout: float) -> bool:
    """Say whether all processes reach this call in time, when an error has sent this one there.

    Those that are at another call get a `RankError` from the first try, which may bring them here for the second.
    """
    peers = _join(place, device, timeout).peers
    peers.timeout = patience(timeout)
    try:
        return not peers.compare(call) or not peers.compare(call)
    except RankError:
        return False


def from_first_process(value: Any, place: Place, device: str, timeout: float) -> Any:
    """Return rank 0's `value` in every process. All of them call this together."""
    joined = _gather_at("a message from rank 0", place, device, timeout)
    box = [value]
    dist.broadcast_object_list(box, 0, joined.everyone)
    return box[0]


def processes_where(flag: bool, call: str, place: Place, device: str, timeout: float) -> list[int]:
    """Return the processes in which `flag` is set. All of them make this `call` together."""
    by_rank = _gather_at(call, place, device, timeout).peers.share(call, [flag])
    return [rank for rank, [is_set] in enumerate(by_rank) if is_set]


def differing_processes(texts: Mapping[str, str], place: Place, device: str, timeout: float) -> dict[str, list[int]]:
    """Return, by the name of each text, the processes that have another than the first process."""
    call = f"the comparison of {' and '.join(texts)}"
    digests = [int.from_bytes(hashlib.blake2b(text.encode(), digest_size=7).digest()) for text in texts.values()]
    by_rank = _gather_at(call, place, device, timeout).peers.share(call, digests)
    return {
        name: [rank for rank, row in enumerate(by_rank) if row[column] != by_rank[0][column]]
        for column, name in enumerate(texts)
    }


def _run_and_survive(job: Job, joined: _Joined) -> Any:
    """Run a job with `keep_alive`. If it fails in any process, all raise the same cause."""
    result = None
    failure = None
    try:
        result = joined.world.run(job)
    except Exception as error:
        failure = packed_failure(error)
        joined.peers.timeout = job.patience
    flags_by_rank = joined.peers.share("the end of a job", [failure is not None])
    if not any(has_failed for [has_failed] in flags_by_rank):
        return result
    failures: list[Any] = [None] * joined.world.size
    dist.all_gather_object(failures, failure, joined.everyone)
    cause = first_cause({rank: unpack(packed) for rank, packed in enumerate(failures) if packed})
    assert cause
    raise SurvivedFailure(cause)


def run_on_existing_ranks(job: Job, place: Place, device: str) -> list[Any]:
    """Run a job, and return all ranks' results in every process.

    If the results are for the first process alone, the others get an empty list.
    """
    joined = _gather_at("the start of a job", place, device, job.timeout)
    packed = pack(_run_and_survive(job, joined) if job.keep_alive else joined.world.run(job))
    results: list[Any] = [None] * place.size
    if not job.results_to_first:
        dist.all_gather_object(results, packed, joined.everyone)
    elif place.rank:
        dist.gather_object(packed, None, 0, joined.everyone)
        return []
    else:
        dist.gather_object(packed, results, 0, joined.everyone)
    return [unpack(result) for result in results[: job.size]]
