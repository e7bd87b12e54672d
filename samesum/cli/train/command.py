"""The flags of `samesum train`, and the checks before its first step."""

import sys
from collections.abc import Sequence
from contextlib import ExitStack
from dataclasses import asdict
from itertools import islice
from pathlib import Path
from typing import Annotated

from typer import Argument, Exit, Option

from samesum.cli.flags import with_options
from samesum.cli.help import GROUPS
from samesum.cli.train.loop import Loop, learned_tokens
from samesum.cli.train.reports import LOG, Report, chosen_services, open_reports
from samesum.cli.train.resuming import NOTES, model_choices, open_trainer, require_same_choices, require_same_examples
from samesum.cli.train.sources import note_sources
from samesum.cli.trained_flags import Frozen, LoraAlpha, LoraRank, LoraTargets, lora_from
from samesum.core.errors import InputError, require_choice, warn
from samesum.core.launchers import existing_ranks, is_first_process
from samesum.core.model.presets import PRESETS
from samesum.core.numerics.formats import ceil_div
from samesum.core.text.conversations import template_from_file
from samesum.core.text.examples import Example, marked, read_examples
from samesum.core.text.tokenizer import Tokenizer
from samesum.core.training.folder import LOCK, folder_path, settled, sole_writer
from samesum.core.training.recipe import Recipe
from samesum.core.training.schedule import MOST_STEPS, SCHEDULES, Schedule, batches
from samesum.engine import loaded_model
from samesum.options import Options
from samesum.trainer.trainer import require_own_folder

# `train` leaves out the engine's flags that only sampling uses. It hides those that the trainer refuses.
_FOR_SAMPLING = (*GROUPS["CUDA graphs and overlap"], *GROUPS["Batching"], *GROUPS["Adapters"], "calibration_prompts")
_REFUSED = ("order", "size_limit", "order_above")


def _say(message: str) -> None:
    """Print to stderr, from only the first process of a launcher."""
    if is_first_process():
        print(message, file=sys.stderr)


def _show(examples: Sequence[Example], count: int, tokenizer: Tokenizer) -> None:
    """Print the first `count` examples, with their learned tokens marked."""
    for number, example in enumerate(examples[:count] if is_first_process() else (), 1):
        print(f"--- example {number}: {sum(example.learned)} of {len(example.tokens)} tokens are [[learned]]")
        print(marked(example, tokenizer), flush=True)


def _summary(examples: Sequence[Example]) -> str:
    total = sum(len(example.tokens) for example in examples)
    return f"learning {learned_tokens(examples):,} of the {total:,} tokens in {len(examples):,} examples"


def _warn_of_oversights(options: Options, schedule: Schedule) -> None:
    """Warn of settings that are allowed, but are probably mistakes."""
    last_step = schedule.last_step
    warmup_steps = schedule.warmup_steps
    if options.model in PRESETS:
        warn(f"{options.model} is a preset with random weights; give --model to train a checkpoint")
    if warmup_steps > last_step:
        warn(f"the run's {last_step} steps end before --warmup-steps {warmup_steps}, so they never reach --lr")
    if (started := existing_ranks(options.launcher) or 0) > (used := options.tp * options.dp):
        warn(f"{used} of the {started} processes will train; raise --tp or --dp")


@with_options(without=_FOR_SAMPLING, hidden=_REFUSED)
def train(
    options: Options,
    data: Annotated[str, Argument(help="A file of JSON, CSV, text or Parquet, a folder, or a data set on the hub.")],
    out: Annotated[Path | None, Option(help="The run's folder. If it has a save, the run resumes.")] = None,
    split: Annotated[str | None, Option(help="The data set's split to train on.", show_default="train")] = None,
    chat_template: Annotated[
        str | None, Option(help="A template's file or text, which is saved with the run.", show_default="the model's")
    ] = None,
    show: Annotated[int, Option(min=0, help="Print so many examples, marked. Without --out, do no more.")] = 0,
    epochs: Annotated[int | None, Option(min=1, help="Passes through the data.", show_default="1")] = None,
    steps: Annotated[int | None, Option(min=1, help="In place of --epochs.")] = None,
    batch_size: Annotated[int, Option(min=1, help="Examples in a step, over all replicas.")] = 8,
    shuffle: Annotated[bool, Option(help="Reorder the examples in each epoch, by --seed.")] = True,
    lora_r: LoraRank = None,
    lora_alpha: LoraAlpha = None,
    lora_target_modules: LoraTargets = None,
    frozen: Frozen = None,
    lr: Annotated[float, Option(help="AdamW's learning rate.")] = Recipe.lr,
    warmup_steps: Annotated[int, Option(min=0, help="Steps in which the learning rate rises from 0.")] = 0,
    schedule: Annotated[str, Option(help="After warm-up: constant, or a linear or cosine decay.")] = "constant",
    betas: Annotated[tuple[float, float], Option(help="The moments' decay.", show_default="0.9 0.999")] = Recipe.betas,
    eps: Annotated[float, Option(help="Added to AdamW's divisor.")] = Recipe.eps,
    weight_decay: Annotated[float, Option(help="Of all but norms and biases.")] = Recipe.weight_decay,
    max_grad_norm: Annotated[float, Option(help="Clip to this, or with 0, not at all.")] = 1.0,
    pack_tokens: Annotated[
        int, Option(min=1, help="The most tokens in one pass through the model.")
    ] = Recipe.pack_tokens,
    share_prefixes: Annotated[
        bool, Option(help="Compute once what neighbours in a batch begin with, such as a system prompt.")
    ] = Recipe.share_prefixes,
    recompute: Annotated[
        bool | None, Option(help="Keep fewer activations, and take longer.", show_default="off, or as saved")
    ] = None,
    save_every: Annotated[int, Option(min=1, help="Steps between two saves. The last step is saved too.")] = 500,
    eval_data: Annotated[str | None, Option(help="Held-out examples, whose mean loss is logged.")] = None,
    eval_split: Annotated[str | None, Option(help="Their split, of --eval-data or else of DATA.")] = None,
    eval_every: Annotated[
        int | None, Option(min=1, help="Steps between two evaluations.", show_default="--save-every")
    ] = None,
    report_to: Annotated[list[str] | None, Option(help="tensorboard or wandb. May be repeated.")] = None,
) -> None:
    """Fine-tune on conversations, completions or texts, to weights that do not depend on the TP or DP size."""
    require_choice("--schedule", schedule, SCHEDULES)
    if epochs and steps:
        raise InputError("both --epochs and --steps give the run's length; drop one of them")
    if out is None and not show:
        raise InputError("give --out FOLDER to train, or --show N to look at the examples")
    if eval_every and not (eval_data or eval_split):
        raise InputError("--eval-every has nothing to evaluate; give --eval-data or --eval-split")
    services = chosen_services(report_to)
    clip = max_grad_norm or None
    recipe = Recipe(
        lr=lr,
        betas=betas,
        eps=eps,
        weight_decay=weight_decay,
        max_grad_norm=clip,
        pack_tokens=pack_tokens,
        share_prefixes=share_prefixes,
    )
    lora = lora_from(lora_r, lora_alpha, lora_target_modules)
    trainer_flags = {"lora": lora, "frozen": frozen, "recompute": recompute}
    order_of_steps = {"batch_size": batch_size, "shuffle": shuffle, "warmup_steps": warmup_steps, "schedule": schedule}

    with ExitStack() as stack:
        if out and is_first_process() and (folder_path(out) / LOCK).exists():
            stack.enter_context(sole_writer(folder_path(out)))  # before reading what another run may be replacing
        out = out and settled(out)  # finishes a save that was killed while it moved its files
        trainer = stack.enter_context(open_trainer(options, out, recipe, trainer_flags))
        model = loaded_model(trainer)
        if out:
            model.backend.require_same()  # under a launcher, this compares the saves that the processes have resumed
            require_same_choices(out, trainer, model_choices(options, trainer) | asdict(recipe) | order_of_steps)

        template = template_from_file(chat_template)
        if template is not None:
            model.tokenizer.loaded.chat_template = template
        examples = read_examples(data, model.checkpoint, model.tokenizer, split=split)
        eval_examples = []
        if eval_data or eval_split:
            eval_examples = read_examples(eval_data or data, model.checkpoint, model.tokenizer, split=eval_split)
        _show(examples, show, model.tokenizer)
        _say(_summary(examples))
        if out is None:
            return

        last_step = steps or (epochs or 1) * ceil_div(len(examples), batch_size)
        if max(last_step, warmup_steps) > MOST_STEPS:
            raise InputError(f"{max(last_step, warmup_steps)} steps are more than the limit of {MOST_STEPS:,}")
        require_same_examples(out, trainer, examples)
        require_same_choices(out, trainer, {"steps": None if schedule == "constant" else last_step})
        note_sources(trainer, options, lora=lora, data=data, split=split, chat_template=template)
        if trainer.steps > last_step:
            raise InputError(
                f"the run in {out} is at step {trainer.steps}, past {last_step}; raise --steps or --epochs"
            )
        lr_schedule = Schedule(schedule, warmup_steps, last_step)
        reports: list[Report] = []
        if is_first_process():
            require_own_folder(trainer, out)
            stack.enter_context(sole_writer(out))
            _warn_of_oversights(options, lr_schedule)
            reports = stack.enter_context(open_reports(out, services, trainer.steps, trainer.notes[NOTES]))
        if trainer.steps:
            _say(f"resuming after step {trainer.steps} of {last_step}")

        order = batches(len(examples), batch_size, options.seed if shuffle else None)
        batches_left = ([examples[index] for index in indices] for indices in islice(order, trainer.steps, last_step))
        loop = Loop(trainer, out, lr, lr_schedule, save_every, eval_examples, eval_every or save_every, reports)
        stop_signal = loop.run(batches_left)

    if stop_signal:
        _say(f"{out} has step {trainer.steps} of {last_step}; run again to go on")
        raise Exit(128 + stop_signal)
    if is_first_process():
        trained = "adapter" if model.backend.trainable.adapted else "model"
        print(f"{out} has the {trained} after step {last_step}, and the losses in {LOG}")
