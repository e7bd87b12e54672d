"""Times whole jobs on one GPU beside vLLM, with dummy weights and each engine's defaults."""

import tempfile
from collections.abc import Collection
from functools import partial
from importlib.metadata import version
from importlib.util import find_spec
from pathlib import Path
from typing import Any, NamedTuple

from samesum.experiments import Context, Experiment, Plot, main
from samesum.experiments.benchmarks.whole_jobs import engines, models
from samesum.experiments.benchmarks.whole_jobs.catalog import JOBS, START_UP
from samesum.experiments.benchmarks.whole_jobs.columns import (
    BASELINE,
    OURS,
    SMALL_NOTE,
    is_small,
    rates_of_card,
    share_columns,
    time_columns,
)
from samesum.experiments.benchmarks.whole_jobs.least_work import job_work
from samesum.experiments.harness.runner import Case
from samesum.experiments.harness.shared_values import Producer
from samesum.experiments.harness.workers import results_of

INVARIANT_BASELINE = "invariant_peer"
NO_ADAPTER = "no_adapter"  # the column for our engine on the base model, where the others have an adapter
VLLM_ENVIRONMENTS = {
    BASELINE: {"VLLM_BATCH_INVARIANT": "0", "VLLM_NO_USAGE_STATS": "1"},
    INVARIANT_BASELINE: {"VLLM_BATCH_INVARIANT": "1", "VLLM_NO_USAGE_STATS": "1"},
}
WITHOUT_INVARIANT_BASELINE = "deepseek-v2-lite"
WITH_LORA = "-lora"  # ends the name of a model whose requests have an adapter


class Part(NamedTuple):
    """A run's models, its columns in the order in which their engines run, and the jobs that it takes by default."""

    models: tuple[str, ...]
    columns: tuple[str, ...] = (OURS, BASELINE)
    jobs: tuple[str, ...] = tuple(JOBS)


BOTH_MODES = (OURS, BASELINE, INVARIANT_BASELINE)
EVERYTHING = Part(tuple(models.MODELS), BOTH_MODES)
PARTS = {
    **{model: Part((model,)) for model in models.MODELS},
    **{f"{model}-alone": Part((model,), (OURS,)) for model in models.MODELS},
    **{
        f"{model}-invariant": Part((model,), BOTH_MODES)
        for model in models.MODELS
        if model != WITHOUT_INVARIANT_BASELINE
    },
    f"llama8b{WITH_LORA}": Part((f"llama8b{WITH_LORA}",), (OURS, NO_ADAPTER, BASELINE), ("latency-8", "rollouts")),
    "bf16": Part(("llama8b", "qwen3moe"), BOTH_MODES),
    "bf16-default": Part(("llama8b", "qwen3moe")),
}


def _part(context: Context) -> Part:
    return PARTS[context.part] if context.part else EVERYTHING


def _job_names(context: Context) -> list[str]:
    """Return the jobs of this run. The start-up is always the first, as no engine can do without it."""
    return list(dict.fromkeys([START_UP, *context.chosen_jobs(_part(context).jobs)]))


def _columns(context: Context, model: str | None = None) -> list[str]:
    """Return the columns to time on this model, or on any. Those of vLLM are left out if it is not installed."""
    columns = _part(context).columns
    if not find_spec("vllm"):
        return [column for column in columns if column not in VLLM_ENVIRONMENTS]
    return [column for column in columns if (model, column) != (WITHOUT_INVARIANT_BASELINE, INVARIANT_BASELINE)]


def _timings(context: Context, model: str, column: str, finished: Collection[str]) -> Producer:
    """Start a column's engine, and yield each job that is not `finished` with the seconds of its runs."""
    names = [name for name in _job_names(context) if name not in finished]
    engine = "vllm" if column in VLLM_ENVIRONMENTS else "samesum"
    with tempfile.TemporaryDirectory(prefix="samesum-jobs-") as parent:
        folder = models.write_config(Path(parent), model.removesuffix(WITH_LORA))
        if model.endswith(WITH_LORA) and column != NO_ADAPTER:
            models.write_adapter(folder, context.seed)
        task: dict[str, Any] = {"engine": engine, "folder": str(folder), "names": names}
        task |= {"device": context.device, "seed": context.seed, "small": is_small(context)}
        yield from results_of(
            f"{engine} on {model}",
            engines.__name__,
            task,
            count=len(names),
            environment=VLLM_ENVIRONMENTS.get(column),
        )


def _descriptions(context: Context, columns: Collection[str]) -> dict[str, str]:
    """Return the columns that name each baseline, and a note if the jobs were shrunk."""
    descriptions = {"note": SMALL_NOTE} if is_small(context) else {}
    if BASELINE in columns:
        descriptions[BASELINE] = f"vLLM {version('vllm')}"
    elif BASELINE in _part(context).columns:
        descriptions[BASELINE] = "skipped: vLLM is not installed"
    if INVARIANT_BASELINE in columns:
        descriptions[INVARIANT_BASELINE] = f"vLLM {version('vllm')}, batch-invariant"
    return descriptions


def row(context: Context, case: Case) -> dict[str, Any]:
    """Return one job's times on each engine, and our shares of the card.

    An engine has the GPU to itself and starts only once. So all but the last run every job for a model's first row,
    and each row is then ready as soon as the last engine has run its job.
    """
    model = case["kernel"]  # The columns are named as those of `speed`.
    name = case["case"]
    columns = _columns(context, model)
    rates = rates_of_card(context)

    def seconds_of(column: str, job_name: str) -> list[float]:
        return context.streamed(f"{model} {column}", job_name, partial(_timings, context, model, column))

    for column in columns[:-1]:
        seconds_of(column, _job_names(context)[-1])
    results = time_columns({column: seconds_of(column, name) for column in columns})
    results |= _descriptions(context, columns)
    if name == START_UP:
        return results
    spec = models.spec_of(model.removesuffix(WITH_LORA))
    job = JOBS[name].shrunk() if is_small(context) else JOBS[name]
    return results | share_columns(job_work(spec, job), results["ours_us"], rates)


def cases(context: Context) -> list[Case]:
    """List each job of each model."""
    names = _part(context).models
    if is_small(context):
        names = (models.TINY + WITH_LORA if names[0].endswith(WITH_LORA) else models.TINY,)
    return [{"kernel": model, "case": job} for model in names for job in _job_names(context)]


def plot_of(context: Context) -> Plot:
    """Show each engine's time for each job. The start-up is shown only if there is no other."""
    return Plot(
        x="case",
        y=[f"{column}_us" for column in _columns(context)],
        y_label="µs",
        panels="kernel",
        bars=True,
        where={"case": _job_names(context)[1:] or START_UP},
    )


EXPERIMENT = Experiment(
    name="jobs",
    question="How long do whole jobs take, beside vLLM's default and batch-invariant modes?",
    cases=cases,
    row=row,
    plot=plot_of,
    parts=tuple(PARTS),
    jobs=tuple(JOBS),
)

if __name__ == "__main__":
    main(EXPERIMENT)
