"""Runs the scheduler's steps on one rank.

A step goes through four methods of `TorchRunner`:

1. `start` agrees with the other DP replicas on the step's padding, and on whether it runs as a graph or is split.
2. `_prepare` turns the scheduler's chunks into NumPy arrays.
3. `_run` copies those to the device, and replays a CUDA graph of `_compute` or calls it directly.
4. `_compute` runs the model, and picks the next tokens.
"""

import copy
import gc
from collections import Counter
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from functools import cached_property, partial
from pathlib import Path
from typing import NamedTuple, Self

import numpy as np
import torch
from torch import Tensor

from samesum.core.diff.recordings import Activation
from samesum.core.model.checkpoint import Checkpoint
from samesum.core.numerics.constants import BEST_TOKEN, KEY_BLOCK
from samesum.core.numerics.formats import ceil_div, next_power_of_two
from samesum.core.scheduling.agreement import Decision, Load, decide
from samesum.core.scheduling.batches import BatchArrays, Mix, batch_arrays, split_chunks, targets_of
from samesum.core.scheduling.memory import MIXED_GRAPH_ROWS
from samesum.core.scheduling.sampling import Draw, Needs
from samesum.core.scheduling.steps import MAX_STEP_TOKENS, CacheSize, Chunk, StepOutput, pages_for
from samesum.core.settings.settings import Settings
from samesum.torch_backend.arrays import to_numpy, to_torch
from samesum.torch_backend.kernels import launcher
from samesum.torch_backend.nn import Batch, Experts
from samesum.torch_backend.nn.weights.loading import copy_weights
from samesum.torch_backend.nn.weights.readers import CheckpointReader, TensorReader
from samesum.torch_backend.nn.weights.shards import ParameterShard, shards_of
from samesum.torch_backend.ops.vocabulary.split_softmax import in_pieces
from samesum.torch_backend.passes.dispatch import Form, RangedModel
from samesum.torch_backend.ranks.group import Group
from samesum.torch_backend.runtime.cache import SHORT_CONTEXT, Cache
from samesum.torch_backend.runtime.calibration import watch_inputs
from samesum.torch_backend.runtime.graphs import Graphs, Key, Staging, Step
from samesum.torch_backend.runtime.loading import load_model, reporting_memory
from samesum.torch_backend.runtime.sampling import next_tokens

# The settings that a loaded model depends on, and which `TorchRunner.under` therefore cannot change.
HELD_BY_THE_MODEL = (
    "device",
    "dtype",
    "tp",
    "dp",
    "enable_expert_parallel",
    "invariance",
    "order",
    "transport",
    "bits_version",
)
STEPS_BETWEEN_MEETINGS = 64  # replicas that share nothing meet only this often, to show that they are alive
IDLE = Load(0, decode=True)
DRAW_WITH_EVERY_KERNEL = Draw(uniform=0, penalty=2, top_k=1, top_p=0.5, processed=True, top=1)


class _PreparedStep(NamedTuple):
    """A step whose inputs are ready on the host."""

    compute: Step
    arrays: list[np.ndarray]  # the inputs of `compute`
    key: Key
    form: Form
    target_count: int  # with padding
    decision: Decision
    count_prefix: str = ""  # goes before "graphs" and "captures" in the runner's `counts`


class TorchRunner:
    """Holds one rank's shard of a model with its KV cache, and runs steps on them.

    `group` has all TP x DP ranks. `counts` says what has run: steps, tokens, padding, captures, and each feature.
    """

    def __init__(self, checkpoint: Checkpoint, settings: Settings, group: Group, size: CacheSize) -> None:
        self.group = group
        self.rank = group.rank
        self.replica = group.rank // settings.tp
        self.model = load_model(checkpoint, settings, group, size)
        expert_layers = sum(isinstance(module, Experts) for module in self.model.modules())
        self._expert_sites = {"experts": expert_layers, "dispatch": expert_layers * self.model.layout.dispatches}

        # Of the transports, only symmetric memory can be captured in a graph.
        step_group = group if settings.enable_expert_parallel else group.replica
        self.captures = group.device.type == "cuda" and (step_group.size == 1 or step_group.transport == "symmetric")
        self._steps_between_meetings = 1 if settings.enable_expert_parallel else STEPS_BETWEEN_MEETINGS
        self._steps_since_finish = 0
        self._configure(settings)
        self.cache = Cache(self.model, settings, group)
        self._steps = 0
        self._loaded_up_to = 0  # the kernels are loaded for steps of up to this many tokens

        # A step's tokens are indices into this table. It maps each token to itself, and after the vocabulary it holds
        # the tokens that the latest step chose. So a step can start before the host has seen those.
        self._token_table = torch.arange(checkpoint.spec.vocabulary + MAX_STEP_TOKENS, device=group.device)
        self.reserve(size)

    def _configure(self, settings: Settings, *, joins_ops: bool = True) -> None:
        """Apply the settings' passes to the model, and start with no graphs and no counts."""
        self._settings: Settings = settings
        self.counts: Counter[str] = Counter()
        ranges = settings.token_ranges(self.model.spec.width)
        joins_ops &= settings.invariance != "off"
        self.ranged = RangedModel(
            self.model, ranges, settings.passes, overlaps=settings.enable_dbo, joins_ops=joins_ops
        )
        self._graphs = Graphs(self.group.device, captures=self.captures)
        replicas_must_agree = settings.enable_expert_parallel and settings.dp > 1
        self._pads_freely = self.captures and not settings.cudagraph_capture_sizes and not replicas_must_agree

    def under(self, settings: Settings) -> Self:
        """Return a runner with the same weights and KV cache, but other passes, graphs or overlap, and new counts."""
        assert all(getattr(settings, name) == getattr(self._settings, name) for name in HELD_BY_THE_MODEL)
        runner = copy.copy(self)
        runner._configure(settings)
        return runner

    def start_over(self) -> None:
        """Keep only the weights. A failed call may have left each rank with other graphs, pages and step counts."""
        self._configure(self._settings)
        self.cache = Cache(self.model, self._settings, self.group)
        self._steps = self._steps_since_finish = self._loaded_up_to = 0
        gc.collect()  # the failed call's traceback holds its tensors
        if self.group.device.type == "cuda":
            torch.cuda.empty_cache()

    def on_any_rank(self, flag: bool) -> bool:
        """Say whether the flag is set on any rank of this replica. All of them call this together."""
        return any(is_set for [is_set] in self.group.replica.channel.peers.share("a look for signals", [flag]))

    def reserve(self, size: CacheSize) -> int:
        """Grow the cache toward `size`, load the kernels for steps that now fit, and return the cache's pages."""
        group = self.group
        with reporting_memory(group):
            self.cache.grow(size)
        self.other_pools = self.cache.other_pools
        max_tokens = min(self._settings.max_num_batched_tokens, self.cache.size.tokens)
        if max_tokens > self._loaded_up_to:
            with group.channel.patiently():
                if group.device.type == "cuda":
                    self._load_kernels(max_tokens)
                group.channel.peers.agree("the end of loading")
            self._loaded_up_to = max_tokens
        return self.cache.size.pages

    @cached_property
    def _shards(self) -> list[ParameterShard]:
        """What the model's parameters hold. It is kept, because one update may come in many buckets."""
        return shards_of(self.model)

    def load_weights(self, checkpoint: Checkpoint) -> None:
        """Load the tensors in `checkpoint.updates` into the model."""
        with reporting_memory(self.group):
            copy_weights(self._shards, CheckpointReader(checkpoint), checkpoint.updates)

    def load_tensors(self, tensors: Mapping[str, Tensor]) -> None:
        """Load this rank's shards of whole tensors, which have our names. They have been read when this returns."""
        with reporting_memory(self.group):
            copy_weights(self._shards, TensorReader(tensors), tensors)
        self.group.synchronize()

    def _load_kernels(self, max_tokens: int) -> None:
        """Go through steps without launching our kernels, so that no real step compiles or keeps a peer waiting.

        The choice of a kernel changes only with the token range, above a power of two, or between prefill and decode.
        """
        range_ends = {end for token_range in self.ranged.ranges for end in token_range[:2] if end <= max_tokens}
        powers_of_two = {min(1 << bits, max_tokens) for bits in range(max_tokens.bit_length() + 1)}
        new_sizes = sorted(size for size in range_ends | powers_of_two if size > self._loaded_up_to)
        real_counts = self.counts
        self.counts = Counter()
        with launcher.loading_in_threads():
            for tokens in new_sizes:
                longest = min(self.cache.size.longest, KEY_BLOCK)
                draw = DRAW_WITH_EVERY_KERNEL if tokens == 1 else None
                lengths = [min(longest, tokens - first) for first in range(0, tokens, longest)]
                chunks = [Chunk(0, (0,) * length, (BEST_TOKEN,) * length, (0,), draw) for length in lengths]
                wait = self._run(chunks, Decision(graph=False, split=False, rows=tokens, most=tokens))
                wait()
        self.counts = real_counts

    def watch_inputs(self) -> dict[str, float]:
        """Return a dict in which later steps keep the largest magnitude of each linear layer's input."""
        self._configure(self._settings, joins_ops=False)  # a traced model calls no hook
        return watch_inputs(self.model)

    @contextmanager
    def recording(self, tokens: np.ndarray) -> Iterator[list[Activation]]:
        """Record the activations of the steps in the block, which run these tokens."""
        from samesum.torch_backend.runtime.recorder import Recorder

        recorder = Recorder(self.model, tokens)
        with recorder:
            yield recorder.activations

    @contextmanager
    def traced(self, path: Path) -> Iterator[None]:
        """Profile the block, and write a Chrome trace to `path`."""
        activities = [torch.profiler.ProfilerActivity.CPU]
        if self.group.device.type == "cuda":
            activities.append(torch.profiler.ProfilerActivity.CUDA)
        with torch.profiler.profile(activities=activities) as profiler:
            self.group.channel.barrier("the start of the profiler")
            yield
        profiler.export_chrome_trace(str(path))

    def hardware(self) -> tuple[str, str]:
        """Return the device's name, and "shared" if several ranks use it or else "measured"."""
        ranks_on_device = self.group.size if self.group.device.type == "cpu" else self.group.channel.placement.sharing
        return self.group.channel.device_name, "shared" if ranks_on_device > 1 else "measured"

    def _exchange_loads(self, load: Load) -> list[Load]:
        """Tell the other DP replicas this one's load, and return the loads of all."""
        if self._settings.dp == 1:
            return [load]
        with self.group.channel.patiently(self._steps_between_meetings):  # a replica may be in a long prefill
            by_rank = self.group.channel.peers.share(f"the agreement on step {self._steps + 1}", load)
        return [Load(tokens, bool(decode)) for tokens, decode in by_rank[:: self._settings.tp]]

    def step(self, chunks: Sequence[Chunk], *, keep_hidden: bool = False) -> StepOutput:
        """Run a step, and wait for its output."""
        wait = self.start(chunks, keep_hidden=keep_hidden)
        return wait()

    def start(self, chunks: Sequence[Chunk], *, keep_hidden: bool = False) -> Callable[[], StepOutput]:
        """Start a step, and return a function that waits for its output."""
        tokens = sum(len(chunk.tokens) for chunk in chunks)
        load = Load(tokens, decode=tokens == len(chunks))
        if self._steps_since_finish % self._steps_between_meetings == 0:
            loads = self._exchange_loads(load)
            self.counts["dp"] += sum(replica_load.tokens > 0 for replica_load in loads) > 1
        else:
            loads = [load] * self._settings.dp
        self._steps_since_finish += 1
        decision = decide(loads, self.replica, self._settings)
        return self._run(chunks, decision, keep_hidden=keep_hidden)

    def finish(self) -> None:
        """Wait until all DP replicas are idle. Meanwhile, run empty steps if the others need this one's experts."""
        self._steps_since_finish = 0
        while set(loads := self._exchange_loads(IDLE)) != {IDLE}:
            decision = decide(loads, self.replica, self._settings)
            if decision.most:
                wait = self._run([], decision)
                wait()

    def _page_count(self, chunks: Sequence[Chunk], *, graph: bool) -> int:
        """Return the width of a step's page table. For a graph it is rounded up, to serve a range of lengths."""
        pages = pages_for(max((chunk.stop for chunk in chunks), default=1))
        # Our kernel skips the pages past a sequence's end, so spare ones are free. SDPA reads them.
        min_pages = 1 if self._settings.invariance == "off" else pages_for(SHORT_CONTEXT)
        return next_power_of_two(max(pages, min_pages)) if graph else pages

    def _compute(
        self, form: Form, constants: Sequence[tuple[Tensor, int]], needs: Needs, inputs: list[Tensor]
    ) -> tuple[Tensor, ...]:
        """Do all of a step's work on the device, and return the fields of a `StepOutput`.

        A step has one batch, or two if it is split. `constants` has each batch's extents on the host and its capacity.
        `inputs` has the fields of each batch's `BatchArrays`, and then those of the step's `Targets`.
        """
        *batch_tensors, target_rows, targets, draws, seen = inputs
        cache = self.cache
        field_count = len(BatchArrays._fields)
        is_split = len(constants) > 1
        model_inputs = []
        for index, (host_extents, capacity) in enumerate(constants):
            tokens, *other_fields = batch_tensors[index * field_count : (index + 1) * field_count]
            batch = Batch._make([*other_fields, host_extents, cache.tables, cache.size.pages, capacity])
            model_inputs += [self._token_table[tokens], batch]

        tuned = self.group.channel.tuned(self._settings.tuning, overlaps=is_split)
        with tuned, torch._C._AutoDispatchBelowAutograd():  # the second spares each op a call into Python
            model_output = form.forward(*model_inputs, cache.whole_layers)
        hidden = (torch.cat(model_output) if is_split else model_output)[target_rows]

        # The rows go through the head in pieces, which limits the memory that their logits take.
        head = self.model.lm_head
        piece_outputs = [
            next_tokens(head, *piece, needs=needs)
            for piece in in_pieces(head.vocabulary, hidden, targets, draws, self._token_table[seen])
            if len(target_rows)
        ]
        if not piece_outputs:  # no row has a target, so these are empty tensors of the right dtypes
            return targets, draws[:, 0].float(), targets, draws[:, :0].long(), draws[:, :0].float(), hidden
        if len(piece_outputs) == 1:
            return *piece_outputs[0], hidden
        return *(torch.cat(field) for field in zip(*piece_outputs, strict=True)), hidden

    def _prepare(self, chunks: Sequence[Chunk], decision: Decision, mix: Mix | None = None) -> _PreparedStep:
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
                    batch_chunks, rows, pages, padding_apart=graph, windows=bool(self.model.spec.widest_window)
                )
            )

        longest = batches[0].pages.shape[1] * KEY_BLOCK
        graph_targets = decision.rows if graph else 0
        targets = targets_of(chunks, mix.targets if mix else graph_targets, longest if graph else 0)
        # A token ~i stands for the previous step's output i, which the token table holds after the vocabulary.
        for tokens in (targets.seen, *(batch.tokens for batch in batches)):
            is_pending = tokens < 0
            tokens[is_pending] = self.model.spec.vocabulary + ~tokens[is_pending]
        arrays = [array for batch in batches for array in batch]
        arrays += targets

        constants = []
        for batch, (_, fullest_rows) in zip(batches, batch_sizes, strict=True):
            extents = mix.bounds(longest) if mix else batch.extents
            constants.append((to_torch(extents), ceil_div(fullest_rows, self._settings.tp)))
        needs = Needs.of(targets.draws)
        form = self.ranged.form(batch_sizes[-1][0], split=decision.split)
        key = Key(decision.rows, (longest, needs, mix))
        compute = partial(self._compute, form, constants, needs)
        return _PreparedStep(compute, arrays, key, form, len(targets.rows), decision)

    def _prepare_with_best_padding(self, chunks: Sequence[Chunk], decision: Decision) -> _PreparedStep:
        """Prepare a step, with more padding than `decision` has where that saves a capture or lets it use a graph."""
        settings = self._settings
        if self._pads_freely and decision.graph:
            step = self._prepare(chunks, decision)
            rows = self._graphs.rows_for(step.key)
            if rows == decision.rows:
                return step
            larger_graph = decide([Load(rows, decode=True)], 0, settings)
            return self._prepare(chunks, larger_graph)

        # A small step with prompts can also run as a graph, which saves its launches.
        may_mix = self._pads_freely and settings.capture_sizes and settings.invariance != "off" and not decision.split
        max_rows = min(MIXED_GRAPH_ROWS, self._loaded_up_to)
        if may_mix and len(chunks) < decision.rows <= max_rows:
            mix = Mix.of(chunks)
            if mix.rows <= min(max_rows, settings.max_num_batched_tokens):
                mixed_graph = Decision(graph=True, split=False, rows=mix.rows, most=mix.rows)
                step = self._prepare(chunks, mixed_graph, mix)
                if self._graphs.is_worth_having(step.key):
                    return step._replace(count_prefix="mixed_")
        return self._prepare(chunks, decision)

    def device_step(self, chunks: Sequence[Chunk]) -> Callable[[], tuple[Tensor, ...]]:
        """Return a function that does only a step's work on the device, for a caller that repeats or captures it.

        All replicas must get the same `chunks`.
        """
        tokens = sum(len(chunk.tokens) for chunk in chunks)
        loads = [Load(tokens, decode=tokens == len(chunks))] * self._settings.dp
        step = self._prepare(chunks, decide(loads, self.replica, self._settings))
        return partial(step.compute, Staging(step.arrays, self.group.device).tensors)

    @torch.no_grad()  # a capture in inference mode would make the caller's own captures fail
    def _run(
        self, chunks: Sequence[Chunk], decision: Decision, *, keep_hidden: bool = False
    ) -> Callable[[], StepOutput]:
        """Launch a step without waiting for the device, and return a function that waits for its output."""
        step = self._prepare_with_best_padding(chunks, decision)
        decision = step.decision
        replica = self.group.replica
        tokens = sum(len(chunk.tokens) for chunk in chunks)
        output_count = sum(chunk.outputs for chunk in chunks)
        self._steps += 1
        with ExitStack() as stack:
            stack.enter_context(reporting_memory(self.group))
            # The ranks compare the step once, so that its collectives need not be compared one by one.
            description = f"step {self._steps} with {decision.rows} rows and {step.target_count} targets"
            stack.enter_context(replica.agreed(description))
            if self._settings.enable_expert_parallel and replica is not self.group:
                common_decision = decision._replace(rows=decision.most)
                stack.enter_context(self.group.agreed(f"step {self._steps} with {common_decision}"))

            if decision.graph:
                if step.key not in self._graphs:
                    self._graphs.capture(step.key, step.compute, step.arrays)
                    self.counts[f"{step.count_prefix}captures"] += 1
                outputs = self._graphs.replay(step.key, step.arrays)
            else:
                outputs = step.compute(Staging(step.arrays, self.group.device).tensors)

            if not launcher.is_loading_only():
                self._token_table[self.model.spec.vocabulary :][:output_count] = outputs[0][:output_count]
            wanted_outputs = outputs if keep_hidden else outputs[:-1]
            on_host = [output[:output_count].to("cpu", non_blocking=True) for output in wanted_outputs]
            distinct_groups = dict.fromkeys((self.group, replica))
            waits_for_device = [group.channel.mark() for group in distinct_groups]
        self.counts.update(step.form.sites, steps=1, tokens=tokens, padding=decision.rows - tokens)
        self.counts[f"{step.count_prefix}graphs"] += decision.graph
        self.counts.update(self._expert_sites, splits=int(decision.split))

        def wait() -> StepOutput:
            for wait_for_device in waits_for_device:
                wait_for_device()
            return StepOutput(*(np.array(to_numpy(output)) for output in on_host))

        return wait
