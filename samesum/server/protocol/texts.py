"""A choice's text with its special tokens or its stop, and the place of each token in a completion's text."""

from collections.abc import Sequence
from typing import NamedTuple

from samesum.core.scheduling.requests import Request
from samesum.core.text.decoding import Detokenizer, TextStream, text_after
from samesum.core.text.special_tokens import Segment, SpecialTokenPlacer
from samesum.outputs import Generation
from samesum.pieces import Piece
from samesum.server.protocol.fields import Fields
from samesum.server.protocol.served import ServedModel


class TextOptions(NamedTuple):
    """What a request's texts leave out. The defaults give the engine's `text`."""

    skip_special_tokens: bool = True
    include_stop_str_in_output: bool = False


PLAIN_TEXT = TextOptions()


def read_text_options(served: ServedModel, fields: Fields) -> TextOptions:
    """Read the fields of `TextOptions`. They have no effect on a model with no tokenizer, whose texts are empty."""
    options = TextOptions(*(fields.take(name, bool, default=value) for name, value in PLAIN_TEXT._asdict().items()))
    return options if served.model.tokenizer.exists else PLAIN_TEXT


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


class TextOffsets:
    """Finds where each token starts in a choice's text. The tokens of one character all get that character's place.

    `prompt` holds the tokens before these, and `start` is where their text begins.
    """

    def __init__(self, served: ServedModel, prompt: Sequence[int] = (), *, start: int = 0) -> None:
        self._served = served
        self._special_tokens = served.model.tokenizer.detokenizer.special_tokens
        self._stream = TextStream(served.model.tokenizer.detokenizer, prompt)
        self._length = start

    def add(self, token: int, *, shows_special_token: bool) -> int:
        """Return the next token's offset. If it is special, the keyword says whether the text has it."""
        offset = self._length
        if token in self._special_tokens:
            self._length += len(self._special_tokens[token]) if shows_special_token else 0
            return offset
        text = self._stream.add(token)
        self._length += len(text)
        token_text = self._served.token_text(token)
        # The stream gives bytes that form no character only with the token after them.
        return self._length - len(token_text) if text.endswith(token_text) else offset

    def in_echo(self, prompt: Sequence[int], text: str) -> list[int]:
        """Return the offsets of a prompt's tokens in its text, which lacks the special ones that a tokenizer adds."""
        return [
            self.add(token, shows_special_token=text.startswith(self._special_tokens.get(token, ""), self._length))
            for token in prompt
        ]
