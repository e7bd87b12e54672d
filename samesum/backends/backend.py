"""Runs requests on either backend. Each is loaded only when it is asked for."""

import uuid
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from contextlib import closing, contextmanager
from dataclasses import replace
from pathlib import Path
from typing import Any, TypeVar

import numpy as np

from samesum.core.diff.model_ops import RecordingRunner, in_sequence
from samesum.core.diff.recordings import Activation, Recording
from samesum.core.errors import require_choice
from samesum.core.model.checkpoint import Checkpoint
from samesum.core.notes import listening, tell
from samesum.core.progress import is_watched, progress
from samesum.core.serving.memory import bytes_on_ranks, require_host_memory
from samesum.core.serving.ranges import NO_PASSES
from samesum.core.serving.scheduler import Request, Result, StepNews, cache_size, deal, serve
from samesum.core.serving.settings import HOPPER, Settings
from samesum.core.serving.steps import CacheSize
from samesum.core.torchrun import torchrun_size

Value = TypeVar("Value")
Work = Callable[[Any], Any]  # given a runner
OnResult = Callable[[dict[int, Result]], object]  # given the requests that have just ended, by index

_RESIDENT: dict[str, Any] = {}  # in a rank's process: its runners, by the key of their backend


def _tell_tokens(news: StepNews) -> None:
    tell(news._replace(finished={}))


@contextmanager
def _shown(label: str, requests: Sequence[Request], on_result: OnResult | None = None) -> Iterator[None]:
    """Hears the ranks' `StepNews`."""
    with progress(label, sum(request.inputs for request in requests), "tokens") as advance:

        def hear(news: StepNews) -> None:
            if on_result and news.finished:
                on_result(news.finished)
            advance(news.tokens)

        with listening(hear):
            yield


def _largest_cache(dealt: Sequence[Sequence[Request]], settings: Settings) -> CacheSize:
    return CacheSize(*map(max, zip(*(cache_size(share, settings) for share in dealt), strict=True)))


class Backend:
    """A model that is loaded by the first call and then stays. `counts` adds up what the replicas ran."""

    replicas = 1

    def __init__(self, checkpoint: Checkpoint, settings: Settings) -> None:
        self.checkpoint, self.settings = checkpoint, settings
        self.counts: Counter[str] = Counter()

    def by_rank(self, work: Work, size: CacheSize) -> list[Any]:
        raise NotImplementedError

    def load_weights(self, checkpoint: Checkpoint) -> None:
        raise NotImplementedError

    def close(self) -> None:
        raise NotImplementedError

    def device_kind(self) -> str:
        """Two devices of one kind give the same bits. Needs no loaded model."""
        return self.settings.arithmetic

    def from_first_process(self, value: Value) -> Value:
        """Under torchrun, where every process calls this, the first one's value."""
        return value

    def hardware(self) -> tuple[str, str]:
        """The device's name, and whether its timings are "measured" or "shared"."""
        return self.by_rank(lambda runner: runner.hardware(), CacheSize(0, 0))[0]

    def record(self, prompts: Sequence[tuple[int, ...]]) -> Recording:
        """Scores the prompts, and keeps every op's result. Needs eager steps."""
        requests, settings = list(map(Request, prompts)), self.settings
        shares = deal(requests, self.replicas)

        def work(runner: Any) -> list[Activation]:
            recorder = RecordingRunner(runner, prompts, own := shares[runner.replica])
            first = not runner.rank % settings.tp
            serve(recorder, [requests[index] for index in own], settings, _tell_tokens if first else None)
            return recorder.activations

        with _shown("recording", requests):
            return in_sequence([x for own in self.by_rank(work, cache_size(requests, settings)) for x in own], prompts)

    def trace(self, requests: Sequence[Request], folder: Path) -> list[str]:
        """Serves them under PyTorch's profiler, and gives the file of each rank's Chrome trace."""
        dealt = [[requests[index] for index in share] for share in deal(requests, self.replicas)]
        settings = self.settings

        def work(runner: Any) -> str:
            with runner.traced(path := folder / f"rank-{runner.rank}.json"):
                serve(runner, dealt[runner.replica], settings)
            return str(path)

        return self.by_rank(work, _largest_cache(dealt, settings))

    def serve(self, requests: Sequence[Request], on_result: OnResult | None = None) -> list[Result]:
        """Under torchrun, `on_result` hears only of the results of this process's own replica."""
        shares, settings = deal(requests, self.replicas), self.settings
        dealt = [[requests[index] for index in share] for share in shares]
        wants_results, wants_news = bool(on_result), bool(on_result) or is_watched()

        def work(runner: Any) -> Any:
            first, share = not runner.rank % settings.tp, shares[runner.replica]

            def after_step(news: StepNews) -> None:
                finished = news.finished if wants_results else {}
                tell(StepNews(news.tokens, {share[index]: result for index, result in finished.items()}))

            runner.counts.clear()
            results = serve(runner, dealt[runner.replica], settings, after_step if first and wants_news else None)
            return (results, runner.counts) if first else None

        with _shown(self.checkpoint.name, requests, on_result):
            by_replica = filter(None, self.by_rank(work, _largest_cache(dealt, settings)))
        by_index: dict[int, Result] = {}
        for share, (results, counts) in zip(shares, by_replica, strict=True):
            by_index |= zip(share, results, strict=True)
            self.counts.update(counts)
        return [by_index[index] for index in range(len(requests))]


class OnJax(Backend):
    """DP, graphs and overlap change no bit, so it has none of them."""

    _runner: Any = None

    def by_rank(self, work: Work, size: CacheSize) -> list[Any]:
        from samesum.jax_reference import Transformer
        from samesum.jax_reference.model.runner import ReferenceRunner

        if self._runner is None:
            self._runner = ReferenceRunner(Transformer(self.checkpoint, dtype=self.settings.dtype), self.settings)
        return [work(self._runner)]

    def load_weights(self, checkpoint: Checkpoint) -> None:
        self.checkpoint, self._runner = checkpoint, None

    def close(self) -> None:
        self._runner = None


class OnRanks(Backend):
    """After a failure the ranks are gone, and the next call loads the model again."""

    def __init__(self, checkpoint: Checkpoint, settings: Settings) -> None:
        super().__init__(checkpoint, settings)
        self.replicas, self._key = settings.dp, uuid.uuid4().hex
        self._ranks: Any = None
        self._loaded = False

    def by_rank(self, work: Work, size: CacheSize) -> list[Any]:
        key, settings, checkpoint = self._key, self.settings, None if self._loaded else self.checkpoint
        if checkpoint and settings.device == "cpu":
            require_host_memory(bytes_on_ranks(checkpoint.spec, settings, size.tokens))

        from samesum.torch_backend import Ranks

        self._ranks = self._ranks or Ranks(
            settings.ranks, device=settings.device, transport=settings.transport, timeout=settings.timeout
        )
        self._loaded = False
        results = self._ranks.run(
            lambda group: work(_resident(key, checkpoint, settings, group, size)), replicas=settings.dp
        )
        self._loaded = True
        return results

    def device_kind(self) -> str:
        import torch

        on_gpu = self.settings.device == "cuda" and torch.cuda.device_count()
        if on_gpu and (capability := torch.cuda.get_device_capability()) != HOPPER:
            return str(capability)
        return super().device_kind()

    def from_first_process(self, value: Value) -> Value:
        if not torchrun_size():
            return value
        from samesum.torch_backend.ranks.torchrun import from_first_process

        return from_first_process(value, self.settings.device)

    def load_weights(self, checkpoint: Checkpoint) -> None:
        self.checkpoint = checkpoint
        if self._loaded:
            self.by_rank(lambda runner: runner.load_weights(checkpoint), CacheSize(0, 0))

    def close(self) -> None:
        _RESIDENT.pop(self._key, None)  # under torchrun, this process is the rank
        self._loaded = False
        if self._ranks:
            self._ranks.close()


def _resident(key: str, checkpoint: Checkpoint | None, settings: Settings, group: Any, size: CacheSize) -> Any:
    from samesum.torch_backend.runtime.runner import TorchRunner

    if checkpoint:
        _RESIDENT.pop(key, None)
        _RESIDENT[key] = TorchRunner(checkpoint, settings, group, size)
    _RESIDENT[key].reserve(size)
    return _RESIDENT[key]


BACKENDS = {"torch": OnRanks, "jax": OnJax}


def open_backend(name: str, checkpoint: Checkpoint, settings: Settings) -> Backend:
    require_choice("backend", name, BACKENDS)
    return BACKENDS[name](checkpoint, settings)


def calibrate(
    backend: str, checkpoint: Checkpoint, settings: Settings, prompts: Sequence[tuple[int, ...]]
) -> Checkpoint:
    """Static scales from a run without FP8. That run's bits are promised like any other's, so the scales are too."""
    requests = [Request(prompt, max_tokens=1) for prompt in prompts]
    settings = replace(settings.plain(), passes=NO_PASSES, kv_cache_tokens=None)

    def work(runner: Any) -> dict[str, float]:
        largest = runner.watch_inputs()
        serve(runner, requests, settings, None if runner.rank else _tell_tokens)
        return largest

    with closing(open_backend(backend, checkpoint.unquantized(), settings)) as opened, _shown("calibration", requests):
        by_rank = opened.by_rank(work, cache_size(requests, settings))
    return checkpoint.calibrated({name: np.max([largest[name] for largest in by_rank]) for name in by_rank[0]})
