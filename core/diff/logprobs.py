"""Compares two files of logprobs, as `score` and `generate` write them."""

import json
import math
from dataclasses import dataclass
from itertools import takewhile
from pathlib import Path
from typing import NamedTuple

import numpy as np

from samesum.core.errors import InputError
from samesum.core.files import numbered_lines


class Line(NamedTuple):
    context: list[int]  # the tokens that have no logprob
    tokens: list[int]
    logprobs: list[float]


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


def _read_line(where: str, text: str) -> Line:
    try:
        fields = json.loads(text)
        tokens, logprobs, context = (
            list(fields["token_ids"]),
            list(fields["logprobs"]),
            fields.get("prompt_token_ids", []),
        )
        logprobs = logprobs[1:] if logprobs[:1] == [None] else logprobs  # other engines give the first token a null
        line = Line([*context, *tokens[: len(tokens) - len(logprobs)]], tokens[len(tokens) - len(logprobs) :], logprobs)
        valid = all(type(token) is int for token in tokens) and all(math.isfinite(x) for x in logprobs)
    except (ValueError, KeyError, TypeError, RecursionError, OverflowError):
        valid = False
    if not valid or len(tokens) - len(logprobs) not in (0, 1):
        raise InputError(f"{where}: expected token_ids, and finite logprobs for all of them or all but the first")
    return line


def diff_logprobs(left: Path, right: Path) -> LogprobGap:
    numbered = [numbered_lines(path) for path in (left, right)]
    if len(numbered[0]) != len(numbered[1]) or not numbered[0]:
        raise InputError(
            f"the runs cannot be compared: {left} has {len(numbered[0])} prompts and {right} has {len(numbered[1])}"
        )
    gaps, places, parted, tokens, equal_prompts = [], [], [], 0, 0
    for prompt, pair in enumerate(zip(*numbered, strict=True)):
        a, b = (_read_line(*line) for line in pair)
        generated = "prompt_token_ids" in pair[0][1]
        if a.context != b.context or (a.tokens != b.tokens and a.context and not generated):
            raise InputError(f"the runs cannot be compared: {pair[0][0]} and {pair[1][0]} have different prompts")
        shared, skipped = (
            len(list(takewhile(lambda both: both[0] == both[1], zip(a.tokens, b.tokens, strict=False)))),
            len(a.context) * (not generated),
        )
        gaps += [y - x for x, y in zip(a.logprobs[:shared], b.logprobs, strict=False)]
        places += [(prompt, skipped + index) for index in range(shared)]
        parted += [(prompt, skipped + shared)] * (a.tokens != b.tokens)
        tokens, equal_prompts = tokens + max(len(a.tokens), len(b.tokens)), equal_prompts + (a == b)
    ratios, count = np.array(gaps, np.float64), max(len(gaps), 1)
    differing = [place for place, gap in zip(places, gaps, strict=True) if gap]
    return LogprobGap(
        prompts=len(numbered[0]),
        equal_prompts=equal_prompts,
        compared=len(gaps),
        equal_token_share=len(gaps) / tokens if tokens else 1.0,
        equal_logprob_share=1 - len(differing) / count,
        first_difference=min(differing + parted, default=None),
        largest_gap=float(np.abs(ratios).max(initial=0)),
        largest_gap_at=places[np.abs(ratios).argmax()] if differing else None,
        kl_estimate=float((np.expm1(ratios.clip(max=700)) - ratios).sum() / count),
    )
