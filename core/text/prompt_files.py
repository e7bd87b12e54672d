"""Files of prompts: JSON, a table, or one prompt a line. The suffix decides, or else the way the file starts."""

import json
import re
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from typing import Any

from samesum.core.errors import InputError
from samesum.core.files import json_values, numbered_lines, read_text
from samesum.core.settings.sampling_params import SETTINGS
from samesum.core.text.prompts import TEXT_FIELDS, TOKEN_FIELDS, Prompt, placed_prompts
from samesum.core.text.tables import DELIMITERS, column_names, table_rows

_JSON_SUFFIXES = (".jsonl", ".json", ".ndjson")
_CONTENT_FIELDS = {*TEXT_FIELDS, *TOKEN_FIELDS, "messages"}
# An object with a key, or an array of objects, texts or arrays.
_JSON_START = re.compile(r'\s*(\{\s*"[^"\n]*"\s*:|\[\s*[\[{"])')
_LINE_OF_TOKENS = re.compile(r"\s*\[\s*\d+\s*(,\s*\d+\s*)*\][ \t]*(\n|$)")


def _from_json(text: str, path: Path) -> Iterator[tuple[str, Any]]:
    values = json_values(text, path)
    for where, value in values:
        if len(values) == 1 and isinstance(value, list) and not any(isinstance(item, int) for item in value):
            yield from ((f"{path}, item {number}", item) for number, item in enumerate(value, 1))
        else:
            yield where, value


def _is_json(text: str, path: Path) -> bool:
    """Say whether a file's text is meant as JSON.

    A text that only starts like JSON is plain, unless it names a prompt's field: then it is broken JSON.
    """
    if not (_JSON_START.match(text) or _LINE_OF_TOKENS.match(text)):
        return False
    with suppress(InputError):
        return bool(json_values(text, path))
    return any(f'"{name}"' in text[:4096] for name in _CONTENT_FIELDS)


def _can_only_be_a_header(text: str, delimiter: str) -> bool:
    line = text.lstrip("\n").partition("\n")[0]
    return line.strip('"') == "prompt" or bool(re.fullmatch(rf'"?\w*"?({delimiter}"?\w+"?)+', line))


def _cell(name: str, text: str) -> Any:
    if name == "stop":  # one text, or a JSON list of them
        with suppress(ValueError):
            return json.loads(text) if text.lstrip().startswith('["') else text or None
    elif name in ("json_schema", "regex"):
        return text or None
    elif name == "choice":  # its texts keep their capitals
        with suppress(ValueError):
            return json.loads(text.strip() or "null")
    elif name in (*TOKEN_FIELDS, *SETTINGS):
        with suppress(ValueError):
            return json.loads(text.strip().lower() or "null")
    return text


def _from_table(text: str, path: Path, delimiter: str) -> Iterator[tuple[str, Any]]:
    for where, cells in table_rows(text, path, delimiter):
        yield where, {name: _cell(name, cell) for name, cell in cells.items()}


def _entries(text: str, path: Path) -> Iterator[tuple[str, Any]]:
    suffix = path.suffix.lower()
    if suffix in _JSON_SUFFIXES or (suffix not in DELIMITERS and _is_json(text, path)):
        return _from_json(text, path)
    for delimiter in DELIMITERS.get(suffix, ",\t"):
        names = column_names(text, delimiter)
        if _CONTENT_FIELDS & set(names) and (suffix in DELIMITERS or _can_only_be_a_header(text, delimiter)):
            return _from_table(text, path, delimiter)
    if suffix in DELIMITERS:
        raise InputError(f'{path}: the first row must name the columns, and one of them "prompt" or "text"')
    return iter(numbered_lines(text, path))


def read_entries(path: Path) -> list[tuple[str, Any]]:
    """Return the place and the value of each of a file's prompts, which are not checked yet. There is at least one."""
    if "\0" in (text := read_text(path)):
        raise InputError(f"{path} holds zero bytes, so it is no UTF-8 text; save the file as UTF-8")
    if not (entries := list(_entries(text, path)) if text.strip() else []):
        raise InputError(f"{path} holds no prompts")
    return entries


def read_prompts(path: Path) -> list[Prompt]:
    """Return the prompts of a file."""
    return placed_prompts(read_entries(path))
