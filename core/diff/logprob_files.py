"""Reads logprobs as we write them, and as the servers of vLLM and SGLang return them."""

import math
import re
from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from samesum.core.errors import InputError, placed
from samesum.core.files import json_values

Token = int | str  # a server gives a token's text, unless it is asked for ids
ENDING = ("text", "finish_reason", "stop_reason")  # what a generation has beside its tokens and logprobs


@dataclass(frozen=True)
class Sequence:
    """`tokens` begins with the prompt's, as far as the file has them. A token may have no logprob."""

    where: str
    tokens: list[Token]
    logprobs: list[float | None]
    prompt_length: int | None  # of `tokens`: 0 if they lack the prompt, and None if the file does not say
    ending: dict[str, Any] = field(default_factory=dict)  # those fields of `ENDING` that the file states
    top_logprobs: list[dict[str, float]] = field(default_factory=list)  # by token, for each new token

    def __post_init__(self) -> None:
        numbers = [x for x in self.logprobs if x is not None]
        if len(self.tokens) != len(self.logprobs) or not all(type(token) in (int, str) for token in self.tokens):
            raise ValueError
        if not all(map(math.isfinite, numbers)):
            raise ValueError

    @property
    def is_score(self) -> bool:
        return self.prompt_length == len(self.tokens)


def _generated(where: str, prompt: list[Token], known: list[Any], tokens: list[Token], logprobs: list[Any]) -> Sequence:
    """`known` has the logprobs of the prompt's last tokens."""
    known = [None] * (len(prompt) - len(known)) + known
    return Sequence(where, [*prompt, *tokens], [*known, *logprobs], len(prompt))


def _ours(where: str, fields: dict[str, Any]) -> Sequence:
    tokens, logprobs = list(fields["token_ids"]), list(fields["logprobs"])
    if logprobs[:1] == [None]:  # other engines give the first token a null
        del logprobs[0]
    if None in logprobs or not all(type(token) is int for token in tokens):
        raise ValueError
    if len(logprobs) != len(tokens) - 1:
        return _generated(where, list(fields.get("prompt_token_ids") or ()), [], tokens, logprobs)
    if prompt := fields.get("prompt_token_ids"):
        return _generated(where, list(prompt), [], tokens, [None, *logprobs])
    return Sequence(where, tokens, [None, *logprobs], len(tokens))


def _token(text: str) -> Token:
    number = text.removeprefix("token_id:")
    return int(number) if number != text and number.isdecimal() else text


def _prompt_logprobs(prompt: list[Token], places: list[dict[str, Any] | None]) -> tuple[list[Token], list[Any]]:
    """vLLM has a mapping from token to logprob for each place but the first, and the prompt's own token comes first."""
    prompt = prompt or [int(next(iter(place))) if place else "" for place in places]
    return prompt, [place and place[str(token)]["logprob"] for token, place in zip(prompt, places, strict=True)]


def _choice(where: str, choice: dict[str, Any], response: dict[str, Any]) -> Sequence:
    prompt = list(choice.get("prompt_token_ids") or response.get("prompt_token_ids") or ())
    places, given = choice.get("prompt_logprobs") or response.get("prompt_logprobs"), choice.get("logprobs") or {}
    if not (given or places):
        raise InputError("the response has no logprobs; ask the server for them")
    if "content" in given:
        texts, logprobs = ([entry[name] for entry in given["content"]] for name in ("token", "logprob"))
    else:
        texts, logprobs = list(given.get("tokens", ())), list(given.get("token_logprobs", ()))
    tokens, new = list(map(_token, texts)), list(choice.get("token_ids") or ())
    if logprobs[:1] == [None]:  # the prompt is echoed
        alone = len(response["choices"]) == 1
        length = len(prompt) or (alone and (response.get("usage") or {}).get("prompt_tokens")) or None
        ids = [*prompt, *new] if prompt else []
        return Sequence(where, [*ids, *tokens[len(ids) :]][: len(tokens)], logprobs, length)
    prompt, known = _prompt_logprobs(prompt, places) if places else (prompt, [])
    return _generated(where, prompt, known, new if len(new) == len(tokens) else tokens, logprobs)


def _native(where: str, about: dict[str, Any]) -> Sequence:
    """SGLang's /generate has a logprob, an id and a text for each token."""
    given, new = (about.get(f"{side}_token_logprobs") or [] for side in ("input", "output"))
    if not (given or new):
        raise InputError("the response has no logprobs; ask the server for them")
    if len(given) != about.get("prompt_tokens", len(given)):  # only from logprob_start_len on
        given = []
    return _generated(where, [x[1] for x in given], [x[0] for x in given], [x[1] for x in new], [x[0] for x in new])


def _with_ending(sequence: Sequence, fields: dict[str, Any]) -> Sequence:
    """Add the text and the reasons for the end. A null states nothing: a model with no tokenizer has no text."""
    return replace(sequence, ending={name: fields[name] for name in ENDING if fields.get(name) is not None})


def _ending_of_choice(choice: dict[str, Any]) -> dict[str, Any]:
    """Return a server's choice under our names, without what a server derives in ways of its own."""
    ending = {name: choice.get(name) for name in ENDING}
    if message := choice.get("message"):
        is_parsed = any(message.get(name) for name in ("tool_calls", "reasoning", "reasoning_content"))
        ending["text"] = None if is_parsed else message.get("content")
    if ending["finish_reason"] == "tool_calls":
        ending["finish_reason"] = "stop"
    is_echoed = ((choice.get("logprobs") or {}).get("token_logprobs") or [])[:1] == [None]
    if is_echoed:  # the text starts with the prompt
        ending["text"] = None
    return ending


def _sequences(where: str, value: Any) -> Iterator[Sequence]:
    match value:
        case list():
            for number, item in enumerate(value, 1):
                yield from _sequences(f"{where}, item {number}", item)
        case {"error": error} if error:
            raise InputError(f"it holds an error and no logprobs: {error!s:.80}")
        case {"response": {"body": dict(body)}}:  # the output of a batch
            yield from _sequences(where, body)
        case {"choices": list(choices)}:
            for choice in sorted(choices, key=lambda choice: choice.get("index", 0)):
                yield _with_ending(_choice(where, choice, value), _ending_of_choice(choice))
        case {"meta_info": dict(about)}:
            ending = {"text": value.get("text"), "finish_reason": (about.get("finish_reason") or {}).get("type")}
            yield _with_ending(_native(where, about), ending)
        case _:
            top_logprobs = [dict(likeliest) for likeliest in value.get("top_logprobs") or ()]
            yield replace(_with_ending(_ours(where, value), value), top_logprobs=top_logprobs)


def _in_order_of_requests(lines: list[tuple[str, Any]]) -> list[tuple[str, Any]]:
    """A batch's output may come in any order. Ids like request-0 and request-1 give the first one."""
    ids = [str(value.get("custom_id")) if isinstance(value, dict) else "" for _, value in lines]
    found = [match for each in ids if (match := re.fullmatch(r"(\D*)(\d{1,18})", each))]
    if len(found) < len(lines) or len({match[1] for match in found}) > 1:
        return lines
    return [line for _, line in sorted(zip(found, lines, strict=True), key=lambda pair: int(pair[0][2]))]


def read_sequences(text: str, path: Path) -> list[Sequence]:
    found: list[Sequence] = []
    for where, value in _in_order_of_requests(list(json_values(text, path))):
        with placed(where):
            try:
                found += _sequences(where, value)
            except InputError:
                raise
            except (ValueError, LookupError, TypeError, AttributeError, OverflowError):
                raise InputError(
                    "expected token_ids with finite logprobs for all of them or all but the first, "
                    "or a server's completion with logprobs"
                ) from None
    return found
