"""What a timed GRPO step is, for our trainer and for TRL's alike: its prompts, reward, optimiser and clock."""

import time
from collections.abc import Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from samesum.experiments.benchmarks.whole_jobs.catalog import RL_JOBS
from samesum.experiments.benchmarks.whole_jobs.models import spec_of, word_of

STEPS = "steps"  # the key of a worker's one result
STEP_COUNT = 3
LEARNING_RATE = 1e-6
BETAS = (0.9, 0.999)
EPS = 1e-8
MAX_GRAD_NORM = 1.0


class Sizes(NamedTuple):
    """A step samples `group` answers of `new_tokens` tokens to each of `prompts` prompts of `length` tokens."""

    prompts: int
    length: int
    group: int
    new_tokens: int

    @classmethod
    def of(cls, name: str, *, small: bool) -> "Sizes":
        """Return the sizes of one of the `RL_JOBS`."""
        job = RL_JOBS[name].shrunk() if small else RL_JOBS[name]
        [prompt] = set(job.prompts)
        return cls(len(job.prompts), prompt.length, group=len(prompt.answers), new_tokens=prompt.answers[0])

    @property
    def samples(self) -> int:
        """The number of answers in a step."""
        return self.prompts * self.group


def prompt_texts(folder: Path, sizes: Sizes, seed: int) -> list[list[str]]:
    """Return each step's random prompts, as texts for the tokenizer in `folder`. None has the end token."""
    shape = (STEP_COUNT, sizes.prompts, sizes.length)
    steps = np.random.default_rng(seed).integers(1, spec_of(folder.name).vocabulary, size=shape).tolist()
    return [[" ".join(map(word_of, prompt)) for prompt in prompts] for prompts in steps]


def reward(answer: Sequence[int]) -> float:
    """Return an answer's mean token, which costs next to nothing and differs within a group."""
    return sum(answer) / len(answer)


class StepClock:
    """Times consecutive steps from its creation, and refuses a step that did other work than its `Sizes` say."""

    def __init__(self, sizes: Sizes) -> None:
        self._sizes = sizes
        self._seconds: list[float] = []
        self._rollout_seconds: list[float] = []
        self.restart()

    def restart(self) -> None:
        """Start the time of the next step now."""
        self._started = time.perf_counter()

    def end_rollouts(self, answers: Sequence[Sequence[int]]) -> None:
        """Note that the step's answers have been sampled."""
        self._rollout_seconds.append(time.perf_counter() - self._started)
        lengths = [len(answer) for answer in answers]
        if lengths != [self._sizes.new_tokens] * self._sizes.samples:
            raise RuntimeError(f"got {len(lengths)} answers of {sorted(set(lengths))} tokens for {self._sizes}")

    def end_step(self, trained_tokens: int) -> None:
        """Note that the weights have been updated from sequences of this many tokens, and start the next step."""
        self._seconds.append(time.perf_counter() - self._started)
        if trained_tokens != self._sizes.samples * (self._sizes.length + self._sizes.new_tokens):
            raise RuntimeError(f"trained on {trained_tokens} tokens for {self._sizes}")
        self.restart()

    def report(self, *, grad_norms: Sequence[float], settings: dict[str, Any]) -> dict[str, Any]:
        """Return each step's seconds, those of its rollouts, and its gradient's norm, with the trainer's settings."""
        return {
            "seconds": self._seconds,
            "rollout_seconds": self._rollout_seconds,
            "grad_norms": list(grad_norms),
            "settings": settings,
        }
