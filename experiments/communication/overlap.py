"""Times a step with and without dual-batch overlap, under TP and under expert parallelism."""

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

RANKS = 4
TOKENS = {"decode": (8, 32, 128, 256), "prefill": (512, 1024, 2048)}
SMALL = (2, {"decode": (4,), "prefill": (9,)})
STEPS = {"decode": decode_step, "prefill": prefill_step}


def _grid(context: Context) -> tuple[int, dict[str, Any]]:
    """Return the number of ranks, and the token counts of each phase."""
    return SMALL if is_small(context) else (RANKS, TOKENS)


def cases(context: Context) -> list[Case]:
    """List each phase and size under TP and under DP. `tokens` are those of each replica."""
    ranks, tokens = _grid(context)
    return [
        {"model": timed_model(context, experts=dp > 1).name, "tp": ranks // dp, "dp": dp, "phase": phase, "tokens": n}
        for dp in (1, ranks)
        for phase, counts in tokens.items()
        for n in counts
    ]


def row(context: Context, case: Case) -> dict[str, Any]:
    experts = case["dp"] > 1
    checkpoint = timed_model(context, experts=experts)
    _, token_counts = _grid(context)
    cache_size = cache_for(max(token_counts["decode"]))
    settings = Settings(device=context.device, tp=case["tp"], dp=case["dp"], enable_expert_parallel=experts)
    dbo_settings = replace(settings, enable_dbo=True, dbo_decode_token_threshold=2, dbo_prefill_token_threshold=2)

    def on_rank(group: Group) -> dict[str, Any]:
        plain_runner = load(group, checkpoint, settings, cache_size)
        dbo_runner = plain_runner.under(dbo_settings)
        chunks = STEPS[case["phase"]](checkpoint, case["tokens"])
        times = time_step(group, {"dbo_off": plain_runner, "dbo_on": dbo_runner}, chunks)
        dbo_runner.require(used=["overlap", "dispatch"] if experts else ["overlap"])
        plain_runner.require(unused=["overlap"])
        return times | {"ran": dbo_runner.ran()}

    return context.on_ranks(on_rank, settings.ranks, replicas=settings.dp)[0]


EXPERIMENT = Experiment(
    name="overlap",
    question="At which batch sizes does dual-batch overlap shorten a step?",
    cases=cases,
    row=row,
    plot=Plot(x="tokens", y=["dbo_off_ms", "dbo_on_ms"], y_label="ms a step", panels=["model", "tp", "dp", "phase"]),
)

if __name__ == "__main__":
    main(EXPERIMENT)
