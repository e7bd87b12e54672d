"""Looks for the likely cause of a mismatch, by tests that cost little."""

import time
from collections.abc import Iterator
from contextlib import closing, suppress
from dataclasses import replace
from typing import Any

from samesum.core.errors import InputError
from samesum.core.numerics import fp8
from samesum.core.numerics.arithmetics import EXACT
from samesum.core.numerics.constants import BITS_VERSION
from samesum.core.numerics.formats import DTYPES
from samesum.core.origins import Origin
from samesum.core.scheduling.requests import Request, Result
from samesum.core.settings.sampling_params import PROCESSED
from samesum.loaded import LoadedModel
from samesum.verify.durations import seconds_for
from samesum.verify.models import MissingError, Models
from samesum.verify.prefills import Part, first_request, mismatches, prefill_of

_TOKENS_AS_EVIDENCE = 4  # from the mismatch on, which other settings must give too
_LARGEST_LONE_ROUNDING = 1e-3  # another card may change the last bits of one logprob, and leave the others
_DIFFERENT_ARITHMETICS = ("hopper", EXACT, "ampere")  # in 16 bits, each other card has one of these


def _cause_in_draws(model: LoadedModel, part: Part, prefill: Request, result: Result, first: int) -> str | None:
    """Explain a wrong token at the index `first`, if the logprobs show that the model is the stated one."""
    claim = part.claim
    assert claim.origin
    logprobs = claim.per_token.get("logprobs")
    tokens = list(claim.tokens[part.start : part.stop])
    wrong = sum(stated != drawn for stated, drawn in zip(tokens, result.tokens, strict=True))
    counted = f"{wrong} of its {len(tokens)} tokens are not those that the sampler draws"
    if logprobs is None:
        return f"{counted}, and it has no logprobs to show why"
    if claim.origin.sampling.get("logprobs_mode") == PROCESSED:
        agreeing = [offset for offset, token in enumerate(tokens) if token == result.tokens[offset]]
        if not agreeing or any(logprobs[part.start + offset] != result.logprobs[offset] for offset in agreeing):
            return None
    else:
        position = len(claim.prompt) + first
        [score] = model.serve([Request(prefill.prompt[: position + 1], context=position, adapter=prefill.adapter)])
        if score.logprobs != [logprobs[first]]:
            if first == part.start:
                return None
            return "this token was replaced: the logprobs before it are the model's, and its own is not"
    if wrong > 1 and tokens == result.best:
        return f"the logprobs are the model's, but {counted}: each is the likeliest, as at temperature 0"
    if wrong == 1 and len(tokens) > 1:
        return "the logprobs are the model's, but this one token is not the sampler's: it was probably chosen by hand"
    return (
        f"the logprobs are the model's, but {counted}: "
        "they were drawn with another seed or other sampling settings, or chosen by hand"
    )


def cause_at_hand(model: LoadedModel, part: Part, prefill: Request, result: Result) -> str | None:
    """Explain a part's first mismatch without another model, or return None if the model itself seems to differ."""
    wrong = list(mismatches(part, result))
    first = wrong[0]
    if first.field == "token_ids":
        return _cause_in_draws(model, part, prefill, result, first.token)
    if first.computed is None:
        return f"its settings ask for no {first.field}"
    is_alone = len(wrong) == 1 and first.token < part.claim.position(part.stop - 1)
    if is_alone and first.field == "logprobs" and abs(first.stated - first.computed) > _LARGEST_LONE_ROUNDING:
        return "the logprobs after it hold, so this one was edited"
    return None


def _other_settings(origin: Origin) -> Iterator[tuple[str, dict[str, Any]]]:
    """Yield changes of one setting, the likeliest first, each with the words for it."""
    if origin.adapter:
        yield "no adapter", {"adapter": None}
    if origin.quantization:
        yield "no quantization", {"quantization": None, "calibration": None}
    else:
        yield f"--quantization {fp8.TOKEN}", {"quantization": fp8.TOKEN}
    for arithmetic in _DIFFERENT_ARITHMETICS:
        device = "a CPU" if arithmetic == EXACT else "another kind of card"
        yield f"the arithmetic {arithmetic}, so on {device}", {"arithmetic": arithmetic}
    for version in range(1, BITS_VERSION + 1):
        yield f"--bits-version {version}", {"bits_version": version}
    for dtype in DTYPES:
        yield f"--dtype {dtype}", {"dtype": dtype}
    for scheme in fp8.SCHEMES:
        if scheme != fp8.TOKEN or origin.quantization:
            yield f"--quantization {scheme}", {"quantization": scheme}
    yield "--invariance batch", {"invariance": "batch", "tp": 1}


def cause_in_settings(models: Models, origin: Origin, part: Part, result: Result, seconds: float) -> str:
    """Try the first wrong tokens under each other setting of the model, for about so many `seconds` in all.

    `origin` has the part's weights and adapter.
    """
    claim = part.claim
    first = next(mismatches(part, result)).token - claim.position(0)
    evidence = part._replace(start=first, stop=min(first + _TOKENS_AS_EVIDENCE, part.stop))
    deadline = time.monotonic() + seconds
    tried = 0
    untried = 0
    for words, changes in _other_settings(origin):
        other = replace(origin, **changes)
        if other == origin:
            continue
        if time.monotonic() >= deadline:
            untried += 1
            continue
        with suppress(InputError, MissingError):  # the model cannot run that way
            model, adapters = models.open(other, filter(None, [origin.adapter_source]))
            with closing(model):
                prefill = prefill_of(first_request(model, claim), evidence, adapters.get(other.adapter or ""))
                if time.monotonic() + seconds_for(model, [prefill]) > deadline:
                    untried += 1
                    continue
                [other_result] = model.serve([prefill])
            tried += 1
            if not any(mismatches(evidence, other_result)):
                return f"it was made with {words}, which gives these bits"
    suspects = "other weights, another adapter, or edited numbers"
    if (origin.arithmetic, origin.dtype) == (EXACT, "float32"):
        suspects += "; also, float32 on a CPU may change in its last bit with the batch"
    searched = f"none of {tried} other dtypes, FP8 schemes, cards and modes gives these bits" if tried else ""
    left_out = f"{untried} settings were not tried, for lack of --cause-seconds" if untried else ""
    return "; ".join(filter(None, [f"the model's numbers differ: {suspects}", searched, left_out]))
