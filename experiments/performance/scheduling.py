"""Times the scheduler's step by the number of requests that wait. It runs no model."""

import statistics
import time
from collections.abc import Sequence
from typing import Any

import numpy as np

from samesum.core.scheduling.demand import cache_size
from samesum.core.scheduling.requests import Request
from samesum.core.scheduling.sampling import samplings
from samesum.core.scheduling.scheduler import Scheduler
from samesum.core.scheduling.steps import Chunk, StepByStep, StepOutput
from samesum.core.settings.sampling_params import SamplingParams
from samesum.core.settings.settings import Settings
from samesum.experiments import Context, Experiment, main
from samesum.experiments.harness.runner import Case

LENGTH = 128  # of each prompt
SETTINGS = Settings(device="cuda")


class _NoModel(StepByStep):
    """A runner that answers every step with zeros."""

    def step(self, chunks: Sequence[Chunk], *, keep_hidden: bool = False) -> StepOutput:
        rows = np.zeros(sum(chunk.outputs for chunk in chunks), int)
        return StepOutput(rows, rows, rows, rows, rows, rows)


def row(context: Context, case: Case) -> dict[str, Any]:
    """Time steps at a steady load: requests of different lengths end all the time, and one is added for each."""
    random = np.random.default_rng(context.seed)
    steps = 20 if context.quick else 1000
    [sampling] = samplings([()], [SamplingParams(temperature=1)])
    stem = (0,) * (LENGTH - 1)
    scheduler = Scheduler(_NoModel(), SETTINGS)
    added = 0
    samples = []
    scheduler.reserve(cache_size([Request(stem, 256)] * SETTINGS.max_num_seqs, SETTINGS))
    for _ in range(steps):
        while len(scheduler.unfinished) < SETTINGS.max_num_seqs + case["waiting"]:
            scheduler.add(added, Request((added, *stem), int(random.integers(1, 256)), (), sampling))
            added += 1
        started = time.perf_counter()
        scheduler.step()
        samples.append(1e6 * (time.perf_counter() - started))
    return {"kind": "measured", "median_us": statistics.median(samples), "mean_us": statistics.fmean(samples)}


EXPERIMENT = Experiment(
    name="scheduling",
    question="Does the scheduler's time for a step of 256 requests grow with the number that wait?",
    cases=lambda context: [{"waiting": count} for count in ((100, 1000) if context.quick else (100, 10_000, 100_000))],
    row=row,
)

if __name__ == "__main__":
    main(EXPERIMENT)
