"""What the scheduler is asked, and what it answers."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Protocol

from samesum.core.serving.sampling import Sampling


class Decode(Protocol):
    def __call__(self, tokens: list[int], *, skip_special_tokens: bool) -> str: ...


def text_after(prompt: Sequence[int], tokens: Sequence[int], decode: Decode) -> str:
    """Decoded alone, the tokens would lose their first space under SentencePiece."""
    before, whole = (decode([*prompt[-8:], *own], skip_special_tokens=True) for own in ((), tokens))
    return whole[len(before) :] if whole.startswith(before) else decode(list(tokens), skip_special_tokens=True)


@dataclass(frozen=True)
class Request:
    """Scores the prompt if `max_tokens` is 0, and otherwise continues it: greedily, unless it has `sampling`."""

    prompt: tuple[int, ...]
    max_tokens: int = 0
    end_tokens: tuple[int, ...] = ()  # the model's own
    sampling: Sampling | None = None
    stop_tokens: tuple[int, ...] = ()
    stop_texts: tuple[str, ...] = ()
    stops_as_transformers: bool = False  # in a text that keeps special tokens, and ignores the prompt
    top_logprobs: int | None = None
    context: int = 1  # when scoring: the first tokens, whose logprobs are not wanted

    @property
    def inputs(self) -> int:
        """The most tokens that go through the model. The last token is only ever a target."""
        return len(self.prompt) + self.max_tokens - 1

    @property
    def first_target(self) -> int:
        """The position of the first token whose logprob is wanted. Only rows before its own may come from the cache."""
        return len(self.prompt) if self.max_tokens else self.context

    def stop_reason(self, tokens: Sequence[int], decode: Decode | None) -> int | str | None:
        """The token or the text that ends it after these new tokens, if none did before."""
        if tokens[-1] in self.end_tokens or tokens[-1] in self.stop_tokens:
            return tokens[-1]
        if not self.stop_texts:
            return None
        assert decode

        def text(part: Sequence[int]) -> str:
            if self.stops_as_transformers:
                return decode(list(part), skip_special_tokens=False)
            return text_after(self.prompt if len(part) == len(tokens) else (), part, decode)

        # A text's start may decode differently, by a space or by the bytes of a cut character.
        window = needed = max(map(len, self.stop_texts)) + 4
        while window < len(tokens) and len(text(tokens[-window:-1])) < needed:
            window *= 2
        recent = text(tokens[-window:])
        return next((stop for stop in self.stop_texts if stop in recent and stop in text(tokens)), None)


@dataclass
class Result:
    """The tokens that were scored, or the new ones, with their logprobs."""

    tokens: list[int] = field(default_factory=list)
    logprobs: list[float] = field(default_factory=list)
    top: list[dict[int, float]] = field(default_factory=list)  # the likeliest tokens in each place, if asked for
    best: list[int] = field(default_factory=list, compare=False)  # the most likely token in each place
    seconds: list[float] = field(default_factory=list, compare=False)  # from its arrival to each step that gave tokens
