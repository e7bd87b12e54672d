"""Makes the columns that the rows of `jobs` and of `rl_step` have in common."""

import statistics
from collections.abc import Mapping, Sequence
from typing import Any

from samesum.experiments.benchmarks.whole_jobs import card_rates
from samesum.experiments.benchmarks.whole_jobs.least_work import Work
from samesum.experiments.harness.runner import Context
from samesum.experiments.harness.shared_values import Producer
from samesum.experiments.harness.workers import results_of

OURS = "ours"
BASELINE = "peer"  # as all records call it
SMALL_NOTE = "cut to 8 tokens"


def is_small(context: Context) -> bool:
    """Return whether the run takes a tiny model and shrunk jobs."""
    return context.quick or context.device == "cpu"


def time_columns(seconds: Mapping[str, Sequence[float]]) -> dict[str, Any]:
    """Turn the seconds of each engine's runs, by its column, into the first run's time and the later ones' median.

    `samples` has the later runs. A job that ran once has only that time.
    """
    times = {column: [1e6 * run for run in runs] for column, runs in seconds.items()}
    samples = {column: runs[1:] or runs for column, runs in times.items()}
    medians = {f"{column}_us": statistics.median(runs) for column, runs in samples.items()}
    firsts = {f"{column}_first_us": runs[0] for column, runs in times.items() if len(runs) > 1}
    return {"kind": "measured", **medians, **firsts, "samples": samples}


def rates_of_card(context: Context) -> dict[str, float] | None:
    """Return the GPU's measured rates, or None on a CPU. Call it before any engine starts, as it needs the GPU idle."""
    if context.device == "cpu":
        return None

    def measure(_: object) -> Producer:
        return results_of("the measurement of the card", card_rates.__name__, {}, count=1)

    return context.streamed("card", card_rates.RATES, measure)


def share_columns(work: Work, us: float, rates: Mapping[str, float] | None) -> dict[str, Any]:
    """Return a job's least work, and if the card's `rates` are known, the shares of them that it takes in `us`."""
    columns: dict[str, Any] = {"least_bytes": work.bytes, "least_flops": work.flops}
    if rates:
        seconds = us / 1e6
        columns["bandwidth_share"] = round(work.bytes / seconds / rates["bytes_per_s"], 3)
        columns["arithmetic_share"] = round(work.flops / seconds / rates["flops_per_s"], 3)
        columns["card_rates"] = dict(rates)
    return columns
