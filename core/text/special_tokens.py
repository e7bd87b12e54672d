"""Puts a generation's special tokens back into its text, which lacks them."""

from collections import deque
from collections.abc import Sequence
from typing import NamedTuple

from samesum.core.text.decoding import Detokenizer, TextStream


class Segment(NamedTuple):
    """One special token's text, or some text between two of them."""

    text: str
    is_special: bool


class SpecialTokenPlacer:
    """Follows one generation, whole or in pieces.

    The text decides, so a stop text stays cut off. The tokens only tell where it lacks special tokens.
    """

    def __init__(self, detokenizer: Detokenizer, prompt: Sequence[int]) -> None:
        self._special_tokens = detokenizer.special_tokens
        self._stream = TextStream(detokenizer, prompt)
        self._decoded_length = 0  # of the text of the tokens so far
        self._returned_length = 0  # of the plain segments so far
        self._waiting: deque[tuple[int, str]] = deque()  # special tokens, each with the text's length before it

    def add(self, token_ids: Sequence[int], text: str) -> list[Segment]:
        """Take the next tokens and the next text, and return that text with the special tokens in it and at its end."""
        for token in token_ids:
            if token in self._special_tokens:
                self._waiting.append((self._decoded_length, self._special_tokens[token]))
            else:
                self._decoded_length += len(self._stream.add(token))
        text_start = self._returned_length
        self._returned_length += len(text)
        segments = []
        start = 0
        while self._waiting and self._waiting[0][0] <= self._returned_length:
            place, special_text = self._waiting.popleft()
            end = max(place - text_start, start)
            segments += [Segment(text[start:end], is_special=False), Segment(special_text, is_special=True)]
            start = end
        segments.append(Segment(text[start:], is_special=False))
        return [segment for segment in segments if segment.text]
