"""How far one model's results part between two cards, by the reference's arithmetics. It needs no GPU."""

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

CARDS = {"A100": "ampere", "CPU": "exact"}  # each against an H100


@cache
def _results(context: Context, arithmetic: str) -> tuple[list[Result], list[Result]]:
    """The scores of the prompts, and their greedy continuations."""
    from samesum.jax_reference import Transformer
    from samesum.jax_reference.model.runner import ReferenceRunner

    checkpoint, (count, length, new) = real_model(context), (2, 4, 2) if context.quick else (16, 16, 32)
    prompts = paragraphs(checkpoint, "evaluation", count, length)
    settings = Settings(predicted=arithmetic, max_num_batched_tokens=16)  # one shape, which is compiled once
    runner = ReferenceRunner(Transformer(checkpoint, dtype=settings.dtype), settings)
    return serve(runner, list(map(Request, prompts)), settings), serve(
        runner, [Request(x, new) for x in prompts], settings
    )


def row(context: Context, case: Case) -> dict[str, Any]:
    (scores, texts), (other_scores, other_texts) = (_results(context, x) for x in ("hopper", CARDS[case["against"]]))
    ours, theirs = (np.array([x for result in run for x in result.logprobs], "f") for run in (scores, other_scores))
    shared = [
        sum(takewhile(bool, (a == b for a, b in zip(first.tokens, second.tokens, strict=True))))
        for first, second in zip(texts, other_texts, strict=True)
    ]
    parted = [count for count in shared if count < len(texts[0].tokens)]
    return {
        "kind": "modelled",
        "logprobs": len(ours),
        "percent_changed": 100 * differing_bits(ours, theirs).mean(),
        "rms_gap": np.sqrt(np.mean(np.square(ours - theirs))),
        "largest_gap": np.abs(ours - theirs).max(),
        "texts": len(texts),
        "new_tokens": len(texts[0].tokens),
        "texts_that_part": len(parted),
        "median_tokens_before": float(np.median(parted)) if parted else None,
    }


EXPERIMENT = Experiment(
    name="cards",
    question="How far do one model's logprobs and greedy tokens part between an A100 and an H100?",
    cases=lambda context: [
        {"model": model_name(context), "against": card} for card in list(CARDS)[: 1 if context.quick else None]
    ],
    row=row,
    takes_model=True,
)

if __name__ == "__main__":
    main(EXPERIMENT)
