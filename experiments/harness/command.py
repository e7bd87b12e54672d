"""The command line of an experiment: `samesum run` and an experiment's own file take the same flags."""

import sys
import tempfile
from dataclasses import replace
from pathlib import Path
from typing import Annotated, Any

import typer
from typer import Option

from samesum.core.errors import InputError, require_choice
from samesum.core.files import require_writable, write_whole
from samesum.core.launchers import is_first_process
from samesum.core.model.checkpoint import open_checkpoint
from samesum.core.progress import showing_progress
from samesum.core.settings.settings import DEVICES
from samesum.exits import with_exit_status
from samesum.experiments.harness import runner
from samesum.experiments.harness.runner import Context, Experiment
from samesum.experiments.harness.tables import markdown
from samesum.options import default_device

Out = Annotated[Path, Option(help="The folder for records, tables and plots.")]
Quick = Annotated[bool, Option("--quick", help="Small cases on the CPU.")]
Seed = Annotated[int, Option(min=0, help="For the experiments' random inputs.")]
Device = Annotated[str | None, Option(help="cpu or cuda.", show_default="the GPU if there is one")]
Model = Annotated[str | None, Option(help="For the experiments that take one: a hub name, a folder or a preset.")]
Part = Annotated[str | None, Option(help="Only this part of speed or rl_step, or model of jobs, as NAME_PART.json.")]
Jobs = Annotated[str | None, Option(help="For the experiments that have jobs: only these, with commas between.")]
Name = Annotated[str | None, Option(help="The record's name.", show_default="the experiment's")]


def run_all(experiments: list[Experiment], out: Path, context: Context, name: str | None) -> None:
    """Run the experiments in turn, and print each one's table.

    `name`, if given, renames the record of a single experiment. The flags and the output folder are checked for all
    experiments before the first one starts.
    """
    if context.part is not None:
        for experiment in experiments:
            if not experiment.parts:
                raise InputError(f"{experiment.name} has no parts; drop --part")
            require_choice("part", context.part, experiment.parts)
        experiments = [replace(experiment, name=f"{experiment.name}_{context.part}") for experiment in experiments]
    if context.jobs is not None:
        for experiment in experiments:
            if not experiment.jobs:
                raise InputError(f"{experiment.name} has no jobs to choose from; drop --jobs")
            for job in context.chosen_jobs(experiment.jobs):
                require_choice("job", job, experiment.jobs)
    if name is not None:
        if len(experiments) > 1:
            raise InputError(f"--name names one record, and there are {len(experiments)} experiments; give one")
        experiments = [replace(experiments[0], name=name)]
    if context.model is not None:
        if without_model := [experiment.name for experiment in experiments if not experiment.takes_model]:
            raise InputError(f"{without_model[0]} takes no --model; drop one of them")
        open_checkpoint(context.model)
    for experiment in experiments:
        runner.check_output(experiment, out)
    for experiment in experiments:
        rows = runner.run(experiment, out, context)
        if is_first_process():
            print(f"{experiment.name}: {experiment.question}\n\n{markdown(rows)}")


def context_of(
    quick: bool, seed: int, device: str | None, model: str | None, part: str | None, jobs: str | None = None
) -> Context:
    """Make a context from the flags. With no device, a quick run takes the CPU, and any other a GPU if there is one."""
    if not device:
        device = "cpu" if quick else default_device()
    require_choice("device", device, DEVICES)
    return Context(quick=quick, seed=seed, device=device, model=model, part=part, jobs=jobs)


def main(experiment: Experiment) -> None:
    """Run an experiment as a script, with the flags of `samesum run`.

    Call it at the end of the experiment's file, under `if __name__ == "__main__"`.
    """

    def command(
        out: Out = Path("results"),
        quick: Quick = False,
        seed: Seed = 0,
        device: Device = None,
        model: Model = None,
        name: Name = None,
        part: Part = None,
        jobs: Jobs = None,
    ) -> None:
        with_file = replace(experiment, file=experiment.file or sys.argv[0])
        run_all([with_file], out, context_of(quick, seed, device, model, part, jobs), name)

    app = typer.Typer(add_completion=False, pretty_exceptions_enable=False, rich_markup_mode=None)
    app.command(help=experiment.question)(command)
    with_exit_status(app)


def run_script(experiment: Experiment, out: Path, context: Context) -> list[dict[str, Any]]:
    """Run an experiment for a tool that writes one file, print its table and return its rows.

    The record is saved as `out`, even if a later case fails. No tables or plots are kept.
    """
    require_writable(out)
    with tempfile.TemporaryDirectory() as folder, showing_progress():
        try:
            rows = runner.run(experiment, folder, context)
        finally:
            record = Path(folder) / f"{experiment.name}.json"
            if record.exists():
                write_whole(out, record.read_text())
    if is_first_process():
        print(markdown(rows))
    return rows
