"""Measures how far one model's results diverge between two cards, by the reference alone. It needs no GPU."""

from functools import cache
from itertools import takewhile
from typing import Any

import numpy as np

from samesum.core.numerics.compare import differing_bits
from samesum.core.scheduling.requests import Request, Result
from samesum.core.scheduling.scheduler import serve
from samesum.core.settings.settings import Settings
from samesum.experiments import Context, Experiment, main
from samesum.experiments.harness.runner import Case
from samesum.experiments.harness.scoring import model_name, paragraphs, real_model

CARDS = {"A100": "ampere", "CPU": "exact"}  # Each card, with its arithmetic, is compared with an H100.


@cache
def _results(context: Context, arithmetic: str) -> tuple[list[Result], list[Result]]:
    """Return the scores of the prompts, and their greedy continuations, in one card's arithmetic."""
    from samesum.jax_reference import Transformer
    from samesum.jax_reference.model.runner import ReferenceRunner

    checkpoint = real_model(context)
    count, length, new_tokens = (2, 4, 2) if context.quick else (16, 16, 32)
    prompts = paragraphs(checkpoint, "evaluation", count, length)
    settings = Settings(predicted=arithmetic, max_num_batched_tokens=16)  # one shape, which is compiled once
    runner = ReferenceRunner(Transformer(checkpoint, dtype=settings.dtype), settings)
    scores = serve(runner, [Request(prompt) for prompt in prompts], settings)
    continuations = serve(runner, [Request(prompt, new_tokens) for prompt in prompts], settings)
    return scores, continuations


def _logprobs(results: list[Result]) -> np.ndarray:
    return np.array([logprob for result in results for logprob in result.logprobs], np.float32)


def _common_prefix_length(first: Result, second: Result) -> int:
    matches = (a == b for a, b in zip(first.tokens, second.tokens, strict=True))
    return sum(takewhile(bool, matches))


def row(context: Context, case: Case) -> dict[str, Any]:
    """Compare one card's logprobs and greedy texts with an H100's."""
    scores, texts = _results(context, "hopper")
    other_scores, other_texts = _results(context, CARDS[case["against"]])
    on_h100 = _logprobs(scores)
    on_other = _logprobs(other_scores)
    prefix_lengths = [_common_prefix_length(first, second) for first, second in zip(texts, other_texts, strict=True)]
    diverged_after = [count for count in prefix_lengths if count < len(texts[0].tokens)]
    return {
        "kind": "modelled",
        "logprobs": len(on_h100),
        "percent_changed": 100 * differing_bits(on_h100, on_other).mean(),
        "rms_gap": np.sqrt(np.mean(np.square(on_h100 - on_other))),
        "largest_gap": np.abs(on_h100 - on_other).max(),
        "texts": len(texts),
        "new_tokens": len(texts[0].tokens),
        "texts_that_part": len(diverged_after),
        "median_tokens_before": float(np.median(diverged_after)) if diverged_after else None,
    }


def cases(context: Context) -> list[Case]:
    """Return a case for each card that is compared with the H100."""
    cards = list(CARDS)[:1] if context.quick else list(CARDS)
    return [{"model": model_name(context), "against": card} for card in cards]


EXPERIMENT = Experiment(
    name="cards",
    question="How far do one model's logprobs and greedy tokens part between an A100 and an H100?",
    cases=cases,
    row=row,
    takes_model=True,
)

if __name__ == "__main__":
    main(EXPERIMENT)
