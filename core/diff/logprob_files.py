"""Reads logprobs as we write them, and as the servers of vLLM and SGLang return them."""

import math
import re
from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from samesum.core.errors import InputError, placed
from samesum.core.files import json_values
from samesum.core.origins import Origin

Token = int | str  # a server gives a token's text, unless it is asked for ids
ENDING = ("text", "finish_reason", "stop_reason")  # what a generation has beside its tokens and logprobs


@dataclass(frozen=True)
class Sequence:
    """One prompt's tokens and logprobs from a file. `where` names its place in the file, for errors.

    `tokens` begins with the prompt's, as far as the file has them. A token may have no logprob.
    """

    where: str
    tokens: list[Token]
    logprobs: list[float | None]
    prompt_length: int | None  # of `tokens`: 0 if they lack the prompt, and None if the file does not say
    ending: dict[str, Any] = field(default_factory=dict)  # those fields of `ENDING` that the file states
    top_logprobs: list[dict[str, float]] = field(default_factory=list)  # by token, for each new or scored token
    entropies: list[float] = field(default_factory=list)  # for each scored token
    origin: Origin | None = None

    def __post_init__(self) -> None:
        numbers = [x for x in self.logprobs if x is not None]
        if len(self.tokens) != len(self.logprobs) or not all(type(token) in (int, str) for token in self.tokens):
            raise ValueError
        if not all(map(math.isfinite, numbers)):
            raise ValueError

    @property
    def is_score(self) -> bool:
        """Whether all tokens belong to the prompt, so that nothing was generated."""
        return self.prompt_length == len(self.tokens)


def _generated(
    where: str, prompt: list[Token], prompt_logprobs: list[Any], tokens: list[Token], logprobs: list[Any]
) -> Sequence:
    """Join a prompt and its new tokens. `prompt_logprobs` may cover only the prompt's last tokens."""
    padding = [None] * (len(prompt) - len(prompt_logprobs))
    return Sequence(where, [*prompt, *tokens], [*padding, *prompt_logprobs, *logprobs], len(prompt))


def _ours(where: str, fields: dict[str, Any]) -> Sequence:
    """Parse a line in the format of `samesum score` or `samesum generate`."""
    tokens = list(fields["token_ids"])
    logprobs = list(fields["logprobs"])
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
    """Return the id in vLLM's "token_id:123", and any other text as it is."""
    number = text.removeprefix("token_id:")
    return int(number) if number != text and number.isdecimal() else text


def _prompt_logprobs(prompt: list[Token], entries: list[dict[str, Any] | None]) -> tuple[list[Token], list[Any]]:
    """Return the prompt's tokens and their logprobs, from vLLM's `prompt_logprobs`.

    That has a mapping from token to logprob for each position but the first, and the prompt's own token comes first.
    """
    prompt = prompt or [int(next(iter(entry))) if entry else "" for entry in entries]
    logprobs = [entry and entry[str(token)]["logprob"] for token, entry in zip(prompt, entries, strict=True)]
    return prompt, logprobs


def _choice(where: str, choice: dict[str, Any], response: dict[str, Any]) -> Sequence:
    """Parse one choice of a completion or a chat completion in OpenAI's format."""
    prompt = list(choice.get("prompt_token_ids") or response.get("prompt_token_ids") or ())
    prompt_entries = choice.get("prompt_logprobs") or response.get("prompt_logprobs")
    reported = choice.get("logprobs") or {}
    if not (reported or prompt_entries):
        raise InputError("the response has no logprobs; ask the server for them")
    if "content" in reported:  # a chat completion
        texts = [entry["token"] for entry in reported["content"]]
        logprobs = [entry["logprob"] for entry in reported["content"]]
    else:
        texts = list(reported.get("tokens", ()))
        logprobs = list(reported.get("token_logprobs", ()))
    tokens = list(map(_token, texts))
    new_ids = list(choice.get("token_ids") or ())

    if logprobs[:1] == [None]:  # the prompt is echoed
        prompt_length = len(prompt)
        if not prompt_length and len(response["choices"]) == 1:
            prompt_length = (response.get("usage") or {}).get("prompt_tokens") or 0
        ids = [*prompt, *new_ids] if prompt else []
        ids_then_texts = [*ids, *tokens[len(ids) :]]
        return Sequence(where, ids_then_texts[: len(tokens)], logprobs, prompt_length or None)

    prompt_logprobs: list[Any] = []
    if prompt_entries:
        prompt, prompt_logprobs = _prompt_logprobs(prompt, prompt_entries)
    new_tokens = new_ids if len(new_ids) == len(tokens) else tokens
    return _generated(where, prompt, prompt_logprobs, new_tokens, logprobs)


def _sglang_response(where: str, meta_info: dict[str, Any]) -> Sequence:
    """Parse a response of SGLang's /generate, which has a logprob, an id and a text for each token."""
    inputs = meta_info.get("input_token_logprobs") or []
    outputs = meta_info.get("output_token_logprobs") or []
    if not (inputs or outputs):
        raise InputError("the response has no logprobs; ask the server for them")
    if len(inputs) != meta_info.get("prompt_tokens", len(inputs)):  # they start only at logprob_start_len
        inputs = []
    return _generated(
        where,
        prompt=[entry[1] for entry in inputs],
        prompt_logprobs=[entry[0] for entry in inputs],
        tokens=[entry[1] for entry in outputs],
        logprobs=[entry[0] for entry in outputs],
    )


def _with_ending(sequence: Sequence, fields: dict[str, Any]) -> Sequence:
    """Add the text, the reasons for the end and the origin. A null states nothing, as for a model with no text."""
    ending = {name: fields[name] for name in ENDING if fields.get(name) is not None}
    origin = None if fields.get("origin") is None else Origin.from_json(fields["origin"])
    return replace(sequence, ending=ending, origin=origin)


def ending_of_choice(choice: dict[str, Any]) -> dict[str, Any]:
    """Return a server's choice under our names, without what a server derives in ways of its own."""
    ending = {name: choice.get(name) for name in (*ENDING, "origin")}
    if message := choice.get("message"):
        is_parsed = any(message.get(name) for name in ("tool_calls", "reasoning", "reasoning_content"))
        ending["text"] = None if is_parsed else message.get("content")
    if ending["finish_reason"] == "tool_calls":
        ending["finish_reason"] = "stop"
    is_echoed = ((choice.get("logprobs") or {}).get("token_logprobs") or [])[:1] == [None]
    if is_echoed or choice.get("text_options"):  # the text also has the prompt, special tokens or its stop
        ending["text"] = None
    return ending


def _sequences(where: str, value: Any) -> Iterator[Sequence]:
    """Yield the sequences in one JSON value, whichever of the known formats it has."""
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
                yield _with_ending(_choice(where, choice, value), ending_of_choice(choice))
        case {"meta_info": dict(meta_info)}:
            ending = {"text": value.get("text"), "finish_reason": (meta_info.get("finish_reason") or {}).get("type")}
            yield _with_ending(_sglang_response(where, meta_info), ending)
        case _:
            top_logprobs = [dict(likeliest) for likeliest in value.get("top_logprobs") or ()]
            entropies = list(value.get("entropies") or ())
            yield replace(_with_ending(_ours(where, value), value), top_logprobs=top_logprobs, entropies=entropies)


def _in_order_of_requests(lines: list[tuple[str, Any]]) -> list[tuple[str, Any]]:
    """Sort a batch's output, which may come in any order, if all its ids are like request-0 and request-1."""
    ids = [str(value.get("custom_id")) if isinstance(value, dict) else "" for _, value in lines]
    matches = [match for custom_id in ids if (match := re.fullmatch(r"(\D*)(\d{1,18})", custom_id))]
    prefixes = {match[1] for match in matches}
    if len(matches) < len(lines) or len(prefixes) > 1:
        return lines
    numbers = [int(match[2]) for match in matches]
    return [lines[index] for index in sorted(range(len(lines)), key=numbers.__getitem__)]


def read_sequences(text: str, path: Path) -> list[Sequence]:
    """Parse the JSON or JSON Lines `text` of the file `path`. An `InputError` names the place that is wrong."""
    sequences: list[Sequence] = []
    for where, value in _in_order_of_requests(list(json_values(text, path))):
        with placed(where):
            try:
                sequences += _sequences(where, value)
            except InputError:
                raise
            except (ValueError, LookupError, TypeError, AttributeError, OverflowError):
                raise InputError(
                    "expected token_ids with finite logprobs for all of them or all but the first, "
                    "or a server's completion with logprobs"
                ) from None
    return sequences
