"""Verifies scores and generations, with one model loaded at a time."""

import os
import secrets
from collections import defaultdict
from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import closing
from dataclasses import fields, replace
from pathlib import Path
from typing import Any, NamedTuple

from samesum.core.errors import InputError, placed, require_positive
from samesum.core.files import json_values, read_text
from samesum.core.origins import Origin
from samesum.core.scheduling.requests import Request, Result
from samesum.loaded import LoadedModel
from samesum.options import Options
from samesum.verify.answers import UNDERIVED, follows_from_tokens
from samesum.verify.causes import cause_at_hand, cause_in_settings
from samesum.verify.claims import Claim, read_claims
from samesum.verify.downloads import limited_downloads
from samesum.verify.durations import in_words, seconds_for
from samesum.verify.flagged import require_no_conflict, with_origins
from samesum.verify.models import MissingError, Models, Version
from samesum.verify.prefills import Part, first_request, mismatches, prefill_of, wrong_ending
from samesum.verify.verdicts import Mismatch, Unchecked, Verdict

CAUSE_SECONDS = 60.0
# Under a penalty, each row of a step lists the new tokens before it. Smaller steps keep that table small.
_PENALISED_STEP_TOKENS = 1024
NO_ORIGIN = "It states no origin, so it was checked under the flags; see that they are those that made it"


class _Job(NamedTuple):
    """One prefill, for a part of the claim with this `number`."""

    number: int
    part: Part
    prefill: Request


class _Suspect(NamedTuple):
    """A mismatch that the model's own settings must explain."""

    origin: Origin
    part: Part
    result: Result


def _parts_by_model(claims: Mapping[int, Claim]) -> dict[Origin, list[tuple[int, Part]]]:
    """Cut the claims where their weights changed, and group the parts, with their claims' numbers, by their model."""
    parts = defaultdict(list)
    for number, claim in claims.items():
        if claim.origin:
            versions = claim.origin.versions()
            stops = [version.first_token for version in versions[1:]] + [len(claim.tokens)]
            for version, stop in zip(versions, stops, strict=True):
                part = Part(claim, version.first_token, stop, version.adapter)
                parts[claim.origin.of_model(version.weights)].append((number, part))
    return parts


def _distinct_origins(claims: Iterable[Claim]) -> list[Origin]:
    """Return the different origins of some claims, apart from their seeds and copies."""
    origins = {}
    for origin in filter(None, (claim.origin for claim in claims)):
        sampling = {name: value for name, value in origin.sampling.items() if name not in ("seed", "copy")}
        common = replace(origin, sampling=sampling)
        origins[repr(common)] = common
    return list(origins.values())


class _Audit:
    """Checks the chosen claims, which are known by their numbers, and gathers what it finds."""

    def __init__(self, models: Models, claims: Mapping[int, Claim]) -> None:
        self._models = models
        self._claims = claims
        self.tokens = 0
        self.mismatches: dict[int, Mismatch] = {}
        self.unchecked = {
            number: f"it holds an error: {claim.error}" for number, claim in claims.items() if claim.error
        }
        self._suspects: dict[int, _Suspect] = {}

    def _note(self, number: int, mismatch: Mismatch) -> bool:
        """Keep a claim's mismatch unless it has an earlier one, and say whether it was kept."""
        earlier = self.mismatches.get(number)
        is_ending = earlier is not None and earlier.field in ("finish_reason", "stop_reason", "text")
        if earlier is None or mismatch.token < earlier.token + is_ending:
            self.mismatches[number] = mismatch
            self._suspects.pop(number, None)
        return self.mismatches[number] is mismatch

    def plan(self, origin: Origin, parts: Sequence[tuple[int, Part]]) -> tuple[LoadedModel, list[_Job]] | None:
        """Open a model, check its parts' settings and endings, and return their prefills. It may be missing."""
        origins = filter(None, (part.claim.origin for _, part in parts))
        adapter_sources = dict.fromkeys(filter(None, (stated.adapter_source for stated in origins)))
        try:
            model, adapters = self._models.open(origin, adapter_sources)
        except MissingError as error:
            self.unchecked = dict.fromkeys((number for number, _ in parts), str(error)) | self.unchecked
            return None
        jobs = []
        for number, part in parts:
            claim = part.claim
            request = first_request(model, claim)
            if not claim.is_score and (mismatch := wrong_ending(model, request, claim)):
                self._note(number, mismatch)
                part = part._replace(stop=min(part.stop, request.max_tokens))  # which fits the context
            elif claim.shown and not follows_from_tokens(model, request, claim):
                self.unchecked.setdefault(number, UNDERIVED)
            if part.adapter and part.adapter not in adapters:
                self.unchecked.setdefault(number, f"it needs the adapter {part.adapter}; give its folder to --weights")
            elif part.start < part.stop:
                jobs.append(_Job(number, part, prefill_of(request, part, adapters.get(part.adapter or ""))))
        return model, jobs

    def run(self, origin: Origin, model: LoadedModel, jobs: Sequence[_Job]) -> None:
        """Run a model's prefills. If the first mismatch so far is among them, examine it while the model is loaded."""
        results = model.serve([job.prefill for job in jobs])
        wrong: dict[int, tuple[_Job, Result]] = {}
        for job, result in zip(jobs, results, strict=True):
            self.tokens += len(result.tokens)
            mismatch = next(mismatches(job.part, result), None)
            if mismatch and self._note(job.number, mismatch):
                wrong[job.number] = job, result
        first = min(self.mismatches, default=None)
        if first is not None and first in wrong:
            (_, part, prefill), result = wrong[first]
            if cause := cause_at_hand(model, part, prefill, result):
                self.mismatches[first] = replace(self.mismatches[first], cause=cause)
            else:
                source = part.claim.origin.adapter_source if part.claim.origin else None
                with_adapter = replace(origin, adapter=part.adapter, adapter_source=source)
                self._suspects[first] = _Suspect(with_adapter, part, result)

    def explain_first(self, seconds: float, tell: Callable[[str], object]) -> None:
        """Search the model's settings for the cause of the first mismatch, if it needs that."""
        first = min(self.mismatches, default=None)
        if first is not None and (suspect := self._suspects.get(first)):
            mismatch = self.mismatches[first]
            if seconds:
                tell(f"{mismatch.where} differs; trying other settings for up to about {in_words(seconds)}")
            cause = cause_in_settings(self._models, suspect.origin, suspect.part, suspect.result, seconds)
            self.mismatches[first] = replace(mismatch, cause=cause)


def _announcement(plans: Sequence[tuple[LoadedModel, list[_Job]]]) -> str:
    """Say how much is to be computed, where, and how long that will take."""
    tokens = sum(job.prefill.inputs for _, jobs in plans for job in jobs)
    runners = dict.fromkeys(
        f"JAX's {model.settings.arithmetic} arithmetic on the CPU"
        if model.options.backend == "jax"
        else f"PyTorch on the {'GPU' if model.settings.device == 'cuda' else 'CPU'}"
        for model, _ in plans
    )
    seconds = sum(seconds_for(model, [job.prefill for job in jobs]) for model, jobs in plans)
    advice = "; --sample checks a part" if seconds > 600 else ""
    return f"computing {tokens:,} tokens with {' and '.join(runners)}, in about {in_words(seconds)}{advice}"


def verify_claims(
    claims: Sequence[Claim],
    options: Options,
    *,
    model: str | None = None,
    folder: Path | None = None,
    sample: int | None = None,
    weights: Iterable[str | Path] = (),
    sampling: Mapping[str, Any] | None = None,
    cause_seconds: float = CAUSE_SECONDS,
    tell: Callable[[str], object] = lambda _: None,
) -> Verdict:
    """Do the work of `verify_results`. `model` and `folder` are those of `Models`, and `tell` hears what comes next."""
    if not claims:
        raise InputError("there are no results to verify")
    if not cause_seconds >= 0:
        raise InputError(f"--cause-seconds is {cause_seconds}; use 0 or more")
    versions = [Version.parse(version) for version in weights]
    numbers: Sequence[int] = range(len(claims))
    if sample is not None and require_positive("--sample", sample) < len(claims):
        numbers = sorted(secrets.SystemRandom().sample(numbers, sample))  # no seed, which the author could know
    without_origin = {number for number, claim in enumerate(claims) if not (claim.origin or claim.error)}
    if without_origin:
        name = model or f"{options.model}, as there is no --model"
        tell(f"{len(without_origin)} results state no origin, so the flags say what made them: the model is {name}")
        claims = with_origins(claims, options, sampling or {})
    else:
        for claim in (claims[number] for number in numbers):
            if claim.origin:
                with placed(claim.where):
                    require_no_conflict(claim.origin, options, sampling or {})
    chosen = {number: claims[number] for number in numbers}
    origins = _distinct_origins(chosen.values())
    if any(origin.sampling.keys() & {"presence_penalty", "frequency_penalty"} for origin in origins):
        options = replace(options, max_num_batched_tokens=min(options.max_num_batched_tokens, _PENALISED_STEP_TOKENS))

    models = Models(options, versions, model, folder)
    audit = _Audit(models, chosen)
    with limited_downloads(model, tell):
        planned = {origin: audit.plan(origin, parts) for origin, parts in _parts_by_model(chosen).items()}
    plans = {origin: plan for origin, plan in planned.items() if plan and plan[1]}
    if plans:
        tell(_announcement(list(plans.values())))
    for origin, (loaded, jobs) in plans.items():
        with closing(loaded):
            audit.run(origin, loaded, jobs)
    with limited_downloads(model, tell):
        audit.explain_first(cause_seconds, tell)

    wrong = dict(sorted(audit.mismatches.items()))
    if (first := min(wrong, default=None)) is not None and first in without_origin:
        wrong[first] = replace(wrong[first], cause=". ".join(filter(None, [wrong[first].cause, NO_ORIGIN])))
    unchecked = sorted(audit.unchecked.keys() - wrong.keys())
    return Verdict(
        results=len(claims),
        chosen=len(chosen),
        tokens=audit.tokens,
        aborted=sum(claim.ending is not None and claim.ending["finish_reason"] == "abort" for claim in chosen.values()),
        mismatches=list(wrong.values()),
        unchecked=[Unchecked(claims[number].where, audit.unchecked[number]) for number in unchecked],
        origins=origins,
        models=models.opened,
        not_compared=sorted({name for claim in chosen.values() for name in claim.not_compared}),
    )


def verify_results(
    results: str | Path | Iterable[Any],
    *,
    sample: int | None = None,
    weights: Iterable[str | Path] = (),
    sampling: Mapping[str, Any] | None = None,
    cause_seconds: float = CAUSE_SECONDS,
    **options: Any,
) -> Verdict:
    """Compute scores and generations again from their origins, by one prefill each, and compare all that they state.

    Args:
        results: A file of `samesum score` or `generate`, or a list of `Score`s, `Generation`s or their JSON, or of the
            server's answers.
        sample: Check only so many of them, which are chosen at random.
        weights: Folders with further versions of the weights or of adapters, as PATH or LABEL=PATH.
        sampling: For results with no origin, the keywords of `generate` or `score` that made them.
        cause_seconds: About how long to search for the cause of the first mismatch.
        **options: Those of `Engine`, to say where to run or where the model is. For results with no origin they also
            say what made them.

    Raises:
        InputError: The results or their model cannot be read, or were made in a mode that promises no bits.
    """
    if unknown := options.keys() - {option.name for option in fields(Options)}:
        raise InputError(f"verify_results has no option {min(unknown)}; `help(samesum.Engine)` lists them")
    folder = None
    if isinstance(results, str | os.PathLike):
        path = Path(results)
        folder = path.parent
        values = json_values(read_text(path), path)
    else:
        listed = results if isinstance(results, Iterable) and not isinstance(results, Mapping) else [results]
        values = [(f"results[{index}]", result) for index, result in enumerate(listed)]
    return verify_claims(
        read_claims(values),
        Options(**options),
        model=str(options["model"]) if "model" in options else None,
        folder=folder,
        sample=sample,
        weights=[weights] if isinstance(weights, str | os.PathLike) else weights,
        sampling=sampling,
        cause_seconds=cause_seconds,
    )
