"""The prompts of a check, and the ways of feeding them to a model."""

import itertools
import time
from collections import Counter
from collections.abc import Mapping, Sequence
from typing import NamedTuple

import numpy as np

from samesum.core.model.spec import ModelSpec
from samesum.core.numerics.constants import KEY_BLOCK, KEY_SEGMENT
from samesum.core.scheduling.steps import CacheSize, Chunk, Runner, pages_for

Prompts = Sequence[tuple[int, ...]]

DECODED = 8  # tokens at each prompt's end that the decode schedule takes one at a time
# The last two prompts cross a block's border and a segment's while they decode.
LENGTHS = (17, 4, 9, 12, 2, 6, 19, 3, 11, 8, 14, 5, 10, 7, 16, 13, 4, 18, 9, 6, 15, 3, KEY_BLOCK + 5, KEY_SEGMENT + 5)


class Schedule(NamedTuple):
    batch: str  # "together", "alone", "cut" into steps round a threshold, or "shared" by the scheduler
    phase: str  # "prefill" or "decode"


TOGETHER, ALONE, DECODE = Schedule("together", "prefill"), Schedule("alone", "prefill"), Schedule("together", "decode")
CUT = Schedule("cut", "prefill")
SHARED = Schedule("shared", "decode")
EVEN = Schedule("even", "prefill")  # steps of the threshold's size, for JAX


class Outcome(NamedTuple):
    """A row for each token that has a next one, prompt after prompt."""

    hidden: np.ndarray  # [T D]
    logprobs: np.ndarray  # [T]
    seconds: float = 0.0
    sites: Mapping[str, int] = {}  # the runner's counts

    def rows(self, part: slice) -> "Outcome":
        return Outcome(self.hidden[part], self.logprobs[part])


def random_prompts(spec: ModelSpec, seed: int) -> Prompts:
    bits = np.random.PCG64(seed)
    return [tuple((bits.random_raw(min(n, spec.context)) % spec.vocabulary).tolist()) for n in LENGTHS]


def input_tokens(prompts: Prompts) -> int:
    return sum(len(prompt) - 1 for prompt in prompts)


def cache_for(prompts: Prompts) -> CacheSize:
    return CacheSize(sum(pages_for(len(prompt)) for prompt in prompts), max(map(len, prompts)))


def threshold_for(prompts: Prompts) -> int:
    """The token count that the `CUT` schedule has steps at, just below and just above."""
    return max(input_tokens(prompts) // 4, 2)


def share_of(prompts: Prompts, replica: int, replicas: int) -> Prompts:
    """Neighbours, so that the replicas' outcomes join in order. Their loads are uneven."""
    return prompts[replica * len(prompts) // replicas : (replica + 1) * len(prompts) // replicas]


def joined(outcomes: Sequence[Outcome]) -> Outcome:
    busy = [outcome for outcome in outcomes if len(outcome.logprobs)]
    hidden, logprobs = (np.concatenate(parts) for parts in zip(*(outcome[:2] for outcome in busy), strict=True))
    return Outcome(hidden, logprobs, busy[0].seconds, sum((Counter(outcome.sites) for outcome in busy), Counter()))


def _steps(prompts: Prompts, schedule: Schedule, threshold: int) -> list[list[tuple[int, int, int]]]:
    """Each step's (prompt, start, stop)."""
    ends = [len(prompt) - 1 for prompt in prompts]
    if schedule == ALONE:
        return [[(index, 0, end)] for index, end in enumerate(ends)]
    if schedule in (CUT, EVEN):
        firsts = [0, *itertools.accumulate(ends)]
        sizes = (
            [threshold, threshold - 1, threshold + 1, 1, 3]
            if schedule == CUT
            else [threshold] * (sum(ends) // threshold)
        )
        cuts = [0, *itertools.accumulate((*sizes, sum(ends)))]
        spans = [
            [(index, max(a - firsts[index], 0), min(b - firsts[index], end)) for index, end in enumerate(ends)]
            for a, b in itertools.pairwise(cuts)
        ]
        return [step for span in spans if (step := [part for part in span if part[1] < part[2]])]
    decoded = DECODED if schedule == DECODE else 0
    steps = [[(index, 0, end - decoded) for index, end in enumerate(ends) if end > decoded]]
    for left in range(decoded, 0, -1):
        steps.append([(index, end - left, end - left + 1) for index, end in enumerate(ends) if end >= left])
    return [step for step in steps if step]


def run_schedule(runner: Runner, prompts: Prompts, schedule: Schedule, threshold: int) -> Outcome:
    started, free = time.perf_counter(), reversed(range(sum(pages_for(len(prompt)) for prompt in prompts)))
    pages = [tuple(itertools.islice(free, pages_for(len(prompt)))) for prompt in prompts]
    places: list[tuple[int, int]] = []
    outputs = []
    for step in _steps(prompts, schedule, threshold):
        chunks = [Chunk(a, prompts[i][a:b], prompts[i][a + 1 : b + 1], pages[i]) for i, a, b in step]
        outputs.append(runner.step(chunks, keep_hidden=True))
        places += [(index, position) for index, start, stop in step for position in range(start, stop)]
    runner.finish()
    if not outputs:
        return Outcome(np.empty(0), np.empty(0))
    order = sorted(range(len(places)), key=places.__getitem__)
    hidden = np.concatenate([output.hidden for output in outputs if output.hidden is not None])
    logprobs = np.concatenate([output.logprobs for output in outputs])
    return Outcome(hidden[order], logprobs[order], time.perf_counter() - started)
