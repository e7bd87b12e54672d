"""Computes a result again by one prefill, and compares the two.

In a prefill, each place sees the tokens that the result states before it, and draws its own token as decoding would
have. If each equals the stated one, then by induction decoding gives them all.
"""

from collections.abc import Iterator
from dataclasses import replace
from typing import Any, NamedTuple

from samesum.core.adapters.versions import AdapterVersion
from samesum.core.errors import InputError, placed, whole_number
from samesum.core.scheduling.constraints import GrammarMasks
from samesum.core.scheduling.requests import Request, Result
from samesum.core.scheduling.sampling import sampling_of
from samesum.core.scheduling.sequence import Sequence
from samesum.core.settings.filters import Filters, checked_filters
from samesum.core.settings.sampling_params import SETTINGS, SamplingParams
from samesum.core.text.prompts import Prompt
from samesum.core.text.token_lists import require_in_vocabulary
from samesum.loaded import LoadedModel
from samesum.outputs import Generation, generation_of
from samesum.verify.claims import Claim
from samesum.verify.verdicts import Mismatch
from samesum.work import work_to_continue, work_to_score

SCORE_KEYWORDS = ("temperature", *Filters._fields, "logprobs", "entropy")
GENERATION_KEYWORDS = (*(name for name in SETTINGS if name not in ("n", "adapter")), "copy")


class Part(NamedTuple):
    """The tokens of a claim, from `start` to before `stop`, that one version of the weights and the adapter made."""

    claim: Claim
    start: int
    stop: int
    adapter: str | None


def first_request(model: LoadedModel, claim: Claim) -> Request:
    """Return the request that the claim's origin describes, with no adapter. Bad settings raise InputError."""
    assert claim.origin
    keywords = dict(claim.origin.sampling)
    with placed(claim.where):
        if unknown := keywords.keys() - set(SCORE_KEYWORDS if claim.is_score else GENERATION_KEYWORDS):
            raise InputError(f"its origin has the unknown setting {min(unknown)!r:.40}; upgrade samesum")
        require_in_vocabulary("token_ids", list(claim.tokens), model.checkpoint.spec)
        if claim.is_score:
            filters = checked_filters(*(keywords.pop(name, value) for name, value in Filters()._asdict().items()))
            prompt = Prompt("token_ids", [*claim.prompt, *claim.tokens])
            return work_to_score(model, [prompt], filters=filters, adapter=False, **keywords).requests[0]

        copy = whole_number(keywords.pop("copy", 0))
        keywords.setdefault("seed", 0)
        params = SamplingParams(**keywords, adapter=False)
        if copy is None or params.seed is None or params.max_tokens is None:
            raise InputError("its origin needs whole numbers for max_tokens, seed and copy")
        work = work_to_continue(model, [Prompt("prompt_token_ids", list(claim.prompt))], [params], for_text=False)
        return replace(work.requests[0], sampling=sampling_of(params, claim.prompt, params.seed, copy))


def prefill_of(request: Request, part: Part, adapter: AdapterVersion | None) -> Request:
    """Return the request that computes a part's tokens again, from the claim's `first_request`."""
    claim = part.claim
    return replace(
        request,
        prompt=claim.prompt + claim.tokens[: part.stop],
        max_tokens=0,
        context=len(claim.prompt) + part.start,
        redraws_after=0 if claim.is_score else len(claim.prompt),
        adapter=adapter,
    )


def mismatches(part: Part, result: Result) -> Iterator[Mismatch]:
    """Yield the first field that differs, for each of a part's tokens that has one."""
    claim = part.claim
    stated_fields = {"token_ids": claim.tokens, **claim.per_token}
    computed_fields: dict[str, list[Any]] = {
        "token_ids": result.tokens,
        "logprobs": result.logprobs,
        "top_logprobs": result.top,
        "entropies": result.entropies,
        "best_token_ids": result.best,
    }
    assert len(result.tokens) == part.stop - part.start
    for offset, index in enumerate(range(part.start, part.stop)):
        for name, stated in stated_fields.items():
            computed = computed_fields[name][offset] if computed_fields[name] else None
            if stated[index] != computed:
                yield Mismatch(claim.where, claim.position(index), name, stated[index], computed)
                break


def _until_its_end(model: LoadedModel, request: Request, tokens: tuple[int, ...]) -> Result:
    """Return these tokens as far as the scheduler would have gone. If it would go on, the result counts as aborted."""
    detokenizer = model.backend.detokenizer
    sequence = Sequence(0, request)
    if request.constraints and request.constraints.grammar is not None:
        assert detokenizer
        sequence.grammar_masks = GrammarMasks(request.constraints, detokenizer)
    result = sequence.result
    for token in tokens:
        result.tokens.append(token)
        sequence.tokens.append(token)
        if len(result.tokens) == request.max_tokens or sequence.stops_after(token, detokenizer):
            return result
    return replace(result, is_aborted=True)


def stated_generation(model: LoadedModel, request: Request, claim: Claim) -> Generation:
    """Return the generation that a claim's tokens make, with its text and its reasons for ending."""
    return generation_of(model, replace(request, stated=None), _until_its_end(model, request, claim.tokens))


def wrong_ending(model: LoadedModel, request: Request, claim: Claim) -> Mismatch | None:
    """Compare a generation's length, its reasons for ending and its text with what its tokens give."""
    assert claim.ending is not None
    generation = stated_generation(model, request, claim)
    length = len(generation.token_ids)
    if length < len(claim.tokens):
        cause = f'the generation ends before this token, with the finish_reason "{generation.finish_reason}"'
        return Mismatch(claim.where, length, "token_ids", claim.tokens[length], None, cause)
    stated = claim.ending
    if generation.finish_reason == "abort" and stated["finish_reason"] != "abort":
        cause = "nothing ends the generation here, so it was cut short, or made with other settings"
        return Mismatch(claim.where, length, "finish_reason", stated["finish_reason"], None, cause)
    last = max(length - 1, 0)
    for name in ("finish_reason", "stop_reason"):
        if stated[name] != getattr(generation, name):
            return Mismatch(claim.where, last, name, stated[name], getattr(generation, name))
    if stated["text"] is not None and stated["text"] != (generation.text or ""):
        cause = "the text is not that of the tokens: it was edited, or this model has another tokenizer"
        return Mismatch(claim.where, last, "text", stated["text"], generation.text, cause)
    return None
