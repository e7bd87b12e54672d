"""Measures our server beside vLLM's on one GPU, with dummy weights and each server's defaults."""

import tempfile
from collections.abc import Collection
from functools import partial
from importlib.metadata import version
from importlib.util import find_spec
from pathlib import Path
from typing import Any
from unittest import SkipTest

from samesum.experiments import Context, Experiment, main
from samesum.experiments.benchmarks.serving import loads
from samesum.experiments.benchmarks.whole_jobs import models
from samesum.experiments.benchmarks.whole_jobs.columns import BASELINE, OURS, SMALL_NOTE, is_small
from samesum.experiments.harness.runner import Case
from samesum.experiments.harness.shared_values import Producer
from samesum.experiments.harness.workers import results_of

MODEL = "llama8b"
ALONE = "alone"  # the part without vLLM's server
JOBS = ("saturation", "low-rate", loads.REPEATS)
ENVIRONMENT = {
    "VLLM_BATCH_INVARIANT": "0",
    "VLLM_NO_USAGE_STATS": "1",
    "VLLM_HOST_IP": "127.0.0.1",
    "HF_HUB_OFFLINE": "1",
    "no_proxy": "127.0.0.1",
    "SAMESUM_API_KEY": "",
    "VLLM_API_KEY": "",
}


def _columns(context: Context) -> list[str]:
    """Return the servers to measure, in their order."""
    return [OURS, BASELINE] if find_spec("vllm") and context.part != ALONE else [OURS]


def _runnable_jobs(context: Context) -> list[str]:
    """Return the jobs of this run, but for those that need vLLM's client if that is not installed."""
    return [name for name in context.chosen_jobs(JOBS) if name == loads.REPEATS or find_spec("vllm")]


def _measurements(context: Context, model: str, column: str, finished: Collection[str]) -> Producer:
    """Start a column's server, and yield each job that is not `finished` with its figures."""
    names = [name for name in _runnable_jobs(context) if name not in finished]
    engine = "vllm" if column == BASELINE else "samesum"
    with tempfile.TemporaryDirectory(prefix="samesum-serving-") as parent:
        folder = models.write_config(Path(parent), model)
        models.write_tokenizer(folder)
        task: dict[str, Any] = {"engine": engine, "folder": str(folder), "names": names}
        task |= {"device": context.device, "seed": context.seed, "small": is_small(context)}
        yield from results_of(
            f"the server of {engine}", loads.__name__, task, count=len(names), environment=ENVIRONMENT
        )


def _baseline_name() -> str:
    """Name vLLM's release. Without the program of its Rust front end, it serves from Python."""
    package = find_spec("vllm")
    has_rust = bool(package and package.origin and Path(package.origin).with_name("vllm-rs").exists())
    return f"vLLM {version('vllm')}" + ("" if has_rust else ", Python front end")


def _speed_ratios(ours: dict[str, float], baseline: dict[str, float]) -> dict[str, float]:
    """Return our speed over the baseline's by each figure. Above 1, ours is the better one."""
    ratios = {"throughput_speed": ours[loads.THROUGHPUT] / baseline[loads.THROUGHPUT]}
    ratios |= {f"{name.removesuffix('_ms')}_speed": baseline[name] / ours[name] for name in loads.TIMES_MS}
    return {name: round(ratio, 3) for name, ratio in ratios.items()}


def row(context: Context, case: Case) -> dict[str, Any]:
    """Return one job's figures on each server.

    A server has the GPU to itself and starts only once, so ours runs every job for the first row.
    """
    model = case["kernel"]  # The columns are named as those of `jobs`.
    name = case["case"]
    if name not in _runnable_jobs(context):
        raise SkipTest("vLLM is not installed, and its `vllm bench serve` is the client")
    columns = _columns(context)

    def figures_of(column: str, job_name: str) -> dict[str, float]:
        return context.streamed(column, job_name, partial(_measurements, context, model, column))

    for column in columns[:-1]:
        figures_of(column, _runnable_jobs(context)[-1])
    figures = {column: figures_of(column, name) for column in columns}
    results: dict[str, Any] = {"kind": "measured"}
    results |= {f"{column}_{figure}": value for column in columns for figure, value in figures[column].items()}
    if BASELINE in columns:
        results[BASELINE] = _baseline_name()
        if name in loads.BENCHMARKS:
            results |= _speed_ratios(figures[OURS], figures[BASELINE])
    return results | ({"note": SMALL_NOTE} if is_small(context) else {})


def cases(context: Context) -> list[Case]:
    """List each job."""
    return [{"kernel": models.TINY if is_small(context) else MODEL, "case": job} for job in context.chosen_jobs(JOBS)]


EXPERIMENT = Experiment(
    name="serving",
    question="How fast is the server beside vLLM's, and how many answers does one greedy prompt get under load?",
    cases=cases,
    row=row,
    parts=(ALONE,),
    jobs=JOBS,
)

if __name__ == "__main__":
    main(EXPERIMENT)
