"""A prompt in the forms that people give it, and its tokens."""

from collections.abc import Iterable, Mapping, Set
from dataclasses import dataclass, field
from typing import Any

from samesum.core.errors import InputError, placed, some_of, warn
from samesum.core.model.spec import ModelSpec
from samesum.core.settings.sampling_params import SETTINGS
from samesum.core.text.conversations import (
    Conversation,
    as_conversation,
    from_json_text,
    is_message,
    template_options,
)
from samesum.core.text.templates import render
from samesum.core.text.token_lists import as_tokens, require_fit
from samesum.core.text.tokenizer import Tokenizer

TEXT_FIELDS = ("prompt", "text")
TOKEN_FIELDS = ("prompt_token_ids", "token_ids", "input_ids")
CHAT_FIELDS = ("messages", "tools", "functions", "chat_template_kwargs")
_WRITTEN_BY_US = ("finish_reason", "stop_reason", "top_logprobs", "entropies", "error", "origin")
_KNOWN = {"id", *CHAT_FIELDS, *TEXT_FIELDS, *TOKEN_FIELDS, *SETTINGS, *_WRITTEN_BY_US}


@dataclass(frozen=True)
class Prompt:
    """A prompt before it is tokenized, with the `id` and the values for `SETTINGS` that came with it, if any."""

    where: str  # for error messages
    content: str | list[int] | Conversation
    id_and_settings: Mapping[str, Any] = field(default_factory=dict)


def as_conversations(conversations: Any, options: Mapping[str, Any]) -> list[Prompt]:
    """Make prompts of one list of messages, or of several."""
    if isinstance(conversations, str | Mapping) or not isinstance(conversations, Iterable):
        kind = type(conversations).__name__
        raise InputError(f"the conversations are a {kind}; give a list of messages, or a list of those")
    conversations = list(conversations)
    if conversations and isinstance(conversations[0], Mapping):
        conversations = [conversations]
    prompts = []
    for index, messages in enumerate(conversations):
        where = f"conversations[{index}]"
        prompts.append(Prompt(where, as_conversation(where, messages, options)))
    return prompts


def _is_chat(value: Any) -> bool:
    return isinstance(value, list | tuple) and bool(value) and is_message(value[0])


def _content_field(fields: Mapping[str, Any]) -> str | None:
    """Name the field that holds the prompt. Tokens win against text, and text against messages."""
    return next((name for name in (*TOKEN_FIELDS, *TEXT_FIELDS, "messages") if name in fields), None)


def _tokens_in(where: str, fields: Mapping[str, Any]) -> list[int]:
    """Join the fields of tokens: a generation has the prompt's and the new ones, which make one sequence."""
    parts = {name: as_tokens(f"{where}: {name}", fields[name]) for name in TOKEN_FIELDS if name in fields}
    if "input_ids" in parts and (len(parts) > 1 or 0 in as_tokens(where, fields.get("attention_mask", []))):
        raise InputError(f"{where}: input_ids must be the whole prompt, with no padding and no other tokens")
    return [token for part in parts.values() for token in part]


def _content(where: str, fields: Mapping[str, Any]) -> str | list[int] | Conversation:
    name = _content_field(fields)
    if name is None:
        raise InputError(f'{where}: expected an object with "prompt" (text), "token_ids" or "messages"')
    if name in TOKEN_FIELDS:
        return _tokens_in(where, fields)
    value = fields[name]
    if name == "messages" or _is_chat(value):
        with placed(where):
            messages = from_json_text(name, value)
            options = template_options(fields)
        return as_conversation(where, messages, options)
    return value if isinstance(value, str) else as_tokens(f"{where}: {name}, if no text,", value)


def _as_prompt(where: str, raw_prompt: Any) -> Prompt:
    """Make a prompt from a text, a list of tokens or a mapping of fields."""
    if isinstance(raw_prompt, Prompt):
        return raw_prompt
    if isinstance(raw_prompt, Mapping):
        fields = {name: value for name, value in raw_prompt.items() if value is not None}
        id_and_settings = {name: fields[name] for name in ("id", *SETTINGS) if name in fields}
        if isinstance(id_and_settings.get("logprobs"), list):  # a result's, and no setting
            del id_and_settings["logprobs"]
        return Prompt(where, _content(where, fields), id_and_settings)
    try:
        if isinstance(raw_prompt, bytes):
            return Prompt(where, raw_prompt.decode())
        return Prompt(where, raw_prompt if isinstance(raw_prompt, str) else as_tokens(where, raw_prompt))
    except (InputError, UnicodeDecodeError):
        each = "a list of prompts, each " if where.endswith("]") else ""
        raise InputError(
            f'{where} is {raw_prompt!r:.40}; give {each}a text, a list of whole numbers or {{"messages": [...]}}'
        ) from None


def _unused_fields(raw_prompt: Any) -> set[str]:
    """Return the names of a prompt's fields that are unknown, or that another field wins against."""
    if not isinstance(raw_prompt, Mapping):
        return set()
    names = {str(name) for name, value in raw_prompt.items() if value is not None}
    second_text = {"text"} if names >= set(TEXT_FIELDS) and not names & set(TOKEN_FIELDS) else set()
    content_field = _content_field(dict.fromkeys(names))
    outranked = set() if content_field == "messages" else names & set(CHAT_FIELDS)
    if _is_chat(raw_prompt.get(content_field)):
        outranked &= {"messages"}
    return names - _KNOWN - ({"attention_mask"} if "input_ids" in names else set()) | second_text | outranked


def placed_prompts(places_and_prompts: Iterable[tuple[str, Any]]) -> list[Prompt]:
    """Make prompts from pairs of a place and a prompt in any form, and warn of fields that have no effect."""
    prompts = []
    unused: dict[str, str] = {}
    for where, raw_prompt in places_and_prompts:
        prompts.append(_as_prompt(where, raw_prompt))
        unused = dict.fromkeys(sorted(_unused_fields(raw_prompt)), where) | unused
    if unused:
        warn(f"these fields of the prompts have no effect: {some_of([f'{n} ({at})' for n, at in unused.items()], 6)}")
    return prompts


def as_prompts(raw_prompts: Any) -> list[Prompt]:
    """Make prompts from one text or mapping, or from any number of prompts in their order."""
    if isinstance(raw_prompts, str | bytes | Mapping):
        raw_prompts = [raw_prompts]
    if isinstance(raw_prompts, Set) or hasattr(raw_prompts, "columns") or not isinstance(raw_prompts, Iterable):
        raise InputError(
            f"the prompts are a {type(raw_prompts).__name__}; give a list, each a text or a list of tokens"
        )
    return placed_prompts((f"prompts[{index}]", raw_prompt) for index, raw_prompt in enumerate(raw_prompts))


def tokens_of(prompt: Prompt, tokenizer: Tokenizer, spec: ModelSpec, new_tokens: int = 0) -> tuple[int, ...]:
    """Tokenize a prompt, and check that it fits. A conversation that gets new tokens ends with an answer's start."""
    content = prompt.content
    with placed(prompt.where):
        if isinstance(content, Conversation):
            starts_answer = new_tokens > 0 and not content.options.get("continue_final_message")
            starts_answer = content.options.get("add_generation_prompt", starts_answer)
            content = render(content.with_options(add_generation_prompt=starts_answer), tokenizer)
        if isinstance(content, str):
            tokenizer.require_near_context(content, spec.context)
            # A chat template writes its own special tokens.
            content = tokenizer.encode(content, add_special_tokens=isinstance(prompt.content, str))
    return require_fit(prompt.where, content, spec, new_tokens)
