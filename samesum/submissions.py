"""Requests that are handed in one by one, and come back as they end."""

from collections.abc import Iterator
from threading import Lock
from typing import Any

from samesum.core.errors import InputError, NotFiniteError, whole_number
from samesum.core.scheduling.requests import Request
from samesum.core.text.prompts import Prompt
from samesum.loaded import LoadedModel
from samesum.outputs import Generation, generation_of


class Submissions:
    """A submission has the backlog's id of the first of its n requests."""

    def __init__(self, model: LoadedModel) -> None:
        self._model, self._backlog, self._lock = model, model.backend.backlog, Lock()
        self._open: dict[int, tuple[range, Request]] = {}  # by a request's id, with those of its submission
        self._ids: dict[int, range] = {}
        self._streams: dict[bytes, int] = {}  # of open requests that sample, with the id of the latest
        self._latest = -1

    def submit(self, requests: list[Request]) -> int:
        with self._lock:
            ids = self._backlog.add(requests)
            self._open |= {id: (ids, request) for id, request in zip(ids, requests, strict=True)}
            self._ids[ids.start], self._latest = ids, ids.start
            if (sampling := requests[0].sampling) and sampling.stream:
                if sampling.stream in self._streams:
                    self._model.warn_once("a prompt that is submitted twice with one seed gets the same sample; use n=")
                self._streams[sampling.stream] = ids.start
        return ids.start

    def _close(self, id: int) -> None:
        ids, request = self._open.pop(id)
        self._backlog.abort([id])
        if request.sampling and self._streams.get(request.sampling.stream) == id:
            del self._streams[request.sampling.stream]
        if not any(map(self._open.__contains__, reversed(ids))):
            del self._ids[ids.start]

    def abort(self, given: Any) -> None:
        if (first := whole_number(given)) is None or not 0 <= first <= self._latest:
            raise InputError(f"there is no request {given!r:.40}; give an id from submit")
        with self._lock:
            for id in list(filter(self._open.__contains__, self._ids.get(first, ()))):
                self._close(id)

    def finished(self) -> Iterator[tuple[int, Generation]]:
        model, closings = self._model, self._model.closings
        while self._open:
            model.advance(self._open, closings)
            with self._lock:
                if (id := self._backlog.first_done(self._open)) is None:
                    continue
                result, (ids, request) = self._backlog.done[id], self._open[id]
                error = model.not_finite([Prompt(f"request {ids.start}", [])], [result])
                generation = generation_of(model, request, result)
                self._close(id)  # last, so that an interruption above loses nothing
            if error:
                raise NotFiniteError(error, [None])
            yield ids.start, generation
