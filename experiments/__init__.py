"""Experiments and benchmarks, with one runner, one timer and one record format.

The built-in studies are in `bits`, `communication` and `performance`. They run on `harness`, and `benchmarks` has the
timed comparisons that they share. `tools` has scripts, and `examples` has programs to copy from.
"""

from pathlib import Path

from samesum.core.records import read_record
from samesum.experiments.harness.command import main
from samesum.experiments.harness.plots import Plot
from samesum.experiments.harness.runner import Context, Experiment, run

__all__ = ["Context", "Experiment", "Plot", "main", "read_record", "run"]

# This lets a tool run as `python -m samesum.experiments.NAME`.
__path__.append(str(Path(__file__).with_name("tools")))
