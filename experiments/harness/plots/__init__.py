"""Draws an experiment's plot from its record alone."""

from samesum.experiments.harness.plots.figure import IMAGE_SUFFIXES, draw
from samesum.experiments.harness.plots.plot import Plot

__all__ = ["IMAGE_SUFFIXES", "Plot", "draw"]
