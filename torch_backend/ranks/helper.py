"""The process that forks the ranks and cleans up after them.

It imports torch once and never starts CUDA, so a fork is safe and quick. It ends the ranks and the MPS daemon when
its pipe to the launcher closes, which also happens if the launcher is killed. So it and the ranks ignore signals to
end: a scheduler sends those to every process of a job, and the launcher may first want to save what the ranks hold.
"""

import ctypes
import gc
import math
import os
import signal
import sys
import tempfile
from contextlib import ExitStack, suppress
from importlib import import_module
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Any, NamedTuple, NoReturn

import torch
import torch.distributed as dist

from samesum.core.errors import InputError
from samesum.core.interrupts import ENDING_SIGNALS, stop_requests_from
from samesum.core.launchers import keep_sockets_local
from samesum.core.notes import listening
from samesum.torch_backend.ranks.mps import private_mps
from samesum.torch_backend.ranks.replies import Reply, packed_failure
from samesum.torch_backend.ranks.shipping import pack, unpack
from samesum.torch_backend.ranks.world import Job, World, ranks_per_gpu

_PR_SET_PDEATHSIG = 1
TICK = 0.05  # seconds between two looks at the ranks
STOP_REQUEST = b"stop"


class News(NamedTuple):
    """What a rank sends while the job runs."""

    content: Any


class Ended(NamedTuple):
    """Tells the launcher that a rank's process has ended."""

    rank: int
    code: int  # the exit status, or minus the signal


class Stopped(NamedTuple):
    """Tells the launcher that a signal has kept a rank stopped for about so long."""

    rank: int
    seconds: float


def _run_job(pipe: Connection, world: World, job: Job) -> bytes:
    """Return the packed reply. All that the launcher sends during a job is a request to stop."""
    with listening(lambda content: pipe.send_bytes(pack(News(content)))), stop_requests_from(pipe.poll):
        return pack(Reply(world.run(job), retired=world.failure))


def _serve(pipe: Connection, rank: int, size: int, device: str, folder: Path) -> None:
    """Run the jobs that arrive on the pipe, one after the other, and reply to each."""
    world = None
    while True:
        message = pipe.recv_bytes()
        if message == STOP_REQUEST:
            continue  # its job has ended
        sys.path[:], directory, packed_job = unpack(message)
        with suppress(OSError):  # it may have been deleted, and most jobs do not need it
            os.chdir(directory)
        try:
            if world is None:
                world = World(dist.FileStore(str(folder / "store"), size), rank, size, "", device)
                os.environ.update(world.local_rank_variable)  # for the process groups that a job makes itself
            reply = _run_job(pipe, world, unpack(packed_job))
        except BaseException as error:
            reply = packed_failure(error)
        sys.stdout.flush()
        pipe.send_bytes(reply)


def _become_rank(pipes: list[int], rank: int, device: str, folder: Path) -> NoReturn:
    """Turn this forked process into a rank. On Linux it dies when the helper does."""
    try:
        if sys.platform == "linux":
            ctypes.CDLL(None).prctl(_PR_SET_PDEATHSIG, signal.SIGKILL)
        for other in pipes[:rank] + pipes[rank + 1 :]:
            os.close(other)
        os.set_inheritable(pipes[rank], False)
        torch.set_num_threads(max(1, torch.get_num_threads() // len(pipes)))
        _serve(Connection(pipes[rank]), rank, len(pipes), device, folder)
    finally:
        os._exit(1)


def _load_triton() -> None:
    """Load Triton once for all ranks, because it hashes its own library before it looks in its cache."""
    import_module("samesum.torch_backend.comm.symmetric")
    import_module("triton.runtime.cache").triton_key()


def _take_turns(ranks: int) -> None:
    """Use batch scheduling if there are fewer cores than ranks.

    A woken thread must then not preempt a sender, because gloo spins until that sender frees its lock.
    """
    if sys.platform != "linux" or ranks <= len(os.sched_getaffinity(0)):
        return
    with suppress(OSError):  # a sandbox may forbid it
        if os.sched_getscheduler(0) == os.SCHED_OTHER:
            os.sched_setscheduler(0, os.SCHED_BATCH, os.sched_param(0))


def _end(ranks: dict[int, int]) -> None:
    """Kill the ranks, which are given by process id, and wait for them."""
    for pid in ranks:
        os.kill(pid, signal.SIGKILL)
    for pid in ranks:
        os.waitpid(pid, 0)


def _watch(launcher: Connection, ranks: dict[int, int]) -> None:
    """Tell the launcher of each rank that ends, and kill one that stays stopped for the job's timeout.

    `ranks` gives the rank of each process id. The launcher sends the timeout as a job starts and infinity as it ends,
    and closes the pipe to end the ranks. Time is counted in ticks, so it stands still when the whole program is
    suspended.
    """
    timeout = math.inf
    stopped_seconds: dict[int, float] = {}  # by process id
    while True:
        if launcher.poll(TICK):
            timeout = launcher.recv()
            stopped_seconds = dict.fromkeys(stopped_seconds, 0.0)
            continue
        for pid in list(ranks):
            changed, status = os.waitpid(pid, os.WNOHANG | os.WUNTRACED | os.WCONTINUED)
            if changed:
                stopped_seconds.pop(pid, None)
                if os.WIFSTOPPED(status):
                    stopped_seconds[pid] = 0.0
                elif not os.WIFCONTINUED(status):
                    launcher.send(Ended(ranks.pop(pid), os.waitstatus_to_exitcode(status)))
        for pid in list(stopped_seconds):
            stopped_seconds[pid] += TICK
            if stopped_seconds[pid] >= timeout:
                launcher.send(Stopped(ranks[pid], timeout))
                del stopped_seconds[pid]
                os.kill(pid, signal.SIGKILL)  # which also frees a launcher that is still writing the job to it


def main(device: str, launcher_pipe: int, pipes: list[int]) -> None:
    """Fork a rank for each of the `pipes`, and watch them until the launcher closes its own pipe.

    The first message to the launcher is None once the ranks are up, or else the error that kept them from starting.
    """
    launcher = Connection(launcher_pipe)
    for number in (signal.SIGINT, *ENDING_SIGNALS):
        signal.signal(number, signal.SIG_IGN)
    keep_sockets_local()
    with suppress(ConnectionError, EOFError), ExitStack() as cleanup:
        folder = Path(cleanup.enter_context(tempfile.TemporaryDirectory(prefix="samesum-")))
        try:
            if device == "cuda" and ranks_per_gpu(len(pipes)) > 1:
                cleanup.enter_context(private_mps(folder, torch.cuda.device_count()))
        except InputError as error:
            launcher.send(error)
            return
        if device == "cuda":
            _load_triton()
        else:
            _take_turns(len(pipes))
        gc.freeze()  # or each rank's collector would walk, and so copy, every object that the imports made
        gc.enable()  # it was off for them, because they leave little garbage
        ranks: dict[int, int] = {}
        cleanup.callback(_end, ranks)
        for rank in range(len(pipes)):
            pid = os.fork()
            if pid == 0:
                launcher.close()
                _become_rank(pipes, rank, device, folder)
            ranks[pid] = rank
        for pipe in pipes:
            os.close(pipe)
        launcher.send(None)
        _watch(launcher, ranks)
