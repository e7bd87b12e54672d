"""Progress on standard error, for work that turns out to be long."""

import sys
import time
from threading import Event

INTERVAL = 3.0


class Progress:
    """Prints at most a line each few seconds, so short work prints nothing and logs stay readable."""

    def __init__(self, label: str | None, stopped: Event | None = None) -> None:
        self._label = label  # None keeps quiet
        self._stopped = stopped  # lets another thread end the work
        self._started = self._printed = time.monotonic()

    def update(self, done: int, total: int, unit: str) -> None:
        if self._stopped and self._stopped.is_set():
            raise InterruptedError
        now = time.monotonic()
        if self._label is not None and now - self._printed >= INTERVAL:
            self._printed = now
            print(f"{self._label}: {done} of {total} {unit}, {now - self._started:.0f} s", file=sys.stderr, flush=True)
