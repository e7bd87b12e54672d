"""Checks a call's prompts and settings against a loaded model, and turns them into requests."""

from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from typing import Any, NamedTuple

from samesum.core.adapters.versions import AdapterVersion
from samesum.core.errors import InputError, placed
from samesum.core.model.generation import listed
from samesum.core.scheduling.constraints import constraints_of, is_constrained
from samesum.core.scheduling.demand import require_room, room_for_new_tokens
from samesum.core.scheduling.requests import Request
from samesum.core.scheduling.sampling import Counted, scoring_at
from samesum.core.settings.filters import NO_FILTERS, Filters, checked_entropy
from samesum.core.settings.sampling_params import (
    MAX_SAMPLES_IN_A_CALL,
    SETTINGS,
    AdapterChoice,
    SamplingParams,
    adapter_choice,
    adapters_for,
    changed,
    has_grammar,
)
from samesum.core.settings.stated import Stated, score_keywords
from samesum.core.text.prompts import Prompt, tokens_of
from samesum.loaded import LoadedModel

_ONLY_FOR_SAMPLING = tuple(name for name in SETTINGS if name != "adapter")


class Work(NamedTuple):
    """The checked requests of one call."""

    prompts: list[Prompt]  # for each request, the prompt that it came from
    requests: list[Request]
    counted: Counted  # what it added to the counts of samples


def work_to_score(
    model: LoadedModel,
    prompts: Sequence[Prompt],
    *,
    temperature: float = 1.0,
    filters: Filters = NO_FILTERS,
    logprobs: int | None = None,
    entropy: bool = False,
    last_is_free: bool = False,
    adapter: Any = None,
) -> Work:
    """Check and tokenize the prompts, and make a request to score each. The options are those of `Engine.score`.

    The last token is only a target, so with `last_is_free` it need not fit the context. `adapter` is one for all
    prompts or one for each.
    """
    top = SamplingParams(logprobs=logprobs).logprobs
    sampling = scoring_at(temperature, filters, top=top or 0, entropy=checked_entropy(entropy))
    extra_tokens = -1 if last_is_free else 0
    token_lists = [tokens_of(prompt, model.tokenizer, model.checkpoint.spec, extra_tokens) for prompt in prompts]
    ignored = [name for name in _ONLY_FOR_SAMPLING if any(name in prompt.id_and_settings for prompt in prompts)]
    if ignored:
        model.warn_once(f"these fields of the prompts have no effect on scores: {', '.join(ignored)}")
    adapters = map(partial(_adapter_of, model), prompts, adapters_for(len(prompts), adapter))
    stated = Stated(score_keywords(temperature, filters, logprobs=top, entropy=entropy))
    requests = [
        Request(tokens, sampling=sampling, top_logprobs=top, adapter=version, stated=stated)
        for tokens, version in zip(token_lists, adapters, strict=True)
    ]
    for prompt, request in zip(prompts, requests, strict=True):
        require_room(prompt.where, request, model.settings)
    return Work(list(prompts), requests, {})


def _adapter_of(model: LoadedModel, prompt: Prompt, call_choice: AdapterChoice) -> AdapterVersion | None:
    """Return the adapter that a prompt runs with: the one that it names itself, or else the call's."""
    choice = prompt.id_and_settings.get("adapter", call_choice)
    if choice is None:
        return model.adapters.default
    with placed(prompt.where):
        return model.adapters.chosen(adapter_choice(choice))


def _params_of(model: LoadedModel, prompt: Prompt, call_params: SamplingParams) -> SamplingParams:
    """Return the call's settings with the prompt's own fields in their place, and check them against the model."""
    with placed(prompt.where):
        params = changed(call_params, prompt.id_and_settings)
        vocabulary = model.checkpoint.spec.vocabulary
        if (token := max(params.stop_token_ids or (0,))) >= vocabulary:
            raise InputError(f"stop token {token} is out of range; the vocabulary is 0 to {vocabulary - 1}")
        if (params.stop or has_grammar(params)) and not model.backend.detokenizer:
            model.backend.detokenizer = model.tokenizer.detokenizer
    if not params.temperature and (params.n > 1 or params.top_k or params.top_p < 1 or params.min_p):
        model.warn_once("temperature 0 is greedy: n gives copies, and top-k, top-p and min-p have no effect")
    return params


def _request_to_continue(model: LoadedModel, prompt: Prompt, params: SamplingParams) -> Request:
    """Tokenize a prompt, check its constraints, and make its request, which has no `sampling` yet."""
    spec = model.checkpoint.spec
    end_tokens = model.checkpoint.generation.end_tokens
    max_tokens = params.max_tokens or max(params.min_tokens, 1)
    tokens = tokens_of(prompt, model.tokenizer, spec, max_tokens)
    if params.max_tokens is None:
        max_tokens = max(max_tokens, room_for_new_tokens(len(tokens), spec.context, model.settings))
    constraints = None
    if is_constrained(params):
        with placed(prompt.where):
            constraints = constraints_of(params, spec.vocabulary, end_tokens, model.backend.detokenizer)
    return Request(
        prompt=tokens,
        max_tokens=max_tokens,
        end_tokens=() if params.ignore_eos else end_tokens,
        stop_tokens=tuple(params.stop_token_ids or ()),
        stop_texts=tuple(params.stop or ()),
        top_logprobs=params.logprobs,
        adapter=_adapter_of(model, prompt, params.adapter),
        constraints=constraints,
    )


def work_to_continue(
    model: LoadedModel, prompts: Sequence[Prompt], params: Sequence[SamplingParams], *, for_text: bool = True
) -> Work:
    """Make the requests, with a prompt's n copies after each other, and count those that are sampled with no seed.

    `for_text` says that someone will read the text, and may expect the checkpoint's own generation settings.
    """
    params = [_params_of(model, prompt, shared) for prompt, shared in zip(prompts, params, strict=True)]
    if (total := sum(settings.n for settings in params)) > MAX_SAMPLES_IN_A_CALL:
        raise InputError(
            f"{total:,} samples are more than the limit of {MAX_SAMPLES_IN_A_CALL:,} in one call; "
            "lower n, or give fewer prompts at a time"
        )
    prompt_by_copy: list[Prompt] = []
    params_by_copy: list[SamplingParams] = []
    requests: list[Request] = []
    for prompt, settings in zip(prompts, params, strict=True):
        request = _request_to_continue(model, prompt, settings)
        require_room(prompt.where, request, model.settings)
        prompt_by_copy += [prompt] * settings.n
        params_by_copy += [settings] * settings.n
        requests += [request] * settings.n
    if for_text:
        model.tokenizer.decode([])  # one that cannot be read must not show only after the work
        _warn_of_generation_settings(model, params)
    token_lists = [request.prompt for request in requests]
    drawn, counted = model.sample_counts.draw(token_lists, params_by_copy, model.options.seed)
    requests = [
        replace(request, sampling=sampling, stated=stated)
        for request, (sampling, stated) in zip(requests, drawn, strict=True)
    ]
    return Work(prompt_by_copy, requests, counted)


def _warn_of_generation_settings(model: LoadedModel, params: Sequence[SamplingParams]) -> None:
    """Warn of those of the checkpoint's generation settings that this call does not apply."""
    left_out: dict[str, Any] = {}
    for settings in dict.fromkeys(params):
        left_out |= model.checkpoint.generation.not_applied(settings)
    if left_out:
        model.warn_once(f"these generation settings of {model.checkpoint.name} are not applied: {listed(left_out)}")
