"""A prompt in the forms that people give it, and its tokens."""

from collections.abc import Iterable, Mapping, Set
from dataclasses import dataclass, field
from typing import Any

from samesum.core.errors import InputError, placed, some_of, warn, whole_number
from samesum.core.model.spec import ModelSpec
from samesum.core.serving.params import SETTINGS
from samesum.core.text.tokenizer import Tokenizer

# No token is this long, so a longer text can be refused without tokenising it.
MAX_CHARACTERS_PER_TOKEN = 256
TEXT_FIELDS = ("prompt", "text")
TOKEN_FIELDS = ("prompt_token_ids", "token_ids", "input_ids")
CHAT_FIELDS = ("messages", "tools", "chat_template_kwargs")
_WRITTEN_BY_US = ("finish_reason", "stop_reason", "top_logprobs", "error")
_KNOWN = {"id", *CHAT_FIELDS, *TEXT_FIELDS, *TOKEN_FIELDS, *SETTINGS, *_WRITTEN_BY_US}


@dataclass(frozen=True)
class Conversation:
    messages: list[dict[str, Any]]
    options: Mapping[str, Any] = field(default_factory=dict)  # for the chat template


@dataclass(frozen=True)
class Prompt:
    where: str  # for error messages
    content: str | list[int] | Conversation
    own: Mapping[str, Any] = field(default_factory=dict)  # its `id`, and its own values for `SETTINGS`


def as_tokens(what: str, given: Any) -> list[int]:
    given = given.tolist() if hasattr(given, "tolist") else given
    if isinstance(given, list | tuple) and set(map(type, given)) == {int}:  # far quicker
        return list(given)
    is_sequence = isinstance(given, Iterable) and not isinstance(given, str | Mapping | Set)
    tokens = list(map(whole_number, given)) if is_sequence else [None]
    if None in tokens:
        raise InputError(f"{what} must be a list of whole numbers")
    return [token for token in tokens if token is not None]


def _is_message(given: Any) -> bool:
    return isinstance(given, Mapping) and isinstance(given.get("role"), str)


def as_conversation(where: str, given: Any, options: Mapping[str, Any]) -> Conversation:
    if not isinstance(given, list | tuple) or not given or not all(map(_is_message, given)):
        raise InputError(f'{where}: give the messages as a list of objects with "role" and "content"')
    if lacking := [x["role"] for x in given if x.get("content") is None and not x.get("tool_calls")]:
        raise InputError(f'{where}: a message of the {lacking[0]:.40} has no "content"')
    return Conversation([_with_plain_content(where, message) for message in given], options)


def _with_plain_content(where: str, message: Mapping[str, Any]) -> dict[str, Any]:
    """As vLLM does, it joins a list of text parts by line breaks."""
    if isinstance(content := message.get("content"), str | None):
        return dict(message)
    parts = [x.get("text") if isinstance(x, Mapping) else x for x in content] if isinstance(content, list) else [None]
    if not all(isinstance(part, str) for part in parts):
        raise InputError(f"{where}: a message's content is {content!r:.40}; give text")
    return dict(message, content="\n".join(map(str, parts)))


def as_conversations(given: Any, options: Mapping[str, Any]) -> list[Prompt]:
    """One list of messages, or several."""
    if isinstance(given, str | Mapping) or not isinstance(given, Iterable):
        raise InputError(f"the conversations are a {type(given).__name__}; give a list of messages, or a list of those")
    several = [listed] if (listed := list(given)) and isinstance(listed[0], Mapping) else listed
    return [Prompt(at := f"conversations[{n}]", as_conversation(at, x, options)) for n, x in enumerate(several)]


def _content(where: str, fields: Mapping[str, Any]) -> str | list[int] | Conversation:
    """Tokens win against text. A generation has the prompt's tokens and the new ones, which make one sequence."""
    if "messages" in fields and not fields.keys() & {*TEXT_FIELDS, *TOKEN_FIELDS}:
        if not isinstance(options := fields.get("chat_template_kwargs", {}), Mapping):
            raise InputError(f"{where}: chat_template_kwargs is {options!r:.40}; give an object")
        return as_conversation(where, fields["messages"], {"tools": fields.get("tools"), **options})
    tokens = {name: as_tokens(f"{where}: {name}", fields[name]) for name in TOKEN_FIELDS if name in fields}
    if "input_ids" in tokens and (len(tokens) > 1 or 0 in as_tokens(where, fields.get("attention_mask", []))):
        raise InputError(f"{where}: input_ids must be the whole prompt, with no padding and no other tokens")
    if tokens:
        return [token for part in tokens.values() for token in part]
    for name in TEXT_FIELDS:
        if name in fields:
            return (
                fields[name]
                if isinstance(fields[name], str)
                else as_tokens(f"{where}: {name}, if no text,", fields[name])
            )
    raise InputError(f'{where}: expected an object with "prompt" (text), "token_ids" or "messages"')


def _as_prompt(where: str, given: Any) -> Prompt:
    if isinstance(given, Prompt):
        return given
    if isinstance(given, Mapping):
        fields = {name: value for name, value in given.items() if value is not None}
        own = {name: fields[name] for name in ("id", *SETTINGS) if name in fields}
        if isinstance(own.get("logprobs"), list):  # a result's, and no setting
            del own["logprobs"]
        return Prompt(where, _content(where, fields), own)
    try:
        if isinstance(given, bytes):
            return Prompt(where, given.decode())
        return Prompt(where, given if isinstance(given, str) else as_tokens(where, given))
    except (InputError, UnicodeDecodeError):
        each = "a list of prompts, each " if where.endswith("]") else ""
        raise InputError(
            f'{where} is {given!r:.40}; give {each}a text, a list of whole numbers or {{"messages": [...]}}'
        ) from None


def _unused_fields(given: Any) -> set[str]:
    if not isinstance(given, Mapping):
        return set()
    names = {str(name) for name, value in given.items() if value is not None}
    second_text = {"text"} if names >= set(TEXT_FIELDS) and not names & set(TOKEN_FIELDS) else set()
    outranked = names & set(CHAT_FIELDS) if names & {*TEXT_FIELDS, *TOKEN_FIELDS} else set()
    return names - _KNOWN - ({"attention_mask"} if "input_ids" in names else set()) | second_text | outranked


def placed_prompts(given: Iterable[tuple[str, Any]]) -> list[Prompt]:
    """From prompts in any form, each after its place."""
    prompts, unused = [], dict[str, str]()
    for where, each in given:
        prompts.append(_as_prompt(where, each))
        unused = dict.fromkeys(sorted(_unused_fields(each)), where) | unused
    if unused:
        warn(f"these fields of the prompts have no effect: {some_of([f'{n} ({at})' for n, at in unused.items()], 6)}")
    return prompts


def as_prompts(given: Any) -> list[Prompt]:
    """One text or mapping, or any number of prompts in their order."""
    if isinstance(given, str | bytes | Mapping):
        given = [given]
    if isinstance(given, Set) or hasattr(given, "columns") or not isinstance(given, Iterable):
        raise InputError(f"the prompts are a {type(given).__name__}; give a list, each a text or a list of tokens")
    return placed_prompts((f"prompts[{index}]", each) for index, each in enumerate(given))


def require_fit(where: str, tokens: list[int], spec: ModelSpec, new_tokens: int = 0) -> tuple[int, ...]:
    """Checks them against the vocabulary and the context length."""
    if not tokens:
        raise InputError(f"{where}: the prompt is empty")
    if len(tokens) + new_tokens > spec.context:
        more = f" and {new_tokens} new ones" if new_tokens > 0 else ""
        raise InputError(f"{where}: {len(tokens)} tokens{more} exceed the context length of {spec.context}")
    if outside := [token for token in tokens if not 0 <= token < spec.vocabulary]:
        raise InputError(f"{where}: token {outside[0]} is out of range; the vocabulary is 0 to {spec.vocabulary - 1}")
    return tuple(tokens)


def tokens_of(prompt: Prompt, tokenizer: Tokenizer, spec: ModelSpec, new_tokens: int = 0) -> tuple[int, ...]:
    """A conversation that gets new tokens ends with the start of an answer."""
    where, content = prompt.where, prompt.content
    with placed(where):
        if isinstance(content, Conversation):
            content = tokenizer.render(content.messages, **{"add_generation_prompt": new_tokens > 0, **content.options})
        if isinstance(content, str):
            if len(content) > spec.context * MAX_CHARACTERS_PER_TOKEN:
                raise InputError(f"{len(content)} characters exceed the context length of {spec.context} tokens")
            content = tokenizer.encode(content, add_special_tokens=isinstance(prompt.content, str))
    return require_fit(where, content, spec, new_tokens)
