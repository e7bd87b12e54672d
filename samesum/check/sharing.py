"""Feeds a check's prompts through the scheduler, with shared prefixes and a cache that is too small."""

import time
from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from samesum.check.adapters import mixed_slot
from samesum.check.schedules import DECODED, Outcome, Prompts
from samesum.core.adapters.adapter import NO_ADAPTER
from samesum.core.adapters.versions import AdapterVersion
from samesum.core.numerics.constants import BEST_TOKEN, KEY_BLOCK
from samesum.core.scheduling.requests import Request
from samesum.core.scheduling.scheduler import Scheduler
from samesum.core.scheduling.steps import CacheSize, Chunk, Runner, StepByStep, StepOutput, pages_for
from samesum.core.settings.settings import Settings


def grows_by_a_page(prompt: Sequence[int]) -> bool:
    """Return whether the prompt needs another page of KV cache while its last tokens are decoded."""
    return len(prompt) > KEY_BLOCK and pages_for(len(prompt) - DECODED) < pages_for(len(prompt) - 1)


class _TeacherForcing(StepByStep):
    """A runner that forces each request's next token to be that of its prompt, and keeps each row's latest results."""

    def __init__(self, runner: Runner, prompts: Prompts) -> None:
        self._runner = runner
        self._prompts = prompts
        self.other_pools = runner.other_pools
        self.rows: dict[tuple[tuple[int, ...], int], tuple[np.ndarray, np.ndarray]] = {}

    def step(self, chunks: Sequence[Chunk], *, keep_hidden: bool = False) -> StepOutput:
        forced = [replace(x, targets=self._prompts[x.request][x.start + 1 : x.stop + 1]) for x in chunks]
        output = self._runner.step(forced, keep_hidden=True)
        assert output.hidden is not None
        places = [(self._prompts[x.request], position) for x in chunks for position in range(x.start, x.stop)]
        self.rows |= zip(places, zip(output.hidden, output.logprobs, strict=True), strict=True)
        wanted = np.concatenate([chunk.targets for chunk in chunks]) == BEST_TOKEN
        return StepOutput(*(x[wanted] for x in output if x is not None))


def run_shared(runner: Runner, prompts: Prompts, settings: Settings, *, adapters: bool = False) -> Outcome:
    """Score the prompts through the scheduler, so that it has to preempt a request and share a prefix.

    Two copies of the last prompt go first, and cannot both grow. The prompt itself then finds their pages cached.
    With `adapters`, each prompt runs with that of its `mixed_slot`.
    """
    started = time.perf_counter()
    queued = [prompts[-1], prompts[-1], *reversed(prompts)]
    forced = _TeacherForcing(runner, queued)
    scheduler = Scheduler(forced, replace(settings, enable_prefix_caching=True))
    scheduler.reserve(CacheSize(pages_for(len(prompts[-1]) - 1) + 1, len(prompts[-1])))
    slots = [mixed_slot(prompt) if adapters else NO_ADAPTER for prompt in queued]
    for request_id, (prompt, slot) in enumerate(zip(queued, slots, strict=True)):
        new_tokens = DECODED if request_id < 2 else 1
        adapter = AdapterVersion(digest=bytes([slot]), slot=slot) if slot else None
        scheduler.add(request_id, Request(prompt[:-new_tokens], new_tokens, adapter=adapter))
    while scheduler.unfinished:
        scheduler.step()
    runner.finish()
    rows = [forced.rows[prompt, position] for prompt in prompts for position in range(len(prompt) - 1)]
    counts = {"sharing": scheduler.counts["cached"], "preemption": scheduler.counts["preemptions"]}
    counts["adapters"] = sum(map(bool, slots))
    hidden, logprobs = map(np.array, zip(*rows, strict=True))
    return Outcome(hidden, logprobs, time.perf_counter() - started, counts)
