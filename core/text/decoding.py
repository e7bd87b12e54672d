"""Turns new tokens into text as they come, by the streaming decoder of the `tokenizers` library.

Nothing here imports transformers, so the ranks can look for stop texts without that cost.
"""

import re
from collections.abc import Sequence
from functools import cache
from typing import Any, Self

from tokenizers import Tokenizer as RustTokenizer
from tokenizers import decoders, models, pre_tokenizers

_REPLACEMENT = "\ufffd"  # what bytes decode to while they are no whole character
_LONGEST_CUT_CHARACTER = 3  # in bytes, and so in tokens
_MOST_HELD_TOKENS = 16


@cache
def _byte_by_character() -> dict[str, int]:
    """Return the alphabet of byte-level tokenizers. It keeps the printable bytes, and numbers the others from 256."""
    alphabet = sorted(pre_tokenizers.ByteLevel.alphabet())
    stand_ins = (character for character in alphabet if ord(character) >= 256)
    return {chr(byte) if chr(byte) in alphabet else next(stand_ins): byte for byte in range(256)}


class Detokenizer:
    """The half of a tokenizer that decodes. It can be pickled, and sent to a rank."""

    def __init__(self, backend: Any, special_tokens: dict[int, str]) -> None:
        self.backend = backend
        self.special_tokens = special_tokens  # with their texts

    @classmethod
    def of(cls, tokenizer: Any) -> Self:
        """Take it from one of transformers' tokenizers."""
        added = tokenizer.added_tokens_decoder
        special_tokens = {token: entry.content for token, entry in added.items() if entry.special}
        return cls(getattr(tokenizer, "backend_tokenizer", tokenizer), special_tokens)

    @classmethod
    def for_bytes(cls) -> Self:
        """Make one whose tokens are the bytes of UTF-8, as a preset's are."""
        backend = RustTokenizer(models.BPE(_byte_by_character(), []))
        backend.decoder = decoders.ByteLevel()
        return cls(backend, {})

    def decode(self, tokens: Sequence[int]) -> str:
        """Decode tokens as a whole text, special tokens included."""
        return self.backend.decode(list(tokens), skip_special_tokens=False)

    def token_bytes(self, token: int, text: str) -> bytes:
        """Return the bytes of a token that decodes to `text`, which has U+FFFD for a part of a character."""
        if _REPLACEMENT in text and isinstance(self.backend, RustTokenizer):
            spelling = self.backend.id_to_token(token) or text
            if fallback := re.fullmatch("<0x([0-9A-F]{2})>", spelling):
                return bytes.fromhex(fallback[1])
            if set(spelling) <= _byte_by_character().keys():
                return bytes(_byte_by_character()[character] for character in spelling)
        return text.encode(errors="replace")

    def new_stream(self) -> Any:
        if isinstance(self.backend, RustTokenizer):
            return decoders.DecodeStream(skip_special_tokens=False)
        return _PythonStream()


class _PythonStream:
    """Does what `DecodeStream` does, for the few tokenizers that transformers runs without the `tokenizers` library."""

    def __init__(self) -> None:
        self._shown: list[int] = []  # the tokens of the latest text
        self._held: list[int] = []

    def step(self, tokenizer: Any, tokens: list[int]) -> str | None:
        self._held += tokens
        before = tokenizer.decode(self._shown)
        text = tokenizer.decode(self._shown + self._held)
        if len(text) <= len(before) or text.endswith(_REPLACEMENT):
            return None
        self._shown = self._held
        self._held = []
        return text[len(before) :]


class TextStream:
    """The text that new tokens add to a prompt. The cost of a token does not grow with the text.

    It holds tokens back while they end in a cut character.
    """

    def __init__(self, detokenizer: Detokenizer, prompt: Sequence[int] = ()) -> None:
        self._detokenizer = detokenizer
        self._start_after(prompt)

    def _start_after(self, earlier: Sequence[int]) -> None:
        """Start a stream that knows it continues a text. Otherwise SentencePiece would drop its first space.

        One earlier token is enough for that. It must be whole characters: under byte fallback, a cut character would
        spoil all the bytes that follow it.
        """
        detokenizer = self._detokenizer
        self._stream = detokenizer.new_stream()
        self._held: list[int] = []
        for token in reversed(earlier):
            if token not in detokenizer.special_tokens and _REPLACEMENT not in detokenizer.decode([token]):
                self._stream.step(detokenizer.backend, [token])
                break

    @property
    def held_text(self) -> str:
        """Decode the tokens that are held back, with U+FFFD for the bytes that are no character."""
        return self._detokenizer.decode(self._held) if self._held else ""

    def add(self, token: int) -> str:
        """Return the text that is complete with this token, which may be empty."""
        self._held.append(token)
        try:
            text = self._stream.step(self._detokenizer.backend, [token])
        except Exception as error:  # the library raises plain Exception
            # Under byte fallback, a wrong byte turns its whole run of bytes into U+FFFD, even those already given.
            if "Invalid prefix" not in str(error):
                raise
            text = self.held_text
            self._start_after([token])
        if text is None:
            return self._release_oldest() if len(self._held) > _MOST_HELD_TOKENS else ""
        self._held = []
        return text

    def _release_oldest(self) -> str:
        """Stop waiting on a long run of bytes that form no character, which each step would decode again."""
        oldest = self._held[:-_LONGEST_CUT_CHARACTER]
        newest = self._held[-_LONGEST_CUT_CHARACTER:]
        text = self._detokenizer.decode(oldest)
        held_text = self.held_text
        cuts_a_character = text + self._detokenizer.decode(newest) != held_text
        # Under byte fallback no cut may ever be clean, but then all of the run is spoiled already.
        is_spoiled = len(self._held) > 2 * _MOST_HELD_TOKENS and not held_text.strip(_REPLACEMENT)
        if cuts_a_character and not is_spoiled:
            return ""
        self._start_after(())
        return text + "".join(map(self.add, newest))


def text_after(prompt: Sequence[int], tokens: Sequence[int], detokenizer: Detokenizer) -> str:
    """Return the text that new tokens add to a prompt, without special tokens."""
    stream = TextStream(detokenizer, prompt)
    pieces = [stream.add(token) for token in tokens if token not in detokenizer.special_tokens]
    return "".join(pieces) + stream.held_text
