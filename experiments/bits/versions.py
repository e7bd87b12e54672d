"""Measures each bits version's error against float64, in attention alone and in a whole model.

It takes the reference's arithmetic for an H100, and needs no GPU.
"""

from functools import cache
from typing import Any

import numpy as np

from samesum.core.numerics.constants import BITS_VERSION, LN_2, score_scale
from samesum.core.scheduling.requests import Request
from samesum.core.scheduling.scheduler import serve
from samesum.core.settings.settings import Settings
from samesum.experiments import Context, Experiment, main
from samesum.experiments.harness.runner import Case
from samesum.experiments.harness.scoring import model_name, paragraphs, real_model

HEADS = 4
HEAD_SIZE = 128
QUERIES = 16


def _attention(context: Context, case: Case) -> dict[str, Any]:
    """Measure the error of the last queries of a Gaussian sequence. `spread` is the deviation of their scores."""
    from samesum.jax_reference import ieee
    from samesum.jax_reference.model.attention import Rules, attention

    random = np.random.default_rng(context.seed)
    keys = case["keys"]
    scale = score_scale(HEAD_SIZE)
    q, k, v = (
        random.normal(0, spread, (rows, HEADS, HEAD_SIZE)).astype(case["dtype"]).astype(np.float64)
        for spread, rows in ((case["spread"], QUERIES), (1, keys), (1, keys))
    )
    with ieee.float64_on_cpu():
        ours = attention(q, k, v, scale, Rules.of(case["dtype"], "hopper", case["version"]))
    weights = np.tril(np.exp(np.einsum("thd,lhd->htl", q, k) * scale * LN_2), keys - QUERIES)
    truth = np.einsum("htl,lhd->thd", weights / weights.sum(axis=2, keepdims=True), v)
    return {"compared": truth.size, "rms_error": np.linalg.norm(ours - truth) / np.linalg.norm(truth)}


@cache
def _model(context: Context) -> tuple[Any, Any, np.ndarray]:
    """Return the reference model, the prompts, and their logprobs in float64."""
    from samesum.jax_reference import Transformer
    from samesum.jax_reference.model.float64 import float64_scores

    checkpoint = real_model(context)
    model = Transformer(checkpoint, dtype="bfloat16")
    prompts = paragraphs(checkpoint, "evaluation", None, 48)
    return model, prompts, float64_scores(model, prompts)[1]


def _logprobs(context: Context, case: Case) -> dict[str, Any]:
    """Measure the RMS error of a model's logprobs, and the standard error of that figure."""
    from samesum.jax_reference.model.runner import ReferenceRunner

    model, prompts, truth = _model(context)
    settings = Settings(predicted="hopper", bits_version=case["version"], max_num_batched_tokens=16)
    results = serve(ReferenceRunner(model, settings), list(map(Request, prompts)), settings)
    squares = np.square(np.concatenate([result.logprobs for result in results]) - truth)
    error = np.sqrt(squares.mean())
    return {"compared": len(truth), "rms_error": error, "standard_error": squares.std() / len(truth) ** 0.5 / error / 2}


def cases(context: Context) -> list[Case]:
    shapes = [(dtype, keys, spread) for dtype in ("bfloat16", "float16") for keys in (64, 4096) for spread in (1, 4)]
    subjects: list[dict[str, Any]] = [
        {"of": "attention", "dtype": dtype, "keys": keys, "spread": spread}
        for dtype, keys, spread in shapes[: 1 if context.quick else None]
    ]
    if not context.quick:
        subjects.append({"of": model_name(context), "dtype": "bfloat16"})
    return [subject | {"version": version} for subject in subjects for version in range(1, BITS_VERSION + 1)]


def row(context: Context, case: Case) -> dict[str, Any]:
    return _attention(context, case) if "keys" in case else _logprobs(context, case)


EXPERIMENT = Experiment(
    name="versions",
    question="Does a newer bits version err more against float64?",
    cases=cases,
    row=row,
    takes_model=True,
)

if __name__ == "__main__":
    main(EXPERIMENT)
