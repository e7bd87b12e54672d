"""Runs requests on the PyTorch path."""

import uuid
from collections.abc import Callable, Iterable, Sequence
from contextlib import AbstractContextManager, suppress
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple, cast

from samesum.backends.backend import Backend, Call, Value
from samesum.backends.replica import RankState
from samesum.core.arrays import is_on_a_gpu
from samesum.core.diff.runners import ModelRunner
from samesum.core.errors import InputError, RankError, some_of
from samesum.core.launchers import existing_place
from samesum.core.model.checkpoint import Checkpoint
from samesum.core.numerics.arithmetics import BY_CAPABILITY
from samesum.core.scheduling.memory import bytes_on_ranks, require_host_memory
from samesum.core.scheduling.requests import Request
from samesum.core.scheduling.scheduler import Scheduler
from samesum.core.scheduling.steps import CacheSize
from samesum.core.settings.settings import Settings
from samesum.core.training.learner import Learner

if TYPE_CHECKING:
    from samesum.torch_backend import Group, Ranks
    from samesum.torch_backend.runtime.handover import Bucket, Handover
    from samesum.torch_backend.runtime.runner import TorchRunner

NO_CACHE = CacheSize(0, 0)
_RESIDENT: dict[str, RankState] = {}  # in a rank's process, by the key of their backend


class _RankCall(NamedTuple):
    """What the host sends to every rank for one call."""

    key: str  # of the backend
    checkpoint: Checkpoint | None  # to load first, if the ranks do not hold the model yet
    settings: Settings
    size: CacheSize  # to reserve first
    work: Callable[[RankState], Any]


class OnRanks(Backend):
    """Runs the PyTorch model on ranks, which are processes of their own unless another launcher started this one.

    After a failure the ranks are gone, and the next call loads the model again. Trained ranks stay if they can.
    """

    def __init__(self, checkpoint: Checkpoint, settings: Settings) -> None:
        super().__init__(checkpoint, settings, settings.dp)
        self._key = uuid.uuid4().hex
        self._loaded = False
        self._ranks: Ranks | None = None
        self._handover: Handover | None = None  # once weights have come straight from a GPU

    @property
    def is_loaded(self) -> bool:
        return self._loaded

    def on_residents(
        self, work: Callable[[RankState], Value], size: CacheSize, call: Call = Call.ORDINARY
    ) -> list[Value]:
        if self._handover:  # ranks that start again load the checkpoint, and must then get those weights again
            if not self._loaded:
                self._run(lambda _: None, size)
            try:
                self._handover.restore(self._deliver)
            except BaseException:
                self.start_afresh()
                raise
        return self._run(work, size, call)

    def _run_job(self, fn: Callable[["Group"], Value], **job_options: bool) -> list[Value]:
        """Run `fn` on every rank, and start the ranks first if there are none."""
        from samesum.torch_backend import Ranks
        from samesum.torch_backend.ranks.world import Job

        settings = self.settings
        self._ranks = self._ranks or Ranks(settings.ranks, device=settings.device, launcher=settings.launcher)
        job = Job(fn, settings.ranks, settings.transport, settings.timeout, settings.dp, **job_options)
        return self._ranks.run_job(job)

    def _require_loadable(self, size: CacheSize) -> None:
        """Raise if trained weights were lost, if memory is short, or if a launcher's processes disagree."""
        self.require_reloadable()
        if self.settings.device == "cpu":
            require_host_memory(bytes_on_ranks(self.checkpoint.spec, self.settings, size.tokens))
        self.require_same(settings=partial(replace, self.settings, timeout=1), weights=self.checkpoint.fingerprint)

    def _start_over(self) -> None:
        """Make ranks that have outlived a failed call usable again. If that fails too, they are gone."""
        key = self._key
        with suppress(RankError, InputError):
            self._run_job(lambda _: _forget_failed_call(key), reconnects=True)
            self._loaded = True

    def _run(
        self, work: Callable[[RankState], Value], size: CacheSize = NO_CACHE, call: Call = Call.ORDINARY
    ) -> list[Value]:
        """Run `work` on every rank, after loading the model if they do not hold it, and recover from a failure."""
        from samesum.torch_backend.ranks.replies import SurvivedFailure

        checkpoint = None if self._loaded else self.checkpoint
        try:
            if checkpoint:
                self._require_loadable(size)
            results = self._run_job(
                partial(_handle_call, _RankCall(self._key, checkpoint, self.settings, size, work)),
                keep_alive=bool(self.if_lost) and call is not Call.CHANGES_WEIGHTS,
                results_to_first=call is Call.FOR_FIRST_PROCESS,
            )
        except SurvivedFailure as failure:
            self._loaded = False
            self.start_afresh()
            self._start_over()
            raise failure.cause from failure.cause.__cause__
        except BaseException:
            self._loaded = False
            self.start_afresh()
            raise
        if self._handover and not self._loaded:
            self._handover.ranks_have_started()
        self._loaded = True
        return results

    @staticmethod
    def new_learner(runner: ModelRunner, settings: Settings) -> Learner:
        from samesum.torch_backend.training.learner import TorchLearner

        return TorchLearner(_torch_runner(runner), settings)

    def hardware(self) -> tuple[str, str]:
        """Return the device's name, and whether its timings are "measured" or "shared"."""
        return self.on_residents(lambda state: _torch_runner(state.runner).hardware(), NO_CACHE)[0]

    def trace(self, requests: Sequence[Request], folder: Path) -> list[str]:
        """Run requests under PyTorch's profiler, and return the file of each rank's Chrome trace."""
        paths = [folder / f"rank-{rank}.json" for rank in range(self.settings.ranks)]
        self.serve(requests, around=partial(_traced, paths))
        return list(map(str, paths))

    def device_kind(self) -> str:
        import torch

        on_gpu = self.settings.device == "cuda" and torch.cuda.device_count()
        if on_gpu:
            capability = torch.cuda.get_device_capability()
            if BY_CAPABILITY.get(capability) != "hopper":
                return str(capability)
        return super().device_kind()

    def from_first_process(self, value: Value) -> Value:
        if not (place := existing_place(self.settings.launcher)):
            return value
        from samesum.torch_backend.ranks.external import from_first_process

        return from_first_process(value, place, self.settings.device, self.settings.timeout)

    def require_same(self, **values: Callable[[], object]) -> None:
        if not (place := existing_place(self.settings.launcher)):
            return
        from samesum.torch_backend.ranks.external import differing_processes

        texts = {"saves": repr(self.resumed_from)} | {name: repr(value()) for name, value in values.items()}
        differing = differing_processes(texts, place, self.settings.device, self.settings.timeout)
        for name, ranks in differing.items():
            if ranks and name == "saves":
                raise RankError(
                    f"rank {some_of(list(map(str, ranks)))} has not resumed the same save as rank 0; "
                    "see that the run's folder is there on every node"
                )
            if ranks:
                raise RankError(
                    f"rank {some_of(list(map(str, ranks)))} has other {name} than rank 0. A launcher's processes run "
                    'one engine together; for an engine in each, use launcher="own"'
                )

    def all_come_to(self, call: str) -> bool:
        if not (place := existing_place(self.settings.launcher)):
            return True
        from samesum.torch_backend.ranks.external import all_come_to

        return all_come_to(call, place, self.settings.device, self.settings.timeout)

    def load_weights(self, checkpoint: Checkpoint) -> None:
        self.checkpoint = checkpoint
        if self._handover:
            self._handover.forget(checkpoint.updates)
        if self._loaded:
            self.start_afresh()
            self._run(lambda state: _torch_runner(state.runner).load_weights(checkpoint))

    def _deliver(self, bucket: "Bucket") -> None:
        """Have every rank load its shards of the tensors in a bucket."""
        self._run(lambda state: _torch_runner(state.runner).load_tensors(bucket.tensors()))

    def takes_directly(self, tensor: Any) -> bool:
        """Say whether a tensor can go to the ranks by `hand_over`."""
        return self.settings.device == "cuda" and is_on_a_gpu(tensor)

    def hand_over(self, tensors: Iterable[tuple[str, Any]], *, lasting: bool) -> None:
        """Send new weights to the ranks, with no file. They are `lasting` if asking for the next cannot change them."""
        from samesum.torch_backend.runtime.handover import Handover, checked

        weights = checked(tensors, self.checkpoint, lasting=lasting)
        self._handover = self._handover or Handover()
        self.start_afresh()
        try:
            self._handover.send(weights, self._deliver)
        except BaseException:
            self.close()  # the ranks may have some of them
            raise
        updates = {name: stored for name, stored in self.checkpoint.updates.items() if name not in weights.pieces}
        self.checkpoint = replace(self.checkpoint, updates=updates)

    def close(self) -> None:
        _RESIDENT.pop(self._key, None)  # under another launcher, this process is the rank
        self._loaded = False
        self.start_afresh()
        if self._ranks:
            self._ranks.close()


def _torch_runner(runner: ModelRunner) -> "TorchRunner":
    return cast("TorchRunner", runner)


def _forget_failed_call(key: str) -> None:
    """On a rank, drop what a failed call left behind: the learner's gradients, and the runner's graphs and cache."""
    state = _RESIDENT[key]
    if state.learner:
        state.learner.apply(None)
    _torch_runner(state.runner).start_over()


def _traced(paths: Sequence[Path], runner: ModelRunner) -> AbstractContextManager[object]:
    return _torch_runner(runner).traced(paths[runner.rank])


def _handle_call(call: _RankCall, group: "Group") -> Any:
    """On a rank, load the model if the call brings a checkpoint, grow the cache, and do the call's work."""
    from samesum.torch_backend.runtime.runner import TorchRunner

    if call.checkpoint:
        _RESIDENT.pop(call.key, None)
        runner = TorchRunner(call.checkpoint, call.settings, group, call.size)
        _RESIDENT[call.key] = RankState(runner, Scheduler(runner, call.settings), on_any_rank=runner.on_any_rank)
    state = _RESIDENT[call.key]
    state.runner.reserve(call.size)
    return call.work(state)
