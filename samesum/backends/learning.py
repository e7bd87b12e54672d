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

from samesum.backends.accumulator import Accumulator
from samesum.backends.backend import Backend, Value
from samesum.backends.messages import FetchPieces, LoadMasters, Message, Reply, StartLearner
from samesum.backends.replica import InitialStates
from samesum.core.errors import InputError
from samesum.core.launchers import existing_place
from samesum.core.model.checkpoint import Checkpoint
from samesum.core.training.folder import write_save
from samesum.core.training.learner import assembled
from samesum.core.training.saved import Manifest
from samesum.core.training.tensor_files import RunTensors
from samesum.core.training.trainable import Trainable

ELEMENTS_AT_ONCE = 1 << 25  # one message fetches tensors from the ranks until they have this many elements

Claim = Callable[[], AbstractContextManager[Path]]  # checks a folder, and keeps other writers out of it


class TrainingClient:
    """Drives the learners on a backend's ranks. A rank creates its learner for the first message.

    `states` has the masters that a run starts from, and for a saved run also the other states of its optimiser.
    """

    def __init__(self, backend: Backend, trainable: Trainable, states: Mapping[str, Checkpoint]) -> None:
        self._backend = backend
        self._states = states
        backend.trainable = trainable
        if trainable.adapted:
            backend.start_learners = lambda: StartLearner(self._initial_states)
        self.accumulator = Accumulator(backend, lambda: self._initial_states)

    @property
    def _initial_states(self) -> InitialStates:
        """The states that a new learner starts from. Ranks that have changed the weights have their learners."""
        return InitialStates(self._backend.trainable, {} if self._backend.if_lost else self._states)

    def _send(self, message: Message[Reply]) -> list[Reply]:
        """Send a message to the learners, and return their replies by rank."""
        self._backend.start_afresh()  # the weights may change, and the KV cache give way
        return self._backend.send(message)

    def load_masters(self, source: Checkpoint, names: Collection[str]) -> None:
        """Replace the named master weights, and with them the model's weights."""
        self.accumulator.masters_digest = None
        self._send(LoadMasters(self._initial_states, source, names))

    def tensors(
        self, state: str, names: Sequence[str], *, for_first_process: bool = False
    ) -> Iterator[tuple[str, np.ndarray]]:
        """Yield whole float32 tensors with their names, a few for each message to the ranks.

        With `for_first_process`, a launcher's other processes take part and yield nothing.
        """
        spec = self._backend.checkpoint.spec
        trainable = self._backend.trainable
        batch: list[str] = []
        batch_elements = 0
        for count, name in enumerate(names, 1):
            batch.append(name)
            batch_elements += math.prod(trainable.shape(spec, name))
            if batch_elements >= ELEMENTS_AT_ONCE or count == len(names):
                message = FetchPieces(
                    self._initial_states, state, frozenset(batch), replies_to_first_process=for_first_process
                )
                by_rank = self._send(message)
                tensors = assembled((piece for pieces in by_rank for piece in pieces), spec, trainable)
                if by_rank:  # under a launcher, the results may go to the first process alone
                    for batch_name in batch:
                        yield batch_name, tensors.pop(batch_name)
                batch = []
                batch_elements = 0

    def save(self, claim: Claim, manifest: Manifest, files: Mapping[str, bytes], tensors: RunTensors) -> Path:
        """Write a save of the tensors and these other `files`, and return its folder.

        Only this process writes, so a full disk ends no rank. Under a launcher only the first process does, and the
        others learn how it went.
        """
        backend = self._backend
        token = uuid.uuid4()
        is_writer = backend.from_first_process(token) == token

        def on_writer(action: Callable[[], Value], then: Callable[[], object] = lambda: None) -> Value:
            """Run `action` on the writer and `then` everywhere. Every process gets the action's result or error."""
            outcome: Value | InputError | None = None
            try:
                outcome = action() if is_writer else None
            except InputError as refusal:
                outcome = refusal
            then()
            outcome = backend.from_first_process(outcome)
            if isinstance(outcome, InputError):
                raise outcome
            return outcome  # type: ignore[return-value]

        tensor_files = iter(tensors.chunks(partial(self.tensors, for_first_process=True)))

        def finish_gathering() -> None:
            if existing_place(backend.settings.launcher):  # all of its processes must make the same calls
                deque(tensor_files, maxlen=0)

        with ExitStack() as stack:
            folder = on_writer(lambda: stack.enter_context(claim()))
            chunks = chain(files.items(), tensor_files)
            on_writer(lambda: write_save(folder, chunks, manifest.text), then=finish_gathering)
        return folder
