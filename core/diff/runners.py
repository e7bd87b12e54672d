"""The interface of a backend's runner, and a runner that records another's steps."""

from collections import Counter
from collections.abc import Sequence
from contextlib import AbstractContextManager
from itertools import accumulate
from typing import Protocol

import numpy as np

from samesum.core.adapters.adapter import Adapter
from samesum.core.diff.recordings import Activation
from samesum.core.scheduling.steps import CacheSize, Chunk, Runner, StepByStep, StepOutput


class ModelRunner(Runner, Protocol):
    """What each backend gives its callers: the model on one rank."""

    rank: int
    replica: int
    counts: Counter[str]  # how often each pass and feature has run

    def watch_inputs(self) -> dict[str, float]:
        """Return a dict that from now on holds the largest magnitude that each projection has read.

        It needs plain steps.
        """

    def recording(self, tokens: np.ndarray) -> AbstractContextManager[list[Activation]]:
        """Record the activations of one eager step. Its rows are these `tokens` of the run, and all have a target."""


class RecordingRunner(StepByStep):
    """Wraps a runner, and keeps what each step computed. It scores those `prompts` whose indices are `assigned`."""

    def __init__(self, runner: ModelRunner, prompts: Sequence[Sequence[int]], assigned: Sequence[int]) -> None:
        starts = list(accumulate(map(len, prompts), initial=0))
        self._runner = runner
        self._starts = [starts[index] for index in assigned]
        self.activations: list[Activation] = []

    def step(self, chunks: Sequence[Chunk], *, keep_hidden: bool = False) -> StepOutput:
        tokens = np.concatenate([self._starts[chunk.request] + np.arange(chunk.start, chunk.stop) for chunk in chunks])
        with self._runner.recording(tokens) as activations:
            output = self._runner.step(chunks, keep_hidden=keep_hidden)
        self.activations += activations
        return output

    def reserve(self, size: CacheSize) -> int:
        pages = self._runner.reserve(size)
        self.other_pools = self._runner.other_pools
        return pages

    def set_adapter(self, slot: int, adapter: Adapter | None) -> None:
        self._runner.set_adapter(slot, adapter)

    def finish(self) -> None:
        self._runner.finish()
