"""Experiments and benchmarks, with one runner, one timer and one record format."""

from pathlib import Path

from samesum.core.records import read_record
from samesum.experiments.harness.command import main
from samesum.experiments.harness.plots import Plot
from samesum.experiments.harness.runner import Context, Experiment, run

__all__ = ["Context", "Experiment", "Plot", "main", "read_record", "run"]

__path__.append(str(Path(__file__).with_name("tools")))  # so that a tool runs as `python -m samesum.experiments.NAME`
