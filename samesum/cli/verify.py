"""`samesum verify`."""

import json
import sys
from collections import Counter
from dataclasses import asdict
from pathlib import Path
from typing import Annotated, Any

import typer
from typer import Argument, Option

from samesum.cli.flags import Json, with_options
from samesum.cli.train.replay import replay_run, verdict_of, verdict_text
from samesum.core.errors import InputError
from samesum.core.files import json_values, read_text
from samesum.core.launchers import is_first_process
from samesum.core.origins import Origin
from samesum.options import Options, whole_numbers
from samesum.verify.claims import read_claims
from samesum.verify.results import CAUSE_SECONDS, verify_claims
from samesum.verify.verdicts import CONFIDENCE, Verdict

_MOST_LISTED = 5
_IF_NO_ORIGIN = "For a file with no origin, as in generate."
_LEFT_OUT_OF_SUMMARY = ("model", "revision", "config", "end_tokens", "adapter_source", "calibration_prompts", "changes")


def _summary(origin: Origin) -> str:
    """Describe in one line what results were checked against."""
    entries = {name: value for name, value in origin.as_json().items() if name not in _LEFT_OUT_OF_SUMMARY}
    entries |= {name: repr(value) for name, value in entries.pop("sampling").items() if name.isprintable()}
    entries |= {"changes of the weights": len(origin.changes)} if origin.changes else {}
    return f"{origin.model}: " + ", ".join(f"{name} {value!s:.60}" for name, value in entries.items())


def _print_some(lines: list[str], what: str) -> None:
    for line in lines[:_MOST_LISTED]:
        print(line)
    if len(lines) > _MOST_LISTED:
        print(f"and {len(lines) - _MOST_LISTED} more {what}")


def _print_verdict(verdict: Verdict) -> None:
    _print_some([f"stated origin: {_summary(origin)}" for origin in verdict.origins], "origins")
    _print_some([f"computed with {place}" for place in verdict.models], "models")
    differences = [
        f"differs: {mismatch}" + (f"\n  likely cause: {mismatch.cause}" if mismatch.cause else "")
        for mismatch in verdict.mismatches
    ]
    _print_some(differences, "results that differ")
    counts = Counter(unchecked.reason for unchecked in verdict.unchecked)
    first_places = {unchecked.reason: unchecked.where for unchecked in reversed(verdict.unchecked)}
    reasons = [
        f"unchecked: {first_places[reason]}{f' and {count - 1} more' if count > 1 else ''}: {reason}"
        for reason, count in counts.items()
    ]
    _print_some(reasons, "reasons")
    if verdict.not_compared:
        print(f"not compared: the answers' {' and '.join(verdict.not_compared)}")
    if verdict.aborted:
        print(f"{verdict.aborted} results say that they were aborted, so nothing shows why they end")

    is_sample = verdict.chosen < verdict.results
    scope = f"{verdict.chosen} results" + (f", chosen at random from {verdict.results}," if is_sample else "")
    if not verdict.holds:
        differing, unchecked = len(verdict.mismatches), len(verdict.unchecked)
        print(f"NOT verified: of {scope} {differing} differ and {unchecked} are unchecked")
        return
    print(f"verified: {scope} with {verdict.tokens:,} tokens hold, bit for bit")
    if is_sample:
        print(
            f"With {CONFIDENCE:.0%} confidence, at most {verdict.most_wrong} of the {verdict.results} are wrong. "
            f"A single wrong one escapes such a sample {verdict.chance_to_miss(1):.0%} of the time."
        )


def _as_json(verdict: Verdict) -> str:
    origins = [origin.as_json() for origin in verdict.origins]
    bound = {"most_wrong": verdict.most_wrong} if verdict.holds else {}
    return json.dumps({"holds": verdict.holds} | asdict(verdict) | {"origins": origins} | bound, indent=1)


def _tell(message: str) -> None:
    if is_first_process():
        print(message, file=sys.stderr, flush=True)


def _refuse_any(flags: dict[str, Any], reason: str) -> None:
    """Refuse the first of these flags that has a value."""
    for name, value in flags.items():
        if value is not None:
            raise InputError(f"--{name.replace('_', '-')} {reason}; drop it")


@with_options(without=("date",))
def verify(
    options: Options,
    path: Annotated[Path, Argument(help="A file of score, generate or the server's answers, or a run of train.")],
    sample: Annotated[int | None, Option(help="Check only so many results, chosen at random.")] = None,
    weights: Annotated[
        list[str] | None,
        Option(metavar="[LABEL=]PATH", help="Another version of the weights, or an adapter. May be repeated."),
    ] = None,
    cause_seconds: Annotated[float, Option(help="How long to search for a mismatch's cause.")] = CAUSE_SECONDS,
    as_json: Json = False,
    data: Annotated[str | None, Option(help="A run's data, if that has moved.")] = None,
    earlier_save: Annotated[
        Path | None, Option("--from", help="An earlier save to replay a run from.", show_default="its base model")
    ] = None,
    steps: Annotated[int | None, Option(min=1, help="Replay a run up to this step.", show_default="its last")] = None,
    max_tokens: Annotated[int | None, Option(help=_IF_NO_ORIGIN, show_default="the longest result's")] = None,
    temperature: Annotated[float | None, Option(help=_IF_NO_ORIGIN)] = None,
    top_k: Annotated[int | None, Option(help=_IF_NO_ORIGIN)] = None,
    top_p: Annotated[float | None, Option(help=_IF_NO_ORIGIN)] = None,
    min_p: Annotated[float | None, Option(help=_IF_NO_ORIGIN)] = None,
    repetition_penalty: Annotated[float | None, Option(help=_IF_NO_ORIGIN)] = None,
    ignore_eos: Annotated[bool, Option("--ignore-eos", help=_IF_NO_ORIGIN)] = False,
    stop: Annotated[list[str] | None, Option(help=_IF_NO_ORIGIN)] = None,
    stop_token_ids: Annotated[list[str] | None, Option(help=_IF_NO_ORIGIN)] = None,
    logprobs: Annotated[int | None, Option(help=_IF_NO_ORIGIN, show_default="as many as it has")] = None,
    logprobs_mode: Annotated[str | None, Option(help=_IF_NO_ORIGIN)] = None,
) -> None:
    """Compute results or a training run again, on a CPU or a GPU. Exits 1 unless all hold."""
    flags = {
        "max_tokens": max_tokens,
        "temperature": temperature,
        "top_k": top_k,
        "top_p": top_p,
        "min_p": min_p,
        "repetition_penalty": repetition_penalty,
        "ignore_eos": ignore_eos or None,
        "stop": stop or None,
        "stop_token_ids": list(whole_numbers("--stop-token-ids", stop_token_ids)) or None,
        "logprobs": logprobs,
        "logprobs_mode": logprobs_mode,
    }
    if path.is_dir():
        _refuse_any(flags | {"sample": sample, "weights": weights or None}, "is for a file of results")
        replay = replay_run(path, options, data=data, earlier_save=earlier_save, last_step=steps, tell=_tell)
        if is_first_process():
            print(json.dumps(verdict_of(replay), indent=1) if as_json else verdict_text(replay))
        raise typer.Exit(not replay.holds)
    _refuse_any({"data": data, "from": earlier_save, "steps": steps}, "is for a run's folder")
    verdict = verify_claims(
        read_claims(json_values(read_text(path), path)),
        options,
        model=None if options.model == Options.model else options.model,
        folder=path.parent,
        sample=sample,
        weights=weights or (),
        sampling={name: value for name, value in flags.items() if value is not None},
        cause_seconds=cause_seconds,
        tell=_tell,
    )
    if is_first_process():
        if as_json:
            print(_as_json(verdict))
        else:
            _print_verdict(verdict)
    raise typer.Exit(not verdict.holds)
