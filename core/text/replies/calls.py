"""Reads the text between a format's markers as tool calls. Each reader raises ValueError for text that is none."""

import json
import re
from collections.abc import Callable, Iterable, Mapping
from contextlib import suppress
from typing import Any

from samesum.core.text.replies.reply import ToolCall

Schemas = Mapping[str, Mapping[str, Any]]  # for each tool by name, the JSON schema of each parameter by name
CallReader = Callable[[str, Schemas], list[ToolCall]]

_JSON = json.JSONDecoder(strict=False)  # models write line breaks inside strings
_PYTHON_WORDS = {"True": True, "False": False, "None": None}  # as templates print them, and so models
_XML_CALL = re.compile(r"\s*<function=([^>\n]+)>(.*?)</function>\s*", re.DOTALL)
_XML_PARAMETER = re.compile(r"\s*<parameter=([^>\n]+)>\n?(.*?)\n?</parameter>\s*", re.DOTALL)
_GLM_PARAMETER = re.compile(r"\s*<arg_key>(.*?)</arg_key>\s*<arg_value>(.*?)</arg_value>\s*", re.DOTALL)
_MISTRAL_CALL = re.compile(r"\s*([^\s\[{]+)(?:\[CALL_ID\](\w+))?(?:\[ARGS\])?\s*(\{.*)", re.DOTALL)
_DEEPSEEK_CALL = re.compile(r"\s*<｜tool▁call▁begin｜>(.*?)<｜tool▁sep｜>(.*?)<｜tool▁call▁end｜>\s*", re.DOTALL)
_FENCED_CALL = re.compile(r"(\S+)\s*```(?:json)?(.*)```\s*", re.DOTALL)


def _mapping(value: Any) -> Mapping[str, Any]:
    return value if isinstance(value, Mapping) else {}


def schemas_of(tools: Iterable[Any]) -> Schemas:
    """Gather the parameters of tools in OpenAI's form, with or without the wrapper `function`."""
    functions = (_mapping(tool.get("function", tool)) for tool in map(_mapping, tools))
    return {
        str(function.get("name")): _mapping(_mapping(function.get("parameters")).get("properties"))
        for function in functions
    }


def checked_call(name: Any, arguments: Any, id: Any = None) -> ToolCall:
    """Make a call, unless it lacks a name or its arguments are no object that can be written as JSON in UTF-8."""
    if isinstance(arguments, str):
        arguments = _JSON.decode(arguments)
    if not (isinstance(name, str) and name.strip() and isinstance(arguments, dict)):
        raise ValueError("no call")
    call = ToolCall(name.strip(), arguments, id if isinstance(id, str) else None)
    json.dumps(call, allow_nan=False, ensure_ascii=False).encode()
    return call


def try_reading(read: CallReader, text: str, schemas: Schemas) -> list[ToolCall]:
    """Return the calls in a text, or none if any part of it is no call."""
    try:
        return read(text, schemas)
    except (ValueError, RecursionError):
        return []


def _whole_match(pattern: re.Pattern[str], text: str) -> tuple[str, ...]:
    if not (match := pattern.fullmatch(text)):
        raise ValueError("no call")
    return match.groups()


def _matches_in_a_row(pattern: re.Pattern[str], text: str) -> list[tuple[str, ...]]:
    """Return the groups of matches that follow each other, and make up the whole text."""
    text = text.strip()
    groups = []
    position = 0
    while position < len(text):
        if not (match := pattern.match(text, position)):
            raise ValueError("no call")
        groups.append(match.groups())
        position = match.end()
    return groups


def _json_objects(text: str) -> list[Mapping[str, Any]]:
    """Read JSON objects, or lists of them, that whitespace or semicolons separate."""
    values = []
    while text := text.lstrip(" \t\r\n;"):
        value, end = _JSON.raw_decode(text)
        values += value if isinstance(value, list) else [value]
        text = text[end:]
    return list(map(_mapping, values))


def json_calls(text: str, _: Schemas) -> list[ToolCall]:
    """Read `{"name": ..., "arguments": {...}}`, once or several times."""
    return [
        checked_call(fields.get("name"), fields.get("arguments", fields.get("parameters", {})), fields.get("id"))
        for fields in _json_objects(text)
    ]


def llama_calls(text: str, schemas: Schemas) -> list[ToolCall]:
    """Read JSON calls that no marker sets apart from an answer in JSON, so they must look like nothing else."""
    for fields in _json_objects(text):
        is_known = not schemas or str(fields.get("name")) in schemas
        if not (is_known and fields.keys() - {"type", "name"} in ({"parameters"}, {"arguments"})):
            raise ValueError("no call")
    return json_calls(text, schemas)


def _declared_types(schema: Any) -> set[str]:
    schema = _mapping(schema)
    declared = schema.get("type")
    types = set(map(str, declared)) if isinstance(declared, list) else {str(declared)} if declared else set()
    choices = schema.get("anyOf") or schema.get("oneOf")
    return types.union(*map(_declared_types, choices if isinstance(choices, list) else ()))


def _typed(text: str, schema: Any) -> Any:
    """Read an argument that was written with no quotes: as text if its schema allows that, or else as JSON."""
    types = _declared_types(schema)
    is_null = "null" in types and text.strip() in ("null", "None")
    if "string" in types and not is_null:
        return text
    if text.strip() in _PYTHON_WORDS:
        return _PYTHON_WORDS[text.strip()]
    with suppress(ValueError):
        value = _JSON.decode(text)
        json.dumps(value, allow_nan=False)
        return value
    return text


def _call_with_plain_arguments(name: str, pairs: list[tuple[str, ...]], schemas: Schemas) -> ToolCall:
    parameters = schemas.get(name.strip(), {})
    return checked_call(name, {key: _typed(text, parameters.get(key)) for key, text in pairs})


def xml_calls(text: str, schemas: Schemas) -> list[ToolCall]:
    """Read Qwen3.5's `<function=NAME>`, which holds a `<parameter=KEY>` for each argument."""
    return [
        _call_with_plain_arguments(name, _matches_in_a_row(_XML_PARAMETER, parameters), schemas)
        for name, parameters in _matches_in_a_row(_XML_CALL, text)
    ]


def glm_calls(text: str, schemas: Schemas) -> list[ToolCall]:
    """Read GLM's name, which an `<arg_key>` and an `<arg_value>` follow for each argument."""
    name, tag, parameters = text.partition("<arg_key>")
    if len(name.split()) != 1:
        raise ValueError("no call")
    return [_call_with_plain_arguments(name, _matches_in_a_row(_GLM_PARAMETER, tag + parameters), schemas)]


def mistral_calls(text: str, schemas: Schemas) -> list[ToolCall]:
    """Read Mistral's older list in JSON, or its newer `NAME[ARGS]{...}` after each `[TOOL_CALLS]`."""
    if text.lstrip().startswith(("[", "{")):
        return json_calls(text, schemas)
    parts = (_whole_match(_MISTRAL_CALL, part) for part in text.split("[TOOL_CALLS]"))
    return [checked_call(name, arguments, id) for name, id, arguments in parts]


def deepseek_calls(text: str, _: Schemas) -> list[ToolCall]:
    """Read V3.1's name and arguments, or the word "function" of V3 and R1, which the name and a code block follow."""
    calls = []
    for name, arguments in _matches_in_a_row(_DEEPSEEK_CALL, text):
        is_fenced = name == "function" and not arguments.lstrip().startswith("{")
        calls.append(
            checked_call(*_whole_match(_FENCED_CALL, arguments)) if is_fenced else checked_call(name, arguments)
        )
    return calls
