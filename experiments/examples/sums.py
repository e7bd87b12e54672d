"""A task whose reward a program checks: sums of two small numbers."""

import random
import re
from collections.abc import Sequence

import numpy as np

from samesum import Generation

SMOLLM2 = "HuggingFaceTB/SmolLM2-135M-Instruct"
TEMPERATURE = 0.8
LEARNING_RATE = 3e-5  # at 1e-5, rounding to bf16 hides most of the first steps


def problems(count: int, seed: int, shots: int = 0) -> tuple[list[str], list[str]]:
    """Return `count` random prompts, and their answers. All begin with the same `shots` solved sums."""
    solved = "".join(f"The sum of {a} and {a + 3} is {2 * a + 3}.\n" for a in range(shots))
    draw = random.Random(seed)
    pairs = [(draw.randint(2, 19), draw.randint(2, 19)) for _ in range(count)]
    return [f"{solved}The sum of {a} and {b} is" for a, b in pairs], [str(a + b) for a, b in pairs]


def reward(text: str, answer: str) -> float:
    """Return 1 if the text's first number is the sum, 1/2 if it is off by one, and so on. No number earns 0."""
    number = re.search("[0-9]{1,9}", text)
    if not number:
        return 0.0
    return 1 / (1 + abs(int(number[0]) - int(answer)))


def advantages(rewards: Sequence[float], group: int) -> np.ndarray:
    """Return GRPO's advantages: each reward, standardised within the `group` consecutive samples of its prompt."""
    grouped = np.reshape(rewards, (-1, group))
    mean = grouped.mean(1, keepdims=True)
    deviation = grouped.std(1, ddof=1, keepdims=True)
    return ((grouped - mean) / (deviation + 1e-4)).ravel()


def loss_weights(samples: Sequence[Generation], rewards: Sequence[float], group: int) -> list[np.ndarray]:
    """Return the weights that `Trainer.step` takes for each sample's prompt and answer, to make a step of GRPO.

    On-policy, GRPO's gradient is that of the answers' mean logprob, weighted by the advantages. A prompt has no weight.
    """
    token_weights = advantages(rewards, group) / sum(len(sample.token_ids) for sample in samples)
    return [
        np.repeat([0, weight], [len(sample.prompt_token_ids) - 1, len(sample.token_ids)]).astype(np.float32)
        for sample, weight in zip(samples, token_weights, strict=True)
    ]
