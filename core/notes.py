"""News from work that is still running, wherever it runs. Ranks pass theirs on to the process that started them."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any

_listener: ContextVar[Callable[[Any], object] | None] = ContextVar("listener", default=None)


@contextmanager
def listening(listener: Callable[[Any], object]) -> Iterator[None]:
    token = _listener.set(listener)
    try:
        yield
    finally:
        _listener.reset(token)


def tell(news: Any) -> None:
    if listener := _listener.get():
        listener(news)
