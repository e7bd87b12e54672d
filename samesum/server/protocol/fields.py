"""Reads the fields of a request's JSON, and refuses any that nobody has read."""

import json
from collections.abc import Mapping
from typing import Any, NoReturn

from samesum.server.protocol.errors import ApiError

_KIND_NAMES = {
    bool: "true or false",
    int: "a whole number",
    float: "a number",
    str: "a text",
    list: "a list",
    dict: "an object",
}
_LARGEST_NUMBER = 1 << 64

# Fields of OpenAI or vLLM that we do not apply, each with the value at which it has no effect, and so is accepted.
_NEUTRAL_VALUES: dict[str, Any] = {
    "bad_words": [],
    "best_of": 1,
    "echo": False,
    "include_obfuscation": False,
    "length_penalty": 1,
    "modalities": ["text"],
    "output_mode": "tokens",
    "priority": 0,
    "return_token_offsets": False,
    "service_tier": "auto",
    "store": False,
    "stream": False,
    "stream_interval": 1,
    "suffix": "",
    "use_beam_search": False,
    "watermarking": False,
}


def _refuse_constant(name: str) -> NoReturn:
    raise ValueError(f"{name} is no number")


def parse_body(body: bytes) -> Any:
    """Return the JSON value of a request's body, or refuse it."""
    try:
        return json.loads(body, parse_constant=_refuse_constant)
    except RecursionError:
        raise ApiError("the body is nested too deeply; flatten it") from None
    except ValueError as error:
        raise ApiError(f"the body is not valid JSON: {error!s:.100}") from None


class Fields:
    """The fields of a JSON object that have not been read yet. A field that is null counts as absent.

    `path` is the name of the field that holds the object, or is empty for a whole body.
    """

    def __init__(self, value: Any, path: str = "") -> None:
        if not isinstance(value, Mapping):
            raise ApiError(f"{path or 'the body'} must be a JSON object", param=path or None)
        self._path = path
        self._unread = {name: field for name, field in value.items() if field is not None}

    def _full_name(self, name: str) -> str:
        return f"{self._path}.{name}" if self._path else name

    def error(self, name: str, complaint: str) -> ApiError:
        """Return a refusal that starts with the field's name."""
        full_name = self._full_name(name)[:80]
        return ApiError(f"{full_name} {complaint}", param=full_name)

    def __contains__(self, name: str) -> bool:
        return name in self._unread

    def take(self, name: str, *kinds: type, default: Any = None, longest: int | None = None) -> Any:
        """Read a field whose value has one of these JSON types. A list or an object may have `longest` items."""
        if name not in self._unread:
            return default
        value = self._unread.pop(name)
        kind = type(value)
        if kind not in kinds and not (kind is int and float in kinds):
            raise self.error(name, f"must be {' or '.join(_KIND_NAMES[kind] for kind in kinds)}")
        if kind is int and abs(value) > _LARGEST_NUMBER:
            raise self.error(name, "is too large; use at most 64 bits")
        if longest is not None and kind in (list, dict) and len(value) > longest:
            raise self.error(name, f"has {len(value):,} items; give at most {longest:,}")
        return value

    def require(self, name: str, *kinds: type, longest: int | None = None) -> Any:
        """Read a field as `take` does, and refuse an object that lacks it."""
        if name not in self._unread:
            raise self.error(name, "is missing")
        return self.take(name, *kinds, longest=longest)

    def count(self, name: str, *, least: int, most: int, default: int | None = None) -> Any:
        """Read a whole number from `least` to `most`."""
        value = self.take(name, int, default=default)
        if value is not None and not least <= value <= most:
            raise self.error(name, f"is {value}; use {least} to {most}")
        return value

    def nested(self, name: str) -> "Fields":
        """Read a field that holds an object. An absent one has no fields."""
        return Fields(self._unread.pop(name, {}), self._full_name(name))

    def discard(self, *names: str) -> None:
        """Accept fields on which no answer can depend."""
        for name in names:
            self._unread.pop(name, None)

    def finish(self) -> None:
        """Refuse the first field that has not been read, unless its value is one that has no effect."""
        for name, value in self._unread.items():
            if name not in _NEUTRAL_VALUES:
                raise self.error(name, "is not supported; drop it")
            if value != _NEUTRAL_VALUES[name]:
                raise self.error(name, f"is supported only as {json.dumps(_NEUTRAL_VALUES[name])}; drop it")
