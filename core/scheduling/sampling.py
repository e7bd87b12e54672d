"""Sampling that depends only on the seed, the request and the position.

The repetition penalty first divides the positive logits of the sequence's tokens, and multiplies their others. A
token's weight is then the integer round(e^((logit - best) / temperature) * 2^40). Min-p, top-k and top-p, in that
order, each raise a threshold below which weights are dropped, so ties stay in. The draw picks a point on the running
sum of the kept weights, in the order of the tokens. A token that is scored stays in, whatever its weight.
"""

import hashlib
import math
from collections import Counter
from collections.abc import Mapping, Sequence
from functools import lru_cache
from threading import Lock
from typing import Any, NamedTuple

import numpy as np

from samesum.core.errors import require_positive_number
from samesum.core.numerics.constants import EXP_SUM_BITS, LOG2_E, MAX_VOCABULARY, fp32
from samesum.core.numerics.formats import next_power_of_two
from samesum.core.settings.filters import NO_FILTERS, Filters
from samesum.core.settings.sampling_params import PROCESSED, SamplingParams
from samesum.core.settings.stated import Stated, generation_keywords

_SCALE_LIMIT = 1e30  # keeps 0 * scale a number, and the scale above 0
_FEWEST_TOP = 8  # so that most counts share a graph


class Draw(NamedTuple):
    """What a step does with a row's logits. A step holds its rows' draws as float64, and each field as a column."""

    uniform: Any = -1.0  # in [0, 1), or negative for no sampling
    scale: Any = LOG2_E  # an fp32 number that turns logit - best into an exponent of 2
    inverse: Any = 1.0  # the same, for an exponent of e
    penalty: Any = 1.0
    lightest: Any = 0  # the smallest weight that min-p keeps
    top_k: Any = 0  # 0 keeps all
    top_p: Any = 1.0
    processed: Any = False  # whether logprobs are those that the sample is drawn with, and not the model's own
    top: Any = 0  # the likeliest tokens that are wanted with their logprobs
    entropy: Any = False  # whether the entropy is wanted: that of the model's own logits, at this temperature


GREEDY = Draw()


class Needs(NamedTuple):
    """The work that any of a step's draws asks for."""

    sampling: bool
    penalty: bool
    top_k: bool
    top_p: bool
    processed: bool
    top: int
    entropy: bool
    keeps_targets: bool  # a row scores its target under a threshold, which must not drop it

    @classmethod
    def of(cls, draws: np.ndarray) -> "Needs":
        """Find what these draws, an array [rows, fields of a `Draw`], need beyond a greedy choice."""
        is_used = Draw(*(draws != GREEDY).any(axis=0).tolist())
        columns = Draw(*draws.T)
        top = int(columns.top.max(initial=0))
        keeps_targets = False
        if is_used.processed and (is_used.lightest or is_used.top_k or is_used.top_p):
            has_threshold = (columns.lightest > 0) | (columns.top_k > 0) | (columns.top_p < 1)
            keeps_targets = bool((has_threshold & (columns.uniform < 0)).any())
        return cls(
            sampling=is_used.uniform,
            penalty=is_used.penalty,
            top_k=is_used.top_k,
            top_p=is_used.top_p,
            processed=is_used.processed,
            top=next_power_of_two(max(top, _FEWEST_TOP)) if top else 0,
            entropy=is_used.entropy,
            keeps_targets=keeps_targets,
        )


def _scale(value: float) -> float:
    """Clamp a positive factor to a safe range, and round it to fp32."""
    return fp32(min(max(value, 1 / _SCALE_LIMIT), _SCALE_LIMIT))


def logit_scales(temperature: float) -> tuple[float, float]:
    """Return the fp32 numbers that turn logit - best into an exponent of 2, and into one of e."""
    temperature = require_positive_number("the temperature", temperature)
    return _scale(LOG2_E / temperature), _scale(1 / temperature)


class Sampling(NamedTuple):
    """Makes a request's draws. With no `stream` the request is greedy, or scores."""

    shared: Draw  # by all its positions, apart from `uniform`
    stream: bytes = b""  # the key of its random numbers

    def draw(self, position: int) -> Draw:
        """Return the draw for the token at this position. Its random number is a keyed hash of the position."""
        if not self.stream:
            return self.shared
        digest = hashlib.blake2b(position.to_bytes(8, "little"), key=self.stream, digest_size=8).digest()
        uniform = (int.from_bytes(digest, "little") >> 11) / 2**53
        return Draw(uniform, *self.shared[1:])


def _filtering_draw(temperature: float, filters: Filters) -> Draw:
    """Return the fields of a draw that a positive temperature and the filters decide."""
    scale, inverse = logit_scales(temperature)
    return Draw(
        scale=scale,
        inverse=inverse,
        penalty=_scale(filters.repetition_penalty),
        lightest=math.ceil(filters.min_p * 2**EXP_SUM_BITS),
        top_k=min(filters.top_k, MAX_VOCABULARY),
        top_p=filters.top_p,
    )


def scoring_draw(temperature: float, filters: Filters = NO_FILTERS, *, top: int = 0, entropy: bool = False) -> Draw:
    """Return the draw that gives a target the processed logprob which the sampler would report for it."""
    is_processed = temperature != 1 or filters != NO_FILTERS
    return _filtering_draw(temperature, filters)._replace(processed=is_processed, top=top, entropy=entropy)


def scoring_at(
    temperature: float, filters: Filters = NO_FILTERS, *, top: int = 0, entropy: bool = False
) -> Sampling | None:
    """Return the sampling with this `scoring_draw`, or None for plain scores, which need none."""
    draw = scoring_draw(temperature, filters, top=top, entropy=entropy)
    return None if draw == GREEDY else Sampling(draw)


@lru_cache(maxsize=16)
def _shared_draw(params: SamplingParams) -> Draw:
    """Return the fields of a draw that are the same at every position."""
    if params.temperature:
        filters = Filters(params.top_k, params.top_p, params.min_p, params.repetition_penalty)
        draw = _filtering_draw(params.temperature, filters)
    else:
        draw = Draw(penalty=_scale(params.repetition_penalty))
    return draw._replace(processed=params.logprobs_mode == PROCESSED, top=params.logprobs or 0)


def sampling_of(params: SamplingParams, prompt: tuple[int, ...], seed: int, copy: int) -> Sampling | None:
    """Return the sampling of a prompt's sample, after `copy` others with this seed. Plain greedy decoding has none."""
    stream = hashlib.blake2b(repr((seed, prompt, copy)).encode()).digest() if params.temperature else b""
    draw = _shared_draw(params)
    return Sampling(draw, stream) if stream or draw != GREEDY else None


class Drawn(NamedTuple):
    """A request's sampling, and the settings that its result will state."""

    sampling: Sampling | None
    stated: Stated


Counted = dict[str, range]  # the copies that one call took, by the digest of their prompt


@lru_cache(maxsize=1)  # copies of a prompt follow each other
def _digest(prompt: tuple[int, ...]) -> str:
    return hashlib.blake2b(np.array(prompt, "<i4").tobytes(), digest_size=12).hexdigest()


class SampleCounts:
    """How many copies of each prompt have been sampled with no seed, by the prompt's digest.

    A later call goes on counting from there, so an RL loop that gives no seed gets new samples, and a rerun the same.
    """

    def __init__(self, counts: Mapping[str, int] | None = None) -> None:
        self._counts = dict(counts or {})
        self._lock = Lock()

    def as_dict(self) -> dict[str, int]:
        with self._lock:
            return dict(sorted(self._counts.items()))

    def draw(
        self, prompts: Sequence[tuple[int, ...]], params: Sequence[SamplingParams], default_seed: int
    ) -> tuple[list[Drawn], Counted]:
        """Give each request its sampling. Also return what that added to the counts, for `take_back`.

        A request is known by its seed, its tokens and how many copies came before it, so other prompts do not matter.
        """
        copies_in_call: Counter[object] = Counter()
        counted: Counted = {}
        drawn: list[Drawn] = []
        with self._lock:
            for prompt, settings in zip(prompts, params, strict=True):
                seed = default_seed if settings.seed is None else settings.seed
                copy = copies_in_call[seed, prompt]
                copies_in_call[seed, prompt] += 1
                if settings.temperature and settings.seed is None:
                    digest = _digest(prompt)
                    earlier = self._counts.get(digest, 0)
                    copy += earlier
                    counted[digest] = range(earlier, copy + 1)
                stated = Stated(generation_keywords(settings), seed if settings.temperature else None, copy)
                drawn.append(Drawn(sampling_of(settings, prompt, seed, copy), stated))
            self._counts |= {digest: copies.stop for digest, copies in counted.items()}
        return drawn, counted

    def take_back(self, counted: Counted) -> None:
        """Undo the counting of a call that gave no results, unless another call has counted on since."""
        with self._lock:
            for digest, copies in counted.items():
                if self._counts.get(digest) == copies.stop:
                    self._counts[digest] = copies.start
                    if not copies.start:
                        del self._counts[digest]


def samplings(
    prompts: Sequence[tuple[int, ...]], params: Sequence[SamplingParams], seed: int = 0
) -> list[Sampling | None]:
    """Give each request the sampling that it would get in an engine's first call."""
    drawn, _ = SampleCounts().draw(prompts, params, seed)
    return [sampling for sampling, _ in drawn]
