"""Runs the scheduler's steps on one rank."""

import copy
import gc
from collections import Counter
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from functools import partial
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
from samesum.torch_backend.nn.loading import load_updates
from samesum.torch_backend.nn.readers import CheckpointReader, TensorReader
from samesum.torch_backend.ops.vocabulary.split_softmax import in_pieces
from samesum.torch_backend.passes.dispatch import Form, RangedModel
from samesum.torch_backend.ranks.group import Group
from samesum.torch_backend.runtime.cache import SHORT_CONTEXT, Cache
from samesum.torch_backend.runtime.calibration import watch_inputs
from samesum.torch_backend.runtime.graphs import Graphs, Key, Staging, Step
from samesum.torch_backend.runtime.loading import load_model, reporting_memory
from samesum.torch_backend.runtime.sampling import next_tokens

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
STEPS_APART = 64  # replicas that share nothing meet only so often, to show that they are alive
IDLE = Load(0, decode=True)
EVERY_KERNEL = Draw(uniform=0, penalty=2, top_k=1, top_p=0.5, processed=True, top=1)


class _Prepared(NamedTuple):
    compute: Step
    arrays: list[np.ndarray]  # its inputs
    key: Key
    form: Form
    targets: int
    decision: Decision
    counted_as: str = ""  # the prefix of its graph's counts


class TorchRunner:
    """`group` has all TP x DP ranks. `counts` has what ran: steps, tokens, padding, captures, and each feature."""

    def __init__(self, checkpoint: Checkpoint, settings: Settings, group: Group, size: CacheSize) -> None:
        self.group = group
        self.rank, self.replica = group.rank, group.rank // settings.tp
        self.model = load_model(checkpoint, settings, group, size)
        mixtures = sum(isinstance(module, Experts) for module in self.model.modules())
        self._expert_sites = {"experts": mixtures, "dispatch": mixtures * self.model.layout.dispatches}
        talking = group if settings.enable_expert_parallel else group.replica
        self.captures = group.device.type == "cuda" and (talking.size == 1 or talking.transport == "symmetric")
        self._steps_apart = 1 if settings.enable_expert_parallel else STEPS_APART
        self._since_finish = 0
        self._take(settings)
        self.cache, self._steps, self._loaded_up_to = Cache(self.model, settings, group), 0, 0
        # Indexed by a token, it gives that token. After the vocabulary come those that the latest step gave.
        self._tokens = torch.arange(checkpoint.spec.vocabulary + MAX_STEP_TOKENS, device=group.device)
        self.reserve(size)

    def _take(self, settings: Settings, *, joins_ops: bool = True) -> None:
        self._settings: Settings = settings
        self.counts: Counter[str] = Counter()
        ranges = settings.token_ranges(self.model.spec.width)
        joins_ops &= settings.invariance != "off"
        self.ranged = RangedModel(
            self.model, ranges, settings.passes, overlaps=settings.enable_dbo, joins_ops=joins_ops
        )
        self._graphs = Graphs(self.group.device, captures=self.captures)
        must_agree = settings.enable_expert_parallel and settings.dp > 1
        self._pads_freely = self.captures and not settings.cudagraph_capture_sizes and not must_agree

    def under(self, settings: Settings) -> Self:
        """The same weights and KV cache, with other passes, graphs or overlap, and counts of its own."""
        assert all(getattr(settings, name) == getattr(self._settings, name) for name in HELD_BY_THE_MODEL)
        (other := copy.copy(self))._take(settings)
        return other

    def start_over(self) -> None:
        """Keep only the weights. A failed call may have left each rank with other graphs, pages and step counts."""
        self._take(self._settings)
        self.cache = Cache(self.model, self._settings, self.group)
        self._steps = self._since_finish = self._loaded_up_to = 0
        gc.collect()  # the failed call's traceback holds its tensors
        if self.group.device.type == "cuda":
            torch.cuda.empty_cache()

    def on_any_rank(self, flag: bool) -> bool:
        """Say whether the flag is set on any rank of this replica. All of them call this together."""
        return any(is_set for [is_set] in self.group.replica.channel.peers.share("a look for signals", [flag]))

    def reserve(self, size: CacheSize) -> int:
        group = self.group
        with reporting_memory(group):
            self.cache.grow(size)
        self.window_cache = self.cache.window
        if (most := min(self._settings.max_num_batched_tokens, self.cache.size.tokens)) > self._loaded_up_to:
            with group.channel.patiently():
                if group.device.type == "cuda":
                    self._load_kernels(most)
                group.channel.peers.agree("the end of loading")
            self._loaded_up_to = most
        return self.cache.size.pages

    def load_weights(self, checkpoint: Checkpoint) -> None:
        """Its `updates`."""
        with reporting_memory(self.group):
            load_updates(self.model, CheckpointReader(checkpoint), checkpoint.updates)

    def load_tensors(self, tensors: Mapping[str, Tensor]) -> None:
        """Whole ones, under our names. It has read them when it returns."""
        with reporting_memory(self.group):
            load_updates(self.model, TensorReader(tensors), tensors)
        self.group.synchronize()

    def _load_kernels(self, most: int) -> None:
        """Goes through steps without launching our kernels, so that no real step compiles or keeps a peer waiting.

        A kernel's choice changes only with the range, above a power of two, or between prefill and decode.
        """
        ends = {count for part in self.ranged.ranges for count in part[:2] if count <= most}
        sizes = ends | {min(1 << bits, most) for bits in range(most.bit_length() + 1)}
        counts, self.counts = self.counts, Counter()
        with launcher.loading_in_threads():
            for tokens in sorted(size for size in sizes if size > self._loaded_up_to):
                longest, draw = min(self.cache.size.longest, KEY_BLOCK), EVERY_KERNEL if tokens == 1 else None
                lengths = [min(longest, tokens - first) for first in range(0, tokens, longest)]
                chunks = [Chunk(0, (0,) * n, (BEST_TOKEN,) * n, (0,), draw) for n in lengths]
                self._run(chunks, Decision(graph=False, split=False, rows=tokens, most=tokens))()
        self.counts = counts

    def watch_inputs(self) -> dict[str, float]:
        self._take(self._settings, joins_ops=False)  # a traced model calls no hook
        return watch_inputs(self.model)

    @contextmanager
    def recording(self, tokens: np.ndarray) -> Iterator[list[Activation]]:
        from samesum.torch_backend.runtime.recorder import Recorder

        with (recorder := Recorder(self.model, tokens)):
            yield recorder.activations

    @contextmanager
    def traced(self, path: Path) -> Iterator[None]:
        kinds = [torch.profiler.ProfilerActivity.CPU]
        if self.group.device.type == "cuda":
            kinds.append(torch.profiler.ProfilerActivity.CUDA)
        with torch.profiler.profile(activities=kinds) as profiler:
            self.group.channel.barrier("the start of the profiler")
            yield
        profiler.export_chrome_trace(str(path))

    def hardware(self) -> tuple[str, str]:
        sharing = self.group.size if self.group.device.type == "cpu" else self.group.channel.placement.sharing
        return self.group.channel.device_name, "shared" if sharing > 1 else "measured"

    def _loads(self, own: Load) -> list[Load]:
        if self._settings.dp == 1:
            return [own]
        with self.group.channel.patiently(self._steps_apart):  # a replica may be in a long prefill
            by_rank = self.group.channel.peers.share(f"the agreement on step {self._steps + 1}", own)
        return [Load(tokens, bool(decode)) for tokens, decode in by_rank[:: self._settings.tp]]

    def step(self, chunks: Sequence[Chunk], *, keep_hidden: bool = False) -> StepOutput:
        return self.start(chunks, keep_hidden=keep_hidden)()

    def start(self, chunks: Sequence[Chunk], *, keep_hidden: bool = False) -> Callable[[], StepOutput]:
        tokens = sum(len(chunk.tokens) for chunk in chunks)
        loads = [own := Load(tokens, decode=tokens == len(chunks))] * self._settings.dp
        if not self._since_finish % self._steps_apart:
            loads = self._loads(own)
            self.counts["dp"] += sum(load.tokens > 0 for load in loads) > 1
        self._since_finish += 1
        return self._run(chunks, decide(loads, self.replica, self._settings), keep_hidden=keep_hidden)

    def finish(self) -> None:
        """An idle replica still serves its experts."""
        self._since_finish = 0
        while set(loads := self._loads(IDLE)) != {IDLE}:
            if (decision := decide(loads, self.replica, self._settings)).most:
                self._run([], decision)()

    def _page_count(self, chunks: Sequence[Chunk], *, graph: bool) -> int:
        """A graph serves a range of lengths. Our kernel skips pages past a sequence's end, but SDPA reads them."""
        pages = pages_for(max((chunk.stop for chunk in chunks), default=1))
        least = 1 if self._settings.invariance == "off" else pages_for(SHORT_CONTEXT)
        return next_power_of_two(max(pages, least)) if graph else pages

    def _compute(
        self, form: Form, constants: Sequence[tuple[Tensor, int]], needs: Needs, inputs: list[Tensor]
    ) -> tuple[Tensor, ...]:
        """The whole step on the device -> the fields of a `StepOutput`"""
        *arrays, rows, targets, draws, seen = inputs
        fields, cache, batches = len(BatchArrays._fields), self.cache, []
        for index, (host_extents, capacity) in enumerate(constants):
            tokens, *places = arrays[index * fields : (index + 1) * fields]
            batches += [
                self._tokens[tokens],
                Batch._make([*places, host_extents, cache.tables, cache.size.pages, capacity]),
            ]
        tuned = self.group.channel.tuned(self._settings.tuning, overlaps=len(constants) > 1)
        with tuned, torch._C._AutoDispatchBelowAutograd():  # the second spares each op a call into Python
            halves = form.forward(*batches, cache.whole_layers)
        hidden, head = (torch.cat(halves) if len(constants) > 1 else halves)[rows], self.model.lm_head
        parts = [
            next_tokens(head, *piece, needs=needs)
            for piece in in_pieces(head.vocabulary, hidden, targets, draws, self._tokens[seen])
            if len(rows)
        ] or [(targets, draws[:, 0].float(), targets, draws[:, :0].long(), draws[:, :0].float())]
        return *(torch.cat(column) if len(parts) > 1 else column[0] for column in zip(*parts, strict=True)), hidden

    def _prepare(self, chunks: Sequence[Chunk], decision: Decision, mix: Mix | None = None) -> _Prepared:
        graph, settings, chunks = decision.graph, self._settings, mix.pad(chunks) if mix else chunks
        halves = split_chunks(chunks, decision.batches[0][0]) if decision.split else [chunks]
        arrays_of = partial(batch_arrays, padding_apart=graph, windows=bool(self.window_cache))
        batches = [
            arrays_of(half, rows, self._page_count(chunks if graph else half, graph=graph))
            for half, (rows, _) in zip(halves, decision.batches, strict=True)
        ]
        longest = batches[0].pages.shape[1] * KEY_BLOCK
        targets = targets_of(chunks, mix.targets if mix else decision.rows * graph, longest * graph)
        for tokens in (targets.seen, *(batch.tokens for batch in batches)):
            tokens[tokens < 0] = self.model.spec.vocabulary + ~tokens[tokens < 0]
        arrays, needs = [*(array for batch in batches for array in batch), *targets], Needs.of(targets.draws)
        constants = [
            (to_torch(mix.bounds(longest) if mix else batch.extents), ceil_div(most, settings.tp))
            for batch, (_, most) in zip(batches, decision.batches, strict=True)
        ]
        form = self.ranged.form(decision.batches[-1][0], split=decision.split)
        key = Key(decision.rows, (longest, needs, mix))
        return _Prepared(partial(self._compute, form, constants, needs), arrays, key, form, len(targets.rows), decision)

    def _choose(self, chunks: Sequence[Chunk], decision: Decision) -> _Prepared:
        """With more padding than the `decision` has, where a graph then spares a capture or the launches."""
        settings = self._settings
        if self._pads_freely and decision.graph:
            step = self._prepare(chunks, decision)
            if (rows := self._graphs.rows_for(step.key)) == decision.rows:
                return step
            return self._prepare(chunks, decide([Load(rows, decode=True)], 0, settings))
        may_mix = self._pads_freely and settings.capture_sizes and settings.invariance != "off" and not decision.split
        if may_mix and len(chunks) < decision.rows <= (most := min(MIXED_GRAPH_ROWS, self._loaded_up_to)):
            rows = (mix := Mix.of(chunks)).rows
            if rows <= min(most, settings.max_num_batched_tokens):
                step = self._prepare(chunks, Decision(graph=True, split=False, rows=rows, most=rows), mix)
                if self._graphs.is_worth_having(step.key):
                    return step._replace(counted_as="mixed_")
        return self._prepare(chunks, decision)

    def device_step(self, chunks: Sequence[Chunk]) -> Callable[[], tuple[Tensor, ...]]:
        """A step's work on the device alone, for a caller that repeats or captures it. All replicas get `chunks`."""
        tokens = sum(len(chunk.tokens) for chunk in chunks)
        loads = [Load(tokens, decode=tokens == len(chunks))] * self._settings.dp
        compute, arrays, *_ = self._prepare(chunks, decide(loads, self.replica, self._settings))
        return partial(compute, Staging(arrays, self.group.device).tensors)

    @torch.no_grad()  # a capture in inference mode would make the caller's own captures fail
    def _run(
        self, chunks: Sequence[Chunk], decision: Decision, *, keep_hidden: bool = False
    ) -> Callable[[], StepOutput]:
        """It waits for nothing on the device."""
        compute, arrays, key, form, targets, decision, counted_as = self._choose(chunks, decision)
        graph, settings, replica = decision.graph, self._settings, self.group.replica
        tokens, self._steps = sum(len(chunk.tokens) for chunk in chunks), self._steps + 1
        wanted = sum(chunk.outputs for chunk in chunks)
        with ExitStack() as stack:
            stack.enter_context(reporting_memory(self.group))
            stack.enter_context(replica.agreed(f"step {self._steps} with {decision.rows} rows and {targets} targets"))
            if settings.enable_expert_parallel and replica is not self.group:
                stack.enter_context(
                    self.group.agreed(f"step {self._steps} with {decision._replace(rows=decision.most)}")
                )
            if graph and key not in self._graphs:
                self._graphs.capture(key, compute, arrays)
                self.counts[f"{counted_as}captures"] += 1
            outputs = self._graphs.replay(key, arrays) if graph else compute(Staging(arrays, self.group.device).tensors)
            if not launcher.is_loading_only():
                self._tokens[self.model.spec.vocabulary :][:wanted] = outputs[0][:wanted]
            on_host = [x[:wanted].to("cpu", non_blocking=True) for x in outputs[: None if keep_hidden else -1]]
            marks = [group.channel.mark() for group in dict.fromkeys((self.group, replica))]
        self.counts.update(form.sites, steps=1, tokens=tokens, padding=decision.rows - tokens)
        self.counts[f"{counted_as}graphs"] += graph
        self.counts.update(self._expert_sites, splits=int(decision.split))

        def wait() -> StepOutput:
            for reached in marks:
                reached()
            return StepOutput(*(np.array(to_numpy(x)) for x in on_host))

        return wait
