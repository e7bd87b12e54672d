"""Times a decode step eagerly and as a CUDA graph, and counts the graph's padding under uneven DP loads."""

from dataclasses import replace
from typing import Any

from samesum.core.settings.settings import Settings
from samesum.experiments import Context, Experiment, Plot, main
from samesum.experiments.harness.model_steps import cache_for, decode_step, is_small, load, time_step, timed_model
from samesum.experiments.harness.runner import Case
from samesum.torch_backend import Group

RANKS = 4
BATCHES = (1, 8, 33, 64, 129, 256)  # 33 and 129 lie just above a capture size
LOADS = ((64, 64, 64, 64), (128, 64, 32, 32), (192, 32, 16, 16), (253, 1, 1, 1))  # always 256 tokens in all
SMALL = (2, (3,), ((4, 4), (7, 1)))


def cases(context: Context) -> list[Case]:
    """List each batch under TP, and each set of loads under DP.

    The latter take a model with experts, because only expert parallelism makes replicas pad to the fullest.
    """
    ranks, batches, uneven = SMALL if is_small(context) else (RANKS, BATCHES, LOADS)
    return [
        {
            "model": timed_model(context, experts=len(loads) > 1).name,
            "tp": ranks // len(loads),
            "dp": len(loads),
            "loads": " ".join(map(str, loads)),
            "fullest_batch": max(loads),
        }
        for loads in (*((batch,) for batch in batches), *uneven)
    ]


def row(context: Context, case: Case) -> dict[str, Any]:
    loads = list(map(int, case["loads"].split()))
    experts = case["dp"] > 1
    checkpoint = timed_model(context, experts=experts)
    size = cache_for(8 if is_small(context) else max(BATCHES))
    settings = Settings(device=context.device, tp=case["tp"], dp=case["dp"], enable_expert_parallel=experts)

    def on_rank(group: Group) -> tuple[dict[str, Any], int]:
        graph = load(group, checkpoint, settings, size)
        eager = graph.under(replace(settings, enforce_eager=True))
        times = time_step(group, {"eager": eager, "graph": graph}, decode_step(checkpoint, loads[graph.replica]))
        graph.require(used=["graphs", "dispatch"] if experts else ["graphs"])
        eager.require(unused=["graphs", "padding"])
        return times | {"ran": graph.ran()}, graph.counts["padding"] // graph.counts["steps"]

    times, paddings = zip(*context.on_ranks(on_rank, settings.ranks, replicas=settings.dp), strict=True)
    padding = sum(paddings[:: settings.tp])  # One rank of each replica counts.
    return {"percent_padding": 100 * padding / (padding + sum(loads)), **times[0]}


EXPERIMENT = Experiment(
    name="graphs",
    question="What does a CUDA graph save in a decode step, and what does its padding cost under uneven DP loads?",
    cases=cases,
    row=row,
    plot=Plot(x="fullest_batch", y=["eager_ms", "graph_ms"], y_label="ms a step", panels=["model", "tp", "dp"]),
)

if __name__ == "__main__":
    main(EXPERIMENT)
