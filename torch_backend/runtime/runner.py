"""Runs the scheduler's steps on one rank.

A step has four stages:

1. `TorchRunner.start` agrees with the other DP replicas on its padding, and on whether it runs as a graph or is split.
2. A `StepPreparer` turns the scheduler's chunks into NumPy arrays.
3. `TorchRunner._run` copies those to the device, and replays a CUDA graph of `compute_step` or calls it directly.
4. `compute_step` runs the model, and picks the next tokens.

No stage records gradients, whatever the caller's grad mode is.
"""

import copy
import gc
from collections import Counter
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from functools import cached_property, partial
from typing import Self

import numpy as np
import torch
from torch import Tensor

from samesum.core.adapters.adapter import Adapter
from samesum.core.diff.recordings import Activation
from samesum.core.model.checkpoint import Checkpoint
from samesum.core.model.spec import CacheForm
from samesum.core.scheduling.agreement import Decision, Load, decide
from samesum.core.scheduling.steps import MAX_STEP_TOKENS, CacheSize, Chunk, Pool, StepOutput
from samesum.core.settings.settings import Settings
from samesum.torch_backend.arrays import to_numpy
from samesum.torch_backend.kernels import launcher
from samesum.torch_backend.nn import CausalLM, Experts
from samesum.torch_backend.nn.weights.loading import copy_weights
from samesum.torch_backend.nn.weights.readers import CheckpointReader, TensorReader
from samesum.torch_backend.nn.weights.shards import ParameterShard, shards_of
from samesum.torch_backend.passes.dispatch import RangedModel
from samesum.torch_backend.ranks.group import Group
from samesum.torch_backend.runtime.adapters import Adapters
from samesum.torch_backend.runtime.cache import Cache
from samesum.torch_backend.runtime.calibration import watch_inputs
from samesum.torch_backend.runtime.compute import compute_step
from samesum.torch_backend.runtime.graphs import Graphs, Staging, Step
from samesum.torch_backend.runtime.loading import load_model, reporting_memory
from samesum.torch_backend.runtime.preparation import PreparedStep, StepPreparer
from samesum.torch_backend.runtime.shared_reads import ReadPlanner
from samesum.torch_backend.runtime.warm_up import MANY_SEQUENCES, warm_up_chunks, warm_up_sizes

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
    "max_loras",
    "max_lora_rank",
)
STEPS_BETWEEN_MEETINGS = 64  # replicas that share nothing meet only this often, to show that they are alive
LESS_FOR_ADAPTERS = "lower --max-loras, --max-lora-rank or --gpu-memory-utilization"
IDLE = Load(0, decode=True)


class TorchRunner:
    """Holds one rank's shard of a model with its KV cache, and runs steps on them.

    `group` has all TP x DP ranks. `counts` says what has run: steps, tokens, padding, captures, and each feature.
    Its `shared_reads` are the reads of shared pages that decode saved, in one layer of each kind of cache.
    """

    def __init__(self, checkpoint: Checkpoint, settings: Settings, group: Group, size: CacheSize) -> None:
        self.group = group
        self.rank = group.rank
        self.replica = group.rank // settings.tp
        self.model = load_model(checkpoint, settings, group, size)
        self.adapters = Adapters(self.model, settings)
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

    @torch.no_grad()  # the trace must be that of inference
    def _configure(self, settings: Settings, *, joins_ops: bool = True) -> None:
        """Apply the settings' passes to the model, and start with no graphs and no counts."""
        self._settings: Settings = settings
        self.counts: Counter[str] = Counter()
        self._joins_ops = joins_ops and settings.invariance != "off"
        self.ranged = self._rewritten(self.model)
        self._adapted_by_version: dict[int, RangedModel] = {}
        self._graphs = Graphs(self.group.device, captures=self.captures)
        self.planner = ReadPlanner(self.model.spec, settings, self.model.layout.card)
        self._preparer = StepPreparer(
            self.model.spec,
            settings,
            self.ranged,
            self.ranged_with_adapters,
            self._graphs,
            self.planner,
            captures=self.captures,
        )

    def _rewritten(self, model: CausalLM) -> RangedModel:
        """Apply the settings' passes to the base model, or to its copy with adapters."""
        settings = self._settings
        ranges = settings.token_ranges(model.spec.width)
        return RangedModel(model, ranges, settings.passes, overlaps=settings.enable_dbo, joins_ops=self._joins_ops)

    def ranged_with_adapters(self) -> tuple[RangedModel, int]:
        """Return the forms for a step with adapters, and their version, which grows as more layers get adapters."""
        model = self.adapters.model
        assert model is not None
        version = self.adapters.layer_count
        if version not in self._adapted_by_version:
            self._adapted_by_version = {version: self._rewritten(model)}
        return self._adapted_by_version[version], version

    def under(self, settings: Settings) -> Self:
        """Return a runner with the same weights and KV cache, but other passes, graphs or overlap, and new counts."""
        assert all(getattr(settings, name) == getattr(self._settings, name) for name in HELD_BY_THE_MODEL)
        runner = copy.copy(self)
        runner._configure(settings)
        return runner

    def start_over(self) -> None:
        """Keep only the weights and the adapters. All ranks call this together.

        A failed call may have left each rank with other graphs, pages and step counts, and slots in other layers.
        """
        layer_counts = self.group.channel.peers.share("the layers with adapters", [self.adapters.layer_count])
        self.adapters.keep_first(min(count for [count] in layer_counts))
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
        self.other_pools: Mapping[CacheForm, Pool] = self.cache.other_pools
        max_tokens = min(self._settings.max_num_batched_tokens, self.cache.size.tokens)
        if max_tokens > self._loaded_up_to:
            with group.channel.patiently():
                if group.device.type == "cuda":
                    self._load_kernels(self._loaded_up_to, max_tokens, adapted=False)
                    if self.adapters.model is not None:
                        self._load_kernels(self._loaded_up_to, max_tokens, adapted=True)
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

    def make_room_for(self, projections: Collection[str]) -> bool:
        """Let the cache give way to slots for these projections. Say whether it did, and so counts as empty.

        All ranks call this together.
        """
        pages = self.cache.size.pages
        if self.adapters.lacks_slots(projections):
            self.cache.make_room(self.adapters.missing_bytes(projections))
        return self.cache.size.pages < pages

    def set_adapter(self, slot: int, adapter: Adapter | None) -> None:
        """Put an adapter into a slot, or empty it. All ranks of a replica call this together.

        With expert parallelism, so do those of all replicas.
        """
        earlier_model = self.adapters.model
        with reporting_memory(self.group, LESS_FOR_ADAPTERS):
            self.adapters.put(slot, adapter or {})
        if self.adapters.model is not earlier_model and self.group.device.type == "cuda":
            group = self.group if self._settings.enable_expert_parallel else self.group.replica
            with group.channel.patiently():
                self._load_kernels(0, self._loaded_up_to, adapted=True)
                group.channel.peers.agree("the end of loading an adapter")

    def _load_kernels(self, loaded_tokens: int, max_tokens: int, *, adapted: bool) -> None:
        """Go through steps without launching our kernels, so that no real step compiles or keeps a peer waiting."""

        def go_through(tokens: int, longest_sequence: int) -> None:
            decision = Decision(graph=False, split=False, rows=tokens, most=tokens, adapted=adapted)
            wait = self._run(warm_up_chunks(tokens, longest_sequence), decision)
            wait()

        real_counts = self.counts
        self.counts = Counter()
        with launcher.loading_in_threads():
            for tokens in warm_up_sizes(self.ranged.ranges, max_tokens):
                if tokens > loaded_tokens:
                    go_through(tokens, self.cache.size.longest)
            if loaded_tokens < MANY_SEQUENCES:
                go_through(min(max_tokens, MANY_SEQUENCES), longest_sequence=1)
            if self.planner.is_possible and not loaded_tokens:
                with self.planner.planning_always():
                    go_through(1, longest_sequence=1)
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

    def _load_of(self, chunks: Sequence[Chunk]) -> Load:
        """Describe a step's work. Until some layer has adapters, no chunk is asked for its own."""
        tokens = sum(len(chunk.tokens) for chunk in chunks)
        adapted = self.adapters.model is not None and any(chunk.adapter for chunk in chunks)
        return Load(tokens, decode=tokens == len(chunks), adapted=adapted)

    def _exchange_loads(self, load: Load) -> list[Load]:
        """Tell the other DP replicas this one's load, and return the loads of all."""
        if self._settings.dp == 1:
            return [load]
        with self.group.channel.patiently(self._steps_between_meetings):  # a replica may be in a long prefill
            by_rank = self.group.channel.peers.share(f"the agreement on step {self._steps + 1}", load)
        return [Load(tokens, bool(decode), bool(adapted)) for tokens, decode, adapted in by_rank[:: self._settings.tp]]

    def step(self, chunks: Sequence[Chunk], *, keep_hidden: bool = False) -> StepOutput:
        """Run a step, and wait for its output."""
        wait = self.start(chunks, keep_hidden=keep_hidden)
        return wait()

    def start(self, chunks: Sequence[Chunk], *, keep_hidden: bool = False) -> Callable[[], StepOutput]:
        """Start a step, and return a function that waits for its output."""
        load = self._load_of(chunks)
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

    def _on_device(self, step: PreparedStep) -> Step:
        """Return the function that does a step's work on the device, given its inputs there."""
        return partial(
            compute_step,
            constants=step.constants,
            head=self.model.lm_head,
            cache=self.cache,
            token_table=self._token_table,
            group=self.group,
            settings=self._settings,
        )

    def device_step(self, chunks: Sequence[Chunk]) -> Callable[[], tuple[Tensor, ...]]:
        """Return a function that does only a step's work on the device, for a caller that repeats or captures it.

        All replicas must get the same `chunks`.
        """
        loads = [self._load_of(chunks)] * self._settings.dp
        step = self._preparer.prepare(chunks, decide(loads, self.replica, self._settings))
        return partial(self._on_device(step), Staging(step.arrays, self.group.device).tensors)

    @torch.no_grad()  # a capture in inference mode would make the caller's own captures fail
    def _run(
        self, chunks: Sequence[Chunk], decision: Decision, *, keep_hidden: bool = False
    ) -> Callable[[], StepOutput]:
        """Launch a step without waiting for the device, and return a function that waits for its output."""
        step = self._preparer.prepare_with_best_padding(chunks, decision, self._loaded_up_to)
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
                    self._graphs.capture(step.key, self._on_device(step), step.arrays)
                    self.counts[f"{step.count_prefix}captures"] += 1
                outputs = self._graphs.replay(step.key, step.arrays)
            else:
                compute = self._on_device(step)
                outputs = compute(Staging(step.arrays, self.group.device).tensors)

            if not launcher.is_loading_only():
                self._token_table[self.model.spec.vocabulary :][:output_count] = outputs[0][:output_count]
            wanted_outputs = outputs if keep_hidden else outputs[:-1]
            on_host = [output[:output_count].to("cpu", non_blocking=True) for output in wanted_outputs]
            distinct_groups = dict.fromkeys((self.group, replica))
            waits_for_device = [group.channel.mark() for group in distinct_groups]
        self.counts.update(step.constants.form.sites, steps=1, tokens=tokens, padding=decision.rows - tokens)
        self.counts[f"{step.count_prefix}graphs"] += decision.graph
        self.counts.update(self._expert_sites, splits=int(decision.split))
        if decision.adapted:
            self.counts["adapters"] += 1
        if step.saved_reads:
            self.counts["shared_reads"] += step.saved_reads

        def wait() -> StepOutput:
            for wait_for_device in waits_for_device:
                wait_for_device()
            return StepOutput(*(np.array(to_numpy(output)) for output in on_host))

        return wait
