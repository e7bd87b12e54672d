"""A request's settings in the user's own terms, which its result states."""

from collections.abc import Mapping
from functools import lru_cache
from typing import Any, NamedTuple

from samesum.core.settings.filters import NO_FILTERS, Filters
from samesum.core.settings.sampling_params import SETTINGS, SamplingParams

_DEFAULTS = SamplingParams()
_STATED_APART = ("max_tokens", "seed", "n", "adapter")
_ONLY_WITH_TEMPERATURE = ("top_k", "top_p", "min_p")


class Stated(NamedTuple):
    """The keywords that decide a request's result and are not at their default, with its place among the samples."""

    keywords: Mapping[str, Any]  # as JSON values; many requests share one mapping
    seed: int | None = None  # None unless it samples
    copy: int = 0  # how many samples of the same prompt and seed came before it

    def as_json(self, max_tokens: int) -> dict[str, Any]:
        """Return the `sampling` of an origin. `max_tokens` is the request's, and 0 for a score."""
        length = {"max_tokens": max_tokens} if max_tokens else {}
        draw = {} if self.seed is None else {"seed": self.seed, "copy": self.copy}
        return {**length, **self.keywords, **draw}


@lru_cache(maxsize=16)
def generation_keywords(params: SamplingParams) -> dict[str, Any]:
    """Return the `keywords` of a generation. Settings that have no effect on it are left out."""
    left_out = _STATED_APART if params.temperature else _STATED_APART + _ONLY_WITH_TEMPERATURE
    values = {name: getattr(params, name) for name in SETTINGS if name not in left_out}
    values["ignore_eos"] = bool(params.ignore_eos)
    if params.logit_bias:
        values["logit_bias"] = {str(token): bias for token, bias in sorted(params.logit_bias.items())}
    return {
        name: list(value) if isinstance(value, tuple) else value
        for name, value in values.items()
        if value != getattr(_DEFAULTS, name)
    }


def score_keywords(temperature: float, filters: Filters, *, logprobs: int | None, entropy: bool) -> dict[str, Any]:
    """Return the `keywords` of a score."""
    values = {"temperature": float(temperature), **filters._asdict(), "logprobs": logprobs, "entropy": bool(entropy)}
    defaults = {"temperature": 1.0, **NO_FILTERS._asdict(), "logprobs": None, "entropy": False}
    return {name: value for name, value in values.items() if value != defaults[name]}
