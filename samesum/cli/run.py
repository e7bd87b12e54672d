"""The commands `samesum run`, which runs experiments, and `samesum tables`, which turns records into tables."""

import runpy
import sys
from dataclasses import replace
from importlib import import_module
from pathlib import Path
from typing import Annotated

from typer import Argument, Option

from samesum.core.errors import InputError
from samesum.core.files import write_whole
from samesum.core.records import read_record
from samesum.experiments.harness.command import Device, Jobs, Model, Name, Out, Part, Quick, Seed, context_of, run_all
from samesum.experiments.harness.pages import refreshed
from samesum.experiments.harness.runner import Experiment
from samesum.experiments.harness.tables import write_reports

# Each built-in experiment and its folder in `experiments/`, in the order in which `samesum run` runs them.
BUILT_IN = {
    "orders": "bits",
    "collectives": "communication",
    "invariance": "bits",
    "cards": "bits",
    "thresholds": "communication",
    "graphs": "performance",
    "overlap": "communication",
    "slow_link": "communication",
    "fp8": "bits",
    "ablation": "performance",
    "step_kernels": "performance",
    "cost_model": "communication",
    "published_overlap": "communication",
    "speed": "performance",
    "jobs": "performance",
    "rl_step": "performance",
    "serving": "performance",
    "scheduling": "performance",
    "crossings": "performance",
    "versions": "bits",
    "tuning": "performance",
    "on_policy": "bits",
    "on_policy_experts": "bits",
}


def _load(name: str) -> Experiment:
    """Return the built-in experiment with this name, or the `EXPERIMENT` of the Python file at this path."""
    if name in BUILT_IN:
        return import_module(f"samesum.experiments.{BUILT_IN[name]}.{name}").EXPERIMENT
    if not (name.endswith(".py") and Path(name).is_file()):
        raise InputError(f"there is no experiment {name!r}; give {', '.join(BUILT_IN)}, or a .py file")
    # As for a script, the file may import its neighbours.
    sys.path.insert(0, str(Path(name).absolute().parent))
    experiment = runpy.run_path(name).get("EXPERIMENT")
    if not isinstance(experiment, Experiment):
        raise InputError(f"{name} must set EXPERIMENT to a samesum.experiments.Experiment")
    return replace(experiment, file=experiment.file or name)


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
    part: Part = None,
    jobs: Jobs = None,
) -> None:
    """Run experiments. Each writes NAME.json with its tables and plot, and resumes if it was interrupted."""
    distinct_names = dict.fromkeys(names or BUILT_IN)
    experiments = [_load(experiment_name) for experiment_name in distinct_names]
    run_all(experiments, out, context_of(quick, seed, device, model, part, jobs), name)


def tables(
    records: Annotated[list[Path], Argument(help="Records, as NAME.json, and Markdown pages.")],
    results: Annotated[Path, Option(help="The folder of the records that the pages name.")] = Path("papers/results"),
) -> None:
    """Write each record's tables and plot beside it, and refresh the tables in each page."""
    # Every input is read before anything is written, so that a bad one leaves all files as they were.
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
