"""The jobs: how many prompts each has, how long they and their answers are, and how they are sampled."""

from collections.abc import Mapping
from types import MappingProxyType
from typing import Any, NamedTuple

import numpy as np

START_UP = "start-up"
GREEDY = MappingProxyType({"temperature": 0.0})
RANDOM = MappingProxyType({"temperature": 1.0})
RL = RANDOM | {"logprobs": 0}  # As in vLLM, 0 asks for the chosen tokens' logprobs alone.


class Prompt(NamedTuple):
    """A random prompt of `length` tokens, and the number of new tokens in each of its samples."""

    length: int
    answers: tuple[int, ...]


class Job(NamedTuple):
    """One call of an engine. `sampling` has vLLM's sampling parameters, and a job that `scores` samples nothing."""

    prompts: tuple[Prompt, ...]
    sampling: Mapping[str, Any] = GREEDY
    scores: bool = False

    @property
    def result_tokens(self) -> int:
        """The number of tokens that the call samples, or that it scores."""
        if self.scores:
            return sum(prompt.length - 1 for prompt in self.prompts)
        return sum(sum(prompt.answers) for prompt in self.prompts)

    def shrunk(self) -> "Job":
        """Return the job cut to 2 prompts of 8 tokens, with 2 samples of 2 tokens, which a CPU can run."""
        prompts = [Prompt(8, tuple(min(tokens, 2) for tokens in prompt.answers[:2])) for prompt in self.prompts[:2]]
        return self._replace(prompts=tuple(prompts))


def uniform(*, prompts: int, length: int, new_tokens: int, samples: int = 1) -> tuple[Prompt, ...]:
    """Return prompts that all have the same sizes."""
    return (Prompt(length, (new_tokens,) * samples),) * prompts


def _long_tail() -> tuple[Prompt, ...]:
    """Return the sizes of RL on reasoning: log-normal answers, whose median is 1,000 tokens and whose cap is 6,000."""
    lengths = np.random.default_rng(1).lognormal(mean=np.log(1000), sigma=0.8, size=(16, 8))
    return tuple(Prompt(256, tuple(answers)) for answers in lengths.clip(16, 6000).astype(int).tolist())


def _mixed() -> tuple[Prompt, ...]:
    """Return the sizes of 1,000 unrelated requests, with 16 to 1,023 tokens in and 16 to 511 out."""
    sizes = np.random.default_rng(2).integers(low=16, high=(1024, 512), size=(1000, 2))
    return tuple(Prompt(length, (new_tokens,)) for length, new_tokens in sizes.tolist())


JOBS = {
    START_UP: Job(uniform(prompts=1, length=8192, new_tokens=2)),
    "latency-1": Job(uniform(prompts=1, length=32, new_tokens=128)),
    "latency-8": Job(uniform(prompts=8, length=32, new_tokens=128)),
    "latency-64": Job(uniform(prompts=64, length=32, new_tokens=128)),
    "prefill-2048": Job(uniform(prompts=1, length=2048, new_tokens=1)),
    "prefill-8192": Job(uniform(prompts=1, length=8192, new_tokens=1)),
    "throughput": Job(uniform(prompts=256, length=512, new_tokens=256), RANDOM | {"top_p": 0.95}),
    "rollouts": Job(uniform(prompts=32, length=1024, new_tokens=256, samples=8), RL),
    "shared-prefix": Job(uniform(prompts=1, length=8192, new_tokens=256, samples=128), RANDOM),
    "prefill-32768": Job(uniform(prompts=1, length=32768, new_tokens=1)),
    "long-context": Job(uniform(prompts=1, length=32768, new_tokens=512)),
    "top-logprobs": Job(uniform(prompts=64, length=128, new_tokens=256), RANDOM | {"logprobs": 20}),
    "score": Job(uniform(prompts=64, length=2048, new_tokens=1), scores=True),
    # The longest come last, so that a run which is cut off has the most rows.
    "long-tail": Job(_long_tail(), RL),
    "mixed": Job(_mixed(), {"temperature": 0.7, "top_p": 0.8, "top_k": 20}),
}
# This runs once after the start-up, untimed, and takes an engine through its sampler's filters.
WARM_UP = Job(uniform(prompts=64, length=32, new_tokens=16), RANDOM | {"top_p": 0.9, "top_k": 20, "logprobs": 20})

RL_JOBS = {
    "rollouts": JOBS["rollouts"],
    # It has few enough samples that on an H100 vLLM can hold all their keys beside TRL's update.
    "long-answers": Job(uniform(prompts=8, length=128, new_tokens=2048, samples=8), RL),
}
