"""Loads a whole model on an experiment's ranks, and makes up and times its steps."""

import gc
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import replace
from typing import Any

import numpy as np
import torch

from samesum.core.errors import InputError
from samesum.core.model.checkpoint import Checkpoint, open_checkpoint
from samesum.core.numerics.compare import compare_bits
from samesum.core.numerics.constants import BEST_TOKEN, NO_TARGET
from samesum.core.scheduling.agreement import Decision
from samesum.core.scheduling.steps import CacheSize, Chunk, StepOutput, pages_for
from samesum.core.settings.pass_ranges import ASYNC_TP, FUSION, NO_PASSES, SP
from samesum.core.settings.settings import Settings
from samesum.experiments.harness.ranks import kept
from samesum.experiments.harness.runner import Context
from samesum.experiments.harness.timing import SAMPLES, Samples, kind_of, medians, time_on_host
from samesum.torch_backend import Group
from samesum.torch_backend.kernels import launcher
from samesum.torch_backend.runtime.runner import HELD_BY_THE_MODEL, TorchRunner

LAYERS = 4
CONTEXT = 256  # tokens in a sequence, by default
FEATURES = (FUSION, SP, ASYNC_TP, "graphs", "overlap", "dispatch")  # as `TorchRunner.counts` names them


def is_small(context: Context) -> bool:
    """Return whether to take the small cases. A CPU always does, because its times say nothing of a GPU's."""
    return context.quick or context.device == "cpu"


def timed_model(
    context: Context, *, experts: bool = False, quantization: str | None = None, layers: int = LAYERS
) -> Checkpoint:
    """Open the model to time, which is that of `--model` if there is one.

    By default it has dummy weights, and is the first `layers` layers of the Llama 8B shape, or with `experts` of
    DeepSeek-V2-Lite. The small cases take one tiny layer.
    """
    if context.model:
        checkpoint = open_checkpoint(context.model, seed=context.seed, quantization=quantization)
        if checkpoint.spec.has_states:
            raise InputError(
                f"this experiment repeats a step, which would change the recurrent states of {checkpoint.name}; "
                "time it with `samesum bench`"
            )
        return checkpoint
    if is_small(context):
        preset = "tiny-moe" if experts else "tiny"
        layers = 1
    else:
        preset = "deepseek-v2-lite" if experts else "llama-3.1-8b"
    checkpoint = open_checkpoint(preset, layers=layers, seed=context.seed, quantization=quantization)
    plural = "s" if layers > 1 else ""
    return replace(checkpoint, name=f"{preset}, {layers} layer{plural}")


class StepRunner(TorchRunner):
    """A runner that compiles no kernels up front, but only those of the steps that it takes while `warming`."""

    _warming = False

    def _load_kernels(self, loaded_tokens: int, max_tokens: int, *, adapted: bool) -> None:
        pass

    @contextmanager
    def warming(self) -> Iterator[None]:
        """Let steps compile their kernels, while the ranks wait patiently for each other.

        Each kind of step must first be taken in here. Outside, a rank that compiled would be late for its peers.
        """
        self._warming = self.group.device.type == "cuda"
        try:
            with self.group.channel.patiently():
                yield
                self.group.channel.peers.agree("the end of warming up")
        finally:
            self._warming = False

    def _run(
        self, chunks: Sequence[Chunk], decision: Decision, *, keep_hidden: bool = False
    ) -> Callable[[], StepOutput]:
        if self._warming:
            # A first pass only loads the kernels, and must not count as a step.
            counts = self.counts
            self.counts = Counter()
            with launcher.loading_only():
                super()._run(chunks, decision._replace(graph=False))()
            self.counts = counts
        return super()._run(chunks, decision, keep_hidden=keep_hidden)

    def ran(self) -> str:
        """Return the features that this runner's steps have used, as a text for a row."""
        labels = {} if self.captures else {"graphs": "graphs (not captured)"}
        return ", ".join(labels.get(name, name) for name in FEATURES if self.counts[name])

    def require(self, *, used: Iterable[str] = (), unused: Iterable[str] = ()) -> None:
        """Assert that the steps used the features in `used`, and none in `unused`.

        Without this check, a row could time something other than what it names.
        """
        wrong = [f"{name} did not run" for name in used if not self.counts[name]]
        wrong += [f"{name} ran" for name in unused if self.counts[name]]
        if wrong:
            raise AssertionError(f"the steps are not those to be timed: {', '.join(wrong)}")


def weight_bytes(model: torch.nn.Module) -> int:
    """Return the size of a model's parameters and buffers."""
    return sum(tensor.nbytes for tensor in (*model.parameters(), *model.buffers()))


def cache_for(sequences: int, length: int = CONTEXT) -> CacheSize:
    """Return the size of a KV cache that holds `sequences` sequences of `length` tokens."""
    return CacheSize(sequences * pages_for(length), length)


def load(group: Group, checkpoint: Checkpoint, settings: Settings, size: CacheSize) -> StepRunner:
    """Return a new runner on this rank.

    Its weights stay loaded for the next case, if that differs only in settings which `TorchRunner.under` can change.
    The KV cache starts with Gaussian values, so a decode step needs no prefill before it.
    """
    model_settings = Settings(passes=NO_PASSES, **{name: getattr(settings, name) for name in HELD_BY_THE_MODEL})

    def make() -> StepRunner:
        runner = StepRunner(checkpoint, model_settings, group, size)
        generator = torch.Generator(group.device).manual_seed(checkpoint.seed)
        for cache in runner.cache.layers:
            cache.normal_(generator=generator)
        return runner

    if group.device.type == "cuda":
        gc.collect()  # Otherwise an earlier case's CUDA graph could be freed in the middle of a capture.
    key = (checkpoint.name, checkpoint.spec, checkpoint.seed, model_settings, size)
    return kept(key, make).under(settings)


def _chunks(checkpoint: Checkpoint, counts: Sequence[int], start: int, length: int) -> list[Chunk]:
    """Make a chunk of random tokens from position `start` for each count, with its own pages for `length` tokens."""
    random = np.random.default_rng(checkpoint.seed)
    page_count = pages_for(length)
    chunks = []
    for index, count in enumerate(counts):
        tokens = tuple(random.integers(checkpoint.spec.vocabulary, size=count).tolist())
        targets = (NO_TARGET,) * (count - 1) + (BEST_TOKEN,)
        pages = tuple(range(index * page_count, (index + 1) * page_count))
        chunks.append(Chunk(start, tokens, targets, pages))
    return chunks


def decode_step(checkpoint: Checkpoint, tokens: int, length: int = CONTEXT) -> list[Chunk]:
    """Make up a step that decodes the last token of each of `tokens` sequences, which are `length` long."""
    return _chunks(checkpoint, [1] * tokens, length - 1, length)


def prefill_step(checkpoint: Checkpoint, tokens: int, length: int = CONTEXT) -> list[Chunk]:
    """Make up a step of `tokens` tokens, in prompts of up to `length` that each ask for one next token."""
    prompt_lengths = [min(length, tokens - first) for first in range(0, tokens, length)]
    return _chunks(checkpoint, prompt_lengths, 0, length)


def turns_on(group: Group, on_a_gpu: int = SAMPLES) -> int:
    """Return how many samples to take: `on_a_gpu`, or one on a CPU."""
    return 1 if group.device.type == "cpu" else on_a_gpu


def timed_columns(group: Group, samples: Samples) -> dict[str, Any]:
    """Return a row with `NAME_ms` for each candidate, the kind of timing, and the samples in microseconds."""
    times = {f"{name}_ms": round(time / 1000, 3) for name, time in medians(samples).items()}
    return times | {"kind": kind_of(group), "samples": samples}


def time_step(group: Group, runners: Mapping[str, StepRunner], chunks: Sequence[Chunk]) -> dict[str, Any]:
    """Time one whole step on each runner by the host's clock, and return `timed_columns`.

    Raises `AssertionError` unless all runners give finite hidden states with the same bits.
    """
    hidden = {}
    for name, runner in runners.items():
        with runner.warming():
            hidden[name] = np.asarray(runner.step(chunks, keep_hidden=True).hidden, np.float32)
    first = next(iter(hidden))
    for name, values in hidden.items():
        if not np.isfinite(values).all():
            raise AssertionError(f"{name} gives hidden states that are not finite")
        if (difference := compare_bits(values, hidden[first])).differing:
            raise AssertionError(f"{name} against {first}: {difference}")
    candidates: dict[str, Any] = {
        name: lambda _, runner=runner: runner.step(chunks) for name, runner in runners.items()
    }
    return timed_columns(group, time_on_host(group, candidates, turns_on(group)))
