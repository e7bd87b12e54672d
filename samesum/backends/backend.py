"""What the backends share: a backlog of requests, whose steps the replicas' schedulers run."""

from collections import Counter
from collections.abc import Callable, Collection, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext
from dataclasses import dataclass
from typing import NamedTuple, TypeVar

from samesum.core.diff.model_ops import in_sequence
from samesum.core.diff.recordings import Activation, Recording
from samesum.core.diff.runners import ModelRunner, RecordingRunner
from samesum.core.errors import InputError
from samesum.core.model.checkpoint import Checkpoint
from samesum.core.notes import listening, tell
from samesum.core.progress import is_watched, progress
from samesum.core.serving.backlog import Backlog, Orders
from samesum.core.serving.dealing import deal
from samesum.core.serving.demand import cache_size
from samesum.core.serving.requests import Decode, Request, Result
from samesum.core.serving.scheduler import Scheduler, StepNews, serve
from samesum.core.serving.settings import Settings
from samesum.core.serving.steps import CacheSize
from samesum.core.training.learner import Learner

Value = TypeVar("Value")
OnResult = Callable[[dict[int, Result]], object]  # given the requests that have just ended, by index
Around = Callable[[ModelRunner], AbstractContextManager[object]]

STEPS_IN_A_TURN = 8  # after which the ranks hear of new requests, and replicas hand in their results


@dataclass
class Resident:
    """What stays on a rank between two calls."""

    runner: ModelRunner
    scheduler: Scheduler
    learner: Learner | None = None


class _Turn(NamedTuple):
    """Steps until the `awaited` have ended. With none, a few steps, or until any request ends."""

    orders: Orders
    decode: Decode | None  # if the ranks need it, and lack it
    awaited: Collection[int]
    after_step: Callable[[StepNews], object] | None

    def run(self, scheduler: Scheduler, replica: int) -> dict[int, Result]:
        if self.orders.afresh:
            scheduler.clear()
        scheduler.decode = self.decode or scheduler.decode
        scheduler.reserve(self.orders.size)
        for id in self.orders.aborted:
            scheduler.abort(id)
        for id, request in self.orders.added[replica].items():
            scheduler.add(id, request)
        finished, is_alone = dict[int, Result](), len(self.orders.added) == 1
        left = sum(id in scheduler.unfinished for id in self.awaited) if self.awaited else STEPS_IN_A_TURN
        while left > 0 and scheduler.unfinished:
            finished |= (news := scheduler.step()).finished
            if self.after_step:
                self.after_step(news)
            if self.awaited:
                left -= sum(id in self.awaited for id in news.finished)
            else:
                left = 0 if finished and is_alone else left - 1
        scheduler.runner.finish()
        return finished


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


class Backend:
    """A model that is loaded by the first call and then stays. `counts` adds up what the replicas ran.

    Requests with stop texts need `decode`.
    """

    def __init__(self, checkpoint: Checkpoint, settings: Settings, replicas: int = 1) -> None:
        self.checkpoint, self.settings, self.replicas = checkpoint, settings, replicas
        self.counts: Counter[str] = Counter()
        self.backlog, self._has_sent_decode = Backlog(replicas, settings), False
        self.decode: Decode | None = None
        self.if_lost = ""  # once the weights have been trained, the error that takes the place of loading them again

    def on_residents(self, work: Callable[[Resident], Value], size: CacheSize) -> list[Value]:
        """The runners have reserved `size`. If it fails, or loses them, it calls `start_afresh`."""
        raise NotImplementedError

    def load_weights(self, checkpoint: Checkpoint) -> None:
        raise NotImplementedError

    def close(self) -> None:
        raise NotImplementedError

    @staticmethod
    def new_learner(runner: ModelRunner, settings: Settings) -> Learner:
        """It runs on a rank."""
        raise NotImplementedError

    def require_reloadable(self) -> None:
        if self.if_lost:
            raise InputError(self.if_lost)

    def start_afresh(self) -> None:
        """Empties the cache of shared prefixes."""
        self.backlog.start_afresh()
        self._has_sent_decode = False

    def by_rank(self, work: Callable[[ModelRunner], Value], size: CacheSize) -> list[Value]:
        """For work that may overwrite the cache."""
        self.start_afresh()
        return self.on_residents(lambda resident: work(resident.runner), size)

    def device_kind(self) -> str:
        """Two devices of one kind give the same bits. Needs no loaded model."""
        return self.settings.arithmetic

    def from_first_process(self, value: Value) -> Value:
        """Under another launcher, where every process calls this, the first one's value."""
        return value

    def require_same(self, **values: Callable[[], object]) -> None:
        """Under another launcher, the processes compare the `repr` of each."""

    def record(self, prompts: Sequence[tuple[int, ...]]) -> Recording:
        """Scores the prompts, and keeps every op's result. Needs eager steps."""
        requests, settings = list(map(Request, prompts)), self.settings
        shares = deal(requests, self.replicas)
        self.require_same(requests=lambda: requests)

        def work(runner: ModelRunner) -> list[Activation]:
            recorder = RecordingRunner(runner, prompts, own := shares[runner.replica])
            first = not runner.rank % settings.tp
            serve(recorder, [requests[index] for index in own], settings, tell_tokens if first else None)
            return recorder.activations

        with shown("recording", requests):
            return in_sequence([x for own in self.by_rank(work, cache_size(requests, settings)) for x in own], prompts)

    def advance(
        self,
        awaited: Collection[int] = (),
        after_step: Callable[[StepNews], object] | None = None,
        around: Around = nullcontext,
    ) -> None:
        """Runs a turn, whose results go to the backlog. `after_step` runs on each replica's first rank."""
        self.require_same(requests=self.backlog.news)
        orders, tp = self.backlog.orders(), self.settings.tp
        decode = None if self._has_sent_decode else self.decode
        turn, self._has_sent_decode = _Turn(orders, decode, awaited, after_step), self._has_sent_decode or bool(decode)

        def work(resident: Resident) -> tuple[dict[int, Result], int, Counter[str]] | None:
            runner, scheduler = resident.runner, resident.scheduler
            runner.counts.clear()
            scheduler.counts.clear()
            with around(runner):
                own = turn._replace(after_step=None) if runner.rank % tp else turn
                finished = own.run(scheduler, runner.replica)
            return None if runner.rank % tp else (finished, scheduler.pages.idle, runner.counts + scheduler.counts)

        for replica, (finished, idle, counts) in enumerate(filter(None, self.on_residents(work, orders.size))):
            self.backlog.hear(replica, finished, idle)
            self.counts.update(counts)

    def serve(
        self, requests: Sequence[Request], on_result: OnResult | None = None, around: Around = nullcontext
    ) -> list[Result]:
        """Under another launcher, `on_result` hears only of the results of this process's own replica."""
        ids, wants_results = self.backlog.add(requests), bool(on_result)

        def after_step(news: StepNews) -> None:
            own = {id - ids.start: x for id, x in news.finished.items() if wants_results and id in ids}
            tell(StepNews(news.tokens, own))

        try:
            with shown(self.checkpoint.name, requests, on_result):
                self.advance(ids, after_step if wants_results or is_watched() else None, around)
            return [self.backlog.done[id] for id in ids]
        finally:
            self.backlog.abort(ids)
