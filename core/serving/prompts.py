"""Reads prompt files, and turns text into tokens and back."""

import json
import operator
from collections.abc import Iterable, Iterator, Sequence
from functools import cached_property
from pathlib import Path
from typing import Any, NamedTuple

from samesum.core.errors import InputError
from samesum.core.files import numbered_lines
from samesum.core.model.checkpoint import Checkpoint

JSON_SUFFIXES = (".jsonl", ".json", ".ndjson")
# No token is this long, so a longer text can be refused without tokenising it.
MAX_CHARACTERS_PER_TOKEN = 256


class Prompt(NamedTuple):
    where: str  # for error messages
    content: str | list[int]


def _as_prompt(where: str, given: Any) -> Prompt:
    if isinstance(given, Prompt):
        return given
    try:
        return Prompt(where, given if isinstance(given, str) else [operator.index(token) for token in given])
    except TypeError:
        raise InputError(
            f"{where} is {given!r:.40}; give a list of prompts, each a text or a list of whole numbers"
        ) from None


def as_prompts(given: str | Iterable[Any]) -> list[Prompt]:
    return [_as_prompt(f"prompts[{i}]", each) for i, each in enumerate([given] if isinstance(given, str) else given)]


def _parse_json_line(where: str, line: str) -> Prompt:
    try:
        fields = json.loads(line)
    except (ValueError, RecursionError) as error:
        raise InputError(f"{where}: not valid JSON ({getattr(error, 'msg', error)})") from None
    match fields:
        case {"token_ids": list(ids)} if all(type(token) is int for token in ids):
            return Prompt(where, ids)
        case {"token_ids": ids} if ids is not None:
            raise InputError(f"{where}: token_ids must be a list of whole numbers")
        case {"prompt": str(text)}:
            return Prompt(where, text)
    raise InputError(f'{where}: expected an object with "prompt" (text) or "token_ids"')


def read_prompts(path: Path) -> list[Prompt]:
    """JSON Lines, or one prompt a line. The suffix decides which; an unknown one leaves it to the first line."""
    lines = numbered_lines(path)
    if not lines:
        raise InputError(f"{path} holds no prompts")
    first = lines[0][1].lstrip()
    looks_like_json = first.startswith("{") and ('"prompt"' in first or '"token_ids"' in first)
    if path.suffix.lower() in JSON_SUFFIXES or looks_like_json:
        return [_parse_json_line(*line) for line in lines]
    return [Prompt(*line) for line in lines]


class Tokenizer:
    """A checkpoint's tokenizer.json, loaded on first use. Presets have none: their tokens are UTF-8 bytes."""

    def __init__(self, checkpoint: Checkpoint) -> None:
        self._checkpoint = checkpoint
        self._path = checkpoint.folder and checkpoint.folder / "tokenizer.json"

    @cached_property
    def _loaded(self) -> Any:
        import tokenizers

        if not (self._path and self._path.exists()):
            raise InputError(f"{self._checkpoint.name} has no tokenizer.json; give token_ids in place of text")
        try:
            tokenizer = tokenizers.Tokenizer.from_file(str(self._path))
        except Exception as error:  # the library raises plain Exception
            raise InputError(f"cannot read {self._path}: {error}") from None
        # A saved tokenizer keeps the settings that it was last trained with.
        tokenizer.no_truncation()
        tokenizer.no_padding()
        return tokenizer

    def decode(self, tokens: Sequence[int]) -> str | None:
        """None if there is no tokenizer."""
        return self._loaded.decode(list(tokens)) if self._path and self._path.exists() else None

    def encode(self, prompts: Sequence[Prompt], new_tokens: int = 0) -> Iterator[tuple[int, ...]]:
        """Each prompt's tokens, checked against the vocabulary and the context length."""
        config = self._checkpoint.config
        for where, content in prompts:
            tokens = self._encode_text(where, content) if isinstance(content, str) else content
            if not tokens:
                raise InputError(f"{where}: the prompt is empty")
            if len(tokens) + new_tokens > config.context:
                more = f" and {new_tokens} new ones" if new_tokens else ""
                raise InputError(f"{where}: {len(tokens)} tokens{more} exceed the context length of {config.context}")
            if outside := [token for token in tokens if not 0 <= token < config.vocabulary]:
                raise InputError(
                    f"{where}: token {outside[0]} is out of range; the vocabulary is 0 to {config.vocabulary - 1}"
                )
            yield tuple(tokens)

    def _encode_text(self, where: str, text: str) -> list[int]:
        context = self._checkpoint.config.context
        if len(text) > context * MAX_CHARACTERS_PER_TOKEN:
            raise InputError(f"{where}: {len(text)} characters exceed the context length of {context} tokens")
        try:
            raw = text.encode()
        except UnicodeEncodeError:
            raise InputError(f"{where}: the prompt is not valid Unicode") from None
        return self._loaded.encode(text).ids if self._path else list(raw)
