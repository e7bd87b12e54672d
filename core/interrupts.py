"""Signals that wait for a safe moment, so that Ctrl-C or a scheduler's SIGTERM cannot cost trained weights."""

import os
import signal
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from contextvars import ContextVar
from socket import socket
from types import FrameType
from typing import Any, Self

# What terminals and job schedulers send to end a program. By default each ends it at once.
ENDING_SIGNALS = (signal.SIGTERM, signal.SIGHUP, signal.SIGUSR1, signal.SIGUSR2)
# A DataLoader's handler of SIGCHLD raises when a worker has died, and one of SIGALRM is the usual way to time out.
_HELD_SIGNALS = (signal.SIGINT, signal.SIGCHLD, signal.SIGALRM, signal.SIGQUIT, signal.SIGXCPU, *ENDING_SIGNALS)
ECHO_SECONDS = 1.0  # a wrapper that passes signals on makes one Ctrl-C arrive twice, within this time

HeldSignals = dict[int, float]  # the time at which each first arrived, by its number
_held: ContextVar[HeldSignals | None] = ContextVar("held", default=None)
_stop_source: ContextVar[Callable[[], bool] | None] = ContextVar("stop_source", default=None)
_stop_sockets: ContextVar[tuple[socket, ...]] = ContextVar("stop_sockets", default=())


@contextmanager
def _handling(numbers: list[Any], handler: Callable[[int, FrameType | None], None]) -> Iterator[None]:
    """Install a handler for these signals. Python only allows that in the main thread, where all handlers run."""
    if threading.current_thread() is not threading.main_thread():
        numbers = []
    earlier_handlers = {number: signal.signal(number, handler) for number in numbers}
    try:
        yield
    finally:
        for number, earlier_handler in earlier_handlers.items():
            if signal.getsignal(number) is handler:  # otherwise the program has installed its own meanwhile
                signal.signal(number, earlier_handler)


@contextmanager
def exiting_on_signals() -> Iterator[None]:
    """Turn the signals that would end the process at once into `SystemExit`, so that it can clean up first."""
    owner = os.getpid()

    def leave(number: int, _: FrameType | None) -> None:
        if os.getpid() != owner:  # a forked worker must not unwind its parent's stack
            signal.signal(number, signal.SIG_DFL)
            signal.raise_signal(number)
        raise SystemExit(128 + number)

    with _handling([number for number in ENDING_SIGNALS if signal.getsignal(number) == signal.SIG_DFL], leave):
        yield


@contextmanager
def holding_signals(activity: str = "") -> Iterator[HeldSignals]:
    """Run the handlers of signals only when the block has ended. The caller may remove those that it deals with.

    A first Ctrl-C prints the `activity` that it waits for, if there is one. A second one interrupts at once.
    """
    if (outer := _held.get()) is not None:
        yield outer
        return
    held: HeldSignals = {}

    def hold(number: int, _: FrameType | None) -> None:
        if number not in held:
            held[number] = time.monotonic()
            if number == signal.SIGINT and activity:
                with suppress(OSError):  # `print` is not safe here, because the signal may have interrupted one
                    os.write(2, f"\n{activity}; another Ctrl-C stops at once, and loses what is not saved\n".encode())
        elif number == signal.SIGINT and time.monotonic() - held[number] > ECHO_SECONDS:
            held.clear()
            raise KeyboardInterrupt

    token = _held.set(held)
    try:
        with _handling([number for number in _HELD_SIGNALS if callable(signal.getsignal(number))], hold):
            yield held
    finally:
        _held.reset(token)
        # Each is delivered, even if an earlier one's handler raises. A child's end is first, so that if the same
        # signal to end has reached us too, that is the exception which the caller sees.
        with ExitStack() as deliveries:
            for number in sorted(held, key=lambda number: number != signal.SIGCHLD, reverse=True):
                deliveries.callback(signal.raise_signal, number)


class SignalHold(ExitStack):
    """A `holding_signals` block that can pause, for a part of it that may be interrupted."""

    def __init__(self, activity: str) -> None:
        super().__init__()
        self._activity = activity

    def __enter__(self) -> Self:
        self.enter_context(holding_signals(self._activity))
        return self

    @contextmanager
    def paused(self) -> Iterator[None]:
        """Run the handlers of the signals that have waited, and those of later ones at once, until the block ends."""
        try:
            self.close()
            yield
        finally:
            self.enter_context(holding_signals(self._activity))


@contextmanager
def stop_requests_from(source: Callable[[], bool], sockets: tuple[socket, ...] = ()) -> Iterator[None]:
    """Answer `is_stop_requested` by `source`. A rank hears of a signal from the process that started it.

    `source` must say yes while any of the `sockets` can be read, so a wait can end the moment that a stop is requested.
    """
    token = _stop_source.set(source)
    sockets_token = _stop_sockets.set(sockets)
    try:
        yield
    finally:
        _stop_sockets.reset(sockets_token)
        _stop_source.reset(token)


def stop_sockets() -> tuple[socket, ...]:
    """Return the sockets that can be read once a stop is requested, for a wait to watch."""
    return _stop_sockets.get()


def is_stop_requested() -> bool:
    """Say whether a signal is waiting, so that long work should return at its next chance."""
    source = _stop_source.get()
    return source() if source else bool(_held.get())
