"""`samesum verify RUN`: makes the steps of a run of `samesum train` again, and compares them with what it noted."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import asdict
from itertools import islice
from pathlib import Path
from typing import Any

from samesum.cli.train.loop import train_step
from samesum.cli.train.reports import LOG, Figures, read_log
from samesum.cli.train.resuming import NOTES, SOURCES
from samesum.cli.train.sources import located_data, located_model
from samesum.core.adapters.lora import LoRA
from samesum.core.errors import InputError, NotFiniteError, ReplayError, placed
from samesum.core.progress import progress
from samesum.core.text.examples import Example, read_examples
from samesum.core.training.schedule import Schedule, batches
from samesum.engine import loaded_model
from samesum.options import Options
from samesum.trainer import Trainer
from samesum.trainer.replay import Replay
from samesum.trainer.trainer import replaying
from samesum.verify.downloads import limited_downloads
from samesum.verify.machines import runner_for
from samesum.verify.models import place_of

# All that a save notes. Any other option could make the replay open what the user has not chosen.
_SAVED_OPTIONS = (
    *("dtype", "invariance", "bits_version", "seed", "date", "tp", "dp", "enable_expert_parallel", "recompute"),
    *("quantization", "max_model_len", "frozen", "layers", "load_format"),
)


def _flags_of(options: Options, replay: Replay) -> dict[str, Any]:
    """Return the options that the user has changed, and a backend that has the run's arithmetic or theirs."""
    options = runner_for(options.arithmetic or str(replay.manifest.arithmetic), options)
    defaults = vars(Options())
    return {name: value for name, value in vars(options).items() if value != defaults[name]}


def _open_trainer(options: Options, replay: Replay, earlier_save: Path | None) -> Trainer:
    """Open a trainer with the run's settings, on its base model or on an earlier save."""
    manifest = replay.manifest
    notes = manifest.notes[NOTES]
    flags: dict[str, Any] = _flags_of(options, replay) | {"save_on_error": False}
    if earlier_save:
        return Trainer.resume(earlier_save, **asdict(manifest.recipe) | flags)
    replay.start_after(0)
    sources = notes[SOURCES]
    base: dict[str, Any] = {"layers": notes["layers"], "load_format": notes["load_format"]}
    if sources["lora"]:
        base["lora"] = LoRA(**sources["lora"])
    if "model" not in flags:
        base |= {"model": located_model(replay.folder, notes), "revision": sources["commit"] or notes["revision"]}
    return Trainer(**asdict(manifest.recipe) | manifest.options | base | flags)


def _examples(trainer: Trainer, notes: Mapping[str, Any], data: str) -> list[Example]:
    """Read the data as the run did."""
    model = loaded_model(trainer)
    sources = notes[SOURCES]
    if "chat_template" in sources:
        model.tokenizer.loaded.chat_template = sources["chat_template"]
    with placed("the run's data, which --data replaces"):
        return read_examples(data, model.checkpoint, model.tokenizer, split=sources["split"])


def _require_logged(step: int, figures: Figures, lines: Sequence[Mapping[str, Any]]) -> None:
    """Raise `ReplayError` if one of a step's lines in the log has other figures than the replay."""
    for line in lines:
        for name, value in figures.items():
            if repr(line.get(name)) != repr(value):
                raise ReplayError(
                    f"step {step} differs in `{name}`: {LOG} has {line.get(name)!r:.40}, and the replay {value!r}", step
                )


def _make_steps(trainer: Trainer, replay: Replay, examples: Sequence[Example]) -> None:
    """Make the run's steps from where the trainer is, and compare the figures of each with the log."""
    manifest = replay.manifest
    notes = manifest.notes[NOTES]
    log = read_log(replay.folder)
    schedule = Schedule(notes["schedule"], notes["warmup_steps"], notes["steps"] or manifest.progress.steps)
    order = batches(len(examples), notes["batch_size"], notes["seed"] if notes["shuffle"] else None)
    with progress("replaying", replay.last_step - trainer.steps, "steps") as advance:
        for indices in islice(order, trainer.steps, replay.last_step):
            step = trainer.steps + 1
            batch = [examples[index] for index in indices]
            try:
                figures = train_step(trainer, batch, manifest.recipe.lr * schedule.share_of_lr(step))
            except NotFiniteError:
                raise ReplayError(f"step {step} differs: in the replay its gradient is not finite", step) from None
            _require_logged(step, figures, log.get(step, ()))
            advance(1)


def replay_run(
    run: Path,
    options: Options,
    *,
    data: str | None = None,
    earlier_save: Path | None = None,
    last_step: int | None = None,
    tell: Callable[[str], object] = lambda _: None,
) -> Replay:
    """Verify a run of `samesum train`, and return what was compared, with the `failure` if there was one.

    Args:
        run: The run's folder.
        options: The layout and the backend of the replay, and the base model if that has moved.
        data: The data, if that has moved.
        earlier_save: A save of the run to start from, in place of the base model.
        last_step: The last step to verify, if not the save's.
        tell: Hears of downloads.

    Raises:
        InputError: The run cannot be replayed, so nothing is verified.
    """
    replay = Replay(run, last_step)
    notes = replay.manifest.notes.get(NOTES)
    if not (isinstance(notes, dict) and SOURCES in notes):
        raise InputError(
            f"`samesum train` did not make the run in {run}, so its data is not known, and nothing was verified; "
            "run its loop again within `trainer.verifying(folder)`"
        )
    if unknown := replay.manifest.options.keys() - set(_SAVED_OPTIONS):
        raise InputError(f"the run in {run} has the unknown option {min(unknown)!r:.40}; upgrade samesum")
    data = data or located_data(replay.folder, notes)
    with limited_downloads(options.model, tell):
        trainer = _open_trainer(options, replay, earlier_save)
    replay.sources = [place_of(loaded_model(trainer).checkpoint), data]
    with trainer:
        try:
            with replaying(trainer, replay):
                _make_steps(trainer, replay, _examples(trainer, notes, data))
        except ReplayError as error:
            replay.failure = error
    return replay


def verdict_of(replay: Replay) -> dict[str, Any]:
    """Return the outcome of a replay, as `--json` prints it."""
    failure = replay.failure
    return {
        "holds": replay.holds,
        "sources": replay.sources,
        "first_step": replay.first_step,
        "last_step": replay.last_step,
        "saved_step": replay.manifest.progress.steps,
        "differing_step": failure.step if failure else None,
        "difference": str(failure) if failure else None,
        "compared_files": replay.compared_files,
        "missing_files": replay.missing_files,
    }


def verdict_text(replay: Replay) -> str:
    """Say what a replay has found, and what it has left unchecked."""
    if replay.failure:
        return f"NOT verified: {replay.failure}"
    saved_step = replay.manifest.progress.steps
    steps = f"steps {replay.first_step} to {replay.last_step} of {saved_step} have the same losses and digests"
    lines = [
        f"verified: {steps}" if replay.holds else f"NOT verified: {steps}, but files are missing",
        f"replayed from {' and '.join(replay.sources)}",
    ]
    if replay.compared_files:
        lines.append(f"the replay ends in the same bytes: {', '.join(replay.compared_files)}")
    if replay.first_step > 1:
        lines.append(f"unchecked: the steps before {replay.first_step}")
    if replay.last_step < saved_step:
        lines.append(f"unchecked: the steps after {replay.last_step}, and the saved tensors")
    if replay.missing_files:
        lines.append(f"unchecked, as the folder lacks them: {', '.join(replay.missing_files)}")
    if not replay.holds:
        lines.append(f"to verify the steps alone, give --steps {saved_step}")
    return "\n".join(lines)
