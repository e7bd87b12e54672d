"""`samesum train`."""

import hashlib
import json
import os
import signal
import sys
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import asdict
from itertools import islice
from pathlib import Path
from typing import Annotated, Any

from typer import Argument, Exit, Option

from samesum.cli.flags import with_options
from samesum.cli.help import GROUPS
from samesum.core.errors import InputError, NotFiniteError, require_choice, warn
from samesum.core.files import read_text, reporting, write_whole
from samesum.core.launchers import existing_ranks, is_first_process
from samesum.core.model.presets import PRESETS
from samesum.core.numerics.formats import ceil_div
from samesum.core.progress import note, progress
from samesum.core.training import saved
from samesum.core.training.examples import Example, batches, read_examples
from samesum.core.training.recipe import Recipe
from samesum.engine import loaded_model
from samesum.options import Options, our_dtype
from samesum.trainer import Trainer

LOG, NOTES = "losses.jsonl", "samesum train"
SCHEDULES = ("constant", "linear")
_MODEL = ("model", "revision", "layers", "load_format")
_SAVED = (*_MODEL, "dtype", "invariance", "bits_version", "seed")
_STOPS = (signal.SIGINT, signal.SIGTERM, signal.SIGHUP)
_NO_FLAGS = {
    "examples": "other examples",
    "steps": "a schedule of {} steps",
    "arithmetic": "the bits of another --device, whose arithmetic is {}",
}
_FOR_SAMPLING = (*GROUPS["CUDA graphs and overlap"], *GROUPS["Batching"], "calibration_prompts")


def _as_given(name: str, value: Any) -> str:
    flag = name.replace("_", "-")
    if name in _NO_FLAGS:
        return _NO_FLAGS[name].format(value)
    if isinstance(value, bool):
        return f"--{flag}" if value else f"--no-{flag}"
    if value is None:
        return f"--{flag} 0" if name == "max_grad_norm" else f"no --{flag}"
    return " ".join([f"--{flag}", *map(str, value if isinstance(value, list) else [value])])


def _require_same_run(out: Path, trainer: Trainer, choices: dict[str, Any]) -> None:
    earlier = trainer.notes.setdefault(NOTES, {})
    for name, value in json.loads(json.dumps(choices)).items():
        if earlier.setdefault(name, value) != value:
            was = _as_given(name, earlier[name])
            raise InputError(f"the run in {out} has {was}; give the same to resume it, or use another --out")


def _open(options: Options, out: Path, recipe: Recipe, recompute: bool) -> Trainer:
    if not (out / saved.MANIFEST).exists():
        return Trainer(**vars(options), **asdict(recipe), recompute=recompute)
    layout = {name: value for name, value in vars(options).items() if name not in _SAVED}
    trainer = Trainer.resume(out, **layout, recompute=recompute)
    if not isinstance(trainer.notes.get(NOTES), dict):
        raise InputError(f"{out} holds a run that this command did not save; use another --out")
    return trainer


def _chosen_by(options: Options, trainer: Trainer) -> dict[str, Any]:
    """Of the shared flags, those that decide the bits. Two ways to write one choice give the same."""
    settings, choices = loaded_model(trainer).settings, {name: getattr(options, name) for name in _SAVED}
    if os.path.realpath(earlier := trainer.notes.get(NOTES, choices)["model"]) == os.path.realpath(options.model):
        choices["model"] = earlier
    choices["dtype"] = settings.dtype if options.dtype == "auto" else our_dtype(options.dtype)
    return choices | {"bits_version": options.bits_version or settings.bits_version, "arithmetic": settings.arithmetic}


def _start_log(out: Path, steps: int) -> None:
    """The steps after the last save will run again."""
    saved.require_room_for_save(out)
    lines = read_text(out / LOG).splitlines(keepends=True) if (out / LOG).exists() else []
    if lines and not steps and not lines[0].startswith('{"step": 1, "loss": '):
        raise InputError(f"{out} holds a {LOG} that this command did not write; use another --out")
    write_whole(out / LOG, "".join(lines[:steps]))


def _weights(batch: list[Example]) -> list[list[float]]:
    """For the mean over the completions' tokens."""
    share = 1 / sum(learned for _, learned in batch)
    return [[0.0] * (len(tokens) - 1 - learned) + [share] * learned for tokens, learned in batch]


def _share_of_lr(step: int, warmup: int, last: int | None) -> float:
    """Steps count from 1. With a `last` it falls to 0 just after that."""
    return step / warmup if step <= warmup else 1 if last is None else (last + 1 - step) / (last - warmup)


def _warn_of_oversights(options: Options, warmup: int, last: int) -> None:
    if options.model in PRESETS:
        warn(f"{options.model} is a preset with random weights; give --model to train a checkpoint")
    if warmup > last:
        warn(f"the run's {last} steps end before --warmup-steps {warmup}, so they never reach --lr")
    if (started := existing_ranks(options.launcher) or 0) > (used := options.tp * options.dp):
        warn(f"{used} of the {started} processes will train; raise --tp or --dp")


@contextmanager
def _stop_requests() -> Iterator[list[int]]:
    """Notes a signal to stop, for the step's end. Only a second Ctrl-C stops at once: torchrun repeats SIGTERM."""
    received = list[int]()
    usual = {x: handler for x in _STOPS if (handler := signal.getsignal(x)) != signal.SIG_IGN}  # as under nohup

    def request(number: int, _: object) -> None:
        received.append(number)
        if number == signal.SIGINT:
            signal.signal(number, usual[signal.SIGINT])
            with suppress(OSError):  # Ctrl-C ends a pipe's reader too. It may also have interrupted a `print`.
                os.write(2, b"\nsaving after this step; another Ctrl-C stops without saving\n" * is_first_process())

    for number in usual:
        signal.signal(number, request)
    try:
        yield received
    finally:
        for number, handler in usual.items():
            signal.signal(number, handler)


@with_options(without=_FOR_SAMPLING)
def train(
    options: Options,
    data: Annotated[Path, Argument(help='JSON Lines with "prompt" and "completion", or with "messages".')],
    out: Annotated[Path, Option(help="The run's folder. If it has a save, the run resumes.")],
    epochs: Annotated[int | None, Option(min=1, help="Passes through the file.", show_default="1")] = None,
    steps: Annotated[int | None, Option(min=1, help="In place of --epochs.")] = None,
    batch_size: Annotated[int, Option(min=1, help="Examples in a step, over all replicas.")] = 8,
    shuffle: Annotated[bool, Option(help="In each epoch, by --seed.")] = True,
    lr: Annotated[float, Option(help="AdamW's learning rate.")] = Recipe.lr,
    warmup_steps: Annotated[int, Option(min=0, help="Steps in which the learning rate rises from 0.")] = 0,
    schedule: Annotated[str, Option(help="The learning rate after those: constant, or linear to 0.")] = "constant",
    betas: Annotated[tuple[float, float], Option(help="The moments' decay.", show_default="0.9 0.999")] = Recipe.betas,
    eps: Annotated[float, Option(help="Added to AdamW's divisor.")] = Recipe.eps,
    weight_decay: Annotated[float, Option(help="Of all but norms and biases.")] = Recipe.weight_decay,
    max_grad_norm: Annotated[float, Option(help="Clip to this, or with 0, not at all.")] = 1.0,
    pack_tokens: Annotated[int, Option(min=1, help="The most in one forward and backward pass.")] = Recipe.pack_tokens,
    recompute: Annotated[bool, Option(help="Keep fewer activations, and take longer.")] = False,
    save_every: Annotated[int, Option(min=1, help="Steps between two saves. The last step is saved too.")] = 500,
) -> None:
    """Fine-tune on prompts and completions, to weights that do not depend on the TP or DP size."""
    require_choice("--schedule", schedule, SCHEDULES)
    if epochs and steps:
        raise InputError("both --epochs and --steps give the run's length; drop one of them")
    clip = max_grad_norm or None
    recipe = Recipe(lr=lr, betas=betas, eps=eps, weight_decay=weight_decay, max_grad_norm=clip, pack_tokens=pack_tokens)
    order_of_steps = {"batch_size": batch_size, "shuffle": shuffle, "warmup_steps": warmup_steps, "schedule": schedule}
    with _open(options, out := saved.settled(out), recipe, recompute) as trainer:
        _require_same_run(out, trainer, _chosen_by(options, trainer) | asdict(recipe) | order_of_steps)
        examples = read_examples(data, (model := loaded_model(trainer)).checkpoint, model.tokenizer)
        last = steps or (epochs or 1) * ceil_div(len(examples), batch_size)
        digest = hashlib.blake2b(json.dumps(examples).encode(), digest_size=16).hexdigest()
        _require_same_run(out, trainer, {"examples": digest, "steps": (end := last if schedule == "linear" else None)})
        if trainer.steps > last:
            raise InputError(f"the run in {out} is at step {trainer.steps}, past {last}; raise --steps or --epochs")
        if is_first_process():
            _warn_of_oversights(options, warmup_steps, last)
            _start_log(out, trainer.steps)
            if trainer.steps:
                print(f"resuming after step {trainer.steps} of {last}", file=sys.stderr)
        order = islice(batches(len(examples), batch_size, options.seed if shuffle else None), trainer.steps, last)
        with progress("training", last, "steps") as advance, _stop_requests() as requests:
            advance(trainer.steps)
            for batch in ([examples[index] for index in indices] for indices in order):
                rate = lr * _share_of_lr(trainer.steps + 1, warmup_steps, end)
                try:
                    step = trainer.step([example.tokens for example in batch], _weights(batch), lr=rate)
                except NotFiniteError:
                    raise InputError(
                        f"the gradient of step {trainer.steps + 1} is not finite; any save in {out} is as it was. "
                        "Try a lower --lr, with another --out"
                    ) from None
                line = {"step": trainer.steps, "loss": step.loss, "grad_norm": step.grad_norm, "lr": rate}
                if is_first_process():
                    with reporting(f"write {out / LOG}"), (out / LOG).open("a") as log:
                        print(json.dumps(line | {"tokens": sum(x.learned for x in batch)}), file=log)
                stop = model.backend.from_first_process(max(requests, default=0))
                if stop or trainer.steps == last or not trainer.steps % save_every:
                    trainer.save(out)
                if stop and trainer.steps < last:
                    break
                note(f"loss {step.loss:.4f}")
                advance(1)
    if trainer.steps < last:
        if is_first_process():
            print(f"{out} has step {trainer.steps} of {last}; run again to go on", file=sys.stderr)
        raise Exit(128 + stop)
    if is_first_process():
        print(f"{out} has the model after step {last}, and the losses in {LOG}")
