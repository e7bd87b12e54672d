"""How a prompt is continued, under vLLM's names."""

import math
from collections.abc import Iterable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, fields, replace
from functools import lru_cache
from typing import Any

from samesum.core.errors import InputError, require_choice, require_positive, whole_number

RAW, PROCESSED = LOGPROBS_MODES = ("raw_logprobs", "processed_logprobs")
MAX_SAMPLES = 1 << 14
MAX_SAMPLES_IN_A_CALL = 1 << 22  # each takes some kilobytes of the host's memory
MAX_TOP_LOGPROBS = 1024


def _number(what: str, value: Any) -> float:
    with suppress(TypeError, ValueError):
        if not isinstance(value, str | bool):
            return float(value)
    raise InputError(f"{what} is {value!r:.40}; use a number")


def _whole(what: str, value: Any, least: float = -math.inf, most: float = math.inf) -> int:
    if (number := whole_number(value)) is None or not least <= number <= most:
        limits = f" from {least} to {most}" if most < math.inf else f" of at least {least}" * (least > -math.inf)
        raise InputError(f"{what} is {value!r:.40}; use a whole number{limits}")
    return number


def _listed(given: Any) -> tuple[Any, ...]:
    """None, one value, or several."""
    given = given.tolist() if hasattr(given, "tolist") else given
    if isinstance(given, Iterable) and not isinstance(given, str | bytes):
        return tuple(given)
    return () if given is None else (given,)


@dataclass(frozen=True, kw_only=True)
class SamplingParams:
    """It is greedy at temperature 0. With no `seed` it takes the engine's, and each call gets new samples."""

    max_tokens: int = 16
    temperature: float = 0.0
    top_p: float = 1.0
    seed: int | None = None
    ignore_eos: bool = False
    n: int = 1
    top_k: int = 0  # 0 and -1 keep all
    min_p: float = 0.0
    repetition_penalty: float = 1.0
    stop: str | Sequence[str] | None = ()
    stop_token_ids: Sequence[int] | None = ()
    logprobs: int | None = None  # of so many of the likeliest tokens too
    logprobs_mode: str = RAW

    def __post_init__(self) -> None:
        checked = {
            "max_tokens": require_positive("max_tokens", self.max_tokens),
            "temperature": _number("the temperature", self.temperature),
            "top_p": _number("top-p", self.top_p),
            "seed": None if self.seed is None else _whole("the seed", self.seed),
            "n": _whole("n", self.n, 1, MAX_SAMPLES),
            "top_k": max(_whole("top-k", self.top_k, -1), 0),
            "min_p": _number("min-p", self.min_p),
            "repetition_penalty": _number("the repetition penalty", self.repetition_penalty),
            "stop": _listed(self.stop),
            "stop_token_ids": tuple(_whole("a stop token", token, 0) for token in _listed(self.stop_token_ids)),
            "logprobs": None if self.logprobs is None else _whole("logprobs", self.logprobs, 0, MAX_TOP_LOGPROBS),
        }
        for name, value in checked.items():
            object.__setattr__(self, name, value)
        require_choice("logprobs_mode", self.logprobs_mode, LOGPROBS_MODES)
        if self.ignore_eos not in (False, True, None):
            raise InputError(f"ignore_eos is {self.ignore_eos!r:.40}; use true or false")
        if not 0 <= self.temperature < math.inf:
            raise InputError(f"the temperature is {self.temperature}; use 0 or more")
        if not 0 < self.top_p <= 1:
            raise InputError(f"top-p is {self.top_p}; use a number above 0 and at most 1")
        if not 0 <= self.min_p <= 1:
            raise InputError(f"min-p is {self.min_p}; use a number from 0 to 1")
        if not 0 < self.repetition_penalty < math.inf:
            raise InputError(
                f"the repetition penalty is {self.repetition_penalty}; use a number above 0, or 1 for none"
            )
        if not all(isinstance(text, str) and text for text in self.stop or ()):
            raise InputError(f"stop is {self.stop!r:.40}; give texts that are not empty")


SETTINGS = tuple(setting.name for setting in fields(SamplingParams))


def changed(params: SamplingParams, given: Mapping[str, Any]) -> SamplingParams:
    """By those entries that name a field."""
    changes = {name: given[name] for name in SETTINGS if name in given}
    return replace(params, **changes) if changes else params


def require_settings(names: Iterable[str]) -> None:
    if unknown := sorted(set(names) - set(SETTINGS)):
        raise InputError(f"there is no setting {unknown[0]}; use {', '.join(SETTINGS)}")


def _for_each(what: str, given: Any, count: int) -> list[Any]:
    if isinstance(given, str | Mapping) or not isinstance(given, Iterable) or whole_number(given) is not None:
        return [given] * count
    if len(listed := list(given)) != count:
        raise InputError(f"there are {len(listed)} {what} for {count} prompts; give one, or one for each")
    return listed


def params_for(count: int, params: Any, keywords: Mapping[str, Any]) -> list[SamplingParams]:
    """For so many prompts, from a call's arguments. Its `seed` also serves `params` that have none."""
    require_settings(keywords)
    shared = SamplingParams(**{name: value for name, value in keywords.items() if name != "seed"})
    if params is not None and (both := [x for x in SETTINGS if getattr(shared, x) != getattr(SamplingParams(), x)]):
        raise InputError(f"{both[0]} has no effect beside params; put it in them")
    chosen = _for_each("params", shared if params is None else params, count)
    if wrong := [own for own in chosen if not isinstance(own, SamplingParams)]:
        raise InputError(f"params has a {type(wrong[0]).__name__}; give samesum.SamplingParams")
    seeded = lru_cache(maxsize=1)(lambda own, seed: replace(own, seed=seed))
    seeds = [x if x is None else _whole("the seed", x) for x in _for_each("seeds", keywords.get("seed"), count)]
    return [seeded(own, seed) if own.seed is None else own for own, seed in zip(chosen, seeds, strict=True)]
