"""What the experiments on a whole model share: its shapes, its runners on standing ranks, and steps to time."""

import gc
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import replace
from typing import Any

import numpy as np
import torch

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
    """A CPU gets the small cases even without `--quick`: its times say nothing of a GPU's."""
    return context.quick or context.device == "cpu"


def timed_model(
    context: Context, *, experts: bool = False, quantization: str | None = None, layers: int = LAYERS
) -> Checkpoint:
    """By default, dummy weights: the first layers of the 8B shape or of V2-Lite, or one tiny layer."""
    if context.model:
        return open_checkpoint(context.model, seed=context.seed, quantization=quantization)
    tiny, real = ("tiny-moe", "deepseek-v2-lite") if experts else ("tiny", "llama-3.1-8b")
    preset, layers = (tiny, 1) if is_small(context) else (real, layers)
    checkpoint = open_checkpoint(preset, layers=layers, seed=context.seed, quantization=quantization)
    return replace(checkpoint, name=f"{preset}, {layers} layer{'s' * (layers > 1)}")


class StepRunner(TorchRunner):
    """Compiles only the kernels of the steps that it takes while `warming`."""

    _warming = False

    def _load_kernels(self, most: int) -> None:
        pass

    @contextmanager
    def warming(self) -> Iterator[None]:
        """Each kind of step must first be taken in here, where no rank is late because it compiles."""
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
            counts, self.counts = self.counts, Counter()
            with launcher.loading_only():
                super()._run(chunks, decision._replace(graph=False))()
            self.counts = counts
        return super()._run(chunks, decision, keep_hidden=keep_hidden)

    def ran(self) -> str:
        """The features that its steps have used, for a row."""
        labels = {} if self.captures else {"graphs": "graphs (not captured)"}
        return ", ".join(labels.get(name, name) for name in FEATURES if self.counts[name])

    def require(self, *, used: Iterable[str] = (), unused: Iterable[str] = ()) -> None:
        """Or a row would time something other than what it names."""
        wrong = [f"{name} did not run" for name in used if not self.counts[name]]
        wrong += [f"{name} ran" for name in unused if self.counts[name]]
        if wrong:
            raise AssertionError(f"the steps are not those to be timed: {', '.join(wrong)}")


def weight_bytes(model: torch.nn.Module) -> int:
    return sum(x.nbytes for x in (*model.parameters(), *model.buffers()))


def cache_for(sequences: int, length: int = CONTEXT) -> CacheSize:
    return CacheSize(sequences * pages_for(length), length)


def load(group: Group, checkpoint: Checkpoint, settings: Settings, size: CacheSize) -> StepRunner:
    """On a rank: a new runner. Its weights stay loaded for the next case that differs only in what `under` can change.

    The KV cache starts with Gaussian values, so a decode step needs no prefill before it.
    """
    plain = Settings(passes=NO_PASSES, **{name: getattr(settings, name) for name in HELD_BY_THE_MODEL})

    def make() -> StepRunner:
        runner = StepRunner(checkpoint, plain, group, size)
        generator = torch.Generator(group.device).manual_seed(checkpoint.seed)
        for cache in runner.cache.layers:
            cache.normal_(generator=generator)
        return runner

    if group.device.type == "cuda":
        gc.collect()  # or an earlier case's CUDA graph could be freed in the middle of a capture
    return kept((checkpoint.name, checkpoint.spec, checkpoint.seed, plain, size), make).under(settings)


def _chunks(checkpoint: Checkpoint, counts: Sequence[int], start: int, length: int) -> list[Chunk]:
    random, each = np.random.default_rng(checkpoint.seed), pages_for(length)
    return [
        Chunk(
            start,
            tuple(random.integers(checkpoint.spec.vocabulary, size=count).tolist()),
            (NO_TARGET,) * (count - 1) + (BEST_TOKEN,),
            tuple(range(index * each, (index + 1) * each)),
        )
        for index, count in enumerate(counts)
    ]


def decode_step(checkpoint: Checkpoint, tokens: int, length: int = CONTEXT) -> list[Chunk]:
    """The last token of each of `tokens` sequences."""
    return _chunks(checkpoint, [1] * tokens, length - 1, length)


def prefill_step(checkpoint: Checkpoint, tokens: int, length: int = CONTEXT) -> list[Chunk]:
    """Random prompts of up to `length` tokens. Each wants one next token."""
    return _chunks(checkpoint, [min(length, tokens - first) for first in range(0, tokens, length)], 0, length)


def turns_on(group: Group, on_a_gpu: int = SAMPLES) -> int:
    return 1 if group.device.type == "cpu" else on_a_gpu


def timed_columns(group: Group, samples: Samples) -> dict[str, Any]:
    """`NAME_ms` for each candidate, with the kind and the samples, which are in microseconds."""
    times = {f"{name}_ms": round(time / 1000, 3) for name, time in medians(samples).items()}
    return times | {"kind": kind_of(group), "samples": samples}


def time_step(group: Group, runners: Mapping[str, StepRunner], chunks: Sequence[Chunk]) -> dict[str, Any]:
    """`timed_columns` for one whole step on each runner, by the host's clock. They must all give the same bits."""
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
