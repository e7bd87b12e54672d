"""A real checkpoint's logprobs on standing ranks. A language model wrote the texts for this project."""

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
from samesum.core.scheduling.requests import Request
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
    """For each token after a prompt's first, prompt after prompt."""

    logprobs: np.ndarray
    best: np.ndarray

    @property
    def perplexity(self) -> float:
        return math.exp(-statistics.fmean(self.logprobs.tolist()))


def model_name(context: Context) -> str:
    return context.model or ("tiny" if context.quick else MODEL)


def real_model(context: Context, quantization: str | None = None) -> Checkpoint:
    """If the default cannot be downloaded, the case is skipped."""
    layers = 1 if context.quick else None
    try:
        return open_checkpoint(model_name(context), layers=layers, seed=context.seed, quantization=quantization)
    except InputError as error:
        if context.model:
            raise
        raise SkipTest(str(error)) from None


def paragraphs(checkpoint: Checkpoint, text: str, count: int | None = None, tokens: int | None = None) -> Prompts:
    """The first `tokens` of the first `count`, from the text for `evaluation` or for `calibration`."""
    tokenizer, prompts = Tokenizer(checkpoint), read_prompts(TEXTS / f"{text}.txt")[:count]
    return [tokens_of(prompt, tokenizer, checkpoint.spec)[:tokens] for prompt in prompts]


def _calibrated(group: Any, checkpoint: Checkpoint, settings: Settings, prompts: Prompts) -> Checkpoint:
    """On one rank. The model keeps its hooks, so it gets a name under which no other case finds it."""
    from samesum.experiments.harness.model_steps import load

    requests = [Request(prompt, max_tokens=1) for prompt in prompts]
    runner = load(group, replace(checkpoint.unquantized(), name="watched"), settings, cache_size(requests, settings))
    largest = runner.watch_inputs()
    serve(runner, requests, settings)
    return checkpoint.calibrated(largest)


def score(
    context: Context, checkpoint: Checkpoint, settings: Settings, prompts: Prompts, batches: Sequence[int]
) -> list[Scores]:
    """For each batch size, in eager steps. `fp8-tensor` is calibrated first."""
    requests, settings = list(map(Request, prompts)), replace(settings, device=context.device, enforce_eager=True)
    if checkpoint.spec.quantization == TENSOR and not checkpoint.input_scales:
        text = paragraphs(checkpoint, "calibration", 1 if context.quick else None)
        [checkpoint] = context.on_ranks(lambda group: _calibrated(group, checkpoint, replace(settings, tp=1), text), 1)

    def on_rank(group: Any) -> list[Scores]:
        from samesum.experiments.harness.model_steps import load  # only a rank needs it, and it loads torch

        runner = load(group, checkpoint, settings, cache_size(requests, settings))
        with runner.warming():
            runs = [serve(runner, requests, replace(settings, max_num_seqs=size)) for size in batches]
        return [
            Scores(np.concatenate([x.logprobs for x in run], dtype=np.float32), np.concatenate([x.best for x in run]))
            for run in runs
        ]

    by_batch = context.on_ranks(on_rank, settings.tp)[0]
    assert all(np.isfinite(scores.logprobs).all() for scores in by_batch), "the logprobs are not finite"
    return by_batch
