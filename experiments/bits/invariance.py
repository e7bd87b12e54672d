"""Counts the prompts whose logprobs change with the batch size and with the TP size, by mode and order."""

from functools import cache
from typing import Any

import numpy as np

from samesum.core.numerics.compare import differing_bits
from samesum.core.numerics.formats import DTYPES
from samesum.core.numerics.orders import Order
from samesum.core.settings.settings import INVARIANCES, Settings
from samesum.experiments import Context, Experiment, Plot, main
from samesum.experiments.harness.runner import Case
from samesum.experiments.harness.scoring import Scores, model_name, paragraphs, real_model, score

PROMPTS = 24
TOKENS = 32
RANKS = (4, 2, 1)
QUICK = (3, 5, (4, 1))
CROSSED = "by-size, limit crossed"  # the batch is at its size limit, and one prompt is below
ORDERS = ("by-size", CROSSED, "nccl-ring")
# How many of 24 prompts changed on Qwen2.5-1.5B at TP 4, before and after vLLM kept large messages on its own kernel.
VLLM_REPORTS = {(4, CROSSED): 24, (4, "batch"): 0}


def _grid(context: Context) -> tuple[int, int, tuple[int, ...]]:
    """Return the number of prompts, the tokens in each, and the TP sizes."""
    return QUICK if context.quick else (PROMPTS, TOKENS, RANKS)


@cache
def _scores(context: Context, tp: int, sums: str) -> list[Scores]:
    """Score the prompts twice: all in one step, and one in each step. `sums` names a mode or an order."""
    checkpoint = real_model(context)
    count, tokens, _ = _grid(context)
    if sums in INVARIANCES:
        settings = Settings(tp=tp, invariance=sums)
    elif sums == CROSSED:
        batch_bytes = count * tokens * checkpoint.spec.width * DTYPES[Settings.dtype].itemsize
        settings = Settings(tp=tp, order=Order("by-size", batch_bytes))
    else:
        settings = Settings(tp=tp, order=Order(sums))
    prompts = paragraphs(checkpoint, "evaluation", count, tokens + 1)
    return score(context, checkpoint, settings, prompts, (count, 1))


def cases(context: Context) -> list[Case]:
    """List each mode at each TP size, and each order on more than two ranks: two ranks have only one order."""
    _scores.cache_clear()
    count, tokens, ranks = _grid(context)
    return [
        {"model": model_name(context), "tp": tp, "sums": sums, "prompts": count, "tokens": count * tokens}
        for tp in ranks
        for sums in (*INVARIANCES[::-1], *(ORDERS if tp > 2 else ()))
    ]


def row(context: Context, case: Case) -> dict[str, Any]:
    """Compare the whole batch with each prompt alone, and with the same batch on one rank."""
    together, alone = _scores(context, case["tp"], case["sums"])
    on_one_rank, _ = _scores(context, 1, "batch" if case["sums"] in ORDERS else case["sums"])
    figures: dict[str, Any] = {"layers": real_model(context).spec.layers}
    for cause, other in (("batch", alone), ("tp", on_one_rank)):
        differing = differing_bits(together.logprobs, other.logprobs).reshape(case["prompts"], -1)
        figures |= {
            f"changed_by_{cause}": differing.any(axis=1).sum(),
            f"largest_change_by_{cause}": float(np.abs(together.logprobs - other.logprobs).max()),
            f"best_tokens_changed_by_{cause}": (together.best != other.best).sum(),
        }
    return figures | {"perplexity": together.perplexity, "vllm_reports": VLLM_REPORTS.get((case["tp"], case["sums"]))}


EXPERIMENT = Experiment(
    name="invariance",
    question="How many prompts change their logprobs between batch 1 and one batch of all, and against TP 1?",
    cases=cases,
    row=row,
    plot=Plot(x="sums", y=["changed_by_batch", "changed_by_tp"], y_label="prompts", panels=["tp"], bars=True),
    takes_model=True,
)

if __name__ == "__main__":
    main(EXPERIMENT)
