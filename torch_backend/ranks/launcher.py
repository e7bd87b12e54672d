"""Runs a function on several ranks."""

import math
from collections.abc import Callable
from threading import RLock
from typing import Any, Self, TypeVar

from samesum.core.errors import InputError
from samesum.core.launchers import OWN, existing_place, require_ranks
from samesum.core.settings.settings import DEFAULT_TIMEOUT, check_ranks
from samesum.torch_backend.ranks.external import run_on_existing_ranks
from samesum.torch_backend.ranks.group import Group
from samesum.torch_backend.ranks.joining import default_transport
from samesum.torch_backend.ranks.processes import Processes
from samesum.torch_backend.ranks.replies import SurvivedFailure
from samesum.torch_backend.ranks.world import Job

Result = TypeVar("Result")


class Ranks:
    """Ranks that stay up from one `run` to the next, until the context ends.

    On `cuda` each rank gets a GPU; if there are too few, ranks share them under a private MPS daemon. `transport` is
    `symmetric`, `gloo` or `nccl`, and defaults to the fastest that applies. A collective waits `timeout` seconds for a
    peer. `launcher="external"` joins the ranks that exist, as the default does under torchrun, and `"own"` starts ours.
    """

    def __init__(
        self,
        world_size: int,
        *,
        device: str = "cpu",
        transport: str | None = None,
        timeout: float = DEFAULT_TIMEOUT,
        launcher: str | None = None,
    ) -> None:
        check_ranks(world_size, device, transport, timeout)
        self.world_size, self.device = int(world_size), device
        self._transport, self._timeout, self._place = transport, timeout, existing_place(launcher)
        self._processes: Processes | None = None
        self._private = launcher == OWN
        self._lock = RLock()  # threads take turns

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def close(self) -> None:
        with self._lock:
            processes, self._processes = self._processes, None
            if processes:
                processes.stop()

    def run(
        self,
        fn: Callable[[Group], Result],
        *,
        world_size: int | None = None,
        transport: str | None = None,
        timeout: float | None = None,
        replicas: int = 1,
        deadline: float = math.inf,
    ) -> list[Result]:
        """Runs `fn(group)` on each rank, or on the first `world_size` of them, and returns the results by rank.

        The ranks form `replicas` groups of neighbours, and `group.replica` is a rank's own. Ranks that we started
        fail if they have not finished after `deadline` seconds.

        Tensors come back on the CPU. If a rank fails, all are ended, `RankError` gives the first cause, and the next
        `run` starts new ones. So does a run on symmetric memory with more ranks than an earlier one.
        """
        size = self.world_size if world_size is None else world_size
        transport, timeout = transport or self._transport, self._timeout if timeout is None else timeout
        check_ranks(size, self.device, transport, timeout)
        if replicas < 1 or size % replicas:
            raise InputError(f"{size} ranks do not make {replicas} equal replicas")
        if size > self.world_size:
            raise InputError(f"{size} ranks are more than the {self.world_size} that were started")
        return self.run_job(Job(fn, int(size), transport, float(timeout), replicas), deadline)

    def run_job(self, job: Job, deadline: float = math.inf) -> list[Any]:
        """Run a job whose settings have been checked. This is for samesum's own use."""
        require_ranks(job.size, place.size if (place := self._place) else None)
        with self._lock:
            return run_on_existing_ranks(job, place, self.device) if place else self._run_on_own(job, deadline)

    def _run_on_own(self, job: Job, deadline: float) -> list[Any]:
        transport = job.transport or default_transport(self.device, job.size // job.replicas, job.size)
        while not (self._processes and self._processes.reach.admit(job.size, transport)):
            self.close()
            self._processes = Processes(self.world_size, self.device, private=self._private)
        processes = self._processes
        try:
            return processes.run(job, deadline)
        except SurvivedFailure:
            raise
        except BaseException:
            processes.retired = True
            raise
        finally:
            if processes.retired:
                self.close()


def launch(
    fn: Callable[[Group], Result],
    world_size: int,
    *,
    device: str = "cpu",
    transport: str | None = None,
    timeout: float = DEFAULT_TIMEOUT,
    launcher: str | None = None,
) -> list[Result]:
    """Starts ranks, runs `fn(group)` on each, ends them, and returns the results by rank. See `Ranks`."""
    with Ranks(world_size, device=device, transport=transport, timeout=timeout, launcher=launcher) as ranks:
        return ranks.run(fn)
