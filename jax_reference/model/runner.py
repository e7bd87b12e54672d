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
from samesum.core.scheduling.batches import Targets, targets_of
from samesum.core.scheduling.sampling import GREEDY, Needs
from samesum.core.scheduling.steps import Chunk, StepByStep, StepOutput
from samesum.core.settings.settings import Settings
from samesum.jax_reference import ieee
from samesum.jax_reference.arrays import pad_rows
from samesum.jax_reference.model import layers, sampling
from samesum.jax_reference.model.decoder import Decoder, hidden_states, logits_of
from samesum.jax_reference.model.modules.run import Cache, Pass

LOGIT_ROWS = 128  # bounds the memory that the logits take


class ReferenceRunner(StepByStep):
    rank: int = 0
    replica: int = 0

    def __init__(
        self, model: Decoder, settings: Settings, report: Callable[[str], None] = note, least_rows: int = 16
    ) -> None:
        """Steps of up to `least_rows` tokens have one shape, which is compiled once. `report` hears how far
        a step has come, and may raise to end it.
        """
        self._least_rows = least_rows
        self.model, self._settings, self._report = model, settings, report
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
            dtype = "float32" if op in ("router", "logits", "logprobs") else self.model.dtype
            real = np.asarray(values)[: len(tokens[rows])].astype(np.float32).astype(dtype)
            activations.append(Activation(layer, op, None, tokens[rows], real.reshape(len(real), -1)))

        self._keep = keep
        yield activations
        self._keep = None

    def _next_tokens(self, logits: Any, own: Targets, top: int) -> tuple[Any, ...]:
        """With padded rows: tokens, logprobs, and the `top` of both."""
        pad = partial(pad_rows, least=self._least_rows)
        if not top and (own.draws == GREEDY).all():
            return *layers.logprobs(logits, pad(own.tokens)), *[np.zeros((len(logits), 0))] * 2
        shaped, draws = logits, pad(own.draws)
        if own.seen.size:
            np.put_along_axis(seen := np.zeros(logits.shape, bool), pad(own.seen), True, axis=1)
            shaped = sampling.penalised(logits, seen, draws)
        return sampling.next_tokens(logits, shaped, pad(own.tokens), draws, top)

    def step(self, chunks: Sequence[Chunk], *, keep_hidden: bool = False) -> StepOutput:
        targets = targets_of(chunks)
        count, top = len(targets.rows), min(Needs.of(targets.draws).top, self.model.spec.vocabulary)
        tokens, best, top_tokens = (np.zeros(shape, np.int64) for shape in (count, count, (count, top)))
        logprobs, top_logprobs = (np.zeros(shape, np.float32) for shape in (count, (count, top)))
        with ieee.float64_on_cpu():
            run = Pass(chunks, self._settings, self._cache, self._largest_inputs, self._least_rows)
            run.keep = self._keep or run.keep
            hidden = hidden_states(self.model, run, self._report)[targets.rows]
            for first in range(0, count, LOGIT_ROWS):
                rows = slice(first, min(first + LOGIT_ROWS, count))
                logits = logits_of(self.model, pad_rows(hidden[rows], self._least_rows), self._settings.arithmetic)
                found = self._next_tokens(logits, Targets(*(x[rows] for x in targets)), top)
                tokens[rows], logprobs[rows], top_tokens[rows], top_logprobs[rows], best[rows] = (
                    np.asarray(x)[: rows.stop - first] for x in (*found, np.asarray(logits).argmax(axis=1))
                )
                for op, values in (("logits", logits), ("logprobs", found[1])) if self._keep else ():
                    self._keep(len(self.model.blocks), op, values, rows)
                self._report(f"JAX: {rows.stop} of a step's {count} logprobs")
        kept = hidden.astype(DTYPES[self.model.dtype]) if keep_hidden else None
        return StepOutput(tokens, logprobs, best, top_tokens, top_logprobs, kept)
