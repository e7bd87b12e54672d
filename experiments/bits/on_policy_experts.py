"""Runs GRPO on a model with experts and long answers, with our trainer and with transformers', in bf16 and FP8.

Our engine samples in all four setups. With FP8 rollouts it runs in `fp8-block`: our trainer then has the same forward
pass, and transformers stays in bf16. Both train every tensor but the experts' own, so the routers learn. With frozen
experts, the four setups fit side by side on one card.

A prompt asks for a story with 8 given nouns, and the reward is the share of them in the answer. An answer has exactly
64 tokens, as an end token does not stop it. A step samples 8 answers to each of 8 prompts at temperature 1, and makes
one clipped AdamW update at a rate of 5e-6, with no importance ratio and no KL term. Each setup runs 20 steps from three
seeds, which choose the prompts and the draws, and then from the first seed again, as a control.

After every fifth step there is a row for each figure:

- The reward, and the gap: the mean absolute difference between the trainer's and the sampler's logprob of a sampled
  token. Both are means over the five steps.
- The standard deviation, within a batch, of the logarithm of a sequence's importance ratio, which is the sum of its
  tokens' differences. This too is a mean over the five steps.
- The share of routes that differ. A route is the set of experts that one layer chooses at one place of an answer.
  Trainer and sampler both run half of that step's batch once more, before the update.
- The held-out reward, on 128 prompts whose nouns are never trained on. It also has a row at step 0.
"""

import statistics
from collections.abc import Collection, Iterator, Sequence
from concurrent.futures import FIRST_COMPLETED, ThreadPoolExecutor, wait
from contextlib import ExitStack, closing
from functools import partial
from typing import Any, NamedTuple
from unittest import SkipTest

from samesum.core.errors import RankError, warn
from samesum.core.numerics.fp8 import BLOCKWISE
from samesum.experiments import Context, Experiment, Plot, main
from samesum.experiments.bits.long_answers import runs
from samesum.experiments.bits.long_answers.runs import HELD_OUT, QUICK, ROUTES, SPREAD, Size
from samesum.experiments.bits.on_policy import GAP, OURS, REWARD, THEIRS
from samesum.experiments.harness import workers
from samesum.experiments.harness.runner import Case
from samesum.experiments.harness.shared_values import Producer

GRANITE = "ibm-granite/granite-3.1-1b-a400m-instruct"
FIGURES = (REWARD, HELD_OUT, GAP, ROUTES, SPREAD)
CONTROL = "seed 0 again"
MEAN = "mean of seeds"
DIVERGED = "weights differ from seed 0's"  # the control's own figure, after the last step


class Setup(NamedTuple):
    """A trainer, and the format of its sampler."""

    trainer: str
    rollouts: str


SETUPS = {
    f"{trainer}-{rollouts}": Setup(trainer, rollouts) for rollouts in ("bf16", "fp8") for trainer in (OURS, THEIRS)
}


def _size(context: Context) -> Size:
    return QUICK if context.quick else Size()


def _seeds(context: Context) -> dict[str, int]:
    """Return the seed of each of a setup's runs, by the run's name, in the order in which they run."""
    return {f"seed {index}": context.seed + index for index in range(_size(context).seeds)} | {CONTROL: context.seed}


def _task(context: Context, job: str, finished: Collection[str]) -> dict[str, Any]:
    """Return the keywords of `runs.runs_of` for those runs of a setup that are not finished."""
    options = {
        "model": context.model or ("tiny-moe" if context.quick else GRANITE),
        "layers": 1 if context.quick else None,
        "device": context.device,
        "dtype": "bfloat16",
        "quantization": BLOCKWISE if SETUPS[job].rollouts == "fp8" else None,
    }
    seeds = {f"{job}, {run}": seed for run, seed in _seeds(context).items() if f"{job}, {run}" not in finished}
    return {"trainer": SETUPS[job].trainer, "options": options, "seeds": seeds, "quick": context.quick}


def _in_worker(job: str, task: dict[str, Any]) -> Producer:
    """Yield a setup's runs from a process of its own. If it fails, each run that is left has only the `error`."""
    keys_left = list(task["seeds"])
    try:
        with closing(workers.results_of(job, runs.__name__, task, count=len(keys_left))) as results:
            for key, run in results:
                keys_left.remove(key)
                yield key, run
    except RankError as error:  # The other setups go on.
        warn(str(error))
        for key in keys_left:
            yield key, {"error": f"its process failed: {str(error).splitlines()[-1]}"}


def side_by_side(producers: Sequence[Producer]) -> Iterator[workers.Result]:
    """Wait for all producers at once, and yield each result as it comes. They are closed at the end."""
    with ExitStack() as stack:
        for producer in producers:
            stack.enter_context(closing(producer))
        pool = stack.enter_context(ThreadPoolExecutor(max(len(producers), 1)))
        awaited = {pool.submit(next, producer, None): producer for producer in producers}
        while awaited:
            for future in wait(awaited, return_when=FIRST_COMPLETED).done:
                producer = awaited.pop(future)
                if result := future.result():
                    awaited[pool.submit(next, producer, None)] = producer
                    yield result


def _all_runs(context: Context, finished: Collection[str]) -> Producer:
    """Yield the runs that are not finished. One leaves a GPU nearly idle, so there the setups go side by side."""
    tasks = {job: _task(context, job, finished) for job in context.chosen_jobs(list(SETUPS))}
    tasks = {job: task for job, task in tasks.items() if task["seeds"]}
    if context.device == "cuda":
        yield from side_by_side([_in_worker(job, task) for job, task in tasks.items()])
    else:
        for task in tasks.values():
            yield from runs.runs_of(**task)


def row(context: Context, case: Case) -> dict[str, Any]:
    """Return a figure's mean over those steps since the last row that have it, in one run or over the seeds."""

    def run_named(name: str) -> dict[str, Any]:
        key = f"{case['trainer']}-{case['rollouts']}, {name}"
        run = context.streamed("runs", key, partial(_all_runs, context))
        if "error" in run:
            raise SkipTest(run["error"])
        return run

    def value_in(name: str) -> float:
        first_step = max(case["step"] - _size(context).shown_each + 1, 0)
        steps = run_named(name)["steps"][first_step : case["step"] + 1]
        return statistics.fmean(figures[case["figure"]] for figures in steps if case["figure"] in figures)

    if case["figure"] == DIVERGED:
        return {"value": int(run_named(CONTROL)["checksum"] != run_named("seed 0")["checksum"])}
    if case["run"] == MEAN:
        values = [value_in(name) for name in _seeds(context) if name != CONTROL]
        return {"value": statistics.fmean(values), "by_seed": values}
    return {"value": value_in(case["run"]), "run_seconds": run_named(case["run"])["seconds"]}


def cases(context: Context) -> list[Case]:
    """List each figure by setup and step. The runs come in the order in which they end, so no row waits long."""
    size = _size(context)
    setups = [SETUPS[job]._asdict() for job in context.chosen_jobs(list(SETUPS))]
    *seed_names, _control = _seeds(context)
    by_step = [
        {"figure": figure, **setup, "run": run, "step": step}
        for run in (*seed_names, MEAN, CONTROL)
        for setup in setups
        for figure in FIGURES
        for step in range(0 if figure == HELD_OUT else size.shown_each, size.steps + 1, size.shown_each)
    ]
    return [*by_step, *({"figure": DIVERGED, **setup, "run": CONTROL, "step": size.steps} for setup in setups)]


EXPERIMENT = Experiment(
    name="on_policy_experts",
    question="With experts, long answers and FP8 rollouts, how far is a trainer from its sampler, and does it matter?",
    cases=cases,
    row=row,
    plot=Plot(x="step", y="value", lines=["trainer", "rollouts"], panels="figure", where={"run": MEAN}),
    takes_model=True,
    jobs=list(SETUPS),
)

if __name__ == "__main__":
    main(EXPERIMENT)
