"""The examples and the learning rate of each step of `samesum train`."""

import hashlib
import math
from collections.abc import Iterator
from dataclasses import dataclass
from itertools import count

SCHEDULES = ("constant", "linear", "cosine")
MOST_STEPS = 10**9


def batches(examples: int, size: int, seed: int | None) -> Iterator[list[int]]:
    """Yield each step's indices, epoch after epoch. An epoch's last batch may be short.

    With a seed, an epoch is sorted by a hash, whose order no library's release can change.
    """
    for epoch in count():
        order = list(range(examples))
        if seed is not None:
            order.sort(key=lambda index: hashlib.blake2b(f"{seed} {epoch} {index}".encode()).digest())
        yield from (order[first : first + size] for first in range(0, examples, size))


def _sine(angle: float) -> float:
    """Sum the series, for an angle from 0 to pi / 2. The C libraries round `math.sin` differently."""
    total = term = angle
    for power in range(3, 27, 2):
        term *= -angle * angle / (power * (power - 1))
        total += term
    return total


@dataclass(frozen=True)
class Schedule:
    """The learning rate rises over the warm-up. Unless it is constant, it then falls to 0 just after the last step."""

    kind: str  # one of `SCHEDULES`
    warmup_steps: int
    last_step: int

    def share_of_lr(self, step: int) -> float:
        """Return the factor for a step, which counts from 1."""
        if step <= self.warmup_steps:
            return step / self.warmup_steps
        if self.kind == "constant":
            return 1
        share_left = (self.last_step + 1 - step) / (self.last_step - self.warmup_steps)
        if self.kind == "linear":
            return share_left
        sine = _sine(share_left * math.pi / 2)
        return min(sine * sine, 1)  # which is (1 + cos(pi * the share that is done)) / 2
