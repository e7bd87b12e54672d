"""Runs a model's requests in one thread, for an asyncio program with any number of clients."""

import select
import socket
from collections import defaultdict
from collections.abc import Iterable, Sequence
from contextlib import suppress
from threading import Lock, Thread
from typing import Self

from samesum.backends.messages import LoadModel
from samesum.core.errors import InputError
from samesum.core.interrupts import stop_requests_from
from samesum.core.scheduling.messages import STEPS_IN_A_TURN, Occupancy, StepNews
from samesum.core.scheduling.requests import Request
from samesum.feeds import Feed
from samesum.loaded import LoadedModel

PING_SECONDS = 1.0  # between two looks at idle ranks
# The device idles between two turns. With many requests that costs more than a new one gains by starting a step sooner.
REQUESTS_PER_STEP_BETWEEN_LOOKS = 32


class _Bell:
    """A flag that any thread can set, and that a wait on pipes can watch."""

    def __init__(self) -> None:
        self.socket, self._other_end = socket.socketpair()
        self.socket.setblocking(False)
        self._other_end.setblocking(False)

    def ring(self) -> None:
        with suppress(OSError):  # it is full, and so rings already, or it is closed
            self._other_end.send(b"!")

    def is_ringing(self, wait_seconds: float = 0.0) -> bool:
        poll = select.poll()  # `select.select` refuses the high descriptors of a process with many clients
        poll.register(self.socket, select.POLLIN)
        return bool(poll.poll(wait_seconds * 1000))

    def silence(self) -> None:
        with suppress(BlockingIOError):
            while self.socket.recv(4096):
                pass

    def close(self) -> None:
        self.socket.close()
        self._other_end.close()


def _set_events(feeds: Iterable[Feed]) -> None:
    for feed in feeds:
        feed.has_news.set()


class ServingLoop:
    """A thread that runs the turns of a model, and wakes the coroutines that read its `Feed`s.

    A turn lasts until its requests have ended, or until there is something to tell the ranks: a feed was opened or
    closed, or another thread wants the model, as for new weights. The event loop is woken once for each step.

    If a turn fails, so do all unfinished feeds, and the next request starts the ranks again. `failure` holds the error
    until a turn has worked, unless it was an InputError. Idle ranks are asked every second whether they live.
    """

    def __init__(self, model: LoadedModel) -> None:
        if model.backend.is_under_launcher:
            raise InputError("requests cannot be served under another launcher; start one process, with --tp and --dp")
        self._model = model
        self._backlog = model.backend.backlog
        self._bell = _Bell()
        self._thread = Thread(target=self._run, name="samesum serving loop", daemon=True)
        self._is_closed = False
        self.is_paused = False
        self.failure: BaseException | None = None

        self._lock = Lock()  # for the three below
        self._feeds: dict[int, Feed] = {}  # by the ids of their requests, until those are known to have ended
        self._to_wake: set[Feed] = set()
        self._to_abort: set[Feed] = set()

    def __enter__(self) -> Self:
        self.start()
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def start(self) -> None:
        """Start the thread."""
        self._model.end_turn = self._bell.ring
        self._thread.start()

    def close(self) -> None:
        """End the thread after the running step, and fail the unfinished feeds. The model stays loaded."""
        with self._lock:
            self._is_closed = True
        self._bell.ring()
        if self._thread.is_alive():
            self._thread.join()
        self._fail_feeds(InputError("the serving loop was closed"))
        self._bell.close()

    @property
    def occupancy(self) -> Occupancy:
        """Count the requests and the pages of all replicas, as of their latest step. This waits for nothing."""
        return self._backlog.occupancy

    def open(self, requests: Sequence[Request], *, streamed: bool = True) -> Feed:
        """Queue requests, and return their feed. Call this, and the feed's methods, on an event loop's thread.

        If they are `streamed`, which scores cannot be, the feed hears of each token, and otherwise only of their ends.
        """
        feed = Feed(self._model, requests, self._on_change)

        def on_tokens(*_: object) -> None:
            with self._lock:
                self._to_wake.add(feed)

        with self._lock:
            if self._is_closed:
                raise InputError("the serving loop was closed")
            feed.ids = self._backlog.add(requests, on_tokens=on_tokens if streamed else None)
            self._feeds |= dict.fromkeys(feed.ids, feed)
        self._bell.ring()
        return feed

    def _on_change(self, feed: Feed) -> None:
        """Remove a closed feed now. One that is aborted waits for the turn's end, which brings its latest tokens."""
        is_running = bool(self._backlog.unfinished_among(feed.ids))
        if feed.is_closed:
            self._backlog.remove(feed.ids)
        else:
            with self._lock:
                self._to_abort.add(feed)
        if is_running:
            self._bell.ring()

    def abort_all(self) -> None:
        """Abort every feed that is open now. Any thread may call this, and it does not wait."""
        with self._lock:
            self._to_abort.update(self._feeds.values())
        self._bell.ring()

    def pause(self) -> None:
        """Wait for the running turn to end, and start no other. Requests keep their tokens, and new ones wait."""
        self.is_paused = True
        with self._model.exclusively():
            pass

    def resume(self) -> None:
        """Go on after a `pause`."""
        self.is_paused = False
        self._bell.ring()

    def _run(self) -> None:
        while True:
            self._bell.silence()  # before the looks below, so that no later change is missed
            if self._is_closed:
                return
            try:
                self._abort_feeds()
                unfinished_ids = self._wake_ended_feeds()
                if self._backlog.has_work and not self.is_paused:
                    self._run_turn(unfinished_ids)
                elif not self._bell.is_ringing(PING_SECONDS):
                    self._ping()
            except Exception as error:
                if not isinstance(error, InputError):
                    self.failure = error
                self._fail_feeds(error)
                if self._backlog.has_work:  # requests that are no feed's would fail again at once
                    self._bell.is_ringing(PING_SECONDS)

    def _run_turn(self, awaited: set[int]) -> None:
        model = self._model
        steps = len(awaited) // (REQUESTS_PER_STEP_BETWEEN_LOOKS * model.backend.replicas)
        model.give_way()
        with model.lock, stop_requests_from(self._must_end_turn, (self._bell.socket,)):
            if self.is_paused:
                return
            model.run_turn(
                awaited=awaited,
                on_step=self._on_step,
                tell_results=True,
                steps_between_looks=min(max(steps, 1), STEPS_IN_A_TURN),
            )
        self.failure = None

    def _must_end_turn(self) -> bool:
        return self._model.has_waiters or self._bell.is_ringing()

    def _ping(self) -> None:
        """Raise RankError if a rank has died while it was idle."""
        with self._model.lock:
            if self._model.backend.is_loaded:
                self._model.backend.send(LoadModel())

    def _on_step(self, news: StepNews) -> None:
        self._backlog.hear_results(news.finished, news.occupancies or {})
        self._wake(news.finished)

    def _abort_feeds(self) -> None:
        """End the generations of the feeds that asked for it. A score is of no use in part, so it goes on."""
        with self._lock:
            feeds = self._to_abort
            self._to_abort = set()
        for feed in feeds:
            self._backlog.abort(id for id, request in zip(feed.ids, feed.requests, strict=True) if request.max_tokens)

    def _wake_ended_feeds(self) -> set[int]:
        """Wake the feeds of the requests that have ended in any way, and return the ids of the other requests."""
        with self._lock:
            ids = set(self._feeds)
        unfinished_ids = self._backlog.unfinished_among(ids)
        self._wake(ids - unfinished_ids)
        return unfinished_ids

    def _fail_feeds(self, error: Exception) -> None:
        """Give the error to each feed that has an unfinished request, and end those requests."""
        with self._lock:
            feeds = dict(self._feeds)
        unfinished_ids = self._backlog.unfinished_among(feeds)
        for id in unfinished_ids:
            feeds[id].error = error
        self._backlog.abort(unfinished_ids)
        self._wake(feeds)

    def _wake(self, ended_ids: Iterable[int]) -> None:
        """Wake the feeds of these requests, and those that have new tokens, with one call for each event loop."""
        with self._lock:
            feeds = self._to_wake | {self._feeds.pop(id) for id in ended_ids if id in self._feeds}
            self._to_wake = set()
        by_event_loop = defaultdict(list)
        for feed in feeds:
            by_event_loop[feed.event_loop].append(feed)
        for event_loop, its_feeds in by_event_loop.items():
            with suppress(RuntimeError):  # it is closed, so nobody waits
                event_loop.call_soon_threadsafe(_set_events, its_feeds)
