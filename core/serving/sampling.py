"""Sampling that depends only on the seed, the request and the position.

A token's weight is the integer round(e^((logit - best) / temperature) * 2^40). Top-p keeps the heaviest weights until
they hold that share of the total, and all that tie with the last. The draw picks a point on the running sum of the
kept weights, in the order of the tokens.
"""

import hashlib
import math
from collections import Counter
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, fields, replace
from typing import Any, NamedTuple

from samesum.core.errors import InputError, require_positive, require_positive_number, whole_number
from samesum.core.numerics.constants import LOG2_E, fp32

_SCALE_LIMIT = 1e30  # keeps 0 * scale a number, and the scale above 0


class Draw(NamedTuple):
    scale: float  # an fp32 number that turns logit - best into an exponent of 2; 0 takes the best token
    top_p: float
    uniform: float  # in [0, 1)


GREEDY = Draw(0.0, 1.0, 0.0)


def _scale(value: float) -> float:
    return fp32(min(max(value, 1 / _SCALE_LIMIT), _SCALE_LIMIT))


def logit_scales(temperature: float) -> tuple[float, float]:
    """The fp32 numbers that turn logit - best into an exponent of 2, and into one of e."""
    temperature = require_positive_number("the temperature", temperature)
    return _scale(LOG2_E / temperature), _scale(1 / temperature)


@dataclass(frozen=True)
class Sampling:
    temperature: float
    top_p: float
    stream: bytes

    def draw(self, position: int) -> Draw:
        digest = hashlib.blake2b(position.to_bytes(8, "little"), key=self.stream, digest_size=8).digest()
        return Draw(logit_scales(self.temperature)[0], self.top_p, (int.from_bytes(digest, "little") >> 11) / 2**53)


def _number(what: str, value: Any) -> float:
    with suppress(TypeError, ValueError):
        if not isinstance(value, str | bool):
            return float(value)
    raise InputError(f"{what} is {value!r:.40}; use a number")


@dataclass(frozen=True, kw_only=True)
class SamplingParams:
    """How a prompt is continued. It is greedy at temperature 0."""

    max_tokens: int = 16
    temperature: float = 0.0
    top_p: float = 1.0
    seed: int = 0
    ignore_eos: bool = False

    def __post_init__(self) -> None:
        if (seed := whole_number(self.seed)) is None:
            raise InputError(f"the seed is {self.seed!r:.40}; use a whole number")
        if self.ignore_eos not in (False, True, None):
            raise InputError(f"ignore_eos is {self.ignore_eos!r:.40}; use true or false")
        checked = {
            "max_tokens": require_positive("max_tokens", self.max_tokens),
            "temperature": _number("the temperature", self.temperature),
            "top_p": _number("top-p", self.top_p),
            "seed": seed,
        }
        for name, value in checked.items():
            object.__setattr__(self, name, value)
        if not 0 <= self.temperature < math.inf:
            raise InputError(f"the temperature is {self.temperature}; use 0 or more")
        if not 0 < self.top_p <= 1:
            raise InputError(f"top-p is {self.top_p}; use a number above 0 and at most 1")

    def changed(self, given: Mapping[str, Any]) -> "SamplingParams":
        """By those entries that name a field."""
        changes = {name: given[name] for name in SETTINGS if name in given}
        return replace(self, **changes) if changes else self


SETTINGS = tuple(setting.name for setting in fields(SamplingParams))


def samplings(prompts: Sequence[tuple[int, ...]], params: Sequence[SamplingParams]) -> list[Sampling | None]:
    """A request is known by its seed, its tokens and how many copies came before it, so other prompts do not matter."""
    copies: Counter[object] = Counter()
    result: list[Sampling | None] = []
    for prompt, own in zip(prompts, params, strict=True):
        stream = hashlib.blake2b(repr((own.seed, prompt, copies[own.seed, prompt])).encode()).digest()
        copies[own.seed, prompt] += 1
        result.append(Sampling(own.temperature, own.top_p, stream) if own.temperature else None)
    return result
