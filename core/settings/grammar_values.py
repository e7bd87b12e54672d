"""Checks the values of `SamplingParams` that describe a grammar, and brings each to one form."""

import json
from collections.abc import Iterable, Mapping, Set
from typing import Any

from samesum.core.errors import InputError

MAX_GRAMMAR_BYTES = 1 << 17


def _require_small_text(name: str, text: str) -> None:
    """Refuse a grammar's text that is too long, or is not valid Unicode."""
    try:
        size = len(text[: MAX_GRAMMAR_BYTES + 1].encode())
    except UnicodeEncodeError:
        raise InputError(f"{name} is not valid Unicode") from None
    if size > MAX_GRAMMAR_BYTES:
        raise InputError(f"{name} is longer than the limit of {MAX_GRAMMAR_BYTES:,} bytes; use a smaller one")


def checked_schema(schema: Any) -> str | None:
    """Return a JSON schema, given as a mapping or as JSON, as compact JSON. Its keys keep their order."""
    if schema is None:
        return None
    try:
        fields = json.loads(schema) if isinstance(schema, str) else schema
        if not isinstance(fields, Mapping):
            raise TypeError(f"it is a {type(fields).__name__}")
        text = json.dumps(dict(fields), separators=(",", ":"), ensure_ascii=False, allow_nan=False)
    except (ValueError, TypeError, RecursionError) as error:
        raise InputError(f"json_schema is no JSON object ({error!s:.100}); give a schema as a dict or JSON") from None
    _require_small_text("json_schema", text)
    return text


def checked_regex(regex: Any) -> str | None:
    """Return a regex as it is, or refuse it."""
    if regex is None:
        return None
    if not isinstance(regex, str):
        raise InputError(f"regex is {regex!r:.40}; give it as a text")
    _require_small_text("regex", regex)
    if (len(regex) - len(regex.rstrip("\\"))) % 2:  # llguidance would drop it
        raise InputError("regex ends in a lone backslash; double it, or drop it")
    return regex


def checked_choice(choice: Any) -> tuple[str, ...] | None:
    """Return the texts to choose from as a tuple."""
    if choice is None:
        return None
    is_list = isinstance(choice, Iterable) and not isinstance(choice, str | Mapping)
    texts = tuple(choice) if is_list else ()
    if not texts or not all(isinstance(text, str) for text in texts):
        raise InputError(f"choice is {choice!r:.40}; give a list of one or more texts")
    _require_small_text("choice", "|".join(texts))
    return tuple(sorted(texts)) if isinstance(choice, Set) else texts
