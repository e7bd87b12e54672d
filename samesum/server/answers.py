"""Runs a client's call on the engine and sends its answer, whole or as server-sent events."""

import asyncio
import time
from http import HTTPStatus

from starlette.requests import Request
from starlette.responses import Response
from starlette.types import Receive, Scope, Send

from samesum.core.errors import InputError, NotFiniteError
from samesum.pieces import Piece
from samesum.server.bodies import as_api_error, error_response, json_text
from samesum.server.protocol.calls import Call, Json
from samesum.server.protocol.errors import ApiError
from samesum.server.state import ServerState

_EVENT_HEADERS = [(b"content-type", b"text/event-stream; charset=utf-8"), (b"cache-control", b"no-cache")]
_LAST_EVENT = "data: [DONE]\n\n"


async def _departure(receive: Receive) -> None:
    """Return when the client has gone."""
    while (await receive())["type"] != "http.disconnect":
        pass


class _Exchange:
    """One call on its way from a client to the engine and back."""

    def __init__(self, state: ServerState, call: Call, arrival: float, send: Send) -> None:
        self._state = state
        self._call = call
        self._arrival = arrival
        self._send = send
        self._has_sent_chunk = False
        self.has_begun_stream = False
        # All chunks start alike, so that part is encoded once.
        self._event_start = f"data: {json_text(call.envelope())[:-1]}," if call.streams else ""

    async def _write(self, text: str, *, is_last: bool = False) -> None:
        await self._send({"type": "http.response.body", "body": text.encode(), "more_body": not is_last})

    def _event(self, chunk: Json) -> str:
        return f"{self._event_start}{json_text(chunk)[1:]}\n\n"

    async def _send_piece(self, piece: Piece) -> None:
        if self._call.scores:  # it may have a whole prompt's logprobs
            event = await self._state.in_worker(lambda: self._event(self._call.chunk(piece)))
        else:
            event = self._event(self._call.chunk(piece))
        await self._write(event)
        metrics = self._state.metrics
        if not self._has_sent_chunk:
            self._has_sent_chunk = True
            metrics.first_chunk(self._arrival)
        if piece.generation:
            metrics.ended(self._arrival, piece.generation.finish_reason, len(piece.generation.token_ids))

    async def stream(self) -> None:
        """Send a chunk for each piece as it comes. A reader that lags gets longer pieces, so nothing piles up."""
        call = self._call
        loop = self._state.loop
        if call.scoring:
            with loop.open(call.scoring, streamed=False) as feed:
                call.scores = await feed.results()
            self._state.admission.require_open()
        with loop.open(call.generating, streamed=True) as feed:
            await self._send({"type": "http.response.start", "status": HTTPStatus.OK.value, "headers": _EVENT_HEADERS})
            self.has_begun_stream = True
            async for piece in feed:
                await self._send_piece(piece)
        if not call.generating:
            for piece in call.empty_pieces():
                await self._send_piece(piece)
        usage_event = self._event(call.usage_chunk()) if call.ends_with_usage else ""
        await self._write(usage_event + _LAST_EVENT, is_last=True)

    async def end_stream_with(self, error: ApiError) -> None:
        """Tell of an error in a stream's last event, as its status has been sent."""
        await self._write(f"data: {json_text(error.body())}\n\n{_LAST_EVENT}", is_last=True)

    async def whole(self) -> Response:
        """Wait for all results, and return the answer."""
        call = self._call
        with self._state.loop.open(call.requests, streamed=False) as feed:
            results = await feed.results()
        text = await self._state.in_worker(lambda: json_text(call.whole(results)))
        for generation in call.generations:
            self._state.metrics.ended(self._arrival, generation.finish_reason, len(generation.token_ids))
        return Response(text, media_type="application/json")


class Answer(Response):
    """The response of a route that generates. It reads the call and runs it, and stops as soon as the client leaves."""

    def __init__(self, state: ServerState, call_class: type[Call]) -> None:
        super().__init__()
        self._state = state
        self._call_class = call_class

    def _failure(self, error: Exception, *, is_of_engine: bool) -> ApiError:
        """Count an error, and return what the client is told. What a turn of the engine raises is no fault of it."""
        if is_of_engine and isinstance(error, InputError) and not isinstance(error, ApiError | NotFiniteError):
            error = ApiError(f"the engine has failed: {error}", status=HTTPStatus.SERVICE_UNAVAILABLE)
        failure = as_api_error(error)
        self._state.metrics.failed(failure.status)
        return failure

    async def _run(self, call: Call, arrival: float, send: Send) -> Response | None:
        """Run a call. Return its whole answer or its error, or None if it has been streamed."""
        state = self._state
        exchange = _Exchange(state, call, arrival, send)
        try:
            state.admission.require_open()
            with state.admission.places(len(call.requests)):
                state.metrics.admitted(call.prompt_tokens)
                if not call.streams:
                    return await exchange.whole()
                await exchange.stream()
        except Exception as error:
            failure = self._failure(error, is_of_engine=True)
            if not exchange.has_begun_stream:
                return error_response(failure)
            await exchange.end_stream_with(failure)
        return None

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        arrival = time.monotonic()
        try:
            self._state.admission.require_open()
            call = await self._state.read(Request(scope, receive), self._call_class)
        except Exception as error:
            await error_response(self._failure(error, is_of_engine=False))(scope, receive, send)
            return
        running = asyncio.create_task(self._run(call, arrival, send))
        leaving = asyncio.create_task(_departure(receive))
        try:
            await asyncio.wait((running, leaving), return_when=asyncio.FIRST_COMPLETED)
        finally:
            leaving.cancel()
            was_cut_short = running.cancel()  # which closes its feed, and so frees its pages
        if was_cut_short:
            self._state.metrics.departed()
            await asyncio.wait((running,))
        elif response := running.result():
            await response(scope, receive, send)
