"""The requests of one client of a `ServingLoop`, as a coroutine reads them."""

import asyncio
from collections.abc import AsyncIterator, Callable, Sequence
from typing import Self

from samesum.core.errors import InputError
from samesum.core.scheduling.requests import Request, Result
from samesum.loaded import LoadedModel
from samesum.pieces import Piece, PieceMaker, require_finite


class Feed:
    """Some requests in the backlog. Iterate over it for their pieces, or await `results`, and always close it.

    Nothing is queued for a reader: it takes what the backlog holds when it runs, so a slow one gets longer pieces. Both
    ways to read raise the error of a turn that failed, and NotFiniteError for logprobs that are not finite.
    """

    def __init__(self, model: LoadedModel, requests: Sequence[Request], on_change: Callable[["Feed"], object]) -> None:
        self._model = model
        self._backlog = model.backend.backlog
        self._on_change = on_change  # hears that the feed was closed, or wants to be aborted
        self.requests = requests
        self.ids = range(0)  # in the backlog, once the loop has added the requests
        self.event_loop = asyncio.get_running_loop()
        self.has_news = asyncio.Event()
        self.error: BaseException | None = None
        self.is_closed = False

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def close(self) -> None:
        """Drop the requests and their results, which frees their pages. It does not wait, and may be repeated."""
        if not self.is_closed:
            self.is_closed = True
            self.error = InputError("the requests were closed")
            self._on_change(self)
            self.has_news.set()

    def abort(self) -> None:
        """End the generations with the running turn. The reader gets their tokens, and the reason "abort"."""
        self._on_change(self)

    def _raise_error(self) -> None:
        if self.error:
            raise self.error

    async def _wait(self) -> None:
        await self.has_news.wait()
        self.has_news.clear()

    async def __aiter__(self) -> AsyncIterator[Piece]:
        makers = {id: PieceMaker(self._model, self.requests[index], index) for index, id in enumerate(self.ids)}
        while True:
            for id, maker in list(makers.items()):
                self._raise_error()
                new_tokens = self._backlog.tokens_after(id, maker.token_count)
                self._raise_error()  # a failure may have ended the request since the look before
                if new_tokens.result:
                    del makers[id]
                if new_tokens.tokens or new_tokens.result:
                    yield maker.add(new_tokens)
            if not makers:
                return
            await self._wait()

    async def results(self) -> list[Result]:
        """Wait until all the requests have ended, and return their results in order."""
        remaining = self.ids
        while not self.error and (remaining := self._backlog.from_first_unfinished(remaining)):
            await self._wait()
        self._raise_error()
        results = self._backlog.results(self.ids)
        for result in results:
            require_finite(self._model, result.logprobs)
        return results
