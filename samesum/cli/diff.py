"""`samesum diff`."""

import json
from contextlib import closing
from dataclasses import asdict, replace
from functools import cache
from pathlib import Path
from typing import Annotated

import typer
from typer import Argument, Option

from samesum.cli.flags import Json, options_from, with_options
from samesum.cli.help import GROUPS
from samesum.cli.inference import Prompts, Texts, gather_prompts
from samesum.core.diff import activations
from samesum.core.diff.activations import Divergence
from samesum.core.diff.logprob_files import read_sequences
from samesum.core.diff.logprobs import LogprobGap, Spelling, diff_logprobs
from samesum.core.diff.model_ops import RESIDUALS
from samesum.core.diff.plot import plot_gaps, require_plot_path
from samesum.core.diff.recordings import Recording, is_recording
from samesum.core.errors import InputError, warn
from samesum.core.files import as_text, read_bytes, require_writable
from samesum.core.launchers import is_first_process
from samesum.core.model.checkpoint import IsAdapterError, open_checkpoint
from samesum.core.text.prompts import Prompt
from samesum.core.text.tokenizer import Tokenizer
from samesum.loaded import LoadedModel
from samesum.opening import open_model
from samesum.options import Options
from samesum.work import work_to_score

SIDES = ("left", "right")
OTHER_WEIGHTS = (
    "nearly all logprobs are far apart, as with other weights or another temperature. "
    "--seed also draws the weights of a preset and of --load-format dummy, so give both runs the same one"
)


def _print_logprobs(gap: LogprobGap) -> None:
    for name, *values in gap.differing_settings:
        left, right = ("not set" if value is None else f"{value!s:.80}" for value in values)
        print(f"the runs differ in {name}: {left} on the left, {right} on the right")
    print(f"{gap.equal_prompts} of {gap.prompts} prompts are the same in both runs")
    equal = f"{gap.equal_logprob_share:.2%}" if gap.compared else "none compared"
    print(f"equal tokens: {gap.equal_token_share:.2%} ({gap.compared}); equal logprobs: {equal}")
    if gap.first_difference:
        print("first difference: prompt {}, token {}".format(*gap.first_difference))
    if gap.first_differing_field:
        print("prompt {} has the same tokens in both runs, and differs in {}".format(*gap.first_differing_field))
    location = " at prompt {}, token {}".format(*gap.largest_gap_at) if gap.largest_gap_at else ""
    if gap.compared:
        print(f"largest gap: {gap.largest_gap:.3g}{location}\nKL estimate: {gap.kl_estimate:.3g} a token")


def _print_activations(divergence: Divergence) -> None:
    print(divergence)
    if jump := divergence.jump:
        where = f"op {jump.op}" if jump.layer is None else f"layer {jump.layer}, op {jump.op}"
        print(f"The gap jumps past rounding at {where}, to a relative RMS of {jump.relative:.1e}")
    elif divergence.first:
        print("No gap jumps: rounding can explain each")
    for op in {place.op for place in (divergence.first, divergence.jump) if place} & RESIDUALS.keys():
        print(f"{op} is {RESIDUALS[op]}")
    for layer in dict.fromkeys(gap.layer for gap in divergence.gaps if gap.differing):
        worst = max((gap for gap in divergence.gaps if gap.layer == layer), key=lambda gap: gap.relative)
        where = "outside the layers" if layer is None else f"layer {layer}"
        print(f"{where}: the relative RMS gap is up to {worst.relative:.1e}, in {worst.op}")


def _spelling(model: str) -> Spelling:
    """Return a function from a token to its text. It opens the model only when it is first called."""

    @cache
    def tokenizer() -> Tokenizer:
        try:
            return Tokenizer(open_checkpoint(model, load_format="dummy"))
        except IsAdapterError:
            return open_model(Options(model=model, load_format="dummy"), checks_base=False).tokenizer()

    return cache(lambda token: tokenizer().decode([token], skip_special_tokens=False))


def _compare_files(files: list[Path], plot: Path | None, model: str, allow_rounding: bool) -> Divergence | LogprobGap:
    """Compare two recordings of activations, or two files of logprobs."""
    if len(files) != len(SIDES):
        raise InputError(f"give two files, not {len(files)}")
    contents = list(map(read_bytes, files))
    are_recordings = set(map(is_recording, contents))
    if len(are_recordings) > 1:
        raise InputError("the runs cannot be compared: one file holds activations, and the other does not")
    if are_recordings == {True}:
        return activations.diff(*(Recording.parse(contents.pop(0), path) for path in files))
    if plot or allow_rounding:
        raise InputError(f"files of logprobs have no layers; drop {'--plot' if plot else '--allow-rounding'}")
    left, right = (read_sequences(as_text(content, path), path) for content, path in zip(contents, files, strict=True))
    if len(left) != len(right) or not left:
        raise InputError(
            f"the runs cannot be compared: {files[0]} has {len(left)} prompts and {files[1]} has {len(right)}"
        )
    return diff_logprobs(left, right, _spelling(model))


def _compare_runs(options: list[Options], prompts: list[Prompt], save: Path | None) -> Divergence:
    """Record the prompts under each side's options, save the recordings if asked to, and compare them."""
    paths = [save / f"{side}.safetensors" for side in SIDES] if save else []
    if save and not save.exists() and save.parent.is_dir():
        save.mkdir(exist_ok=True)
    for path in paths:
        require_writable(path)
    recordings = []
    # Both sides' options are checked before either side runs.
    models = [LoadedModel(replace(side, enforce_eager=True, cudagraph_capture_sizes=None)) for side in options]
    for model in models:
        with closing(model):
            recordings.append(model.record(work_to_score(model, prompts).requests))
    if is_first_process():
        for recording, path in zip(recordings, paths, strict=False):
            recording.save(path)
    return activations.diff(*recordings)


def _report(result: Divergence | LogprobGap, plot: Path | None, *, as_json: bool) -> None:
    if isinstance(result, LogprobGap):
        if as_json:
            print(json.dumps(asdict(result), indent=1))
        else:
            _print_logprobs(result)
        if result.suggests_other_weights:
            warn(OTHER_WEIGHTS)
        return
    gaps = {"gaps": [gap._asdict() for gap in result.gaps], "jump": result.jump and result.jump._asdict()}
    if as_json:
        print(json.dumps(asdict(result) | gaps, indent=1))
    else:
        _print_activations(result)
    if plot:
        plot_gaps(result, plot)


@with_options(without=tuple(GROUPS["Adapters"]))
def diff(
    options: Options,
    files: Annotated[list[Path] | None, Argument(help="Two recordings, or two files of logprobs.")] = None,
    left: Annotated[str, Option(help='Flags for the left run alone, like "--tp 1".')] = "",
    right: Annotated[str, Option(help='Flags for the right run alone, like "--backend transformers".')] = "",
    prompts: Prompts = None,
    texts: Texts = None,
    save: Annotated[Path | None, Option(help="Keep both recordings in this folder.")] = None,
    plot: Annotated[Path | None, Option(help="Plot the gap over the layers: .png, .svg or .pdf.")] = None,
    allow_rounding: Annotated[bool, Option(help="Exit 0 if rounding can explain every gap.")] = False,
    as_json: Json = False,
) -> None:
    """Say where two runs first diverge, and by how much. Exits 1 if they differ."""
    if plot:
        require_plot_path(plot)
    if bool(files) == bool(left or right):
        raise InputError("give either two files, or the two runs' flags in --left and --right")
    if files:
        result = _compare_files(files, plot, options.model, allow_rounding)
    else:
        sides = [options_from(flags, options) for flags in (left, right)]
        result = _compare_runs(sides, gather_prompts(prompts, texts, None), save)
    if is_first_process():
        _report(result, plot, as_json=as_json)
    if isinstance(result, Divergence):
        raise typer.Exit(bool(result.jump if allow_rounding else result.first))
    raise typer.Exit(result.runs_differ)
