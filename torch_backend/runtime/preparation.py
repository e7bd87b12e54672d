"""A step's work on the host: it chooses the padding, and turns the scheduler's chunks into NumPy arrays."""

from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np

from samesum.core.model.spec import ModelSpec
from samesum.core.numerics.constants import KEY_BLOCK
from samesum.core.numerics.formats import ceil_div, next_power_of_two
from samesum.core.scheduling.adjustments import adjustments_of
from samesum.core.scheduling.agreement import Decision, Load, decide
from samesum.core.scheduling.batches import Mix, batch_arrays, split_chunks, targets_of
from samesum.core.scheduling.memory import MIXED_GRAPH_ROWS
from samesum.core.scheduling.sampling import Needs
from samesum.core.scheduling.steps import Chunk, pages_for
from samesum.core.settings.settings import Settings
from samesum.torch_backend.arrays import to_torch
from samesum.torch_backend.passes.dispatch import RangedModel
from samesum.torch_backend.runtime.cache import SHORT_CONTEXT
from samesum.torch_backend.runtime.compute import BatchConstants, StepConstants
from samesum.torch_backend.runtime.graphs import Graphs, Key
from samesum.torch_backend.runtime.shared_reads import ReadPlanner


class PreparedStep(NamedTuple):
    """A step whose inputs are ready on the host."""

    constants: StepConstants
    arrays: list[np.ndarray]  # the inputs of `compute_step`
    key: Key
    target_count: int  # with padding
    decision: Decision
    saved_reads: int  # of shared pages, by the step's plans
    count_prefix: str = ""  # goes before "graphs" and "captures" in the runner's `counts`


class StepPreparer:
    """Prepares the steps of one runner, whose graphs are `graphs`. `captures` says whether those are CUDA graphs.

    `adapted` returns the model with its adapters, and a number that tells it from earlier ones.
    With `pads_freely`, a step may get more padding than the replicas have decided on.
    """

    def __init__(
        self,
        spec: ModelSpec,
        settings: Settings,
        ranged: RangedModel,
        adapted: Callable[[], tuple[RangedModel, int]],
        graphs: Graphs,
        planner: ReadPlanner,
        *,
        captures: bool,
    ) -> None:
        self._vocabulary = spec.vocabulary
        self._has_windows = bool(spec.widest_window)
        self._has_states = spec.has_states
        self._settings = settings
        self._ranged = ranged
        self._adapted = adapted
        self._graphs = graphs
        self._planner = planner
        replicas_must_agree = settings.enable_expert_parallel and settings.dp > 1
        self.pads_freely = captures and not settings.cudagraph_capture_sizes and not replicas_must_agree

    def _page_count(self, chunks: Sequence[Chunk], *, graph: bool) -> int:
        """Return the width of a step's page table. For a graph it is rounded up, to serve a range of lengths."""
        pages = pages_for(max((chunk.stop for chunk in chunks), default=1))
        # Our kernel skips the pages past a sequence's end, so spare ones are free. SDPA reads them.
        min_pages = 1 if self._settings.invariance == "off" else pages_for(SHORT_CONTEXT)
        return next_power_of_two(max(pages, min_pages)) if graph else pages

    def prepare(self, chunks: Sequence[Chunk], decision: Decision, mix: Mix | None = None) -> PreparedStep:
        """Build a step's input arrays, with the padding of `decision`. A graph with prompts also has a `mix`."""
        graph = decision.graph
        if mix:
            chunks = mix.pad(chunks)
        batch_sizes = decision.batches
        chunks_by_batch = split_chunks(chunks, batch_sizes[0][0]) if decision.split else [chunks]
        batches = []
        for batch_chunks, (rows, _) in zip(chunks_by_batch, batch_sizes, strict=True):
            pages = self._page_count(chunks if graph else batch_chunks, graph=graph)
            batches.append(
                batch_arrays(
                    batch_chunks,
                    rows,
                    pages,
                    padding_apart=graph,
                    windows=self._has_windows,
                    adapters=decision.adapted,
                    states=self._has_states,
                )
            )

        longest = batches[0].pages.shape[1] * KEY_BLOCK
        graph_targets = decision.rows if graph else 0
        targets = targets_of(chunks, mix.targets if mix else graph_targets, longest if graph else 0)
        adjustments = adjustments_of(chunks, len(targets.rows))
        generated = [adjustments.generated] if adjustments else []
        # A token ~i stands for the previous step's output i, which the token table holds after the vocabulary.
        for tokens in (targets.seen, *generated, *(batch.tokens for batch in batches)):
            is_pending = tokens < 0
            tokens[is_pending] = self._vocabulary + ~tokens[is_pending]
        arrays = [array for batch in batches for array in batch]
        plans = self._planner.plan(batches, graph=graph)
        arrays += plans.arrays
        arrays += targets
        arrays += adjustments or ()

        batch_constants = []
        for batch, (_, fullest_rows) in zip(batches, batch_sizes, strict=True):
            extents = mix.bounds(longest) if mix else batch.extents
            batch_constants.append(BatchConstants(to_torch(extents), ceil_div(fullest_rows, self._settings.tp)))
        needs = Needs.of(targets.draws)
        ranged, version = self._adapted() if decision.adapted else (self._ranged, 0)
        form = ranged.form(batch_sizes[-1][0], split=decision.split)
        adjustment_widths = tuple(array.shape[1:] for array in adjustments) if adjustments else ()
        key = Key(decision.rows, (longest, needs, mix, version, bool(plans.arrays), adjustment_widths))
        constants = StepConstants(form, batch_constants, needs, is_adjusted=adjustments is not None)
        return PreparedStep(constants, arrays, key, len(targets.rows), decision, plans.saved_reads)

    def prepare_with_best_padding(self, chunks: Sequence[Chunk], decision: Decision, loaded_up_to: int) -> PreparedStep:
        """Prepare a step, with more padding than `decision` has where that saves a capture or lets it use a graph.

        The kernels are loaded for steps of up to `loaded_up_to` tokens.
        """
        settings = self._settings
        if self.pads_freely and decision.graph:
            step = self.prepare(chunks, decision)
            rows = self._graphs.rows_for(step.key)
            if rows == decision.rows:
                return step
            larger_graph = decide([Load(rows, decode=True, adapted=decision.adapted)], 0, settings)
            return self.prepare(chunks, larger_graph)

        # A small step with prompts can also run as a graph, which saves its launches.
        may_mix = self.pads_freely and settings.capture_sizes and settings.invariance != "off" and not decision.split
        max_rows = min(MIXED_GRAPH_ROWS, loaded_up_to)
        if may_mix and len(chunks) < decision.rows <= max_rows:
            mix = Mix.of(chunks)
            if mix.rows <= min(max_rows, settings.max_num_batched_tokens):
                mixed_graph = decision._replace(graph=True, rows=mix.rows, most=mix.rows)
                step = self.prepare(chunks, mixed_graph, mix)
                if self._graphs.is_worth_having(step.key):
                    return step._replace(count_prefix="mixed_")
        return self.prepare(chunks, decision)
