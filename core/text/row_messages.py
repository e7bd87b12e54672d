"""The messages of a row of training data: who speaks in each, and whether it is to be learned."""

from collections.abc import Mapping
from typing import Any

from samesum.core.errors import InputError
from samesum.core.text.conversations import Message, from_json_text

# OpenAI's name for the field that says whether a message is learned, and those of ShareGPT and Axolotl.
LEARNING_FLAGS = ("weight", "loss", "train", "training")

_ROLES = {
    "system": "system",
    "tool": "tool",
    **dict.fromkeys(("user", "human"), "user"),
    **dict.fromkeys(("assistant", "gpt", "chatgpt", "model", "bot", "ai", "function_call"), "assistant"),
}
_SHAREGPT_ROLES = _ROLES | dict.fromkeys(("observation", "function", "function_response"), "tool")


def _with_content_as_calls(message: Message) -> Message:
    calls = from_json_text("a function_call", message.get("content"))
    calls = calls if isinstance(calls, list) else [calls]
    return message | {"content": None, "tool_calls": [{"type": "function", "function": call} for call in calls]}


def as_message(turn: Any) -> Any:
    """Convert ShareGPT's "from" and "value", and give a role its usual name. Anything else is returned as it is."""
    if not isinstance(turn, Mapping):
        return turn
    if turn.get("from") is not None:
        speaker = str(turn["from"]).lower()
        if speaker not in _SHAREGPT_ROLES:
            raise InputError(
                f'a turn is "from" {turn["from"]!r:.40}; use human, gpt, system, function_call or observation'
            )
        message = {name: value for name, value in turn.items() if name not in ("from", "value")}
        message |= {"role": _SHAREGPT_ROLES[speaker], "content": turn.get("value")}
    else:
        speaker = str(turn.get("role")).strip().lower()
        message = {**turn, "role": _ROLES.get(speaker, turn.get("role"))}
    return _with_content_as_calls(message) if speaker == "function_call" else message


def is_learned(answer: Message) -> bool:
    """Say whether none of an answer's flags asks to skip it."""
    flags = {name: answer[name] for name in LEARNING_FLAGS if name in answer}
    for name, flag in flags.items():
        if flag not in (0, 1):
            raise InputError(
                f'a message has the "{name}" {flag!r:.40}; use 1 or true to learn it, or 0 or false to skip it'
            )
    return all(flags.values())


def continued(answer: Message, text: str) -> Message:
    """Append text to an answer of a prompt. Its flags were about the prompt, so they are dropped."""
    fields = {name: value for name, value in answer.items() if name not in LEARNING_FLAGS}
    return fields | {"content": answer["content"] + text}
