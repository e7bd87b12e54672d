"""How a prompt is continued, under vLLM's names."""

import math
from collections.abc import Iterable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, fields, replace
from functools import lru_cache
from typing import Any, Literal

from samesum.core.errors import InputError, require_choice, require_positive, whole_number
from samesum.core.settings.grammar_values import checked_choice, checked_regex, checked_schema

RAW, PROCESSED = LOGPROBS_MODES = ("raw_logprobs", "processed_logprobs")
MAX_SAMPLES = 1 << 14
MAX_SAMPLES_IN_A_CALL = 1 << 22  # each takes some kilobytes of the host's memory
MAX_TOP_LOGPROBS = 1024
MAX_BIASED_TOKENS = 1024
MAX_BIAS = 100.0
MAX_COUNT_PENALTY = 2.0
GRAMMARS = ("json_schema", "regex", "choice")

AdapterChoice = str | Literal[False] | None  # a loaded adapter's name, False for the base model, None for the default


def _number(what: str, value: Any) -> float:
    """Return a value as a float, or refuse it. `what` names it in the error."""
    with suppress(TypeError, ValueError, OverflowError):
        if not isinstance(value, str | bool):
            return float(value)
    raise InputError(f"{what} is {value!r:.40}; use a number")


def _whole(what: str, value: Any, least: float = -math.inf, most: float = math.inf) -> int:
    """Return a value as an int from `least` to `most`, or refuse it. `what` names it in the error."""
    number = whole_number(value)
    if number is not None and least <= number <= most:
        return number
    limits = ""
    if most < math.inf:
        limits = f" from {least} to {most}"
    elif least > -math.inf:
        limits = f" of at least {least}"
    raise InputError(f"{what} is {value!r:.40}; use a whole number{limits}")


def _listed(values: Any) -> tuple[Any, ...]:
    """Turn None, one value, or several values into a tuple."""
    values = values.tolist() if hasattr(values, "tolist") else values
    if isinstance(values, Iterable) and not isinstance(values, str | bytes):
        return tuple(values)
    return () if values is None else (values,)


def _count_penalty(name: str, value: Any) -> float:
    """Return the presence or the frequency penalty as a float, or refuse it."""
    penalty = _number(name, value)
    if not abs(penalty) <= MAX_COUNT_PENALTY:
        raise InputError(f"{name} is {penalty}; use a number from {-MAX_COUNT_PENALTY:g} to {MAX_COUNT_PENALTY:g}")
    return penalty


def _biases(logit_bias: Any) -> dict[int, float] | None:
    """Return a copy of `logit_bias` with its biases clamped, or None if it is empty. JSON has its tokens as texts."""
    if logit_bias is None:
        return None
    if not isinstance(logit_bias, Mapping):
        raise InputError(f"logit_bias is {logit_bias!r:.40}; give a dict from tokens to numbers")
    if len(logit_bias) > MAX_BIASED_TOKENS:
        raise InputError(f"logit_bias has {len(logit_bias):,} tokens; give at most {MAX_BIASED_TOKENS:,}")
    biases = {}
    for key, value in logit_bias.items():
        is_numeral = isinstance(key, str) and key.isdecimal() and len(key) < 20
        token = _whole("a token in logit_bias", int(key) if is_numeral else key, 0)
        bias = _number(f"the logit_bias of token {token}", value)
        if math.isnan(bias):
            raise InputError(f"the logit_bias of token {token} is nan; use a number")
        biases[token] = min(max(bias, -MAX_BIAS), MAX_BIAS)
    return biases or None


def _allowed_tokens(tokens: Any) -> tuple[int, ...] | None:
    """Return `allowed_token_ids` in ascending order, each once."""
    if tokens is None:
        return None
    allowed = {_whole("a token in allowed_token_ids", token, 0) for token in _listed(tokens)}
    if not allowed:
        raise InputError("allowed_token_ids is empty; give some tokens, or None to allow all")
    return tuple(sorted(allowed))


def adapter_choice(value: Any) -> AdapterChoice:
    """Return a value that chooses one adapter, or refuse it."""
    if value is None or value is False or isinstance(value, str):
        return value
    raise InputError(f"adapter is {value!r:.40}; give the name of a loaded adapter, or False for the base model")


@dataclass(frozen=True, kw_only=True)
class SamplingParams:
    """How a prompt is continued. A value that is out of range raises an `InputError`.

    Attributes:
        max_tokens: The most tokens to generate. With None it is as many as the context and the KV cache have room for.
        temperature: The divisor of the logits. At 0, decoding is greedy.
        top_p: Sample only from the likeliest tokens whose probabilities add up to this.
        seed: The seed of the samples. With None the engine's seed is used, and each call gets new samples.
        ignore_eos: Whether to go on after the model's end tokens.
        n: The number of samples for each prompt.
        top_k: Sample only from this many of the likeliest tokens. 0 and -1 keep all.
        min_p: Leave out tokens whose probability is less than this share of the likeliest token's.
        repetition_penalty: The penalty for tokens that have already appeared. 1 means none.
        stop: One or several texts that end a sample.
        stop_token_ids: Tokens that end a sample.
        logprobs: If set, also return the logprobs of this many of the likeliest tokens at each position.
        logprobs_mode: "raw_logprobs" for the model's own distribution, or "processed_logprobs" for the one that is
            sampled from.
        adapter: The name of a loaded adapter, or False for the base model. With None it is the engine's default: the
            adapter that it was opened with or is learning, if any.
        min_tokens: So many tokens come before an end token, a stop token or a stop text can end the sample.
        presence_penalty: What the logit of a token loses once it has been generated, from -2 to 2.
        frequency_penalty: What the logit of a token loses for each time that it has been generated, from -2 to 2.
        logit_bias: What is added to the logits of up to 1,024 tokens. Each bias is clamped to between -100 and 100.
        allowed_token_ids: The only tokens that may be generated.
        json_schema: A JSON schema that the text must follow, as a dict or as JSON. It is kept as JSON.
        regex: A regular expression that the whole text must match.
        choice: The texts of which the sample must be one. Only one of these three may be set.
    """

    max_tokens: int | None = 16
    temperature: float = 0.0
    top_p: float = 1.0
    seed: int | None = None
    ignore_eos: bool = False
    n: int = 1
    top_k: int = 0
    min_p: float = 0.0
    repetition_penalty: float = 1.0
    stop: str | Sequence[str] | None = ()
    stop_token_ids: Sequence[int] | None = ()
    logprobs: int | None = None
    logprobs_mode: str = RAW
    adapter: AdapterChoice = None
    min_tokens: int = 0
    presence_penalty: float = 0.0
    frequency_penalty: float = 0.0
    logit_bias: Mapping[int, float] | None = field(default=None, hash=False)
    allowed_token_ids: Sequence[int] | None = field(default=None, hash=False)  # which would be slow to hash
    json_schema: Mapping[str, Any] | str | None = None
    regex: str | None = None
    choice: Sequence[str] | None = None

    def __post_init__(self) -> None:
        checked = {
            "max_tokens": None if self.max_tokens is None else require_positive("max_tokens", self.max_tokens),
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
            "adapter": adapter_choice(self.adapter),
            "min_tokens": _whole("min_tokens", self.min_tokens, 0),
            "presence_penalty": _count_penalty("presence_penalty", self.presence_penalty),
            "frequency_penalty": _count_penalty("frequency_penalty", self.frequency_penalty),
            "logit_bias": _biases(self.logit_bias),
            "allowed_token_ids": _allowed_tokens(self.allowed_token_ids),
            "json_schema": checked_schema(self.json_schema),
            "regex": checked_regex(self.regex),
            "choice": checked_choice(self.choice),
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
        if self.max_tokens is not None and self.min_tokens > self.max_tokens:
            raise InputError(f"min_tokens is {self.min_tokens}; use at most max_tokens, which is {self.max_tokens}")
        if len(grammars := [name for name in GRAMMARS if getattr(self, name) is not None]) > 1:
            raise InputError(f"{' and '.join(grammars)} are set together; give only one of them")


def has_grammar(params: SamplingParams) -> bool:
    """Say whether `json_schema`, `regex` or `choice` is set."""
    return params.json_schema is not None or params.regex is not None or params.choice is not None


SETTINGS = tuple(setting.name for setting in fields(SamplingParams))
_ONE_FOR_EACH = ("seed", "adapter")  # the keywords of a call that may differ by prompt


def changed(params: SamplingParams, entries: Mapping[str, Any]) -> SamplingParams:
    """Return `params` with the values of those `entries` that name one of its fields."""
    changes = {name: entries[name] for name in SETTINGS if name in entries}
    return replace(params, **changes) if changes else params


def require_settings(names: Iterable[str]) -> None:
    """Refuse any name that is not a field of `SamplingParams`."""
    if unknown := sorted(set(names) - set(SETTINGS)):
        raise InputError(f"there is no setting {unknown[0]}; use {', '.join(SETTINGS)}")


def _for_each(what: str, values: Any, count: int) -> list[Any]:
    """Return a value for each of `count` prompts, from one value for all or from a sequence of that length."""
    if isinstance(values, str | Mapping) or not isinstance(values, Iterable) or whole_number(values) is not None:
        return [values] * count
    if len(listed := list(values)) != count:
        raise InputError(f"there are {len(listed)} {what} for {count} prompts; give one, or one for each")
    return listed


def adapters_for(count: int, adapter: Any) -> list[AdapterChoice]:
    """Return the adapter of each of `count` prompts, from a call's one for all or one for each."""
    return [adapter_choice(choice) for choice in _for_each("adapters", adapter, count)]


def params_for(count: int, params: Any, keywords: Mapping[str, Any]) -> list[SamplingParams]:
    """Return the sampling parameters of each of `count` prompts, from a call's `params` and keyword arguments.

    `params` is None, one `SamplingParams`, or one for each prompt. The keywords `seed` and `adapter` are one for all
    or one for each, and also apply to `params` that have none. Other keywords cannot be set together with `params`.
    """
    require_settings(keywords)
    from_keywords = SamplingParams(**{name: value for name, value in keywords.items() if name not in _ONE_FOR_EACH})
    if params is not None:
        defaults = SamplingParams()
        for name in SETTINGS:
            if getattr(from_keywords, name) != getattr(defaults, name):
                raise InputError(f"{name} has no effect beside params; put it in them")
    per_prompt = _for_each("params", from_keywords if params is None else params, count)
    for entry in per_prompt:
        if not isinstance(entry, SamplingParams):
            raise InputError(f"params has a {type(entry).__name__}; give samesum.SamplingParams")

    seeds = _for_each("seeds", keywords.get("seed"), count)
    seeds = [None if seed is None else _whole("the seed", seed) for seed in seeds]
    adapters = adapters_for(count, keywords.get("adapter"))

    @lru_cache(maxsize=1)  # neighbouring prompts are usually alike, and then share one checked copy
    def completed(entry: SamplingParams, seed: int | None, adapter: AdapterChoice) -> SamplingParams:
        return replace(
            entry,
            seed=seed if entry.seed is None else entry.seed,
            adapter=adapter if entry.adapter is None else entry.adapter,
        )

    return [
        entry if seed is None and adapter is None else completed(entry, seed, adapter)
        for entry, seed, adapter in zip(per_prompt, seeds, adapters, strict=True)
    ]
