"""Keeps the values that several rows of a run share."""

from collections.abc import Callable, Generator
from typing import Any

Producer = Generator[tuple[str, Any], None, None]  # It yields names, each with its value.


class SharedValues:
    """Values by name, which are saved with an unfinished record, and the producer that is making more of them."""

    def __init__(self, values: dict[str, Any], save: Callable[[], None]) -> None:
        self.values = values
        self._save = save
        self._source: str | None = None
        self._producer: Producer | None = None

    def add(self, name: str, value: Any) -> None:
        """Keep a value, and save the record."""
        self.values[name] = value
        self._save()

    def producer(self, source: str, start: Callable[[], Producer]) -> Producer:
        """Return the running producer if it is that of `source`. Otherwise close it, and then start this one."""
        if self._producer is None or self._source != source:
            self.close()
            self._source = source
            self._producer = start()
        return self._producer

    def close(self) -> None:
        """Close the running producer, if there is one."""
        if self._producer is not None:
            self._producer.close()
            self._producer = None
