"""The prompts of a check, and the ways of feeding them to a model."""

import itertools
import time
from collections import Counter
from collections.abc import Mapping, Sequence
from typing import NamedTuple

import numpy as np

from samesum.check.adapters import mixed_slot
from samesum.core.adapters.adapter import NO_ADAPTER
from samesum.core.model.spec import ModelSpec
from samesum.core.numerics.constants import KEY_BLOCK, KEY_SEGMENT
from samesum.core.scheduling.steps import CacheSize, Chunk, Runner, pages_for

Prompts = Sequence[tuple[int, ...]]

DECODED = 8  # tokens at each prompt's end that the decode schedule takes one at a time
# The last two prompts cross a block's border and a segment's while they decode.
LENGTHS = (17, 4, 9, 12, 2, 6, 19, 3, 11, 8, 14, 5, 10, 7, 16, 13, 4, 18, 9, 6, 15, 3, KEY_BLOCK + 5, KEY_SEGMENT + 5)


class Schedule(NamedTuple):
    """A way to divide the prompts' tokens into steps."""

    batch: str  # "together", "alone", "cut" into steps around a threshold, "shared" by the scheduler, or "forked"
    phase: str  # "prefill" or "decode"


TOGETHER = Schedule("together", "prefill")
ALONE = Schedule("alone", "prefill")
DECODE = Schedule("together", "decode")
CUT = Schedule("cut", "prefill")
SHARED = Schedule("shared", "decode")
FORKED = Schedule("forked", "decode")  # beside other sequences with the same pages
EVEN = Schedule("even", "prefill")  # steps of the threshold's size, for JAX


class Outcome(NamedTuple):
    """What a schedule computed: a row for each token that has a next one, prompt after prompt."""

    hidden: np.ndarray  # [T D]
    logprobs: np.ndarray  # [T]
    seconds: float = 0.0
    sites: Mapping[str, int] = {}  # the runner's counts

    def rows(self, part: slice) -> "Outcome":
        return Outcome(self.hidden[part], self.logprobs[part])


def random_prompts(spec: ModelSpec, seed: int) -> Prompts:
    """Return a prompt of random tokens for each of `LENGTHS`, cut to the model's context."""
    bits = np.random.PCG64(seed)
    return [tuple((bits.random_raw(min(n, spec.context)) % spec.vocabulary).tolist()) for n in LENGTHS]


def input_tokens(prompts: Prompts) -> int:
    """Count the tokens that the model reads, which are all but the last of each prompt."""
    return sum(len(prompt) - 1 for prompt in prompts)


def cache_for(prompts: Prompts) -> CacheSize:
    """Return the size of a KV cache that holds all prompts at once."""
    return CacheSize(sum(pages_for(len(prompt)) for prompt in prompts), max(map(len, prompts)))


def threshold_for(prompts: Prompts) -> int:
    """Return the token count to use as the passes' threshold. `CUT` has steps at it, just below and just above."""
    return max(input_tokens(prompts) // 4, 2)


def share_of(prompts: Prompts, replica: int, replicas: int) -> Prompts:
    """Return a replica's prompts. They are consecutive, so the outcomes join in order, and the loads are uneven."""
    return prompts[replica * len(prompts) // replicas : (replica + 1) * len(prompts) // replicas]


def joined(outcomes: Sequence[Outcome]) -> Outcome:
    """Concatenate the outcomes of the replicas that had any tokens."""
    busy = [outcome for outcome in outcomes if len(outcome.logprobs)]
    hidden = np.concatenate([outcome.hidden for outcome in busy])
    logprobs = np.concatenate([outcome.logprobs for outcome in busy])
    sites: Counter[str] = sum((Counter(outcome.sites) for outcome in busy), Counter())
    return Outcome(hidden, logprobs, busy[0].seconds, sites)


class _Span(NamedTuple):
    """The positions of one prompt that a step computes."""

    prompt: int
    start: int
    stop: int


def _steps_of_sizes(lengths: Sequence[int], sizes: Sequence[int]) -> list[list[_Span]]:
    """Lay the prompts end to end, and cut them into steps of `sizes` tokens and a last one with the rest."""
    offsets = [0, *itertools.accumulate(lengths)]
    cuts = [0, *itertools.accumulate((*sizes, sum(lengths)))]
    steps = []
    for step_start, step_stop in itertools.pairwise(cuts):
        spans = [
            _Span(index, max(step_start - offsets[index], 0), min(step_stop - offsets[index], length))
            for index, length in enumerate(lengths)
        ]
        steps.append([span for span in spans if span.start < span.stop])
    return steps


def _prefill_then_decode(lengths: Sequence[int], decoded: int) -> list[list[_Span]]:
    """Prefill all prompts in one step, and then take their last `decoded` tokens one at a time."""
    steps = [[_Span(index, 0, length - decoded) for index, length in enumerate(lengths) if length > decoded]]
    for left in range(decoded, 0, -1):
        steps.append(
            [_Span(index, length - left, length - left + 1) for index, length in enumerate(lengths) if length >= left]
        )
    return steps


def _steps(prompts: Prompts, schedule: Schedule, threshold: int) -> list[list[_Span]]:
    """Return the spans of each step of `schedule`."""
    lengths = [len(prompt) - 1 for prompt in prompts]  # the last token is only a target
    if schedule == ALONE:
        return [[_Span(index, 0, length)] for index, length in enumerate(lengths)]
    if schedule == CUT:
        steps = _steps_of_sizes(lengths, [threshold, threshold - 1, threshold + 1, 1, 3])
    elif schedule == EVEN:
        steps = _steps_of_sizes(lengths, [threshold] * (sum(lengths) // threshold))
    else:
        steps = _prefill_then_decode(lengths, DECODED if schedule == DECODE else 0)
    return [step for step in steps if step]


def run_schedule(
    runner: Runner, prompts: Prompts, schedule: Schedule, threshold: int, *, adapters: bool = False
) -> Outcome:
    """Score the prompts in the steps of `schedule`, and return the results in the order of the prompts.

    With `adapters`, each prompt runs with that of its `mixed_slot`.
    """
    started = time.perf_counter()
    free_pages = reversed(range(sum(pages_for(len(prompt)) for prompt in prompts)))
    pages = [tuple(itertools.islice(free_pages, pages_for(len(prompt)))) for prompt in prompts]
    slots = [mixed_slot(prompt) if adapters else NO_ADAPTER for prompt in prompts]
    places: list[tuple[int, int]] = []  # each output row's prompt and position
    outputs = []
    for step in _steps(prompts, schedule, threshold):
        chunks = []
        for index, start, stop in step:
            prompt = prompts[index]
            targets = prompt[start + 1 : stop + 1]
            chunks.append(Chunk(start, prompt[start:stop], targets, pages[index], adapter=slots[index]))
            places += [(index, position) for position in range(start, stop)]
        outputs.append(runner.step(chunks, keep_hidden=True))
    runner.finish()
    if not outputs:
        return Outcome(np.empty(0), np.empty(0))
    order = sorted(range(len(places)), key=places.__getitem__)
    hidden = np.concatenate([output.hidden for output in outputs if output.hidden is not None])
    logprobs = np.concatenate([output.logprobs for output in outputs])
    return Outcome(hidden[order], logprobs[order], time.perf_counter() - started, {"adapters": sum(map(bool, slots))})
