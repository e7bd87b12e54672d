"""Sampling that depends only on the seed, the request and the position.

A token's weight is the integer round(e^((logit - best) / temperature) * 2^40). Top-p keeps the heaviest weights until
they hold that share of the total, and all that tie with the last. The draw picks a point on the running sum of the
kept weights, in the order of the tokens.
"""

import hashlib
import math
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

from samesum.core.errors import InputError
from samesum.core.numerics.constants import LOG2_E, fp32

_SCALE_LIMIT = 1e30  # keeps 0 * scale a number, and the scale above 0


class Draw(NamedTuple):
    scale: float  # an fp32 number that turns logit - best into an exponent of 2; 0 takes the best token
    top_p: float
    uniform: float  # in [0, 1)


GREEDY = Draw(0.0, 1.0, 0.0)


@dataclass(frozen=True)
class Sampling:
    temperature: float
    top_p: float
    stream: bytes

    def draw(self, position: int) -> Draw:
        digest = hashlib.blake2b(position.to_bytes(8, "little"), key=self.stream, digest_size=8).digest()
        scale = fp32(min(max(LOG2_E / self.temperature, 1 / _SCALE_LIMIT), _SCALE_LIMIT))
        return Draw(scale, self.top_p, (int.from_bytes(digest, "little") >> 11) / 2**53)


def check_sampling(temperature: float, top_p: float) -> None:
    if not 0 <= temperature < math.inf:
        raise InputError(f"the temperature is {temperature}; use 0 or more")
    if not 0 < top_p <= 1:
        raise InputError(f"top-p is {top_p}; use a number above 0 and at most 1")


def samplings(
    prompts: Sequence[tuple[int, ...]], seeds: Sequence[int], temperature: float, top_p: float
) -> list[Sampling | None]:
    """A request is known by its seed, its tokens and how many copies came before it, so other prompts do not matter."""
    copies: Counter[object] = Counter()
    result: list[Sampling | None] = []
    for request in zip(seeds, prompts, strict=True):
        stream = hashlib.blake2b(repr((*request, copies[request])).encode()).digest()
        copies[request] += 1
        result.append(Sampling(temperature, top_p, stream) if temperature else None)
    return result
