"""Checks that what a server's answer shows follows from its tokens: its text, reasoning and tool calls."""

import json
from collections.abc import Iterator
from contextlib import suppress
from itertools import product
from typing import Any

from samesum.choice_texts import ChoiceText, TextOptions
from samesum.core.errors import InputError
from samesum.core.scheduling.requests import Request
from samesum.core.text.replies import FORMATS, parse_reply
from samesum.loaded import LoadedModel
from samesum.outputs import Generation
from samesum.pieces import Piece
from samesum.verify.claims import Claim, Shown
from samesum.verify.prefills import stated_generation

UNDERIVED = (
    "its text, reasoning or tool calls cannot be derived from its tokens, so they may be edited; "
    "to check the rest, remove its message or text"
)

_Call = tuple[str, Any]  # a tool's name and its arguments


def _text(model: LoadedModel, request: Request, generation: Generation, shown: Shown) -> str:
    """Return a generation's text, with any special tokens and stop that the request kept."""
    options = TextOptions(shown.skips_special_tokens, shown.includes_stop)
    if options == TextOptions() or not model.tokenizer.exists:
        return generation.text or ""
    piece = Piece(0, generation.token_ids, generation.logprobs, generation.text, None, generation)
    return ChoiceText(options, request, model.tokenizer.detokenizer).add(piece)


def _forced_calls(text: str, name: str) -> list[_Call]:
    """Read the text of a request that forced calls. If it named the tool, the text has only the arguments."""
    match json.loads(text):
        case [*calls]:
            return [(call["name"], call["parameters"]) for call in calls]
        case arguments:
            return [(name, arguments)]


def _messages(model: LoadedModel, generation: Generation, text: str, shown: Shown) -> Iterator[tuple[str, str, Any]]:
    """Yield the content, the reasoning and the calls of each message that a server could make of a text."""
    yield text, "", []
    if shown.calls:
        with suppress(ValueError, LookupError, TypeError):
            yield "", "", _forced_calls(text, shown.calls[0][0])
    prompt = generation.prompt_token_ids
    tokens = generation.token_ids if shown.skips_special_tokens else []
    for reply_format, with_calls in product((None, *FORMATS), (True, False)):
        with suppress(InputError):  # the tokenizer does not have this format
            message = parse_reply(model.tokenizer, prompt, tokens, text, format=reply_format, with_calls=with_calls)
            functions = [call["function"] for call in message.get("tool_calls", ())]
            calls = [(function["name"], function["arguments"]) for function in functions]
            yield message["content"], message.get("reasoning_content", ""), calls


def _untyped(calls: list[_Call]) -> list[_Call]:
    """Read each argument that is a text as JSON if it can be. Some formats leave types to the request's schemas."""

    def value_of(argument: Any) -> Any:
        with suppress(ValueError, TypeError):
            return json.loads(argument)
        return argument

    return [
        (name, {key: value_of(value) for key, value in arguments.items()} if isinstance(arguments, dict) else arguments)
        for name, arguments in calls
    ]


def follows_from_tokens(model: LoadedModel, request: Request, claim: Claim) -> bool:
    """Say whether some request could have made the server show this of the claim's tokens."""
    shown = claim.shown
    assert shown
    generation = stated_generation(model, request, claim)
    text = _text(model, request, generation, shown)
    if not shown.is_chat:
        return shown.text == text  # an answer with token ids has no echo of its prompt's text
    try:
        shown_calls = _untyped([(name, json.loads(arguments)) for name, arguments in shown.calls])
    except (ValueError, TypeError):
        return False
    # A request may ask for no reasoning, and for only the first call.
    return any(
        shown.text == content
        and shown.reasoning in ("", reasoning)
        and shown_calls in map(_untyped, (calls, calls[:1]))
        for content, reasoning, calls in _messages(model, generation, text, shown)
    )
