"""Reads what results claim: lines of `score` and `generate`, Python's results, and the server's answers."""

from collections.abc import Iterable, Iterator, Mapping
from dataclasses import asdict, dataclass, field, is_dataclass, replace
from itertools import pairwise
from typing import Any

from samesum.core.diff.logprob_files import ENDING, ending_of_choice
from samesum.core.errors import InputError, placed
from samesum.core.origins import Origin
from samesum.core.text.token_lists import as_tokens

# What a result may state for each of its tokens, beside the token.
PER_TOKEN = ("logprobs", "top_logprobs", "entropies", "best_token_ids")


@dataclass(frozen=True)
class Shown:
    """What a server's choice shows in place of the engine's plain text."""

    text: str
    reasoning: str = ""
    calls: tuple[tuple[str, str], ...] = ()  # each tool's name, and its arguments as JSON
    is_chat: bool = False
    skips_special_tokens: bool = True
    includes_stop: bool = False


@dataclass(frozen=True)
class Claim:
    """One score or generation as it is stated. For a score, `prompt` is its first token, and `tokens` the others."""

    where: str  # for messages
    prompt: tuple[int, ...] = ()
    tokens: tuple[int, ...] = ()
    per_token: Mapping[str, list[Any]] = field(default_factory=dict)  # those fields of `PER_TOKEN` that it has
    ending: Mapping[str, Any] | None = None  # the fields of `ENDING`, or None for a score
    origin: Origin | None = None
    error: str | None = None  # set if it holds an error in place of a result
    shown: Shown | None = None  # set if a server derived its text, which `ending` then lacks
    not_compared: tuple[str, ...] = ()  # fields of a server's choice that are not read

    @property
    def is_score(self) -> bool:
        """Say whether its tokens were given, and not generated."""
        return self.ending is None

    def position(self, index: int) -> int:
        """Return where one of `tokens` is in the result's own `token_ids`."""
        return index + self.is_score


def _per_token(fields: Mapping[str, Any], count: int) -> dict[str, list[Any]]:
    """Return the fields of `PER_TOKEN` that are stated, each of which must have `count` entries."""
    per_token = {name: list(fields[name]) for name in PER_TOKEN if fields.get(name) is not None}
    for name, values in per_token.items():
        if len(values) != count:
            raise InputError(f"it has {len(values)} {name} for {count} tokens")
        if name == "top_logprobs":
            per_token[name] = [{int(token): value for token, value in top.items()} for top in values]
        elif not all(type(value) in (int, float) for value in values):
            raise InputError(f"its {name} are not all numbers")
    return per_token


def _origin(fields: Mapping[str, Any], *, count: int, is_score: bool) -> Origin | None:
    """Return the origin of a result with `count` tokens, if it has one."""
    if fields.get("origin") is None:
        return None
    origin = Origin.from_json(fields["origin"])
    firsts = [version.first_token for version in origin.versions()]
    if origin.changes and (is_score or any(a >= b for a, b in pairwise([*firsts, count]))):
        raise InputError("the changes of the weights in its origin do not fit its tokens")
    if is_score != (origin.end_tokens is None):
        raise InputError(f"its origin is not that of a {'score' if is_score else 'generation'}")
    return origin


def _claim(where: str, fields: Mapping[str, Any]) -> Claim:
    """Read a result that has the fields of a `Score` or a `Generation`."""
    tokens = tuple(as_tokens("token_ids", fields["token_ids"]))
    ending = None
    if "prompt_token_ids" in fields:
        prompt = tuple(as_tokens("prompt_token_ids", fields["prompt_token_ids"]))
        ending = {name: fields.get(name) for name in ENDING}
    else:
        prompt, tokens = tokens[:1], tokens[1:]
    if not prompt:
        raise InputError("its prompt is empty")
    origin = _origin(fields, count=len(tokens), is_score=ending is None)
    return Claim(where, prompt, tokens, _per_token(fields, len(tokens)), ending, origin)


def _shown(choice: Mapping[str, Any]) -> Shown | None:
    """Read a choice's text or message, if it has one."""
    message = choice.get("message") or {}
    if not message and choice.get("text") is None:
        return None
    text_options = choice.get("text_options") or {}
    reasonings = {message[name] for name in ("reasoning", "reasoning_content") if message.get(name)}
    if len(reasonings) > 1:
        raise InputError("its reasoning and its reasoning_content differ")
    functions = [call["function"] for call in message.get("tool_calls") or ()]
    return Shown(
        text=str((message.get("content") if message else choice["text"]) or ""),
        reasoning="".join(reasonings),
        calls=tuple((function["name"], function["arguments"]) for function in functions),
        is_chat=bool(message),
        skips_special_tokens=bool(text_options.get("skip_special_tokens", True)),
        includes_stop=bool(text_options.get("include_stop_str_in_output")),
    )


def _not_compared(choice: Mapping[str, Any], answer: Mapping[str, Any]) -> tuple[str, ...]:
    """Name the logprobs that a choice has beside those of its new tokens."""
    reported = choice.get("logprobs") or {}
    tops = reported.get("top_logprobs") or [entry.get("top_logprobs") for entry in reported.get("content") or ()]
    is_echoed = (reported.get("token_logprobs") or [])[:1] == [None]
    is_stated = {
        "top_logprobs": any(tops),
        "prompt_logprobs": is_echoed or choice.get("prompt_logprobs") or answer.get("prompt_logprobs"),
    }
    return tuple(name for name in is_stated if is_stated[name])


def _choice(where: str, choice: Mapping[str, Any], answer: Mapping[str, Any]) -> Claim:
    """Read one choice of the server's answer. Of its logprobs, only those of the new tokens are taken."""
    prompt = choice.get("prompt_token_ids") or answer.get("prompt_token_ids")
    tokens = choice.get("token_ids")
    if not prompt or tokens is None:
        raise InputError("the answer has no tokens; ask the server for them with return_token_ids")
    fields = ending_of_choice(dict(choice)) | {"prompt_token_ids": prompt, "token_ids": tokens}
    reported = choice.get("logprobs") or {}
    if reported.get("content") is not None:
        fields["logprobs"] = [entry["logprob"] for entry in reported["content"]]
    elif logprobs := reported.get("token_logprobs"):
        is_echoed = logprobs[0] is None
        fields["logprobs"] = logprobs[len(prompt) :] if is_echoed else logprobs
    # The server may have parsed any chat's text, so that can differ from the engine's.
    shown = _shown(choice) if fields["text"] is None or choice.get("message") else None
    if shown:
        fields["text"] = None
    return replace(_claim(where, fields), shown=shown, not_compared=_not_compared(choice, answer))


def _claims(where: str, value: Any) -> Iterator[Claim]:
    """Yield the claims in one JSON value, whichever of the known forms it has."""
    match value:
        case list():
            for number, item in enumerate(value, 1):
                yield from _claims(f"{where}, item {number}", item)
        case {"token_ids": _, "logprobs": list()}:
            yield _claim(where, value)
        case {"response": {"body": dict(body)}}:  # the output of a batch
            yield from _claims(where, body)
        case {"choices": [*choices]} if choices:
            for number, choice in enumerate(choices):
                yield _choice(f"{where}, choice {number}" if len(choices) > 1 else where, choice, value)
        case {"error": error} if error:
            yield Claim(where, error=f"{error!s:.80}")
        case _:
            raise ValueError


def read_claims(places_and_values: Iterable[tuple[str, Any]]) -> list[Claim]:
    """Read JSON values, or Python's results, each with its place. An `InputError` names the one that is wrong."""
    claims: list[Claim] = []
    for where, value in places_and_values:
        is_result = is_dataclass(value) and not isinstance(value, type)
        with placed(where):
            try:
                claims += _claims(where, asdict(value) if is_result else value)
            except InputError:
                raise
            except (ValueError, LookupError, TypeError, AttributeError, RecursionError):
                raise InputError("expected a result of score or generate, or an answer of the server") from None
    return claims
