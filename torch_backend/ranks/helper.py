"""The process that forks the ranks and cleans up after them.

It imports torch once and never starts CUDA, so a fork is safe and quick. It ends the ranks and the MPS daemon when
its pipe to the launcher closes, which also happens if the launcher is killed.
"""

import ctypes
import gc
import math
import os
import signal
import sys
import tempfile
import traceback
from contextlib import ExitStack, suppress
from importlib import import_module
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Any, NamedTuple, NoReturn
from unittest import SkipTest

import torch
import torch.distributed as dist

from samesum.core.errors import InputError
from samesum.core.notes import listening
from samesum.torch_backend.ranks.mps import private_mps
from samesum.torch_backend.ranks.shipping import pack, unpack
from samesum.torch_backend.ranks.world import World, ranks_per_gpu

_PR_SET_PDEATHSIG = 1
TICK = 0.05  # seconds between two looks at the ranks


class Reply(NamedTuple):
    """What a rank sends back for a job."""

    result: Any = None
    error: BaseException | None = None
    trace: str = ""
    retired: str | None = None  # why the rank's group can no longer be used


class News(NamedTuple):
    """What a rank sends while the job runs."""

    content: Any


class Ended(NamedTuple):
    rank: int
    code: int  # the exit status, or minus the signal


class Stopped(NamedTuple):
    """A signal has held the rank for about so long."""

    rank: int
    seconds: float


def _failed(error: BaseException) -> bytes:
    trace = "".join(traceback.format_exception(error))
    if "pytest" in sys.modules and isinstance(error, sys.modules["pytest"].skip.Exception):
        error = SkipTest(str(error))  # pytest's own class does not survive pickling
    try:
        unpack(reply := pack(Reply(error=error, trace=trace)))
    except Exception:  # not every exception survives pickling
        reply = pack(Reply(error=RuntimeError(f"{type(error).__name__}: {error}"), trace=trace))
    return reply


def _serve(pipe: Connection, rank: int, size: int, device: str, folder: Path) -> None:
    world = None
    while True:
        sys.path[:], directory, packed_job = unpack(pipe.recv_bytes())
        try:
            os.chdir(directory)
            world = world or World(dist.FileStore(str(folder / "store"), size), rank, size, "", device)
            with listening(lambda content: pipe.send_bytes(pack(News(content)))):
                reply = pack(Reply(world.run(unpack(packed_job)), retired=world.failure))
        except BaseException as error:
            reply = _failed(error)
        sys.stdout.flush()
        pipe.send_bytes(reply)


def _become_rank(pipes: list[int], rank: int, device: str, folder: Path) -> NoReturn:
    try:
        signal.signal(signal.SIGTERM, signal.SIG_DFL)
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
    """Once, and not in each rank: Triton hashes its own library before it looks in its cache."""
    import_module("samesum.torch_backend.comm.symmetric")
    import_module("triton.runtime.cache").triton_key()


def _take_turns(ranks: int) -> None:
    """With fewer cores than ranks, a woken thread must not preempt a sender: gloo spins until that frees its lock."""
    if sys.platform != "linux" or ranks <= len(os.sched_getaffinity(0)):
        return
    with suppress(OSError):  # a sandbox may forbid it
        if os.sched_getscheduler(0) == os.SCHED_OTHER:
            os.sched_setscheduler(0, os.SCHED_BATCH, os.sched_param(0))


def _end(ranks: dict[int, int]) -> None:
    for pid in ranks:
        os.kill(pid, signal.SIGKILL)
    for pid in ranks:
        os.waitpid(pid, 0)


def _watch(launcher: Connection, ranks: dict[int, int]) -> None:
    """The launcher sends a job's timeout as it starts and infinity as it ends, and closes the pipe to end the ranks.

    Time is counted in ticks, so it stands still when the whole program is suspended.
    """
    timeout, held = math.inf, dict[int, float]()
    while True:
        if launcher.poll(TICK):
            timeout, held = launcher.recv(), dict.fromkeys(held, 0.0)
            continue
        for pid in list(ranks):
            changed, status = os.waitpid(pid, os.WNOHANG | os.WUNTRACED | os.WCONTINUED)
            if changed:
                held.pop(pid, None)
                if os.WIFSTOPPED(status):
                    held[pid] = 0.0
                elif not os.WIFCONTINUED(status):
                    launcher.send(Ended(ranks.pop(pid), os.waitstatus_to_exitcode(status)))
        for pid in list(held):
            held[pid] += TICK
            if held[pid] >= timeout:
                launcher.send(Stopped(ranks[pid], timeout))
                del held[pid]
                os.kill(pid, signal.SIGKILL)  # which also frees a launcher that is still writing the job to it


def main(device: str, launcher_pipe: int, pipes: list[int]) -> None:
    """Tells the launcher None when the ranks are up, or why not; then of each that ends or stops."""
    launcher = Connection(launcher_pipe)
    signal.signal(signal.SIGTERM, lambda *_: sys.exit(1))
    for name in ("GLOO_SOCKET_IFNAME", "NCCL_SOCKET_IFNAME"):
        os.environ.setdefault(name, "lo" if sys.platform == "linux" else "lo0")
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
            if not (pid := os.fork()):
                launcher.close()
                _become_rank(pipes, rank, device, folder)
            ranks[pid] = rank
        for pipe in pipes:
            os.close(pipe)
        launcher.send(None)
        _watch(launcher, ranks)
