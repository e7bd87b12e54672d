"""Compares two runs' logprobs."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from itertools import starmap, takewhile
from typing import NamedTuple

import numpy as np

from samesum.core.diff.logprob_files import ENDING, Sequence, Token
from samesum.core.errors import InputError, warn
from samesum.core.origins import SettingGap, differing_settings

Spelling = Callable[[int], str | None]  # a token's text, if it is known


@dataclass(frozen=True)
class LogprobGap:
    """How two runs' logprobs differ, as far as both have the same tokens.

    A place is (prompt, position). Positions count from 0, in a line's `token_ids`.
    """

    prompts: int
    equal_prompts: int
    compared: int
    equal_token_share: float  # of the longer run's tokens
    equal_logprob_share: float
    first_difference: tuple[int, int] | None
    largest_gap: float
    largest_gap_at: tuple[int, int] | None
    kl_estimate: float  # KL(left, right) per token, if the left run sampled them: the mean of r - 1 - log r
    first_differing_field: tuple[int, str] | None  # a prompt with equal tokens, and a field of it, such as its text
    differing_settings: tuple[SettingGap, ...] = ()  # of the lines that state their origin in both runs

    @property
    def runs_differ(self) -> bool:
        return bool(self.first_difference or self.first_differing_field)

    @property
    def suggests_other_weights(self) -> bool:
        """Whether nearly all logprobs differ, and by far more than any rounding."""
        return self.equal_logprob_share < 0.05 and self.kl_estimate > 0.05


def _may_be_same(a: Token, b: Token, spelling: Spelling) -> bool:
    """Return whether two tokens, each an id or a text, may be the same.

    Servers spell a part of a character, and a word's leading space, in ways of their own.
    """
    if type(a) is type(b):
        return a == b
    texts = [spelling(x) if isinstance(x, int) else x for x in (a, b)]
    if any(not text or text.startswith(("bytes:", "<0x")) for text in texts):
        return True
    left, right = (str(text).strip() for text in texts)
    if "\ufffd" not in left + right:
        return left == right
    return not (left.isascii() or right.isascii()) or left.replace("\ufffd", "") == right.replace("\ufffd", "")


def _after_prompt_of(other: Sequence, sequence: Sequence) -> Sequence:
    """Prepend the other's prompt to a sequence that has none. A score has the new tokens at its end."""
    if sequence.prompt_length != 0 or other.prompt_length == 0:
        return sequence
    length = other.prompt_length
    if length is None or other.is_score:
        length = max(len(other.tokens) - len(sequence.tokens), 0)
    tokens = other.tokens[:length] + sequence.tokens
    return replace(sequence, tokens=tokens, logprobs=[None] * length + sequence.logprobs, prompt_length=length)


def _as_far_as(score: Sequence, sequence: Sequence) -> Sequence:
    """Cut `sequence` to the prompt that `score` scored. A server that scores also generates one token at least."""
    length = len(score.tokens)
    if sequence.prompt_length is None:
        same_prompt = len(sequence.tokens) == length + 1
    else:
        same_prompt = sequence.prompt_length == length
    if not (score.is_score and same_prompt):
        return sequence
    return replace(sequence, tokens=sequence.tokens[:length], logprobs=sequence.logprobs[:length], prompt_length=length)


def _aligned(a: Sequence, b: Sequence) -> tuple[Sequence, Sequence]:
    """Add or cut tokens so that the same position means the same token in both sequences."""
    a, b = _after_prompt_of(b, a), _after_prompt_of(a, b)
    return _as_far_as(b, a), _as_far_as(a, b)


def _first_logprob(sequence: Sequence) -> int:
    """Return the position of the first token that has a logprob, or the length if none has."""
    return next((place for place, x in enumerate(sequence.logprobs) if x is not None), len(sequence.logprobs))


def _require_same_prompt(a: Sequence, b: Sequence, shared: int) -> None:
    """Raise `InputError` unless the `shared` leading tokens cover one prompt.

    A score may hold a generation's prompt with its new tokens, so between the two the generation's prompt counts.
    """
    deciding = (a, b) if a.is_score == b.is_score else [x for x in (a, b) if not x.is_score]
    lengths = {x.prompt_length for x in deciding if x.prompt_length is not None}
    if len(lengths) > 1 or shared < max(lengths, default=1):
        raise InputError(f"the runs cannot be compared: {a.where} and {b.where} have different prompts")


def _differing_field(a: Sequence, b: Sequence) -> str | None:
    """Name the first field that both generations, or both scores, state, and that differs."""
    if a.is_score != b.is_score:
        return None
    for name in () if a.is_score else ENDING:
        if name in a.ending and name in b.ending and a.ending[name] != b.ending[name]:
            return name
    for pair in zip(a.top_logprobs, b.top_logprobs, strict=False):
        fewer, more = sorted(pair, key=len)  # the runs may have asked for different numbers of them
        if not fewer.items() <= more.items():
            return "top_logprobs"
    if any(left != right for left, right in zip(a.entropies, b.entropies, strict=False)):
        return "entropies"
    return None


class _PromptGap(NamedTuple):
    """How two runs differ on one prompt."""

    log_ratios: dict[int, float]  # by position, the right run's logprob minus the left's
    diverges_at: int | None  # the position of the first token that differs, or that one run lacks
    differing_field: str | None
    tokens: int  # in the longer run, from where both have logprobs


def _compare_prompt(a: Sequence, b: Sequence, spelling: Spelling) -> _PromptGap:
    """Compare two aligned sequences, as far as their tokens are the same."""
    token_pairs = zip(a.tokens, b.tokens, strict=False)
    shared = sum(1 for _ in takewhile(lambda pair: _may_be_same(*pair, spelling), token_pairs))
    _require_same_prompt(a, b, shared)
    shorter, longer = sorted((len(a.tokens), len(b.tokens)))
    first_in_either, first_in_both = sorted((_first_logprob(a), _first_logprob(b)))
    if first_in_both >= shorter and first_in_either < longer:
        raise InputError(f"the runs cannot be compared: {a.where} and {b.where} have logprobs for other tokens")

    # If a run has no logprobs for its prompt, positions count from its first new token.
    origin = max((x.prompt_length or 0 for x in (a, b) if _first_logprob(x) >= (x.prompt_length or 0)), default=0)
    log_ratios = {}
    for position in range(first_in_both, shared):
        left, right = a.logprobs[position], b.logprobs[position]
        if left is not None and right is not None:
            log_ratios[position - origin] = right - left
    tokens = longer - first_in_both
    if shared < longer:
        return _PromptGap(log_ratios, shared - origin, None, tokens)
    return _PromptGap(log_ratios, None, _differing_field(a, b), tokens)


def _mixes_ids_and_texts(a: Sequence, b: Sequence) -> bool:
    return any(type(x) is not type(y) for x, y in zip(a.tokens, b.tokens, strict=False) if x and y)


def diff_logprobs(left: list[Sequence], right: list[Sequence], spelling: Spelling = lambda _: None) -> LogprobGap:
    """Compare two runs of the same prompts, or raise `InputError` if they cannot be compared.

    `spelling` gives a token's text, for when one run has ids and the other texts.
    """
    aligned = list(starmap(_aligned, zip(left, right, strict=True)))
    if any(starmap(_mixes_ids_and_texts, aligned)) and spelling(0) is None:
        warn("one run has token ids and the other texts, so tokens are taken to be equal; give --model to compare")

    log_ratios: list[float] = []
    places: list[tuple[int, int]] = []  # of each log ratio
    diverged: list[tuple[int, int]] = []
    differing_fields: list[tuple[int, str]] = []
    tokens = 0
    equal_prompts = 0
    for prompt, (a, b) in enumerate(aligned):
        gap = _compare_prompt(a, b, spelling)
        log_ratios += gap.log_ratios.values()
        places += [(prompt, position) for position in gap.log_ratios]
        tokens += gap.tokens
        if gap.diverges_at is not None:
            diverged.append((prompt, gap.diverges_at))
        elif gap.differing_field:
            differing_fields.append((prompt, gap.differing_field))
        elif not any(gap.log_ratios.values()):
            equal_prompts += 1

    gaps = np.array(log_ratios, np.float64)
    count = max(len(gaps), 1)
    differing = [place for place, log_ratio in zip(places, log_ratios, strict=True) if log_ratio]
    return LogprobGap(
        prompts=len(left),
        equal_prompts=equal_prompts,
        compared=len(gaps),
        equal_token_share=len(gaps) / tokens if tokens else 1.0,
        equal_logprob_share=1 - len(differing) / count,
        first_difference=min(differing + diverged, default=None),
        largest_gap=float(np.abs(gaps).max(initial=0)),
        largest_gap_at=places[np.abs(gaps).argmax()] if differing else None,
        kl_estimate=float((np.expm1(gaps.clip(max=700)) - gaps).sum() / count),
        first_differing_field=min(differing_fields, default=None),
        differing_settings=tuple(differing_settings((a.origin, b.origin) for a, b in aligned if a.origin and b.origin)),
    )
