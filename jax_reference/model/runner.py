"""Runs the scheduler's steps on the reference model."""

from collections.abc import Sequence

import numpy as np

from samesum.core.numerics.constants import NO_TARGET
from samesum.core.numerics.formats import DTYPES
from samesum.core.progress import Progress
from samesum.core.serving.steps import Chunk, StepOutput
from samesum.core.settings import Settings
from samesum.jax_reference import ieee
from samesum.jax_reference.model import layers
from samesum.jax_reference.model.transformer import Cache, Pass, Transformer, pad_rows

LOGIT_ROWS = 128  # bounds the memory that the logits take


class ReferenceRunner:
    def __init__(self, model: Transformer, settings: Settings, progress: Progress | None = None) -> None:
        self._model, self._settings, self._progress = model, settings, progress or Progress(None)
        self._cache: Cache = {}
        self._largest_inputs: dict[str, float] | None = None

    def watch_inputs(self) -> dict[str, float]:
        """From now on the result holds, by projection, the largest magnitude that it has read."""
        self._largest_inputs = {}
        return self._largest_inputs

    def step(self, chunks: Sequence[Chunk], *, keep_hidden: bool = False) -> StepOutput:
        targets = np.concatenate([chunk.targets for chunk in chunks])
        wanted = targets != NO_TARGET
        tokens, logprobs = targets[wanted], np.zeros(wanted.sum(), np.float32)
        with ieee.float64_on_cpu():
            run = Pass(chunks, self._settings, self._cache, self._largest_inputs)
            hidden = self._model._hidden(run, self._progress)[wanted]
            for first in range(0, len(hidden), LOGIT_ROWS):
                rows = slice(first, min(first + LOGIT_ROWS, len(hidden)))
                logits = layers.logits(pad_rows(hidden[rows]), self._model.head.get_value(), self._settings.arithmetic)
                padded = layers.logprobs(logits, pad_rows(tokens[rows]))
                tokens[rows], logprobs[rows] = (np.asarray(x)[: rows.stop - first] for x in padded)
                self._progress.update(rows.stop, len(hidden), "logprobs of a step")
        return StepOutput(tokens, logprobs, hidden.astype(DTYPES[self._model.dtype]) if keep_hidden else None)
