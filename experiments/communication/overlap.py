"""A step with and without dual-batch overlap, under TP and under expert parallelism."""

from dataclasses import replace
from typing import Any

from samesum.core.settings.settings import Settings
from samesum.experiments import Context, Experiment, Plot, main
from samesum.experiments.harness.model_steps import (
    cache_for,
    decode_step,
    is_small,
    load,
    prefill_step,
    time_step,
    timed_model,
)
from samesum.experiments.harness.runner import Case
from samesum.torch_backend import Group

RANKS, TOKENS = 4, {"decode": (8, 32, 128, 256), "prefill": (512, 1024, 2048)}
SMALL = (2, {"decode": (4,), "prefill": (9,)})
STEPS = {"decode": decode_step, "prefill": prefill_step}


def _grid(context: Context) -> tuple[int, dict[str, Any]]:
    return SMALL if is_small(context) else (RANKS, TOKENS)


def cases(context: Context) -> list[Case]:
    """`tokens` are those of each replica."""
    ranks, tokens = _grid(context)
    return [
        {"model": timed_model(context, experts=dp > 1).name, "tp": ranks // dp, "dp": dp, "phase": phase, "tokens": n}
        for dp in (1, ranks)
        for phase, counts in tokens.items()
        for n in counts
    ]


def row(context: Context, case: Case) -> dict[str, Any]:
    experts = case["dp"] > 1
    checkpoint, size = timed_model(context, experts=experts), cache_for(max(_grid(context)[1]["decode"]))
    whole = Settings(device=context.device, tp=case["tp"], dp=case["dp"], enable_expert_parallel=experts)
    split = replace(whole, enable_dbo=True, dbo_decode_token_threshold=2, dbo_prefill_token_threshold=2)

    def on_rank(group: Group) -> dict[str, Any]:
        off = load(group, checkpoint, whole, size)
        on = off.under(split)
        times = time_step(group, {"dbo_off": off, "dbo_on": on}, STEPS[case["phase"]](checkpoint, case["tokens"]))
        on.require(used=["overlap", *["dispatch"] * experts])
        off.require(unused=["overlap"])
        return times | {"ran": on.ran()}

    return context.on_ranks(on_rank, whole.ranks, replicas=whole.dp)[0]


EXPERIMENT = Experiment(
    name="overlap",
    question="At which batch sizes does dual-batch overlap shorten a step?",
    cases=cases,
    row=row,
    plot=Plot(x="tokens", y=["dbo_off_ms", "dbo_on_ms"], y_label="ms a step", panels=["model", "tp", "dp", "phase"]),
)

if __name__ == "__main__":
    main(EXPERIMENT)
