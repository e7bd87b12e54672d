"""Runs the scheduler's steps on the reference model."""

from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from typing import Any

import numpy as np

from samesum.core.diff.recordings import Activation
from samesum.core.numerics.formats import DTYPES
from samesum.core.progress import note
from samesum.core.serving.batches import targets_of
from samesum.core.serving.settings import Settings
from samesum.core.serving.steps import Chunk, StepOutput
from samesum.jax_reference import ieee
from samesum.jax_reference.arrays import pad_rows
from samesum.jax_reference.model import layers
from samesum.jax_reference.model.blocks import Cache, Pass
from samesum.jax_reference.model.decoder import Decoder, hidden_states, logits_of

LOGIT_ROWS = 128  # bounds the memory that the logits take


class ReferenceRunner:
    rank: int = 0
    replica: int = 0

    def __init__(
        self, model: Decoder, settings: Settings, report: Callable[[str], None] = note, least_rows: int = 16
    ) -> None:
        """Steps of up to `least_rows` tokens have one shape, which is compiled once. `report` hears how far
        a step has come, and may raise to end it.
        """
        self._least_rows = least_rows
        self._model, self._settings, self._report = model, settings, report
        self._cache: Cache = {}
        self._keep: Any = None
        self.counts: Counter[str] = Counter()
        self._largest_inputs: dict[str, float] | None = None

    def watch_inputs(self) -> dict[str, float]:
        self._largest_inputs = {}
        return self._largest_inputs

    @contextmanager
    def recording(self, tokens: np.ndarray) -> Iterator[list[Activation]]:
        activations: list[Activation] = []

        def keep(layer: int, op: str, values: Any, rows: slice = slice(None)) -> None:
            dtype = "float32" if op in ("router", "logits", "logprobs") else self._model.dtype
            real = np.asarray(values)[: len(tokens[rows])].astype(np.float32).astype(dtype)
            activations.append(Activation(layer, op, None, tokens[rows], real.reshape(len(real), -1)))

        self._keep = keep
        yield activations
        self._keep = None

    def step(self, chunks: Sequence[Chunk], *, keep_hidden: bool = False) -> StepOutput:
        wanted, tokens, draws = targets_of(chunks)
        logprobs, best = np.zeros(len(tokens), np.float32), np.zeros_like(tokens)
        with ieee.float64_on_cpu():
            run = Pass(chunks, self._settings, self._cache, self._largest_inputs, self._least_rows)
            run.keep = self._keep or run.keep
            pad = partial(pad_rows, least=self._least_rows)
            hidden = hidden_states(self._model, run, self._report)[wanted]
            for first in range(0, len(hidden), LOGIT_ROWS):
                rows = slice(first, min(first + LOGIT_ROWS, len(hidden)))
                logits, targets = (
                    logits_of(self._model, pad(hidden[rows]), self._settings.arithmetic),
                    pad(tokens[rows]),
                )
                if draws[rows, 0].any():
                    targets = layers.sample(logits, targets, pad(draws[rows]))
                padded = (*layers.logprobs(logits, targets), np.asarray(logits).argmax(axis=1))
                tokens[rows], logprobs[rows], best[rows] = (np.asarray(x)[: rows.stop - first] for x in padded)
                for op, values in (("logits", logits), ("logprobs", padded[1])) if self._keep else ():
                    self._keep(len(self._model.blocks), op, values, rows)
                self._report(f"JAX: {rows.stop} of a step's {len(hidden)} logprobs")
        return StepOutput(tokens, logprobs, best, hidden.astype(DTYPES[self._model.dtype]) if keep_hidden else None)

    def finish(self) -> None:
        self._cache.clear()
