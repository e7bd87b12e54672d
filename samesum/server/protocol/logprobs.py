"""Writes logprobs in the forms of each route. JSON has no infinity, so as in vLLM none is below -9999."""

from collections.abc import Callable, Sequence
from itertools import islice
from typing import Any

from samesum.core.scheduling.requests import Result
from samesum.pieces import Piece
from samesum.server.protocol.served import token_placeholder

LOWEST = -9999.0
TokenText = Callable[[int], str]
Top = dict[int, float]  # the likeliest tokens in one place, in order, and then the place's own if it is not among them


def _by_text(top: Top, count: int, token: int, text_of: TokenText) -> dict[str, float]:
    """Key the `count` likeliest tokens and the place's own by their texts. Of two with one text, the likelier stays."""
    by_text: dict[str, float] = {}
    for candidate in (*islice(top, count), token):
        by_text.setdefault(text_of(candidate), max(top[candidate], LOWEST))
    return by_text


def completion_logprobs(
    tokens: Sequence[int], tops: Sequence[Top | None], *, count: int, text_of: TokenText, offsets: list[int]
) -> dict[str, Any]:
    """Return the `logprobs` of a completion. A prompt's first token has None as its top."""
    places = list(zip(tokens, tops, strict=True))
    return {
        "text_offset": offsets,
        "token_logprobs": [max(top[token], LOWEST) if top else None for token, top in places],
        "tokens": list(map(text_of, tokens)),
        "top_logprobs": [_by_text(top, count, token, text_of) if top else None for token, top in places],
    }


def chat_logprobs(piece: Piece, *, count: int, text_of: TokenText, bytes_of: Callable[[int], bytes]) -> dict[str, Any]:
    """Return the `logprobs` of a chat's choice."""

    def entry(token: int, logprob: float) -> dict[str, Any]:
        return {"token": text_of(token), "logprob": max(logprob, LOWEST), "bytes": list(bytes_of(token))}

    content = [
        entry(token, top[token]) | {"top_logprobs": [entry(*pair) for pair in islice(top.items(), count)]}
        for token, top in zip(piece.token_ids, piece.top_logprobs or (), strict=True)
    ]
    return {"content": content}


def _ranked(top: Top, count: int) -> dict[int, dict[str, Any]]:
    """Give each token its logprob and its rank. The rank of one that is not among the `count` likeliest is unknown."""
    return {
        token: {"logprob": max(logprob, LOWEST), "rank": rank if rank <= count else None}
        for rank, (token, logprob) in enumerate(top.items(), 1)
    }


def token_logprobs(piece: Piece, *, count: int) -> dict[str, Any]:
    """Return the `logprobs` of a choice of `/inference/v1/generate`. Some clients read `token`, others `token_id`."""
    content = []
    for token, top in zip(piece.token_ids, piece.top_logprobs or (), strict=True):
        entries = {
            candidate: {"token_id": candidate, "token": token_placeholder(candidate)} | entry
            for candidate, entry in _ranked(top, count).items()
        }
        content.append(entries[token] | {"top_logprobs": list(islice(entries.values(), count))})
    return {"content": content}


def prompt_logprobs(prompt: Sequence[int], score: Result, *, count: int, text_of: TokenText) -> list[Any]:
    """Return vLLM's `prompt_logprobs`, which has None for the first token."""
    places: list[Any] = [None]
    for token, top in zip(prompt[1:], score.top, strict=True):
        ranked = _ranked(top, count)
        wanted = (*islice(top, count), token)
        places.append({str(other): ranked[other] | {"decoded_token": text_of(other)} for other in wanted})
    return places
