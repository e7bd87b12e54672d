"""Reads what a request's texts keep, and finds the place of each token in a completion's text."""

from collections.abc import Sequence

from samesum.choice_texts import PLAIN_TEXT, TextOptions
from samesum.core.text.decoding import TextStream
from samesum.server.protocol.fields import Fields
from samesum.server.protocol.served import ServedModel


def read_text_options(served: ServedModel, fields: Fields) -> TextOptions:
    """Read the fields of `TextOptions`. They have no effect on a model with no tokenizer, whose texts are empty."""
    options = TextOptions(*(fields.take(name, bool, default=value) for name, value in PLAIN_TEXT._asdict().items()))
    return options if served.model.tokenizer.exists else PLAIN_TEXT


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
