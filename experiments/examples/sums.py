"""A task whose reward a program checks: sums of two small numbers."""

import random
import re
from collections.abc import Sequence

import numpy as np

SMOLLM2, TEMPERATURE = "HuggingFaceTB/SmolLM2-135M-Instruct", 0.8
LEARNING_RATE = 3e-5  # at 1e-5, rounding to bf16 hides most of the first steps


def problems(count: int, seed: int) -> tuple[list[str], list[str]]:
    """Prompts and their answers."""
    draw = random.Random(seed)
    pairs = [(draw.randint(2, 19), draw.randint(2, 19)) for _ in range(count)]
    return [f"The sum of {a} and {b} is" for a, b in pairs], [str(a + b) for a, b in pairs]


def reward(text: str, answer: str) -> float:
    """1 if the text's first number is the sum, 1/2 if it is off by one, and so on."""
    return 1 / (1 + abs(int(found[0]) - int(answer))) if (found := re.search("[0-9]{1,9}", text)) else 0.0


def advantages(rewards: Sequence[float], group: int) -> np.ndarray:
    """GRPO's: each reward against those of the other samples of its prompt."""
    grouped = np.reshape(rewards, (-1, group))
    return ((grouped - grouped.mean(1, keepdims=True)) / (grouped.std(1, ddof=1, keepdims=True) + 1e-4)).ravel()
