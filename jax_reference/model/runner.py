"""Runs the scheduler's steps on the reference model."""

from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import numpy as np

from samesum.core.adapters.adapter import Adapter
from samesum.core.diff.recordings import Activation
from samesum.core.model.spec import CacheForm
from samesum.core.numerics.formats import DTYPES
from samesum.core.progress import note
from samesum.core.scheduling.adjustments import Adjustments, adjustments_of
from samesum.core.scheduling.batches import Targets, targets_of
from samesum.core.scheduling.kinds.states import snapshot_slots
from samesum.core.scheduling.memory import most_states_on_cpu
from samesum.core.scheduling.sampling import GREEDY, Needs
from samesum.core.scheduling.steps import CacheSize, Chunk, Pool, StepByStep, StepOutput
from samesum.core.settings.settings import Settings
from samesum.jax_reference import ieee
from samesum.jax_reference.arrays import pad_rows
from samesum.jax_reference.model import layers, sampling, scores
from samesum.jax_reference.model.decoder import Decoder, hidden_states, logits_of
from samesum.jax_reference.model.delta_states import States
from samesum.jax_reference.model.low_rank import Terms, terms_of
from samesum.jax_reference.model.modules.adapters import Adapters
from samesum.jax_reference.model.modules.run import Cache, Pass

LOGIT_ROWS = 128  # bounds the memory that the logits take


class ReferenceRunner(StepByStep):
    """Runs a model eagerly on the CPU, one step at a time, and holds its KV cache and recurrent states."""

    rank: int = 0
    replica: int = 0

    def __init__(
        self, model: Decoder, settings: Settings, report: Callable[[str], None] = note, least_rows: int = 16
    ) -> None:
        """Steps of up to `least_rows` tokens are padded to one shape, which is compiled once.

        `report` is told how far a step has come, and may raise to end it.
        """
        self._least_rows = least_rows
        self.model = model
        self._settings = settings
        self._report = report
        self._cache: Cache = {}
        self._states: States = {}
        self._keep: Any = None
        self.counts: Counter[str] = Counter()
        self._largest_inputs: dict[str, float] | None = None
        self.adapters: dict[int, Terms] = {}  # by slot

    def reserve(self, size: CacheSize) -> int:
        """Grant all the pages, and a bounded pool of slots if the model has states. Each takes memory once used."""
        spec = self.model.spec
        if spec.has_states:
            wanted = size.sequences + snapshot_slots(size.sequences, self._settings) if size.sequences else size.pages
            slots = min(wanted, most_states_on_cpu(spec, self.model.dtype))
            held = self.other_pools.get(CacheForm.STATES)
            if held is None or held.pages < slots:
                self.other_pools = {CacheForm.STATES: Pool(slots, reach=1)}
        return size.pages

    def set_adapter(self, slot: int, adapter: Adapter | None) -> None:
        """Put an adapter into a slot, in place of what it held. None empties the slot."""
        with ieee.float64_on_cpu():
            self.adapters[slot] = terms_of(adapter or {}, self.model.dtype)

    def watch_inputs(self) -> dict[str, float]:
        """Return a dict in which later steps keep each projection's largest input magnitude."""
        self._largest_inputs = {}
        return self._largest_inputs

    @contextmanager
    def recording(self, tokens: np.ndarray) -> Iterator[list[Activation]]:
        """Collect every op's result inside the context, without its rows of padding."""
        activations: list[Activation] = []

        def keep(layer: int, op: str, values: Any, rows: slice = slice(None)) -> None:
            dtype = "float32" if op in ("router", "shared_gate", "logits", "logprobs") else self.model.dtype
            real = np.asarray(values)[: len(tokens[rows])].astype(np.float32).astype(dtype)
            activations.append(Activation(layer, op, None, tokens[rows], real.reshape(len(real), -1)))

        self._keep = keep
        yield activations
        self._keep = None

    def _next_tokens(
        self, logits: Any, targets: Targets, adjustments: Adjustments | None, rows: slice, top: int
    ) -> tuple[Any, ...]:
        """Return the tokens, their logprobs, the `top` likeliest tokens and their logprobs, all with padded rows.

        `logits` are those of these `rows` of the targets and of the adjustments.
        """
        tokens = pad_rows(targets.tokens[rows], self._least_rows)
        if not top and not adjustments and (targets.draws[rows] == GREEDY).all():
            no_top = np.zeros((len(logits), 0))
            return *layers.logprobs(logits, tokens), no_top, no_top
        draws = pad_rows(targets.draws[rows], self._least_rows)
        adjusted = logits
        if adjustments:
            adjustments = Adjustments(*(pad_rows(array[rows], self._least_rows) for array in adjustments))
            adjusted = sampling.masked_and_biased(adjusted, adjustments)
        if targets.seen.size:
            seen = np.zeros(logits.shape, bool)
            for row, (first, last) in enumerate(targets.spans[rows]):
                seen[row, targets.seen.ravel()[first : last + 1]] = True
            adjusted = sampling.penalised(adjusted, seen, draws)
        if adjustments:
            adjusted = sampling.with_count_penalties(adjusted, adjustments)
        return sampling.next_tokens(logits, adjusted, tokens, draws, top)

    def step(self, chunks: Sequence[Chunk], *, keep_hidden: bool = False) -> StepOutput:
        """Run the model on the chunks, and sample or score the rows that have a target."""
        targets = targets_of(chunks)
        count = len(targets.rows)
        adjustments = adjustments_of(chunks, count)
        needs = Needs.of(targets.draws)
        top = min(needs.top, self.model.spec.vocabulary)
        tokens = np.zeros(count, np.int64)
        logprobs = np.zeros(count, np.float32)
        best = np.zeros(count, np.int64)
        top_tokens = np.zeros((count, top), np.int64)
        top_logprobs = np.zeros((count, top), np.float32)
        entropies = np.zeros((count, int(needs.entropy)), np.float32)

        with ieee.float64_on_cpu():
            run = Pass(chunks, self._settings, self._cache, self._largest_inputs, self._least_rows, states=self._states)
            run.keep = self._keep or run.keep
            run.adapters = Adapters.of_chunks(chunks, self.adapters)
            hidden = hidden_states(self.model, run, self._report)[targets.rows]
            for first in range(0, count, LOGIT_ROWS):
                rows = slice(first, min(first + LOGIT_ROWS, count))
                real_rows = rows.stop - first
                logits = logits_of(self.model, pad_rows(hidden[rows], self._least_rows), self._settings.arithmetic)
                padded = self._next_tokens(logits, targets, adjustments, rows, top)
                real = (np.asarray(values)[:real_rows] for values in padded)
                tokens[rows], logprobs[rows], top_tokens[rows], top_logprobs[rows] = real
                best[rows] = np.asarray(logits).argmax(axis=1)[:real_rows]
                if needs.entropy:
                    draws = pad_rows(targets.draws[rows], self._least_rows)
                    entropies[rows, 0] = np.asarray(scores.entropies(logits, draws))[:real_rows]
                if self._keep:
                    self._keep(len(self.model.blocks), "logits", logits, rows)
                    self._keep(len(self.model.blocks), "logprobs", logprobs[rows], rows)
                self._report(f"JAX: {rows.stop} of a step's {count} logprobs")
        kept = hidden.astype(DTYPES[self.model.dtype]) if keep_hidden else None
        return StepOutput(tokens, logprobs, best, top_tokens, top_logprobs, entropies, kept)
