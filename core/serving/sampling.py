"""Sampling that depends only on the seed, the request and the position.

The repetition penalty first divides the positive logits of the sequence's tokens, and multiplies their others. A
token's weight is then the integer round(e^((logit - best) / temperature) * 2^40). Min-p, top-k and top-p, in that
order, each raise a threshold below which weights are dropped, so ties stay in. The draw picks a point on the running
sum of the kept weights, in the order of the tokens.
"""

import hashlib
import math
from collections import Counter
from collections.abc import Sequence
from functools import lru_cache
from typing import Any, NamedTuple

import numpy as np

from samesum.core.errors import require_positive_number
from samesum.core.numerics.constants import EXP_SUM_BITS, LOG2_E, MAX_VOCABULARY, fp32
from samesum.core.numerics.formats import next_power_of_two
from samesum.core.serving.params import PROCESSED, SamplingParams

_SCALE_LIMIT = 1e30  # keeps 0 * scale a number, and the scale above 0
_FEWEST_TOP = 8  # so that most counts share a graph


class Draw(NamedTuple):
    """What a step does with a row's logits. A step holds its rows' draws as float64, and each field as a column."""

    uniform: Any = -1.0  # in [0, 1), or negative for no sampling
    scale: Any = LOG2_E  # an fp32 number that turns logit - best into an exponent of 2
    inverse: Any = 1.0  # and into one of e
    penalty: Any = 1.0
    lightest: Any = 0  # weight that min-p keeps
    top_k: Any = 0  # 0 keeps all
    top_p: Any = 1.0
    processed: Any = False  # whether logprobs are those that the sample is drawn with, and not the model's own
    top: Any = 0  # the likeliest tokens that are wanted with their logprobs


GREEDY = Draw()


class Needs(NamedTuple):
    """The work that any of a step's draws asks for."""

    sampling: bool
    penalty: bool
    top_k: bool
    top_p: bool
    processed: bool
    top: int

    @classmethod
    def of(cls, draws: np.ndarray) -> "Needs":
        differs, top = Draw(*(draws != GREEDY).any(axis=0).tolist()), int(Draw(*draws.T).top.max(initial=0))
        most = next_power_of_two(max(top, _FEWEST_TOP)) if top else 0
        return cls(differs.uniform, differs.penalty, differs.top_k, differs.top_p, differs.processed, most)


def _scale(value: float) -> float:
    return fp32(min(max(value, 1 / _SCALE_LIMIT), _SCALE_LIMIT))


def logit_scales(temperature: float) -> tuple[float, float]:
    """The fp32 numbers that turn logit - best into an exponent of 2, and into one of e."""
    temperature = require_positive_number("the temperature", temperature)
    return _scale(LOG2_E / temperature), _scale(1 / temperature)


class Sampling(NamedTuple):
    """A request's draws. With no `stream` it is greedy, or scores."""

    shared: Draw
    stream: bytes = b""

    def draw(self, position: int) -> Draw:
        if not self.stream:
            return self.shared
        digest = hashlib.blake2b(position.to_bytes(8, "little"), key=self.stream, digest_size=8).digest()
        return Draw((int.from_bytes(digest, "little") >> 11) / 2**53, *self.shared[1:])


def scoring_at(temperature: float) -> Sampling | None:
    scale, inverse = logit_scales(temperature)
    return None if temperature == 1 else Sampling(Draw(scale=scale, inverse=inverse, processed=True))


@lru_cache(maxsize=16)
def _shared_draw(params: SamplingParams) -> Draw:
    draw = Draw(
        penalty=_scale(params.repetition_penalty), processed=params.logprobs_mode == PROCESSED, top=params.logprobs or 0
    )
    if not params.temperature:
        return draw
    (scale, inverse), lightest = logit_scales(params.temperature), math.ceil(params.min_p * 2**EXP_SUM_BITS)
    top_k = min(params.top_k, MAX_VOCABULARY)
    return draw._replace(scale=scale, inverse=inverse, lightest=lightest, top_k=top_k, top_p=params.top_p)


def samplings(
    prompts: Sequence[tuple[int, ...]], params: Sequence[SamplingParams], seed: int = 0
) -> list[Sampling | None]:
    """A request is known by its seed, its tokens and how many copies came before it, so other prompts do not matter."""
    copies: Counter[object] = Counter()
    result: list[Sampling | None] = []
    for prompt, own in zip(prompts, params, strict=True):
        known_by, draw = (seed if own.seed is None else own.seed, prompt), _shared_draw(own)
        stream = hashlib.blake2b(repr((*known_by, copies[known_by])).encode()).digest() if own.temperature else b""
        copies[known_by] += 1
        result.append(Sampling(draw, stream) if stream or draw != GREEDY else None)
    return result
