"""Runs training on a backend, from the process that holds the trainer."""

import math
import uuid
from collections import deque
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, ExitStack
from functools import partial
from itertools import chain
from pathlib import Path

import numpy as np

from samesum.backends.backend import Backend, Call, RankState, Value
from samesum.core.errors import InputError
from samesum.core.launchers import existing_place
from samesum.core.model.checkpoint import Checkpoint
from samesum.core.model.tensors import tensor_shape
from samesum.core.numerics.formats import tensor_bytes
from samesum.core.scheduling.steps import CacheSize
from samesum.core.training.contents import Contents
from samesum.core.training.folder import Chunks, write_save
from samesum.core.training.learner import (
    MASTERS,
    Learner,
    Outcome,
    Piece,
    StepInputs,
    assembled,
    norm_and_update,
    saved_dtype,
)
from samesum.core.training.saved import STATE_FILES, WEIGHTS, Manifest

ELEMENTS_AT_ONCE = 1 << 25  # that the ranks hand over in one call, unless one tensor has more

Claim = Callable[[], AbstractContextManager[Path]]  # checks a folder, and keeps other writers out of it


class TrainingClient:
    """The ranks get their learners with the first call. `states` are those of a saved run."""

    def __init__(self, backend: Backend, states: Mapping[str, Checkpoint]) -> None:
        self._backend, self._states = backend, {MASTERS: backend.checkpoint, **states}

    def _run(self, work: Callable[[Learner], Value], call: Call = Call.ORDINARY) -> list[Value]:
        backend, settings = self._backend, self._backend.settings
        new_learner, sources = backend.new_learner, {} if backend.if_lost else self._states

        def on_rank(resident: RankState) -> Value:
            if resident.learner is None:
                learner = new_learner(resident.runner, settings)
                for state, source in sources.items():
                    learner.load(state, source)
                resident.learner = learner
            return work(resident.learner)

        backend.start_afresh()  # the weights may change, and the KV cache give way
        return backend.on_residents(on_rank, CacheSize(0, 0), call)

    def step(self, inputs: StepInputs) -> Outcome:
        """Make a step. The gradients take a call of their own, so that a failure there leaves the weights whole."""
        by_rank = self._run(lambda learner: learner.gradients(inputs))
        grad_norm, update = norm_and_update(inputs, squares=by_rank[0][1])
        self._run(lambda learner: learner.apply(update), Call.CHANGES_WEIGHTS)
        return Outcome({index: x for logprobs, _ in by_rank for index, x in logprobs.items()}, grad_norm)

    def load_masters(self, source: Checkpoint, names: Collection[str]) -> None:
        self._run(lambda learner: learner.load(MASTERS, source, names), Call.CHANGES_WEIGHTS)

    def tensors(self, state: str, names: Sequence[str], call: Call = Call.ORDINARY) -> Iterator[tuple[str, np.ndarray]]:
        """Yield whole float32 tensors with their names, a few for each call to the ranks."""
        spec, waiting, size = self._backend.checkpoint.spec, [], 0
        for count, name in enumerate(names, 1):
            waiting.append(name)
            size += math.prod(tensor_shape(spec, name))
            if size >= ELEMENTS_AT_ONCE or count == len(names):
                by_rank = self._run(partial(_pieces, state=state, names=frozenset(waiting)), call)
                whole = assembled((piece for pieces in by_rank for piece in pieces), spec)
                yield from ((each, whole.pop(each)) for each in waiting if by_rank)
                waiting, size = [], 0

    def _tensor_files(self, contents: Contents) -> Chunks:
        """The masters are gathered once, and go into two files."""
        spec, dtype = self._backend.checkpoint.spec, self._backend.settings.dtype
        weight_dtypes = {name: saved_dtype(spec, name, dtype) for name in contents.names}
        yield WEIGHTS, contents.header(weight_dtypes, with_others=True)
        for state, file in STATE_FILES.items():
            yield file, contents.header(dict.fromkeys(contents.names, "float32"), with_others=False)
            for name, values in self.tensors(state, contents.names, Call.FOR_FIRST_PROCESS):
                yield file, tensor_bytes(values)
                if state == MASTERS:
                    yield WEIGHTS, tensor_bytes(values.astype(weight_dtypes[name], copy=False))
        for values in contents.others.values():
            yield WEIGHTS, tensor_bytes(values)

    def save(self, claim: Claim, manifest: Manifest, contents: Contents) -> Path:
        """Write a save, and return its folder.

        Only this process writes, so a full disk ends no rank. Under a launcher only the first process does, and the
        others learn how it went.
        """
        backend, token = self._backend, uuid.uuid4()
        is_writer = backend.from_first_process(token) == token

        def on_writer(action: Callable[[], Value], then: Callable[[], object] = lambda: None) -> Value:
            outcome: Value | InputError | None = None
            try:
                outcome = action() if is_writer else None
            except InputError as refusal:
                outcome = refusal
            then()
            if isinstance(outcome := backend.from_first_process(outcome), InputError):
                raise outcome
            return outcome  # type: ignore[return-value]

        tensor_files = self._tensor_files(contents)

        def finish_gathering() -> None:
            if existing_place(backend.settings.launcher):  # all of its processes must make the same calls
                deque(tensor_files, maxlen=0)

        with ExitStack() as stack:
            folder = on_writer(lambda: stack.enter_context(claim()))
            chunks = chain(contents.files.items(), tensor_files)
            on_writer(lambda: write_save(folder, chunks, manifest.text), then=finish_gathering)
        return folder


def _pieces(learner: Learner, state: str, names: Collection[str]) -> list[Piece]:
    return learner.pieces(state, names)
