"""Scores text with a real checkpoint, on an experiment's ranks.

A language model wrote the texts in `texts/` for this project.
"""

import math
import statistics
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any, NamedTuple
from unittest import SkipTest

import numpy as np

from samesum.core.errors import InputError
from samesum.core.model.checkpoint import Checkpoint, open_checkpoint
from samesum.core.numerics.fp8 import TENSOR
from samesum.core.scheduling.demand import cache_size
from samesum.core.scheduling.requests import Request, Result
from samesum.core.scheduling.scheduler import serve
from samesum.core.settings.settings import Settings
from samesum.core.text.prompt_files import read_prompts
from samesum.core.text.prompts import tokens_of
from samesum.core.text.tokenizer import Tokenizer
from samesum.experiments.harness.runner import Context

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
TEXTS = Path(__file__).with_name("texts")

Prompts = Sequence[tuple[int, ...]]


class Scores(NamedTuple):
    """The logprob of each token after a prompt's first, and the model's best token in its place.

    Both arrays are flat, with one prompt after another.
    """

    logprobs: np.ndarray
    best: np.ndarray

    @property
    def perplexity(self) -> float:
        return math.exp(-statistics.fmean(self.logprobs.tolist()))


def model_name(context: Context) -> str:
    """Return the model of `--model`, or by default SmolLM2, or the preset `tiny` in a quick run."""
    return context.model or ("tiny" if context.quick else MODEL)


def real_model(context: Context, quantization: str | None = None) -> Checkpoint:
    """Open the checkpoint that `model_name` names, with one layer in a quick run.

    Raises `unittest.SkipTest` if the default model cannot be downloaded.
    """
    layers = 1 if context.quick else None
    try:
        return open_checkpoint(model_name(context), layers=layers, seed=context.seed, quantization=quantization)
    except InputError as error:
        if context.model:
            raise
        raise SkipTest(str(error)) from None


def paragraphs(checkpoint: Checkpoint, text: str, count: int | None = None, tokens: int | None = None) -> Prompts:
    """Tokenize the first `count` paragraphs of a text, and cut each to `tokens` tokens.

    `text` is "evaluation" or "calibration". None means no limit.
    """
    tokenizer = Tokenizer(checkpoint)
    prompts = read_prompts(TEXTS / f"{text}.txt")[:count]
    return [tokens_of(prompt, tokenizer, checkpoint.spec)[:tokens] for prompt in prompts]


def _calibrated(group: Any, checkpoint: Checkpoint, settings: Settings, prompts: Prompts) -> Checkpoint:
    """Run the prompts on one rank, and return the checkpoint with FP8 input scales for what its layers saw."""
    from samesum.experiments.harness.model_steps import load

    requests = [Request(prompt, max_tokens=1) for prompt in prompts]
    # The model keeps its hooks, so it gets a name under which no other case finds it.
    watched = replace(checkpoint.unquantized(), name="watched")
    runner = load(group, watched, settings, cache_size(requests, settings))
    largest_inputs = runner.watch_inputs()
    serve(runner, requests, settings)
    return checkpoint.calibrated(largest_inputs)


def _scores_of(results: Sequence[Result]) -> Scores:
    logprobs = np.concatenate([result.logprobs for result in results], dtype=np.float32)
    best = np.concatenate([result.best for result in results])
    return Scores(logprobs, best)


def score(
    context: Context, checkpoint: Checkpoint, settings: Settings, prompts: Prompts, batches: Sequence[int]
) -> list[Scores]:
    """Score the prompts in eager steps, once for each batch size in `batches`.

    A checkpoint in `fp8-tensor` that has no input scales is calibrated first.
    """
    requests = [Request(prompt) for prompt in prompts]
    settings = replace(settings, device=context.device, enforce_eager=True)
    if checkpoint.spec.quantization == TENSOR and not checkpoint.input_scales:
        text = paragraphs(checkpoint, "calibration", 1 if context.quick else None)
        [checkpoint] = context.on_ranks(lambda group: _calibrated(group, checkpoint, replace(settings, tp=1), text), 1)

    def on_rank(group: Any) -> list[Scores]:
        from samesum.experiments.harness.model_steps import load  # It loads torch, which only a rank needs.

        runner = load(group, checkpoint, settings, cache_size(requests, settings))
        with runner.warming():
            runs = [serve(runner, requests, replace(settings, max_num_seqs=size)) for size in batches]
        return [_scores_of(results) for results in runs]

    by_batch = context.on_ranks(on_rank, settings.tp)[0]
    assert all(np.isfinite(scores.logprobs).all() for scores in by_batch), "the logprobs are not finite"
    return by_batch
