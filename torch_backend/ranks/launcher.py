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
    """A context manager for ranks that stay up from one `run` to the next, until it ends.

    Args:
        world_size: The number of ranks.
        device: `cpu` or `cuda`. On `cuda` each rank gets a GPU. If there are too few, ranks share them under a private
            MPS daemon.
        transport: `symmetric`, `gloo` or `nccl`. It defaults to the fastest that applies.
        timeout: The seconds that a collective waits for a peer.
        launcher: `"own"` starts new processes. `"external"` joins the ranks that exist, as the default does under
            torchrun.

    Raises:
        InputError: An argument is out of range, or the transport does not suit the device or the number of ranks.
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
        self.world_size = int(world_size)
        self.device = device
        self._transport = transport
        self._timeout = timeout
        self._place = existing_place(launcher)  # this process's place among another launcher's ranks, or None
        self._processes: Processes | None = None
        self._private = launcher == OWN
        self._lock = RLock()  # threads take turns

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def close(self) -> None:
        """End the processes that this object started. A later `run` starts new ones."""
        with self._lock:
            processes = self._processes
            self._processes = None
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
        """Run `fn(group)` on each rank, and return the results by rank. Tensors come back on the CPU.

        A run on symmetric memory with more ranks than an earlier one starts new processes.

        Args:
            fn: The function to run. It gets its rank's `Group`.
            world_size: Run on only the first so many ranks.
            transport: The transport for this run, in place of the one given to `Ranks`.
            timeout: The timeout for this run, in place of the one given to `Ranks`.
            replicas: The number of equal groups of neighbours that the ranks form. `group.replica` is a rank's own.
            deadline: The seconds after which ranks that we started fail, if they have not finished.

        Raises:
            InputError: There are too few ranks, or they do not divide into `replicas`.
            RankError: A rank failed, and the error gives the first cause. All ranks are ended, and the next `run`
                starts new ones.
        """
        size = self.world_size if world_size is None else world_size
        transport = transport or self._transport
        timeout = self._timeout if timeout is None else timeout
        check_ranks(size, self.device, transport, timeout)
        if replicas < 1 or size % replicas:
            raise InputError(f"{size} ranks do not make {replicas} equal replicas")
        if size > self.world_size:
            raise InputError(f"{size} ranks are more than the {self.world_size} that were started")
        return self.run_job(Job(fn, int(size), transport, float(timeout), replicas), deadline)

    def run_job(self, job: Job, deadline: float = math.inf) -> list[Any]:
        """Run a job whose settings have been checked. This is for samesum's own use."""
        place = self._place
        require_ranks(job.size, place.size if place else None)
        with self._lock:
            if place:
                return run_on_existing_ranks(job, place, self.device)
            return self._run_on_own(job, deadline)

    def _run_on_own(self, job: Job, deadline: float) -> list[Any]:
        """Run a job on our processes, and start new ones first if there are none that can take it."""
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
    """Start `world_size` ranks, run `fn(group)` on each, end them, and return the results by rank.

    The other arguments are those of `Ranks`. If a rank fails, `RankError` gives the first cause.
    """
    with Ranks(world_size, device=device, transport=transport, timeout=timeout, launcher=launcher) as ranks:
        return ranks.run(fn)
