"""`samesum run` and `samesum tables`."""

import runpy
import sys
from dataclasses import replace
from importlib import import_module
from pathlib import Path
from typing import Annotated

import typer
from typer import Argument, Option

from samesum.core.errors import InputError, require_choice
from samesum.core.files import write_whole
from samesum.core.model.checkpoint import open_checkpoint
from samesum.core.records import read_record
from samesum.core.serving.settings import DEVICES
from samesum.core.torchrun import is_first_process
from samesum.exits import with_exit_status
from samesum.experiments import runner
from samesum.experiments.pages import refreshed
from samesum.experiments.runner import Context, Experiment
from samesum.experiments.tables import markdown, write_reports
from samesum.options import default_device

BUILT_IN = (
    "orders",
    "collectives",
    "invariance",
    "thresholds",
    "graphs",
    "overlap",
    "fp8",
    "ablation",
    "step_kernels",
    "cost_model",
    "published_overlap",
    "speed",
    "tuning",
)

Out = Annotated[Path, Option(help="The folder for records, tables and plots.")]
Quick = Annotated[bool, Option("--quick", help="Small cases on the CPU.")]
Seed = Annotated[int, Option(min=0, help="For the experiments' random inputs.")]
Device = Annotated[str | None, Option(help="cpu or cuda.", show_default="the GPU if there is one")]
Model = Annotated[str | None, Option(help="For invariance, fp8 and ablation: a hub name, a folder or a preset.")]
Name = Annotated[str | None, Option(help="The record's name.", show_default="the experiment's")]


def _load(name: str) -> Experiment:
    if name in BUILT_IN:
        return import_module(f"samesum.experiments.{name}").EXPERIMENT
    if not (name.endswith(".py") and Path(name).is_file()):
        raise InputError(f"there is no experiment {name!r}; give {', '.join(BUILT_IN)}, or a .py file")
    sys.path.insert(0, str(Path(name).absolute().parent))  # as Python does for a script
    if not isinstance(experiment := runpy.run_path(name).get("EXPERIMENT"), Experiment):
        raise InputError(f"{name} must set EXPERIMENT to a samesum.experiments.Experiment")
    return replace(experiment, file=experiment.file or name)


def _run_all(experiments: list[Experiment], out: Path, context: Context, name: str | None) -> None:
    if name is not None:
        if len(experiments) > 1:
            raise InputError(f"--name names one record, and there are {len(experiments)} experiments; give one")
        experiments = [replace(experiments[0], name=name)]
    if context.model is not None:
        if fixed := [experiment.name for experiment in experiments if not experiment.takes_model]:
            raise InputError(f"{fixed[0]} takes no --model; drop one of them")
        open_checkpoint(context.model)
    for experiment in experiments:
        runner.check_output(experiment, out)
    for experiment in experiments:
        rows = runner.run(experiment, out, context)
        if is_first_process():
            print(f"{experiment.name}: {experiment.question}\n\n{markdown(rows)}")


def _context(quick: bool, seed: int, device: str | None, model: str | None) -> Context:
    require_choice("device", device := device or ("cpu" if quick else default_device()), DEVICES)
    return Context(quick=quick, seed=seed, device=device, model=model)


def run(
    names: Annotated[
        list[str] | None, Argument(help=f"{', '.join(BUILT_IN)}, or your .py file.", show_default="all")
    ] = None,
    out: Out = Path("results"),
    quick: Quick = False,
    seed: Seed = 0,
    device: Device = None,
    model: Model = None,
    name: Name = None,
) -> None:
    """Run experiments. Each writes NAME.json with its tables and plot, and resumes if it was interrupted."""
    _run_all(list(map(_load, dict.fromkeys(names or BUILT_IN))), out, _context(quick, seed, device, model), name)


def tables(
    records: Annotated[list[Path], Argument(help="Records, as NAME.json, and Markdown pages.")],
    results: Annotated[Path, Option(help="The folder of the records that the pages name.")] = Path("papers/results"),
) -> None:
    """Write each record's tables and plot beside it, and refresh the tables in each page."""
    pages = {path: refreshed(path, results) for path in records if path.suffix == ".md"}
    records = [path for path in records if path not in pages]
    for path in records:
        if path.suffix != ".json":
            raise InputError(f"{path} is no record or page: its name must end in .json or .md")
        read_record(path)
    for path in records:
        write_reports(path)
    for path, text in pages.items():
        if text != path.read_text(encoding="utf-8"):
            write_whole(path, text)


def run_as_script(experiment: Experiment) -> None:
    def command(
        out: Out = Path("results"),
        quick: Quick = False,
        seed: Seed = 0,
        device: Device = None,
        model: Model = None,
        name: Name = None,
    ) -> None:
        _run_all(
            [replace(experiment, file=experiment.file or sys.argv[0])], out, _context(quick, seed, device, model), name
        )

    app = typer.Typer(add_completion=False, pretty_exceptions_enable=False, rich_markup_mode=None)
    app.command(help=experiment.question)(command)
    with_exit_status(app)
