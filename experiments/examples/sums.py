"""A task whose reward a program checks: sums of two small numbers."""

import random
from collections.abc import Sequence

import numpy as np

SMOLLM2, TEMPERATURE = "HuggingFaceTB/SmolLM2-135M-Instruct", 0.8


def problems(count: int, seed: int) -> tuple[list[str], list[str]]:
    """Prompts and their answers."""
    draw = random.Random(seed)
    pairs = [(draw.randint(2, 19), draw.randint(2, 19)) for _ in range(count)]
    return [f"Q: What is {a} + {b}?\nA:" for a, b in pairs], [str(a + b) for a, b in pairs]


def reward(text: str, answer: str) -> float:
    """For the right sum, and a little for being brief."""
    return float(answer in text.replace(".", " ").split()) - len(text) / 100


def advantages(rewards: Sequence[float], group: int) -> np.ndarray:
    """GRPO's: each reward against those of the other samples of its prompt."""
    grouped = np.reshape(rewards, (-1, group))
    return ((grouped - grouped.mean(1, keepdims=True)) / (grouped.std(1, ddof=1, keepdims=True) + 1e-4)).ravel()
