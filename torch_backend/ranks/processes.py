"""The launcher's side of the ranks that it starts: sends a job, collects the replies and finds the first cause."""

import math
import os
import signal
import subprocess
import sys
import time
from collections.abc import Iterable
from contextlib import suppress
from dataclasses import replace
from functools import cache
from multiprocessing.connection import Connection, Pipe, wait
from typing import Any, cast
from weakref import WeakSet

import torch

from samesum.core.errors import RankError
from samesum.core.interrupts import is_stop_requested, stop_sockets
from samesum.core.launchers import for_own_ranks
from samesum.core.notes import tell
from samesum.torch_backend.comm.peers import PATIENCE
from samesum.torch_backend.ranks.helper import STOP_REQUEST, TICK, News, Stopped
from samesum.torch_backend.ranks.replies import Reply, SurvivedFailure, first_cause, is_own_fault
from samesum.torch_backend.ranks.shipping import pack, unpack
from samesum.torch_backend.ranks.world import Job, SymmetricReach

GRACE = 0.3  # once a rank has lost a peer, the seconds to wait for that peer's own reply
_OPEN_PIPES: WeakSet[Connection] = WeakSet()


class Processes:
    """Starts `size` ranks through a helper process, and keeps a pipe to each of them and one to the helper.

    `private` ranks belong to a process that may itself be a rank of another launcher. Once `retired` is set, the ranks
    must not be given another job.
    """

    def __init__(self, size: int, device: str, *, private: bool = False) -> None:
        parent_ends, child_ends = zip(*(Pipe() for _ in range(size + 1)), strict=True)
        self._helper_pipe, *self._pipes = parent_ends
        self._owner = os.getpid()
        _keep_from_forks(parent_ends)
        self.retired = False
        self.reach = SymmetricReach(size)
        fds = [pipe.fileno() for pipe in child_ends]
        program = (
            f"import gc, os, sys; gc.disable(); sys.path[:] = {list(map(str, sys.path))!r}; "
            f"from samesum.torch_backend.ranks.helper import main; main({device!r}, {fds[0]}, {fds[1:]}); os._exit(0)"
        )
        environment = for_own_ranks(os.environ, torch.cuda.device_count() if device == "cuda" and private else 0)
        # In a session of its own, Ctrl-C reaches only us, and the helper cleans up undisturbed.
        self._helper = subprocess.Popen(
            [sys.executable, "-c", program],
            pass_fds=fds,
            stdin=subprocess.DEVNULL,
            start_new_session=True,
            env=environment,
        )
        for pipe in child_ends:
            pipe.close()
        try:
            if error := self._hear_from_helper(PATIENCE, RankError("the ranks did not start")):
                raise error
        except BaseException:
            self.stop()
            raise

    def _hear_from_helper(self, timeout: float, otherwise: Any) -> Any:
        """Return the helper's next message, or `otherwise` if none comes in time."""
        with suppress(EOFError, ConnectionError):
            if self._helper_pipe.poll(timeout):
                return self._helper_pipe.recv()
        return otherwise

    def stop(self) -> None:
        """End the ranks and all that they started. In a fork of the process that owns them, do nothing."""
        if os.getpid() != self._owner:
            return
        self._helper_pipe.close()
        with suppress(subprocess.TimeoutExpired):
            self._helper.wait(30)
        with suppress(ProcessLookupError):
            os.killpg(self._helper.pid, signal.SIGKILL)  # whatever a job started
        self._helper.wait()
        for pipe in self._pipes:
            pipe.close()

    def _death(self, rank: int) -> RankError:
        """Return the error for a rank whose pipe has closed, with the cause if the helper knows it."""
        report = self._hear_from_helper(2, (rank, None))
        if isinstance(report, Stopped):
            return RankError(
                f"rank {report.rank} was stopped by a signal, and did not go on within {report.seconds:g} s"
            )
        rank, code = report
        if code is None:
            return RankError(f"rank {rank} died")
        if code >= 0:
            return RankError(f"rank {rank} died with exit status {code}")
        hint = ", which often means too little memory" if -code == signal.SIGKILL else ""
        return RankError(f"rank {rank} died of signal {-code} ({signal.strsignal(-code)}){hint}")

    def _tell_helper(self, timeout: float) -> None:
        """Tell the helper how long a rank may stay stopped by a signal."""
        with suppress(ConnectionError):  # its ranks end with it, and are found dead
            self._helper_pipe.send(timeout)

    def run(self, job: Job, seconds: float) -> list[Any]:
        """Run a job within `seconds`, and return its results by rank."""
        self._tell_helper(job.timeout)
        try:
            self._send(job)
            return self._collect(job, seconds)
        finally:
            self._tell_helper(math.inf)

    def _send(self, job: Job) -> None:
        """Send the job. A rank that sits it out is spared the function, with its data and the imports that it needs."""
        directory = ""
        with suppress(FileNotFoundError):  # it has been deleted
            directory = os.getcwd()
        full_message = pack((sys.path, directory, pack(job, keep_grad=True)))
        idle_message = pack((sys.path, directory, pack(replace(job, fn=id), keep_grad=True)))
        for rank, pipe in enumerate(self._pipes):
            with suppress(ConnectionError):  # a dead rank is found when its reply is read
                pipe.send_bytes(full_message if rank < job.size else idle_message)

    def _receive(self, rank: int) -> Reply | News:
        try:
            return unpack(self._pipes[rank].recv_bytes())
        except (EOFError, OSError):  # the second, if it died in the middle of a message
            raise self._death(rank) from None

    def _request_stop(self) -> None:
        for pipe in self._pipes:
            with suppress(ConnectionError):
                pipe.send_bytes(STOP_REQUEST)

    def _collect(self, job: Job, seconds: float) -> list[Any]:
        """Wait for the replies. After a failure, wait only as long as the other ranks' replies are of use."""
        pending = {pipe: rank for rank, pipe in enumerate(self._pipes)}
        replies: dict[int, Reply] = {}
        deadline = time.monotonic() + seconds
        listener_error: Exception | None = None
        has_requested_stop = False
        while pending and time.monotonic() < deadline:
            if not has_requested_stop and (listener_error or is_stop_requested()):
                self._request_stop()
                has_requested_stop = True
            ready = wait([*pending, *(() if has_requested_stop else stop_sockets())], TICK)
            for pipe in filter(pending.__contains__, cast(list[Connection], ready)):
                message = self._receive(pending[pipe])
                if isinstance(message, Reply):
                    replies[pending.pop(pipe)] = message
                    deadline = min(deadline, time.monotonic() + _wait_after(message, job))
                    continue
                try:
                    tell(message.content)
                except Exception as error:
                    if not job.keep_alive:
                        raise
                    listener_error = error
        if pending and not any(map(is_own_fault, replies.values())) and self._helper_pipe.poll():
            raise self._death(min(pending.values()))  # a rank that is ending can be slow to close its pipe
        if cause := first_cause(replies) or listener_error:
            raise SurvivedFailure(cause) if job.keep_alive and not pending else cause
        retirement = next((reply.retired for reply in replies.values() if reply.retired), None)
        if pending:
            late_ranks = " and ".join(map(str, pending.values()))
            raise RankError(retirement or f"rank {late_ranks} did not finish within {seconds:g} s")
        self.retired = bool(retirement)
        return [replies[rank].result for rank in range(job.size)]


def _wait_after(reply: Reply, job: Job) -> float:
    """Return the seconds that the other ranks have left, once this reply has come."""
    if reply.error and job.keep_alive:
        return job.patience
    if reply.error:
        return 0 if is_own_fault(reply) else GRACE
    return job.timeout if reply.retired else math.inf


def _close_open_pipes() -> None:
    for pipe in _OPEN_PIPES:
        pipe.close()


@cache
def _watch_forks() -> None:
    os.register_at_fork(after_in_child=_close_open_pipes)


def _keep_from_forks(pipes: Iterable[Connection]) -> None:
    """Close these pipes in a forked child, such as a DataLoader's worker. Ranks end only once no process has them."""
    _watch_forks()
    _OPEN_PIPES.update(pipes)
