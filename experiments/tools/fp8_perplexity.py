"""Runs the part of `fp8` that needs no GPU: a checkpoint's perplexity, and its logprobs' error, under each scheme.

python -m samesum.experiments.fp8_perplexity HuggingFaceTB/SmolLM2-135M-Instruct papers/results/fp8_perplexity.json
"""

from functools import cache
from pathlib import Path
from typing import Any

import numpy as np
import typer

from samesum.core.numerics.fp8 import SCHEMES
from samesum.core.settings.settings import Settings
from samesum.experiments import Context, Experiment
from samesum.experiments.harness.command import run_script
from samesum.experiments.harness.runner import Case
from samesum.experiments.harness.scoring import Scores, model_name, paragraphs, real_model, score

PLAIN = "bfloat16"
CPU_STEP = 256  # small steps stay in the CPU's cache


@cache
def _scores(context: Context, weights: str) -> Scores:
    """Score the evaluation text with the weights in bf16 or in an FP8 scheme."""
    checkpoint = real_model(context, None if weights == PLAIN else weights)
    count, tokens = (2, 33) if context.quick else (None, None)
    prompts = paragraphs(checkpoint, "evaluation", count, tokens)
    settings = Settings(max_num_batched_tokens=CPU_STEP) if context.device == "cpu" else Settings()
    return score(context, checkpoint, settings, prompts, [len(prompts)])[0]


def cases(context: Context) -> list[Case]:
    _scores.cache_clear()
    return [{"weights": weights, "model": model_name(context)} for weights in (PLAIN, *SCHEMES)]


def row(context: Context, case: Case) -> dict[str, Any]:
    plain = _scores(context, PLAIN)
    scores = _scores(context, case["weights"])
    return {
        "layers": real_model(context).spec.layers,
        "tokens": len(scores.logprobs),
        "perplexity": scores.perplexity,
        "over_bfloat16": scores.perplexity / plain.perplexity,
        "rms_logprob_error": np.sqrt(np.square(scores.logprobs - plain.logprobs, dtype=np.float64).mean()),
        "percent_best_tokens_changed": 100 * (scores.best != plain.best).mean(),
    }


EXPERIMENT = Experiment(
    name="fp8_perplexity", question="What does each FP8 scheme do to a checkpoint's perplexity?", cases=cases, row=row
)


def main(model: str, out: Path) -> None:
    run_script(EXPERIMENT, out, Context(model=model))


if __name__ == "__main__":
    typer.run(main)
