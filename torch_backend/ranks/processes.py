"""The launcher's side of the ranks that it starts: sends a job, collects the replies and finds the first cause."""

import math
import os
import signal
import subprocess
import sys
import time
from contextlib import suppress
from dataclasses import replace
from multiprocessing.connection import Connection, Pipe, wait
from typing import Any, cast
from unittest import SkipTest

import torch

from samesum.core.errors import InputError, RankError
from samesum.core.launchers import for_own_ranks
from samesum.core.notes import tell
from samesum.torch_backend.comm.peers import PATIENCE
from samesum.torch_backend.ranks.helper import News, Reply, Stopped
from samesum.torch_backend.ranks.shipping import pack, unpack
from samesum.torch_backend.ranks.world import Job, SymmetricReach

GRACE = 0.3  # seconds to wait, after a rank has lost a peer, for that peer's own news


class Processes:
    def __init__(self, size: int, device: str, *, private: bool = False) -> None:
        """`private` ranks belong to a process that may itself be one of another launcher's."""
        ours, theirs = zip(*(Pipe() for _ in range(size + 1)), strict=True)
        self._helper_pipe, *self._pipes = ours
        self.retired, self.reach = False, SymmetricReach(size)
        fds = [pipe.fileno() for pipe in theirs]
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
        for pipe in theirs:
            pipe.close()
        try:
            if error := self._hear_from_helper(PATIENCE, RankError("the ranks did not start")):
                raise error
        except BaseException:
            self.stop()
            raise

    def _hear_from_helper(self, timeout: float, otherwise: Any) -> Any:
        with suppress(EOFError, ConnectionError):
            if self._helper_pipe.poll(timeout):
                return self._helper_pipe.recv()
        return otherwise

    def stop(self) -> None:
        self._helper_pipe.close()
        with suppress(subprocess.TimeoutExpired):
            self._helper.wait(30)
        with suppress(ProcessLookupError):
            os.killpg(self._helper.pid, signal.SIGKILL)  # whatever a job started
        self._helper.wait()
        for pipe in self._pipes:
            pipe.close()

    def _death(self, rank: int) -> RankError:
        if isinstance(heard := self._hear_from_helper(2, (rank, None)), Stopped):
            return RankError(f"rank {heard.rank} was stopped by a signal, and did not go on within {heard.seconds:g} s")
        rank, code = heard
        if code is None:
            return RankError(f"rank {rank} died")
        if code >= 0:
            return RankError(f"rank {rank} died with exit status {code}")
        hint = ", which often means too little memory" if -code == signal.SIGKILL else ""
        return RankError(f"rank {rank} died of signal {-code} ({signal.strsignal(-code)}){hint}")

    def _tell_helper(self, timeout: float) -> None:
        with suppress(ConnectionError):  # its ranks end with it, and are found dead
            self._helper_pipe.send(timeout)

    def run(self, job: Job, seconds: float) -> list[Any]:
        self._tell_helper(job.timeout)
        results = self._collect(job, seconds)
        self._tell_helper(math.inf)
        return results

    def _collect(self, job: Job, seconds: float) -> list[Any]:
        # A rank that sits the job out is spared the function, with its data and the imports that it needs.
        full, empty = (pack((sys.path, os.getcwd(), pack(each, keep_grad=True))) for each in (job, replace(job, fn=id)))
        for rank, pipe in enumerate(self._pipes):
            with suppress(ConnectionError):  # a dead rank is found below
                pipe.send_bytes(full if rank < job.size else empty)
        pending, deadline = list(self._pipes), time.monotonic() + seconds if seconds < math.inf else None
        replies: dict[int, Reply] = {}
        while pending and (ready := wait(pending, deadline and max(deadline - time.monotonic(), 0))):
            for pipe in cast(list[Connection], ready):
                rank = self._pipes.index(pipe)
                try:
                    reply = unpack(pipe.recv_bytes())
                except (EOFError, OSError):  # the second, if it died in the middle of a message
                    raise self._death(rank) from None
                if isinstance(reply, News):
                    tell(reply.content)
                    continue
                pending.remove(pipe)
                replies[rank] = reply
                if reply.error and not isinstance(reply.error, RankError):
                    raise _as_launcher_error(rank, reply)
                if reply.error or reply.retired:
                    self.retired = True
                    soon = time.monotonic() + (GRACE if reply.error else job.timeout)
                    deadline = min(deadline or soon, soon)
        for reply in replies.values():
            if reply.error:
                raise reply.error
        if late := [str(self._pipes.index(pipe)) for pipe in pending]:
            overdue = f"rank {' and '.join(late)} did not finish within {seconds:g} s"
            raise RankError(next((reply.retired for reply in replies.values() if reply.retired), overdue))
        return [replies[rank].result for rank in range(job.size)]


def _as_launcher_error(rank: int, reply: Reply) -> BaseException:
    if isinstance(reply.error, SkipTest) and "pytest" in sys.modules:
        return sys.modules["pytest"].skip.Exception(str(reply.error))
    if isinstance(reply.error, InputError | SkipTest):
        return reply.error
    error = RankError(f"rank {rank} raised {type(reply.error).__name__}: {reply.error}")
    error.add_note(reply.trace)
    error.__cause__ = reply.error
    return error
