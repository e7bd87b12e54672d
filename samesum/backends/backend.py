"""The host's side of every backend: it keeps the backlog of requests, and sends the replicas turns to run."""

from collections import Counter
from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from contextlib import contextmanager, nullcontext
from functools import cached_property
from itertools import chain
from typing import TypeVar

from samesum.backends.messages import Around, CallFunction, LoadModel, Message, Reply, RunTurn, SetAdapters
from samesum.core.adapters.adapter import Adapter
from samesum.core.adapters.versions import AdapterVersion
from samesum.core.diff.model_ops import in_sequence
from samesum.core.diff.recordings import Activation, Recording
from samesum.core.diff.runners import ModelRunner, RecordingRunner
from samesum.core.errors import InputError
from samesum.core.interrupts import holding_signals
from samesum.core.model.checkpoint import Checkpoint
from samesum.core.notes import listening
from samesum.core.progress import is_watched, progress
from samesum.core.scheduling.backlog import Backlog, OnTokens
from samesum.core.scheduling.dealing import deal
from samesum.core.scheduling.demand import cache_size
from samesum.core.scheduling.messages import STEPS_IN_A_TURN, SchedulerUpdate, StepNews, Turn
from samesum.core.scheduling.requests import Request, Result
from samesum.core.scheduling.scheduler import serve
from samesum.core.scheduling.steps import CacheSize
from samesum.core.settings.settings import Settings
from samesum.core.text.decoding import Detokenizer
from samesum.core.training.trainable import WHOLE_MODEL

Value = TypeVar("Value")
NO_CACHE = CacheSize(0, 0)
OnResult = Callable[[dict[int, Result]], object]  # gets the results of the requests that have just ended, by index


@contextmanager
def token_progress(label: str, requests: Sequence[Request]) -> Iterator[Callable[[int], object]]:
    """Show the progress of these requests, if anyone watches. The news of the ranks' steps moves it on."""
    total = sum(request.inputs for request in requests)
    with progress(label, total, "tokens") as count_tokens, listening(lambda news: count_tokens(news.tokens)):
        yield count_tokens


class Backend:
    """Runs requests on a model, which the first call loads and which then stays loaded.

    `counts` adds up what the replicas ran. Requests with stop texts or a grammar need `detokenizer`.
    """

    def __init__(self, checkpoint: Checkpoint, settings: Settings, replicas: int = 1) -> None:
        self.checkpoint = checkpoint
        self.settings = settings
        self.replicas = replicas
        self.counts: Counter[str] = Counter()
        self.backlog = Backlog(replicas, settings)
        self.detokenizer: Detokenizer | None = None
        self._has_sent_detokenizer = False
        self.resumed_from: str | None = None  # the history of a saved run, which a launcher's processes compare
        self.if_lost = ""  # once the weights have been trained, the error that takes the place of loading them again
        self.trainable = WHOLE_MODEL  # what a trainer on this backend trains
        self.start_learners: Callable[[], Message[None]] | None = None  # set if requests run with a learned adapter
        self._have_learners = False
        self.holds_gradients = False  # whether the ranks have kept some for a step, since they loaded the model

    def send(self, message: Message[Reply], size: CacheSize = NO_CACHE) -> list[Reply]:
        """Have each rank handle a message, and return the replies by rank. If that fails, call `start_afresh`.

        The ranks first load the model if they do not hold it, and reserve a cache of `size`. Trained weights outlive a
        failure, unless a rank has died or the message was changing them.
        """
        raise NotImplementedError

    def load_weights(self, checkpoint: Checkpoint) -> None:
        """Use this checkpoint's weights from now on."""
        raise NotImplementedError

    def close(self) -> None:
        """Unload the model. The backlog keeps its requests."""
        raise NotImplementedError

    @property
    def is_loaded(self) -> bool:
        """Say whether the ranks hold the model now."""
        return False

    @cached_property
    def is_under_launcher(self) -> bool:
        """Say whether this process is one of another launcher's ranks."""
        return False

    @property
    def must_survive(self) -> bool:
        """Say whether the ranks hold what no file has, so that a signal or a failed call must not end them."""
        return bool(self.if_lost) or (self.holds_gradients and self.is_loaded)

    def require_reloadable(self) -> None:
        """Raise InputError if loading the checkpoint again would silently replace trained weights."""
        if self.if_lost:
            raise InputError(self.if_lost)

    def start_afresh(self) -> None:
        """Make the next turn empty the cache of shared prefixes, and compute the unfinished requests again."""
        self.backlog.start_afresh(keeps_adapters=self.is_loaded)
        self._has_sent_detokenizer = False
        self._have_learners &= self.is_loaded

    def load(self, size: CacheSize) -> None:
        """Load the model now if the ranks do not hold it, and give it an empty cache of `size`."""
        self.start_afresh()
        self.send(LoadModel(), size)

    def by_rank(self, work: Callable[[ModelRunner], Value], size: CacheSize) -> list[Value]:
        """Run `work`, which may overwrite the cache and the slots, on each runner. Return the results by rank."""
        self.start_afresh()
        self.backlog.start_afresh(keeps_adapters=False)
        return self.send(CallFunction(lambda state: work(state.runner)), size)

    def device_kind(self) -> str:
        """Name the kind of device, without loading the model. Two devices of one kind give the same bits."""
        return self.settings.arithmetic

    def from_first_process(self, value: Value) -> Value:
        """Return the first process's value. Under another launcher, every process must call this."""
        return value

    def require_same(self, **values: Callable[[], object]) -> None:
        """Under another launcher, raise RankError unless each value has the same `repr` in every process."""

    def processes_where(self, flag: bool, call: str) -> list[int]:
        """Return those of a launcher's processes in which the flag is set, however long they take to make this call."""
        return [0] if flag else []

    def all_come_to(self, call: str) -> bool:
        """Say whether all of a launcher's processes come to this call, after an error that only some may have had."""
        return True

    def record(self, prompts: Sequence[tuple[int, ...]], adapter: AdapterVersion | None = None) -> Recording:
        """Score the prompts, all with the same adapter or none, and keep every op's result. The steps must be eager."""
        requests = [Request(prompt, adapter=adapter) for prompt in prompts]
        settings = self.settings
        indices_by_replica = deal(requests, self.replicas)
        self.require_same(requests=lambda: requests)

        def record_on_rank(runner: ModelRunner) -> list[Activation]:
            indices = indices_by_replica[runner.replica]
            if adapter and not indices:  # its experts still serve the other replicas, whose `serve` fills this slot
                runner.set_adapter(1, adapter.terms)
            recorder = RecordingRunner(runner, prompts, indices)
            is_first_rank = runner.rank % settings.tp == 0
            serve(recorder, [requests[index] for index in indices], settings, tell_progress=is_first_rank)
            return recorder.activations

        with token_progress("recording", requests):
            by_rank = self.by_rank(record_on_rank, cache_size(requests, settings))
            return in_sequence(list(chain.from_iterable(by_rank)), prompts)

    def serve(
        self,
        requests: Sequence[Request],
        on_result: OnResult | None = None,
        around: Around = nullcontext,
        *,
        on_tokens: OnTokens | None = None,
    ) -> list[Result]:
        """Run requests to their end, and return their results in order.

        Meanwhile `on_result` hears of each request that ends, and `on_tokens` of each new token. Under another launcher
        they hear only of this process's replica, and only on its first rank.
        """
        ids = self.backlog.add(requests, on_tokens=on_tokens)
        is_shown = is_watched()  # which is false inside the progress that it asks about
        try:
            with token_progress(self.checkpoint.name, requests) as count_tokens:

                def on_step(news: StepNews) -> None:
                    if on_result and news.finished:
                        on_result({id - ids.start: result for id, result in news.finished.items()})
                    count_tokens(news.tokens)

                remaining = ids
                while True:
                    self.advance(ids, on_step, tell_progress=is_shown, tell_results=bool(on_result), around=around)
                    remaining = self.backlog.from_first_unfinished(remaining)
                    if not remaining:  # otherwise the turn was short, or a signal ended it and lets us go on
                        return self.backlog.results(ids)
        finally:
            self.backlog.remove(ids)

    def advance(
        self,
        awaited: Collection[int] = (),
        on_step: Callable[[StepNews], object] | None = None,
        *,
        tell_progress: bool = False,
        tell_results: bool = False,
        around: Around = nullcontext,
        most_steps: int = STEPS_IN_A_TURN,
        steps_between_looks: int | None = None,
    ) -> None:
        """Run one `Turn` on the replicas, and store its results in the backlog. `on_step` hears the news they tell.

        A signal ends the turn early if the ranks must survive it. Otherwise its exception ends the ranks. With
        `steps_between_looks`, the ranks look that often whether a stop is requested, whatever they hold.
        """

        def hear(news: StepNews) -> None:
            self.backlog.hear_tokens(news.new_tokens)
            if on_step:
                on_step(news)

        with holding_signals() if self.must_survive else nullcontext(), listening(hear):
            self.require_same(requests=self.backlog.pending_changes)
            turn = Turn(
                update=self._take_update(),
                awaited=awaited,
                tell_progress=tell_progress,
                tell_results=tell_results,
                detokenizer=self._take_unsent_detokenizer(),
                steps_between_looks=steps_between_looks or self._steps_between_looks(),
                is_short=self.backlog.waits_for_slots,
                most_steps=most_steps,
            )
            by_rank = self.send(RunTurn(turn, around, self.is_under_launcher), turn.update.size)
            for replica, report in enumerate(filter(None, by_rank)):
                self.backlog.hear_report(replica, report)
                self.counts.update(report.counts)

    def _take_update(self) -> SchedulerUpdate:
        """Return the backlog's next update, once the ranks have the adapters that it needs in their slots."""
        if self.start_learners and not self._have_learners:
            self.send(self.start_learners())
            self._have_learners = True
        update = self.backlog.take_update()
        while self._fill_slots():
            self.start_afresh()
            update = self.backlog.take_update()
        return update

    def _fill_slots(self) -> bool:
        """Send the ranks the adapters that have just got slots, and say whether the KV cache gave way to them.

        That comes before the cache takes the free memory, so only an adapter on more layers can make it give way.
        """
        adapters = self.backlog.take_unsent_adapters()
        if not adapters:
            return False
        try:
            has_cache_shrunk = self._make_room_for(adapters.values())
            self.send(SetAdapters(adapters))
        except BaseException:
            self.backlog.start_afresh(keeps_adapters=False)
            raise
        return has_cache_shrunk

    def _make_room_for(self, adapters: Iterable[Adapter]) -> bool:
        """Let the KV cache give way to these adapters, and say whether it did. By default it never needs to."""
        return False

    def _take_unsent_detokenizer(self) -> Detokenizer | None:
        """Return the detokenizer if the ranks lack it, and count it as sent."""
        if self._has_sent_detokenizer:
            return None
        detokenizer = self.detokenizer  # read once, because another thread may set it
        self._has_sent_detokenizer = bool(detokenizer)
        return detokenizer

    def _steps_between_looks(self) -> int | None:
        """Return how often the ranks look for a signal. Only those that must survive it do."""
        if not self.must_survive:
            return None
        return 1 if self.settings.device == "cpu" else STEPS_IN_A_TURN
