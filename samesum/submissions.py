"""Requests that are handed in one by one, and come back as they end."""

from collections.abc import Iterator
from threading import Lock
from typing import Any

from samesum.core.errors import InputError, NotFiniteError, whole_number
from samesum.core.scheduling.backlog import Entry, OnTokens
from samesum.core.scheduling.requests import Request
from samesum.core.text.prompts import Prompt
from samesum.loaded import LoadedModel
from samesum.outputs import Generation, generation_of


class Submissions:
    """Gives an engine `submit`, `finished` and `abort`, as a view of its backlog.

    A submission is a prompt's n requests, and has the id of the first one.
    """

    def __init__(self, model: LoadedModel) -> None:
        self._model = model
        self._backlog = model.backend.backlog
        self._lock = Lock()
        self._latest_id = -1
        self._random_streams: dict[bytes, int] = {}  # that open submissions sample from, with the id of the latest

    def submit(self, requests: list[Request], on_tokens: OnTokens | None = None) -> int:
        """Queue a prompt's requests, and return the submission's id. `on_tokens` hears of each new token."""
        with self._lock:
            id = self._backlog.add(requests, submitted=True, on_tokens=on_tokens).start
            self._latest_id = id
            sampling = requests[0].sampling
            if sampling and sampling.stream:
                if sampling.stream in self._random_streams:
                    self._model.warn_once("a prompt that is submitted twice with one seed gets the same sample; use n=")
                self._random_streams[sampling.stream] = id
        return id

    def _remove(self, entry: Entry) -> None:
        self._backlog.remove([entry.id])
        sampling = entry.request.sampling
        if sampling and self._random_streams.get(sampling.stream) == entry.id:
            del self._random_streams[sampling.stream]

    def abort(self, id: Any) -> list[Generation]:
        """Drop what is left of a submission, and return that. An id that `submit` never gave raises InputError."""
        first_id = whole_number(id)
        if first_id is None or not 0 <= first_id <= self._latest_id:
            raise InputError(f"there is no request {id!r:.40}; give an id from submit")
        with self._lock:
            entries = self._backlog.submission(first_id)
            for entry in entries:
                self._remove(entry)
        return [generation_of(self._model, entry.request, entry.result_now()) for entry in entries]

    def finished(self) -> Iterator[tuple[int, Generation]]:
        """Run the submitted requests, and yield each result with its submission's id, until none is left."""
        model = self._model
        closings = model.closings
        while self._backlog.has_submissions:
            model.advance(closings)
            with self._lock:
                entry = self._backlog.first_ended_submitted()
                if entry is None:
                    continue
                assert entry.result is not None
                error = model.not_finite([Prompt(f"request {entry.first_id}", [])], [entry.result])
                generation = generation_of(model, entry.request, entry.result)
                self._remove(entry)  # last, so that an interruption above loses nothing
            if error:
                raise NotFiniteError(error, [None])
            yield entry.first_id, generation
