"""What the backends share: dealing requests to the replicas, and hearing of their progress."""

from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import TypeVar

from samesum.core.diff.model_ops import in_sequence
from samesum.core.diff.recordings import Activation, Recording
from samesum.core.diff.runners import ModelRunner, RecordingRunner
from samesum.core.model.checkpoint import Checkpoint
from samesum.core.notes import listening, tell
from samesum.core.progress import is_watched, progress
from samesum.core.serving.scheduler import Request, Result, StepNews, cache_size, deal, serve
from samesum.core.serving.settings import Settings
from samesum.core.serving.steps import CacheSize

Value = TypeVar("Value")
OnResult = Callable[[dict[int, Result]], object]  # given the requests that have just ended, by index


def tell_tokens(news: StepNews) -> None:
    tell(news._replace(finished={}))


@contextmanager
def shown(label: str, requests: Sequence[Request], on_result: OnResult | None = None) -> Iterator[None]:
    """Hears the ranks' `StepNews`."""
    with progress(label, sum(request.inputs for request in requests), "tokens") as advance:

        def hear(news: StepNews) -> None:
            if on_result and news.finished:
                on_result(news.finished)
            advance(news.tokens)

        with listening(hear):
            yield


def largest_cache(dealt: Sequence[Sequence[Request]], settings: Settings) -> CacheSize:
    return CacheSize(*map(max, zip(*(cache_size(share, settings) for share in dealt), strict=True)))


class Backend:
    """A model that is loaded by the first call and then stays. `counts` adds up what the replicas ran."""

    replicas = 1

    def __init__(self, checkpoint: Checkpoint, settings: Settings) -> None:
        self.checkpoint, self.settings = checkpoint, settings
        self.counts: Counter[str] = Counter()

    def by_rank(self, work: Callable[[ModelRunner], Value], size: CacheSize) -> list[Value]:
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

    def record(self, prompts: Sequence[tuple[int, ...]]) -> Recording:
        """Scores the prompts, and keeps every op's result. Needs eager steps."""
        requests, settings = list(map(Request, prompts)), self.settings
        shares = deal(requests, self.replicas)

        def work(runner: ModelRunner) -> list[Activation]:
            recorder = RecordingRunner(runner, prompts, own := shares[runner.replica])
            first = not runner.rank % settings.tp
            serve(recorder, [requests[index] for index in own], settings, tell_tokens if first else None)
            return recorder.activations

        with shown("recording", requests):
            return in_sequence([x for own in self.by_rank(work, cache_size(requests, settings)) for x in own], prompts)

    def serve(self, requests: Sequence[Request], on_result: OnResult | None = None) -> list[Result]:
        """Under torchrun, `on_result` hears only of the results of this process's own replica."""
        shares, settings = deal(requests, self.replicas), self.settings
        dealt = [[requests[index] for index in share] for share in shares]
        wants_results, wants_news = bool(on_result), bool(on_result) or is_watched()

        def work(runner: ModelRunner) -> tuple[list[Result], Counter[str]] | None:
            first, share = not runner.rank % settings.tp, shares[runner.replica]

            def after_step(news: StepNews) -> None:
                finished = news.finished if wants_results else {}
                tell(StepNews(news.tokens, {share[index]: result for index, result in finished.items()}))

            runner.counts.clear()
            results = serve(runner, dealt[runner.replica], settings, after_step if first and wants_news else None)
            return (results, runner.counts) if first else None

        with shown(self.checkpoint.name, requests, on_result):
            by_replica = filter(None, self.by_rank(work, largest_cache(dealt, settings)))
        by_index: dict[int, Result] = {}
        for share, (results, counts) in zip(shares, by_replica, strict=True):
            by_index |= zip(share, results, strict=True)
            self.counts.update(counts)
        return [by_index[index] for index in range(len(requests))]
