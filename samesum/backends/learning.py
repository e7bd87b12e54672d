"""Runs training on a backend, from the process that holds the trainer."""

import math
import uuid
from collections import deque
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from functools import partial
from pathlib import Path

import numpy as np

from samesum.backends.backend import Backend, Resident, Value
from samesum.core.errors import InputError
from samesum.core.launchers import existing_place
from samesum.core.model.checkpoint import Checkpoint
from samesum.core.model.tensors import tensor_shape
from samesum.core.serving.steps import CacheSize
from samesum.core.training.contents import Contents
from samesum.core.training.learner import MASTERS, Learner, Lesson, Outcome, Piece, assembled, learn, saved_dtype
from samesum.core.training.saved import STATE_FILES, WEIGHTS, Manifest, write_run

ELEMENTS_AT_ONCE = 1 << 25  # that the ranks hand over in one call, unless one tensor has more


class Learning:
    """The ranks get their learners with the first call. `states` are those of a saved run."""

    def __init__(self, backend: Backend, states: Mapping[str, Checkpoint]) -> None:
        self._backend, self._states = backend, {MASTERS: backend.checkpoint, **states}
        self._contents = Contents(backend.checkpoint, backend.settings.dtype)

    def _run(self, work: Callable[[Learner], Value]) -> list[Value]:
        backend, settings = self._backend, self._backend.settings
        new_learner, sources = backend.new_learner, {} if backend.if_lost else self._states

        def on_rank(resident: Resident) -> Value:
            if resident.learner is None:
                learner = new_learner(resident.runner, settings)
                for state, source in sources.items():
                    learner.load(state, source)
                resident.learner = learner
            return work(resident.learner)

        backend.start_afresh()  # the weights may change, and the KV cache give way
        return backend.on_residents(on_rank, CacheSize(0, 0))

    def step(self, lesson: Lesson) -> Outcome:
        by_rank = self._run(partial(learn, lesson=lesson))
        return Outcome({index: x for own in by_rank for index, x in own.logprobs.items()}, by_rank[0].grad_norm)

    def load_masters(self, source: Checkpoint, names: Collection[str]) -> None:
        self._run(lambda learner: learner.load(MASTERS, source, names))

    def tensors(self, state: str, names: Sequence[str]) -> Iterator[np.ndarray]:
        """Whole, in float32."""
        spec, waiting, size = self._backend.checkpoint.spec, [], 0
        for count, name in enumerate(names, 1):
            waiting.append(name)
            if (size := size + math.prod(tensor_shape(spec, name))) >= ELEMENTS_AT_ONCE or count == len(names):
                by_rank = self._run(partial(_pieces, state=state, names=frozenset(waiting)))
                yield from map(assembled((piece for own in by_rank for piece in own), spec).pop, waiting)
                waiting, size = [], 0

    def save(self, folder: Callable[[], Path], manifest: Manifest) -> None:
        """Only this process writes, so a full disk ends no rank. Under a launcher, only the first process does."""
        backend, names, error = self._backend, self._contents.names, None
        rounded = {name: saved_dtype(backend.checkpoint.spec, name, backend.settings.dtype) for name in names}
        files = {WEIGHTS: self._contents.safetensors(self.tensors(MASTERS, names), rounded, whole=True)} | {
            file: self._contents.safetensors(self.tensors(state, names), dict.fromkeys(names, "float32"), whole=False)
            for state, file in STATE_FILES.items()
        }
        if backend.from_first_process(own := uuid.uuid4()) == own:
            try:
                write_run(folder(), manifest, files | {name: [x] for name, x in self._contents.files.items()})
            except InputError as refusal:
                error = str(refusal)
        if existing_place(backend.settings.launcher):  # all its processes must make the same calls
            for chunks in files.values():
                deque(chunks, maxlen=0)
        if error := backend.from_first_process(error):
            raise InputError(error)


def _pieces(learner: Learner, state: str, names: Collection[str]) -> list[Piece]:
    return learner.pieces(state, names)
