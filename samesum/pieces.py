"""A generation in pieces, as its tokens come."""

import math
from collections.abc import Generator, Sequence
from dataclasses import dataclass

from samesum.core.errors import InputError, NotFiniteError
from samesum.core.scheduling.messages import NewTokens
from samesum.core.scheduling.requests import Request, Result
from samesum.core.text.prompts import Prompt
from samesum.core.text.stops import SettledText
from samesum.loaded import LoadedModel
from samesum.outputs import Generation, generation_of


@dataclass(frozen=True)
class Piece:
    """What a generation has gained since its previous piece. Joined, the pieces give exactly its fields.

    `text` may lag behind `token_ids`, and so be empty: it waits for the rest of a character, and while it may be the
    start of a stop text. With no tokenizer it is None.
    """

    index: int  # of the sample, among the prompt's `n`
    token_ids: list[int]
    logprobs: list[float]
    text: str | None
    top_logprobs: list[dict[int, float]] | None = None  # for each of these tokens, if `logprobs` asked for them
    generation: Generation | None = None  # the whole result, in a sample's last piece only


def require_finite(model: LoadedModel, logprobs: list[float]) -> None:
    """Raise NotFiniteError unless these logprobs of one request are all finite."""
    if not all(map(math.isfinite, logprobs)):
        raise NotFiniteError(str(model.not_finite([Prompt("the prompt", [])], [Result(logprobs=logprobs)])), [None])


class PieceMaker:
    """Turns the new tokens of one request into pieces. `token_count` says how many it has had."""

    def __init__(self, model: LoadedModel, request: Request, index: int = 0) -> None:
        self._model = model
        self._request = request
        self._index = index
        self.token_count = 0
        self._text_length = 0  # in the pieces so far
        self._text: SettledText | None = None
        if model.tokenizer.exists:
            self._text = SettledText(request.stop_texts, request.prompt, model.tokenizer.detokenizer)

    def add(self, new: NewTokens) -> Piece:
        """Return the piece for the request's next tokens, or raise NotFiniteError for their logprobs."""
        require_finite(self._model, new.logprobs)
        generation = generation_of(self._model, self._request, new.result) if new.result else None
        if generation:
            text = generation.text and generation.text[self._text_length :]
        else:
            text = self._text.add(new.tokens) if self._text else None
        self.token_count += len(new.tokens)
        self._text_length += len(text or "")
        top_logprobs = None if self._request.top_logprobs is None else list(new.top)
        return Piece(self._index, new.tokens, new.logprobs, text, top_logprobs, generation)


def stream_pieces(model: LoadedModel, requests: Sequence[Request]) -> Generator[Piece, None, None]:
    """Run requests in the caller's thread, and yield their pieces. They are aborted when the generator is closed.

    A piece can only be yielded between turns, so each turn has one step. All of a launcher's processes see the same.
    """
    backlog = model.backend.backlog
    closings = model.closings
    ids = backlog.add(requests)
    try:
        makers = {id: PieceMaker(model, requests[index], index) for index, id in enumerate(ids)}
        while makers:
            model.give_way()
            with model.lock:
                if closings != model.closings:
                    raise InputError("the engine was closed while it streamed; call stream() again")
                model.run_turn(most_steps=1)
            for id, maker in list(makers.items()):
                new_tokens = backlog.tokens_after(id, maker.token_count)
                if new_tokens.result:
                    del makers[id]
                if new_tokens.tokens:
                    yield maker.add(new_tokens)
    finally:
        backlog.abandon(ids)
