"""A choice's text with its special tokens or its stop, as the server writes it and `verify` checks it."""

from collections.abc import Sequence
from typing import NamedTuple

from samesum.core.scheduling.requests import Request
from samesum.core.text.decoding import Detokenizer, text_after
from samesum.core.text.special_tokens import Segment, SpecialTokenPlacer
from samesum.outputs import Generation
from samesum.pieces import Piece


class TextOptions(NamedTuple):
    """What a request's texts leave out. The defaults give the engine's `text`."""

    skip_special_tokens: bool = True
    include_stop_str_in_output: bool = False


PLAIN_TEXT = TextOptions()


class ChoiceText:
    """Adds to one choice's text what its `TextOptions` keep. The result does not depend on how it comes in pieces."""

    def __init__(self, options: TextOptions, request: Request, detokenizer: Detokenizer) -> None:
        self._options = options
        self._request = request
        self._detokenizer = detokenizer
        self._placer = SpecialTokenPlacer(detokenizer, request.prompt)
        self._held: list[Segment] = []  # the special tokens at the end of the text, with which a stop text may start

    def add(self, piece: Piece) -> str:
        """Return the text for the choice's next piece."""
        text = (piece.text or "") if self._options.skip_special_tokens else self._with_special_tokens(piece)
        if piece.generation and self._options.include_stop_str_in_output:
            text += self._stop(piece.generation)
        return text

    def _with_special_tokens(self, piece: Piece) -> str:
        """Return a piece's text with its special tokens, except those that are the stop or a part of it."""
        tokens = [token for token in piece.token_ids if not self._request.stops_at(token)]
        segments = self._held + self._placer.add(tokens, piece.text or "")
        end = len(segments)
        while self._request.stop_texts and end and segments[end - 1].is_special:
            end -= 1
        if piece.generation:
            stop = piece.generation.stop_reason
            while end < len(segments) and not (isinstance(stop, str) and stop.startswith(_joined(segments[end:]))):
                end += 1
        self._held = segments[end:]
        return _joined(segments[:end])

    def _stop(self, generation: Generation) -> str:
        """Return the stop text that ended a generation, or the text of the token that did."""
        if isinstance(generation.stop_reason, str):
            return generation.stop_reason
        if generation.finish_reason != "stop" or not self._request.stops_at(generation.token_ids[-1]):
            return ""
        *earlier, last = generation.token_ids
        if special_text := self._detokenizer.special_tokens.get(last):
            return "" if self._options.skip_special_tokens else special_text
        return text_after([*self._request.prompt, *earlier], [last], self._detokenizer)


def _joined(segments: Sequence[Segment]) -> str:
    return "".join(segment.text for segment in segments)
