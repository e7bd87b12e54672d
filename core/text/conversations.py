"""Conversations in the forms that people write them, brought to the form that chat templates expect."""

import json
import os
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any, Self

from samesum.core.errors import InputError, placed
from samesum.core.files import read_text

Message = dict[str, Any]


@dataclass(frozen=True)
class Conversation:
    """Checked messages, with the keywords for transformers' `apply_chat_template`, such as `tools`."""

    messages: list[Message]
    options: Mapping[str, Any] = field(default_factory=dict)

    def with_options(self, **options: Any) -> Self:
        return replace(self, options={**self.options, **options})

    def with_messages(self, messages: list[Message]) -> Self:
        return replace(self, messages=messages)


def from_json_text(what: str, value: Any) -> Any:
    """Parse a list or an object that was stored as JSON text, as in a table's cell. Blank text gives None."""
    if not isinstance(value, str):
        return value
    try:
        return json.loads(value) if value.strip() else None
    except (ValueError, RecursionError):
        raise InputError(f"{what} is {value!r:.40}, which is not valid JSON") from None


def without_nulls(fields: Mapping[str, Any]) -> dict[str, Any]:
    """Drop the fields that are None, which is how tables and OpenAI's client write those that are absent."""
    return {name: value for name, value in fields.items() if value is not None}


def is_message(value: Any) -> bool:
    return isinstance(value, Mapping) and isinstance(value.get("role"), str)


def without_field(message: Message, name: str) -> Message:
    return {other: value for other, value in message.items() if other != name}


def _plain_content(content: Any) -> str:
    """Return a message's text. A list of text parts is joined by line breaks, as in vLLM."""
    parts = content if isinstance(content, list | tuple) else [content]
    texts = [part.get("text") if isinstance(part, Mapping) else part for part in parts]
    if not all(isinstance(text, str) for text in texts):
        raise InputError(f"a message's content is {content!r:.40}; give text")
    return "\n".join(map(str, texts))


def _in_current_form(message: Message) -> Message:
    """Convert OpenAI's older `function_call` to a tool call, and its role `function` to a tool's reply."""
    converted = without_field(message, "function_call")
    if message["role"] == "function":
        converted["role"] = "tool"
    if call := from_json_text("function_call", message.get("function_call")):
        if not isinstance(call, Mapping):
            raise InputError(f'function_call is {call!r:.40}; give an object with "name" and "arguments"')
        if message.get("tool_calls"):
            raise InputError("a message has both tool_calls and a function_call; give all its calls as tool_calls")
        converted["tool_calls"] = [{"type": "function", "function": call}]
    return converted


def _checked_message(fields: Mapping[str, Any]) -> Message:
    message = _in_current_form(without_nulls(fields))
    if calls := from_json_text("tool_calls", message.pop("tool_calls", None)):
        if not isinstance(calls, list | tuple) or not all(isinstance(call, Mapping) for call in calls):
            raise InputError(f"tool_calls is {calls!r:.40}; give a list of objects")
        message["tool_calls"] = [without_nulls(call) for call in calls]
    elif "content" not in message:
        raise InputError(f'a message of the {message["role"]:.40} has no "content"')
    message["content"] = _plain_content(message.get("content", ""))
    return message


def _checked_options(options: Mapping[str, Any]) -> dict[str, Any]:
    """Leave out an empty list of tools, which some templates would take for a reason to describe tools."""
    checked = dict(options)
    if tools := from_json_text("tools", checked.pop("tools", None)):
        if not isinstance(tools, list | tuple):
            raise InputError(f"tools is {tools!r:.40}; give a list")
        checked["tools"] = list(tools)
    return checked


def _tools_in(fields: Mapping[str, Any]) -> Any:
    """Return the `tools` of a prompt or a row, or those that it lists in OpenAI's older field, `functions`."""
    functions = from_json_text("functions", fields.get("functions"))
    if not functions:
        return fields.get("tools")
    if not isinstance(functions, list | tuple):
        raise InputError(f"functions is {functions!r:.40}; give a list")
    if from_json_text("tools", fields.get("tools")):
        raise InputError("there are both tools and functions; give them all as tools")
    return [{"type": "function", "function": function} for function in functions]


def template_options(fields: Mapping[str, Any]) -> dict[str, Any]:
    """Gather the template's keywords from the `tools` and `chat_template_kwargs` of a prompt or a row of data."""
    keywords = from_json_text("chat_template_kwargs", fields.get("chat_template_kwargs"))
    if not isinstance(keywords, Mapping | None):
        raise InputError(f"chat_template_kwargs is {keywords!r:.40}; give an object")
    return {"tools": _tools_in(fields), **without_nulls(keywords or {})}


def checked_conversation(messages: Any, options: Mapping[str, Any]) -> Conversation:
    """Check a list of messages and the template's keywords. The caller's objects are left as they are."""
    if not isinstance(messages, list | tuple) or not messages or not all(map(is_message, messages)):
        raise InputError('give the messages as a list of objects with "role" and "content"')
    return Conversation([_checked_message(message) for message in messages], _checked_options(options))


def as_conversation(where: str, messages: Any, options: Mapping[str, Any]) -> Conversation:
    """Check a conversation, and name its place in a refusal."""
    with placed(where):
        return checked_conversation(messages, options)


def _with_parsed_arguments(call: Mapping[str, Any]) -> dict[str, Any]:
    if isinstance(function := call.get("function"), Mapping):
        return {**call, "function": _with_parsed_arguments(function)}
    arguments = from_json_text("a tool call's arguments", call.get("arguments"))
    return {**call, "arguments": {} if arguments is None else arguments}


def with_parsed_arguments(message: Message) -> Message:
    """Turn the arguments of tool calls from JSON text, which is OpenAI's form, into the objects that templates take."""
    if "tool_calls" not in message:
        return message
    return message | {"tool_calls": [_with_parsed_arguments(call) for call in message["tool_calls"]]}


def is_template_text(template: str) -> bool:
    return "{{" in template or "{%" in template


def template_from_file(template: str | Path | None) -> str | None:
    """Read a template that is given as a path. A template's text or name is returned as it is."""
    if isinstance(template, Path) or (isinstance(template, str) and os.path.isfile(os.path.expanduser(template))):
        return read_text(Path(template).expanduser())
    return template
