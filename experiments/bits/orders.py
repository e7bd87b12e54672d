"""Measures how much the order of an all-reduce changes its result, and its error."""

from functools import lru_cache
from itertools import pairwise, product
from typing import Any

import numpy as np

from samesum import ORDER_NAMES, jax_reference
from samesum.core.model.shards import cut_points
from samesum.core.numerics.compare import differing_bits
from samesum.core.numerics.constants import MLP_UNIT
from samesum.core.numerics.formats import DTYPES
from samesum.core.text.prompts import as_prompts
from samesum.experiments import Context, Experiment, Plot, main
from samesum.experiments.harness.runner import Case
from samesum.experiments.harness.scoring import paragraphs, real_model
from samesum.loaded import LoadedModel
from samesum.options import Options
from samesum.testing.probes import gaussian
from samesum.work import work_to_score

LAYER = 5
GAUSSIAN_ELEMENTS = 1 << 16
VLLM_REPORTS = {("bfloat16", 4, "nccl-ring"): "33% unlike rank", ("float32", 4, "two-stage"): "20 to 30% by size"}


@lru_cache(maxsize=1)
def _down_projection() -> tuple[np.ndarray, np.ndarray]:
    """Return the input of one of SmolLM2's down projections on one paragraph, and its weight."""
    checkpoint = real_model(Context())
    model = LoadedModel(Options(model=checkpoint.name, backend="jax", device="cpu", layers=LAYER + 1))
    prompts = as_prompts(paragraphs(checkpoint, "evaluation", 1))
    activations = model.record(work_to_score(model, prompts).requests).activations
    [hidden] = (
        activation.values for activation in activations if (activation.layer, activation.op) == (LAYER, "swiglu")
    )
    weight = checkpoint.read(f"model.layers.{LAYER}.mlp.down_proj.weight", "float32")
    return hidden.astype(np.float64), weight.astype(np.float64)


@lru_cache(maxsize=1)
def _terms(data: str, ranks: int, dtype: str, seed: int) -> np.ndarray:
    """Return the terms [ranks, elements] to sum: Gaussian ones, or the ranks' partials of the down projection."""
    if data == "Gaussian":
        return gaussian((ranks, GAUSSIAN_ELEMENTS), dtype, seed)
    x, weight = _down_projection()
    borders = cut_points(x.shape[1], MLP_UNIT, ranks)
    partials = [x[:, start:stop] @ weight[:, start:stop].T for start, stop in pairwise(borders)]
    return np.reshape(partials, (ranks, -1)).astype(np.float32).astype(dtype)


def relative_rms_error(actual: np.ndarray, true: np.ndarray) -> float:
    """Return the RMS of the error over the RMS of the true values.

    It avoids `np.linalg.norm`, whose order of summation follows the thread count.
    """
    return np.sqrt(np.square(actual.astype(np.float64) - true).sum() / np.square(true).sum())


def cases(context: Context) -> list[Case]:
    """List every order but `by-size`, which only picks among the others."""
    grid = (["Gaussian"], ["bfloat16"], [4]) if context.quick else (["Gaussian", "SmolLM2"], list(DTYPES), [2, 4, 8])
    orders = [name for name in ORDER_NAMES if name != "by-size"]
    return [dict(zip(("data", "dtype", "ranks", "order"), case, strict=True)) for case in product(*grid, orders)]


def row(context: Context, case: Case) -> dict[str, Any]:
    """Compare one order's sum with rank order, with the same order on half of the message, and with float64."""
    terms = _terms(case["data"], case["ranks"], case["dtype"], context.seed)
    half = terms.shape[1] // 2
    true = terms.astype(np.float64).sum(axis=0)
    total = np.asarray(jax_reference.all_reduce(terms, order=case["order"]))
    in_rank_order = np.asarray(jax_reference.all_reduce(terms, order="rank"))
    shorter = np.asarray(jax_reference.all_reduce(terms[:, :half], order=case["order"]))
    return {
        "percent_unlike_rank": 100 * differing_bits(total, in_rank_order).mean(),
        "percent_changed_by_size": 100 * differing_bits(total[:half], shorter).mean(),
        "relative_rms_error": relative_rms_error(total, true),
        "vllm_reports": VLLM_REPORTS.get((case["dtype"], case["ranks"], case["order"])),
    }


EXPERIMENT = Experiment(
    name="orders",
    question="What share of elements does an all-reduce's order change, and how far is it from the float64 sum?",
    cases=cases,
    row=row,
    plot=Plot(x="ranks", y="percent_unlike_rank", lines=["order"], panels=["data", "dtype"]),
)

if __name__ == "__main__":
    main(EXPERIMENT)
