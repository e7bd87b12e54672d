"""Draws one panel of a plot, of lines or of bars."""

import math
from collections.abc import Callable, Sequence
from itertools import pairwise
from typing import TYPE_CHECKING, Any

from samesum.core.errors import InputError
from samesum.experiments.harness.plots.plot import Plot
from samesum.experiments.harness.plots.points import error_bars

if TYPE_CHECKING:
    from pandas import DataFrame

MOST_TICKS = 7  # up to this many values of x each get a tick
BAR_MARGIN = 0.15  # room for the longest bar's label
MARKERS = "os^Dv<>PX*"
# Okabe and Ito's colours, which readers with any common colour blindness can tell apart. Their yellow is too pale.
COLOURS = ("#0072B2", "#D55E00", "#009E73", "#CC79A7", "#E69F00", "#56B4E9", "#000000")


def _make_logarithmic(axis: Any, set_scale: Callable[..., None], values: Sequence[float]) -> None:
    """Give the axis a log scale. If a value is zero or negative, the scale is linear around zero, so that it shows."""
    from matplotlib.ticker import LogLocator

    if min(values) > 0:
        set_scale("log")
        low, high = axis.get_view_interval()
        axis.set_major_locator(LogLocator(subs=(1, 2, 5) if high < 100 * low else (1,)))
    else:
        least = min((abs(value) for value in values if value), default=1)
        set_scale("symlog", linthresh=10 ** math.floor(math.log10(least)))
    axis.set_major_formatter("{x:g}")
    axis.set_minor_formatter("")


def _set_scales(plot: Plot, axes: Any, points: "DataFrame") -> None:
    """Set the scales, ticks and limits of a panel of lines."""
    xs = sorted(set(points["x"]), key=str)
    ys = list(points["y"])
    for name, values, is_logarithmic in (("x", xs, plot.log_x), ("y", ys, plot.log_y)):
        if is_logarithmic and any(isinstance(value, str) for value in values):
            raise InputError(f"the plot has log_{name}, and its {name} is text; drop log_{name}")
    if plot.log_x:
        _make_logarithmic(axes.xaxis, axes.set_xscale, xs)
    if plot.log_y:
        _make_logarithmic(axes.yaxis, axes.set_yscale, ys)
    if 0 < len(xs) <= MOST_TICKS and all(isinstance(x, int) for x in xs):
        places = sorted(axes.xaxis.get_transform().transform(xs).ravel())
        least_gap = (places[-1] - places[0]) / 12
        if all(right - left > least_gap for left, right in pairwise(places)):
            axes.set_xticks(xs, map(str, xs))
    is_never_negative = all(isinstance(y, int | float) and y >= 0 for y in ys)
    if not plot.log_y and is_never_negative and any(ys):
        error_bar_tops = (points["y"] + points["above"]).dropna()
        top = max([*ys, *error_bar_tops])
        axes.set_ylim(-0.04 * top, 1.08 * top)  # It starts at zero, so that a small difference looks small.


def draw_lines(plot: Plot, axes: Any, panel: "DataFrame", all_labels: list[str]) -> dict[str, Any]:
    """Draw a panel of lines, and return the legend's handles by label.

    A label's place in `all_labels`, which covers all panels, picks its colour and marker.
    """
    handles = {}
    for label, points in panel.groupby("line", sort=False):
        xs = list(points["x"])
        style = all_labels.index(label)
        handles[label] = axes.errorbar(
            xs,
            list(points["y"]),
            error_bars(points),
            color=COLOURS[style % len(COLOURS)],
            marker=MARKERS[style % len(MARKERS)],
            linestyle="" if isinstance(xs[0], str) else "-",
            markerfacecolor="none",
            capsize=2,
        )
    _set_scales(plot, axes, panel)
    axes.grid(alpha=0.3)
    return handles


def draw_bars(axes: Any, panel: "DataFrame", all_labels: list[str], longest: float) -> dict[str, Any]:
    """Draw a panel of horizontal bars, and return the legend's handles by label.

    A panel of zeros takes its scale from the `longest` bar of all panels.
    """
    by_name = panel.groupby("x", sort=False)
    heights = 0.8 / by_name["y"].transform("size")  # The bars of one name share its place on the axis.
    panel = panel.assign(height=heights, top=by_name.ngroup() - 0.4 + heights * by_name.cumcount())
    handles = {}
    for label, bars in panel.groupby("line", sort=False):
        handles[label] = axes.barh(
            list(bars["top"]),
            list(bars["y"]),
            list(bars["height"]),
            align="edge",
            color=COLOURS[all_labels.index(label) % len(COLOURS)],
            xerr=error_bars(bars),
            capsize=2,
        )
        axes.bar_label(handles[label], fmt=lambda y: f"{float(f'{y:.3g}'):g}", padding=2)
    axes.set_yticks(range(by_name.ngroups), map(str, panel["x"].unique()))
    axes.margins(x=BAR_MARGIN, y=0.02)
    lengths = list(panel["y"])
    right = axes.get_xlim()[1] if any(lengths) else (1 + BAR_MARGIN) * longest
    axes.set_xlim(min([0, *lengths]), max(right, 1))
    axes.invert_yaxis()
    return handles
