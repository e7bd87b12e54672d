"""Runs requests on the PyTorch path."""

import uuid
from collections.abc import Callable, Iterable, Sequence
from contextlib import AbstractContextManager, suppress
from dataclasses import replace
from functools import cached_property, partial
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple

from samesum.backends.backend import NO_CACHE, Backend, Value
from samesum.backends.messages import (
    CallFunction,
    LoadBucket,
    LoadModel,
    LoadUpdates,
    MakeRoomForAdapters,
    Message,
    Reply,
    torch_runner,
)
from samesum.backends.replica import RankState
from samesum.core.adapters.adapter import Adapter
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
from samesum.core.training.trainable import Trainable

if TYPE_CHECKING:
    from samesum.torch_backend import Group, Ranks
    from samesum.torch_backend.runtime.handover import Bucket, Handover
    from samesum.torch_backend.runtime.runner import TorchRunner

_STATE_BY_BACKEND: dict[str, RankState] = {}  # in a rank's process, by the key of their backend


class _Envelope(NamedTuple):
    """A message, with what a rank needs before it can handle that."""

    key: str  # of the backend
    checkpoint: Checkpoint | None  # to load first, if the ranks do not hold the model yet
    settings: Settings
    size: CacheSize  # to reserve first
    message: Message[Any]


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

    @cached_property
    def is_under_launcher(self) -> bool:
        return existing_place(self.settings.launcher) is not None

    def send(self, message: Message[Reply], size: CacheSize = NO_CACHE) -> list[Reply]:
        if self._handover:  # ranks that start again load the checkpoint, and must then get those weights again
            if not self._loaded:
                self._send(LoadModel(), size)
            try:
                self._handover.restore(self._deliver)
            except BaseException:
                self.start_afresh()
                raise
        return self._send(message, size)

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
        with suppress(RankError, InputError):
            self._run_job(partial(_forget_failed_call, self._key), reconnects=True)
            self._loaded = True

    def _send(self, message: Message[Reply], size: CacheSize = NO_CACHE) -> list[Reply]:
        """Send a message, with the checkpoint if the ranks do not hold the model, and recover from a failure."""
        from samesum.torch_backend.ranks.replies import SurvivedFailure

        checkpoint = None if self._loaded else self.checkpoint
        try:
            if checkpoint:
                self.holds_gradients = False
                self._require_loadable(size)
            replies = self._run_job(
                partial(_receive, _Envelope(self._key, checkpoint, self.settings, size, message)),
                keep_alive=self.must_survive and not message.changes_weights,
                results_to_first=message.replies_to_first_process,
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
        return replies

    def _make_room_for(self, adapters: Iterable[Adapter]) -> bool:
        projections = dict.fromkeys(name for adapter in adapters for name in adapter)
        return any(self.send(MakeRoomForAdapters(list(projections))))

    def hardware(self) -> tuple[str, str]:
        """Return the device's name, and whether its timings are "measured" or "shared"."""
        return self.send(CallFunction(_hardware))[0]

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

    def processes_where(self, flag: bool, call: str) -> list[int]:
        if not (place := existing_place(self.settings.launcher)):
            return super().processes_where(flag, call)
        from samesum.torch_backend.ranks.external import processes_where

        return processes_where(flag, call, place, self.settings.device, self.settings.timeout)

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
            self._send(LoadUpdates(checkpoint))

    def _deliver(self, bucket: "Bucket") -> None:
        """Have every rank load its shards of the tensors in a bucket."""
        self._send(LoadBucket(bucket))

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
        _STATE_BY_BACKEND.pop(self._key, None)  # under another launcher, this process is the rank
        self._loaded = False
        self.start_afresh()
        if self._ranks:
            self._ranks.close()


def _forget_failed_call(key: str, _group: "Group") -> None:
    """On a rank, drop what a failed call left behind: the runner's graphs and cache."""
    torch_runner(_STATE_BY_BACKEND[key].runner).start_over()


def _traced(paths: Sequence[Path], runner: ModelRunner) -> AbstractContextManager[object]:
    """On a rank, return a context that writes a Chrome trace to that rank's path."""
    from samesum.torch_backend.runtime.profiling import traced

    return traced(torch_runner(runner).group, paths[runner.rank])


def _hardware(state: RankState) -> tuple[str, str]:
    from samesum.torch_backend.runtime.profiling import hardware

    return hardware(torch_runner(state.runner).group)


def _new_learner(runner: "TorchRunner", settings: Settings, trainable: Trainable) -> Learner:
    """On a rank, make the learner. Only a rank that trains imports its module."""
    from samesum.torch_backend.training.learner import TorchLearner

    return TorchLearner(runner, settings, trainable)


def _receive(envelope: _Envelope, group: "Group") -> Any:
    """On a rank, load the model if the envelope brings a checkpoint, grow the cache, and handle the message."""
    from samesum.torch_backend.runtime.runner import TorchRunner

    settings = envelope.settings
    if envelope.checkpoint:
        _STATE_BY_BACKEND.pop(envelope.key, None)
        runner = TorchRunner(envelope.checkpoint, settings, group, envelope.size)
        _STATE_BY_BACKEND[envelope.key] = RankState(
            runner,
            Scheduler(runner, settings),
            new_learner=partial(_new_learner, runner, settings),
            is_first_of_replica=runner.rank % settings.tp == 0,
            on_any_rank=runner.on_any_rank,
        )
    state = _STATE_BY_BACKEND[envelope.key]
    state.runner.reserve(envelope.size)
    return envelope.message.handle(state)
