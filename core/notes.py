"""News from work that is still running, wherever it runs. Ranks pass theirs on to the process that started them."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any

_listener: ContextVar[Callable[[Any], object] | None] = ContextVar("listener", default=None)


@contextmanager
def listening(listener: Callable[[Any], object]) -> Iterator[None]:
    """Call `listener` with everything that is passed to `tell` within the block."""
    token = _listener.set(listener)
    try:
        yield
    finally:
        _listener.reset(token)


def tell(news: Any) -> None:
    """Pass news to the current listener, if there is one."""
    if listener := _listener.get():
        listener(news)
