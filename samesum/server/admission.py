"""Counts the work that the server has taken on, and refuses more when it is full or paused."""

from collections.abc import Iterator
from contextlib import contextmanager
from http import HTTPStatus

from samesum.server.protocol.errors import ApiError


class Admission:
    """Hands out `capacity` places, one for each sequence that runs or waits. Only the event loop may use it."""

    def __init__(self, capacity: int) -> None:
        self._capacity = capacity
        self.taken = 0
        self.is_closed = False  # by a pause that lets no new request in

    def require_open(self) -> None:
        """Refuse a request during a pause that lets none in."""
        if self.is_closed:
            raise ApiError("the server is paused; try again after /resume", status=HTTPStatus.SERVICE_UNAVAILABLE)

    @contextmanager
    def places(self, count: int) -> Iterator[None]:
        """Hold so many places within the block, or refuse at once."""
        if count > self._capacity:
            raise ApiError(f"the request has {count} sequences, and --max-queued is {self._capacity}; ask for fewer")
        if self.taken + count > self._capacity:
            message = f"the queue of {self._capacity} sequences is full; try again, or raise --max-queued"
            raise ApiError(message, status=HTTPStatus.TOO_MANY_REQUESTS)
        self.taken += count
        try:
            yield
        finally:
            self.taken -= count
