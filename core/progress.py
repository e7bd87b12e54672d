"""Progress on standard error. Nothing is shown unless it is asked for, and then only for the outermost work."""

import sys
import time
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, closing, contextmanager, nullcontext
from contextvars import ContextVar
from typing import Any

from samesum.core.launchers import is_first_process

LOG_INTERVAL = 30.0  # seconds between two lines, so that short work prints nothing and a log stays readable


class _Lines:
    """A stand-in for a tqdm bar that prints a line now and then, for logs."""

    def __init__(self, label: str, total: int | None, unit: str) -> None:
        self.n = 0
        self._label = label
        self._total = total
        self._unit = unit
        self._started = self._printed = time.monotonic()

    def update(self, count: int) -> None:
        self.n += count
        self.set_postfix_str("")

    def set_postfix_str(self, note: str) -> None:
        if (now := time.monotonic()) - self._printed >= LOG_INTERVAL:
            self._printed = now
            out_of = f" of {self._total}" if self._total else ""
            parts = (f"{self._label}: {self.n}{out_of} {self._unit}", note, f"{now - self._started:.0f} s")
            print(*filter(None, parts), sep=", ", file=sys.stderr, flush=True)

    def external_write_mode(self) -> AbstractContextManager[None]:
        return nullcontext()

    def close(self) -> None:
        pass


def _bar(label: str, total: int | None, unit: str) -> Any:
    from tqdm import tqdm

    scaled = (total or 10_000) >= 10_000
    return tqdm(desc=label, total=total, unit=f" {unit}", unit_scale=scaled, leave=False, dynamic_ncols=True)


_display: ContextVar[Callable[[str, int | None, str], Any] | None] = ContextVar("display", default=None)
_current: ContextVar[Any] = ContextVar("current", default=None)


@contextmanager
def showing_progress(*, as_bar: bool = False) -> Iterator[None]:
    """Show this thread's progress: as a bar on a terminal or with `as_bar`, and otherwise as occasional lines."""
    token = _display.set(_bar if as_bar or sys.stderr.isatty() else _Lines)
    try:
        yield
    finally:
        _display.reset(token)


def is_watched() -> bool:
    """Say whether work that starts now would show its progress."""
    return _display.get() is not None and _current.get() is None and is_first_process()


@contextmanager
def progress(label: str, total: int | None, unit: str) -> Iterator[Callable[[int], object]]:
    """Track a piece of work. The block receives a function to call with each further amount that is done."""
    if not (is_watched() and (display := _display.get())):
        yield lambda _: None
        return
    with closing(display(label, total, unit)) as shown:
        token = _current.set(shown)
        try:
            yield shown.update
        finally:
            _current.reset(token)


def note(text: str) -> None:
    """Show what a long step of the current work is doing."""
    if (shown := _current.get()) is not None:
        shown.set_postfix_str(text)


def aside() -> AbstractContextManager[None]:
    """Return a context that takes the bar off the terminal while something else is printed."""
    return nullcontext() if (shown := _current.get()) is None else shown.external_write_mode()
