"""Compares two runs' logprobs."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from itertools import starmap, takewhile

import numpy as np

from samesum.core.diff.logprob_files import ENDING, Sequence, Token
from samesum.core.errors import InputError, warn

Spelling = Callable[[int], str | None]  # a token's text, if it is known


@dataclass(frozen=True)
class LogprobGap:
    """Logprobs are compared as far as both runs have the same tokens. Places count from 0, in a line's `token_ids`."""

    prompts: int
    equal_prompts: int
    compared: int
    equal_token_share: float  # of the longer run's tokens
    equal_logprob_share: float
    first_difference: tuple[int, int] | None
    largest_gap: float
    largest_gap_at: tuple[int, int] | None
    kl_estimate: float  # of KL(left, right) a token, if the left run sampled the tokens: the mean of r - 1 - log r
    first_differing_field: tuple[int, str] | None  # a prompt with equal tokens, and a field of it, such as its text

    @property
    def runs_differ(self) -> bool:
        return bool(self.first_difference or self.first_differing_field)

    @property
    def suggests_other_weights(self) -> bool:
        """Whether nearly all logprobs differ, and by far more than any rounding."""
        return self.equal_logprob_share < 0.05 and self.kl_estimate > 0.05


def _may_be_same(a: Token, b: Token, spelling: Spelling) -> bool:
    """Servers spell a part of a character, and a word's leading space, in ways of their own."""
    if type(a) is type(b):
        return a == b
    texts = [spelling(x) if isinstance(x, int) else x for x in (a, b)]
    if any(not text or text.startswith(("bytes:", "<0x")) for text in texts):
        return True
    left, right = (str(text).strip() for text in texts)
    if "\ufffd" not in left + right:
        return left == right
    return not (left.isascii() or right.isascii()) or left.replace("\ufffd", "") == right.replace("\ufffd", "")


def _after_prompt_of(other: Sequence, own: Sequence) -> Sequence:
    """Gives the other's prompt to a sequence that has none. A score has the new tokens at its end."""
    if own.prompt_length != 0 or other.prompt_length == 0:
        return own
    if (length := other.prompt_length) is None or other.is_score:
        length = max(len(other.tokens) - len(own.tokens), 0)
    tokens = other.tokens[:length] + own.tokens
    return replace(own, tokens=tokens, logprobs=[None] * length + own.logprobs, prompt_length=length)


def _as_far_as(score: Sequence, own: Sequence) -> Sequence:
    """A server that scores a prompt also continues it, by one token at least."""
    length = len(score.tokens)
    same_prompt = own.prompt_length == length or (own.prompt_length is None and len(own.tokens) == length + 1)
    if not (score.is_score and same_prompt):
        return own
    return replace(own, tokens=own.tokens[:length], logprobs=own.logprobs[:length], prompt_length=length)


def _aligned(a: Sequence, b: Sequence) -> tuple[Sequence, Sequence]:
    a, b = _after_prompt_of(b, a), _after_prompt_of(a, b)
    return _as_far_as(b, a), _as_far_as(a, b)


def _first_logprob(sequence: Sequence) -> int:
    return next((place for place, x in enumerate(sequence.logprobs) if x is not None), len(sequence.logprobs))


def _require_same_prompt(a: Sequence, b: Sequence, shared: int) -> None:
    """A score may hold a generation's prompt with its new tokens."""
    deciding = (a, b) if a.is_score == b.is_score else [x for x in (a, b) if not x.is_score]
    lengths = {x.prompt_length for x in deciding if x.prompt_length is not None}
    if len(lengths) > 1 or shared < max(lengths, default=1):
        raise InputError(f"the runs cannot be compared: {a.where} and {b.where} have different prompts")


def _differing_field(a: Sequence, b: Sequence) -> str | None:
    """Name the first field that both generations state, and that differs."""
    if a.is_score or b.is_score:
        return None
    for name in ENDING:
        if name in a.ending and name in b.ending and a.ending[name] != b.ending[name]:
            return name
    for pair in zip(a.top_logprobs, b.top_logprobs, strict=False):
        fewer, more = sorted(pair, key=len)  # the runs may have asked for different numbers of them
        if not fewer.items() <= more.items():
            return "top_logprobs"
    return None


def diff_logprobs(left: list[Sequence], right: list[Sequence], spelling: Spelling = lambda _: None) -> LogprobGap:
    aligned = list(starmap(_aligned, zip(left, right, strict=True)))
    mixed = any(type(x) is not type(y) for a, b in aligned for x, y in zip(a.tokens, b.tokens, strict=False) if x and y)
    if mixed and spelling(0) is None:
        warn("one run has token ids and the other texts, so tokens are taken to be equal; give --model to compare")
    gaps, places, parted, tokens, equal_prompts = list[float](), [], [], 0, 0
    differing_fields: list[tuple[int, str]] = []
    for prompt, (a, b) in enumerate(aligned):
        pairs = zip(a.tokens, b.tokens, strict=False)
        shared = sum(1 for _ in takewhile(lambda pair: _may_be_same(*pair, spelling), pairs))
        _require_same_prompt(a, b, shared)
        first, longer = max(map(_first_logprob, (a, b))), max(len(a.tokens), len(b.tokens))
        if first >= min(len(a.tokens), len(b.tokens)) and min(map(_first_logprob, (a, b))) < longer:
            raise InputError(f"the runs cannot be compared: {a.where} and {b.where} have logprobs for other tokens")
        origin = max((x.prompt_length or 0 for x in (a, b) if _first_logprob(x) >= (x.prompt_length or 0)), default=0)
        both = zip(a.logprobs[first:shared], b.logprobs[first:], strict=False)
        own = {first + i - origin: y - x for i, (x, y) in enumerate(both) if x is not None and y is not None}
        gaps += own.values()
        places += [(prompt, place) for place in own]
        if shared < longer:
            parted.append((prompt, shared - origin))
        differing_field = _differing_field(a, b) if shared == longer else None
        if differing_field:
            differing_fields.append((prompt, differing_field))
        tokens += longer - first
        equal_prompts += shared == longer and not any(own.values()) and not differing_field
    ratios, count = np.array(gaps, np.float64), max(len(gaps), 1)
    differing = [place for place, gap in zip(places, gaps, strict=True) if gap]
    return LogprobGap(
        prompts=len(left),
        equal_prompts=equal_prompts,
        compared=len(gaps),
        equal_token_share=len(gaps) / tokens if tokens else 1.0,
        equal_logprob_share=1 - len(differing) / count,
        first_difference=min(differing + parted, default=None),
        largest_gap=float(np.abs(ratios).max(initial=0)),
        largest_gap_at=places[np.abs(ratios).argmax()] if differing else None,
        kl_estimate=float((np.expm1(ratios.clip(max=700)) - ratios).sum() / count),
        first_differing_field=min(differing_fields, default=None),
    )
