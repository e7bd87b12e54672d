"""What the backends share: a backlog of requests, whose steps the replicas' schedulers run."""

from collections import Counter
from collections.abc import Callable, Collection, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext
from dataclasses import dataclass
from enum import Enum, auto
from functools import partial
from typing import NamedTuple, TypeVar

from samesum.core.diff.model_ops import in_sequence
from samesum.core.diff.recordings import Activation, Recording
from samesum.core.diff.runners import ModelRunner, RecordingRunner
from samesum.core.errors import InputError
from samesum.core.interrupts import holding_signals, is_stop_requested
from samesum.core.model.checkpoint import Checkpoint
from samesum.core.notes import listening, tell
from samesum.core.progress import is_watched, progress
from samesum.core.scheduling.backlog import Backlog, SchedulerUpdate
from samesum.core.scheduling.dealing import deal
from samesum.core.scheduling.demand import cache_size
from samesum.core.scheduling.requests import Request, Result
from samesum.core.scheduling.scheduler import Scheduler, StepNews, serve
from samesum.core.scheduling.steps import CacheSize
from samesum.core.settings.settings import Settings
from samesum.core.text.decoding import Detokenizer
from samesum.core.training.learner import Learner

Value = TypeVar("Value")
OnResult = Callable[[dict[int, Result]], object]  # given the requests that have just ended, by index
Around = Callable[[ModelRunner], AbstractContextManager[object]]

STEPS_IN_A_TURN = 8  # after which the ranks hear of new requests, and replicas hand in their results


class Call(Enum):
    """The kinds of call to the ranks that need special care."""

    ORDINARY = auto()
    CHANGES_WEIGHTS = auto()  # if it fails, the weights may be half changed
    FOR_FIRST_PROCESS = auto()  # under another launcher, the other processes get no results


@dataclass
class RankState:
    """What stays on a rank between two calls."""

    runner: ModelRunner
    scheduler: Scheduler
    learner: Learner | None = None
    on_any_rank: Callable[[bool], bool] = bool  # says whether a flag is set on any rank of this replica


class _Turn(NamedTuple):
    """Steps until the `awaited` have ended. With none, a few steps, or until any request ends.

    Every `steps_between_looks` steps, the ranks look whether a signal asks them to return early.
    """

    orders: SchedulerUpdate
    detokenizer: Detokenizer | None  # if the ranks need it, and lack it
    awaited: Collection[int]
    after_step: Callable[[StepNews], object] | None
    steps_between_looks: int | None

    def _is_interrupted(self, resident: RankState, steps: int) -> bool:
        if not self.steps_between_looks or steps % self.steps_between_looks:
            return False
        return resident.on_any_rank(is_stop_requested())

    def run(self, resident: RankState) -> dict[int, Result]:
        scheduler, replica, steps = resident.scheduler, resident.runner.replica, 0
        if self.orders.afresh:
            scheduler.clear()
        scheduler.detokenizer = self.detokenizer or scheduler.detokenizer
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
            steps += 1
            if self._is_interrupted(resident, steps):
                break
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

    Requests with stop texts need `detokenizer`.
    """

    def __init__(self, checkpoint: Checkpoint, settings: Settings, replicas: int = 1) -> None:
        self.checkpoint, self.settings, self.replicas = checkpoint, settings, replicas
        self.counts: Counter[str] = Counter()
        self.backlog, self._has_sent_detokenizer = Backlog(replicas, settings), False
        self.detokenizer: Detokenizer | None = None
        self.resumed_from: str | None = None  # the history of a saved run, which a launcher's processes compare
        self.if_lost = ""  # once the weights have been trained, the error that takes the place of loading them again

    def on_residents(
        self, work: Callable[[RankState], Value], size: CacheSize, call: Call = Call.ORDINARY
    ) -> list[Value]:
        """Run `work` on each rank, whose runner has reserved `size`. If that fails, call `start_afresh`.

        Trained weights outlive a failure, unless a rank has died or the call was changing them.
        """
        raise NotImplementedError

    def load_weights(self, checkpoint: Checkpoint) -> None:
        raise NotImplementedError

    def close(self) -> None:
        raise NotImplementedError

    @staticmethod
    def new_learner(runner: ModelRunner, settings: Settings) -> Learner:
        """It runs on a rank."""
        raise NotImplementedError

    @property
    def is_loaded(self) -> bool:
        """Whether the ranks hold the model now."""
        return False

    def require_reloadable(self) -> None:
        if self.if_lost:
            raise InputError(self.if_lost)

    def start_afresh(self) -> None:
        """Empties the cache of shared prefixes."""
        self.backlog.start_afresh()
        self._has_sent_detokenizer = False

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

    def all_come_to(self, call: str) -> bool:
        """Say whether all of a launcher's processes come to this call, after an error that only some may have had."""
        return True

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
        """Runs a turn, whose results go to the backlog. `after_step` runs on each replica's first rank.

        A signal ends the turn early if the ranks hold trained weights. Otherwise its exception ends the ranks.
        """
        with holding_signals() if self.if_lost else nullcontext():
            self._run_turn(awaited, after_step, around)

    def _run_turn(
        self, awaited: Collection[int], after_step: Callable[[StepNews], object] | None, around: Around
    ) -> None:
        self.require_same(requests=self.backlog.news)
        orders, tp = self.backlog.orders(), self.settings.tp
        detokenizer = None if self._has_sent_detokenizer else self.detokenizer
        self._has_sent_detokenizer |= bool(detokenizer)
        steps_between_looks = 1 if self.settings.device == "cpu" else STEPS_IN_A_TURN
        turn = _Turn(orders, detokenizer, awaited, after_step, steps_between_looks if self.if_lost else None)

        def work(resident: RankState) -> tuple[dict[int, Result], int, Counter[str]] | None:
            runner, scheduler = resident.runner, resident.scheduler
            runner.counts.clear()
            scheduler.counts.clear()
            with around(runner):
                own = turn._replace(after_step=None) if runner.rank % tp else turn
                finished = own.run(resident)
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
                advance = partial(self.advance, ids, after_step if wants_results or is_watched() else None, around)
                advance()
                while any(id in self.backlog.unfinished for id in ids):  # a signal's handler has let it go on
                    advance()
            return [self.backlog.done[id] for id in ids]
        finally:
            self.backlog.abort(ids)
