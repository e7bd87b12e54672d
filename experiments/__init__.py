"""Experiments and benchmarks, with one runner, one timer and one record format."""

from samesum.core.records import read_record
from samesum.experiments.plots import Plot
from samesum.experiments.runner import Context, Experiment, run

__all__ = ["Context", "Experiment", "Plot", "main", "read_record", "run"]


def main(experiment: Experiment) -> None:
    """For an experiment's own file, run as a script: takes the flags of `samesum run`."""
    from samesum.cli.run import run_as_script

    run_as_script(experiment)
