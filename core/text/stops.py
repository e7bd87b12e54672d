"""Finds stop texts in a generation, token by token, and holds back the text that may become one."""

from collections.abc import Sequence
from typing import NamedTuple

from samesum.core.text.decoding import Detokenizer, TextStream


class StopMatch(NamedTuple):
    stop: str
    text_length: int  # of the generation's text before the stop


def _new_matches(stops: Sequence[str], text: str, old_length: int) -> list[tuple[str, int]]:
    """Return each stop that ends after the first `old_length` characters of the text, with the index of its start."""
    starts = ((stop, text.find(stop, max(old_length - len(stop) + 1, 0))) for stop in stops)
    return [(stop, start) for stop, start in starts if start >= 0]


class StopFinder:
    """Looks for stop texts in the text that the user gets, which has no special tokens.

    A stop that spells out a special token, such as `</s>` or `\\n<|im_start|>`, is also looked for with those tokens in
    place. So `>` does not stop at `</s>`, unless `in_special_tokens` asks for that, as transformers has it.
    A stop that one of the first `min_tokens` tokens completes does not count.
    """

    def __init__(
        self,
        stops: Sequence[str],
        prompt: Sequence[int],
        detokenizer: Detokenizer,
        *,
        in_special_tokens: bool = False,
        min_tokens: int = 0,
    ) -> None:
        self._tokens_to_pass = min_tokens
        self._stops = stops
        self._special_tokens = detokenizer.special_tokens
        self._in_special_tokens = in_special_tokens
        self._stream = TextStream(detokenizer, prompt)
        self._reach = max(map(len, stops))
        self._length = 0  # of the text that the stream has given
        self._tail = ""  # of that text
        # The same with the special tokens, and for each of its characters the length of the user's text before it.
        self._full_tail = ""
        self._full_offsets: list[int] = []

    def _matches_with_special_tokens(self, full_text: str, offsets: list[int]) -> list[StopMatch]:
        matches = [
            StopMatch(stop, offsets[start])
            for stop, start in _new_matches(self._stops, full_text, len(self._full_tail))
        ]
        if self._in_special_tokens:
            return matches
        return [match for match in matches if any(text in match.stop for text in self._special_tokens.values())]

    def add(self, token: int) -> StopMatch | None:
        """Return the stop that this token completes. Of several it is the one that starts first, then the shortest."""
        special_text = self._special_tokens.get(token, "")
        new_text = "" if special_text else self._stream.add(token)
        # A token may hold whole characters before a cut one.
        early_text = self._stream.held_text.rstrip("\ufffd")
        text = self._tail + new_text + early_text
        text_start = self._length - len(self._tail)
        matches = [
            StopMatch(stop, text_start + start) for stop, start in _new_matches(self._stops, text, len(self._tail))
        ]

        length = self._length + len(new_text)
        full_text = self._full_tail + new_text + special_text
        offsets = [*self._full_offsets, *range(self._length, length), *[length] * len(special_text)]
        matches += self._matches_with_special_tokens(full_text, offsets)

        self._length = length
        self._tail = (self._tail + new_text)[-self._reach :]
        self._full_tail = full_text[-self._reach :]
        self._full_offsets = offsets[-self._reach :]
        if self._tokens_to_pass:
            self._tokens_to_pass -= 1
            return None
        return min(matches, key=lambda match: (match.text_length, len(match.stop)), default=None)


class SettledText:
    """Gives the text of a generation that goes on, as far as no later token can change it or cut it off."""

    def __init__(self, stops: Sequence[str], prompt: Sequence[int], detokenizer: Detokenizer) -> None:
        self._stops = stops
        self._special_tokens = detokenizer.special_tokens
        self._stream = TextStream(detokenizer, prompt)
        self._held = ""
        # A stop that spells out a special token can cut off as much text as it has beside that token.
        special_texts = self._special_tokens.values()
        beside = (len(stop) - len(text) for stop in stops for text in special_texts if text in stop)
        self._always_held = max(beside, default=0)

    def add(self, tokens: Sequence[int]) -> str:
        """Return the text that is settled with these tokens, none of which has ended the generation."""
        text = self._held + "".join(self._stream.add(token) for token in tokens if token not in self._special_tokens)
        settled = max(len(text) - self._always_held, 0)
        for stop in self._stops:
            settled = min(settled, cut_marker_start(text, stop))
        self._held = text[settled:]
        return text[:settled]


def cut_marker_start(text: str, marker: str) -> int:
    """Return where the longest end of a text starts that is also a start of `marker`, or else the text's length."""
    start = text.find(marker[0], max(len(text) - len(marker), 0))
    while start >= 0 and not marker.startswith(text[start:]):
        start = text.find(marker[0], start + 1)
    return len(text) if start < 0 else start
