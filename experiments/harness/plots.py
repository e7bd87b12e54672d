"""Plots, from a record alone."""

import io
import textwrap
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import pairwise
from pathlib import Path
from typing import Any

from samesum.core.errors import InputError
from samesum.core.numerics.formats import ceil_div

PANELS_ACROSS = 3
TITLE_WIDTH = 36
MOST_TICKS = 7  # up to this many values of x each get a tick
BAR_MARGIN = 0.15  # room for the longest bar's label
MARKERS = "os^Dv<>PX*"

Rows = Sequence[dict[str, Any]]


@dataclass(frozen=True, kw_only=True)
class Plot:
    """Column `y` against column `x`, with a line for each value of `lines` and a panel for each of `panels`.

    If `y` lists several columns, each gets its own line, and `y_label` names their axis. With `bars`, each value of `x`
    is a horizontal bar, and `lines` gives its colour.
    """

    x: str
    y: str | Sequence[str]
    lines: Sequence[str] = ()
    panels: Sequence[str] = ()
    log_x: bool = False
    log_y: bool = False
    y_label: str = ""
    bars: bool = False

    @classmethod
    def read(cls, fields: Any, source: Path) -> "Plot":
        try:
            return cls(**fields)
        except TypeError:
            raise InputError(f"{source} is damaged: its plot is {fields!r:.80}") from None


def _spoken(name: str) -> str:
    return name.replace("_", " ")


def _label(row: dict[str, Any], names: Sequence[str]) -> list[str]:
    return [value if isinstance(value := row.get(name), str) else f"{_spoken(name)} {value}" for name in names]


def _panels(plot: Plot, rows: Rows) -> dict[str, dict[str, list[tuple[Any, Any]]]]:
    """By title and line, the points. Rows without both values are left out."""
    columns = [plot.y] if isinstance(plot.y, str) else plot.y
    panels: dict[str, dict[str, list[tuple[Any, Any]]]] = {}
    for row in rows:
        for column in columns:
            if row.get(plot.x) is not None and row.get(column) is not None:
                line = ", ".join(_label(row, plot.lines) + [_spoken(column)] * (len(columns) > 1))
                panel = panels.setdefault(", ".join(_label(row, plot.panels)), {})
                panel.setdefault(line, []).append((row[plot.x], row[column]))
    return panels


def _scale(plot: Plot, axes: Any, points: list[tuple[Any, Any]]) -> None:
    from matplotlib.ticker import LogLocator

    xs, ys = sorted({x for x, _ in points}, key=str), [y for _, y in points]
    for axis, logarithmic, set_scale in (
        (axes.xaxis, plot.log_x, axes.set_xscale),
        (axes.yaxis, plot.log_y, axes.set_yscale),
    ):
        if logarithmic:
            set_scale("log")
            low, high = axis.get_view_interval()
            axis.set_major_locator(LogLocator(subs=(1, 2, 5) if high < 100 * low else (1,)))
            axis.set_major_formatter("{x:g}")
            axis.set_minor_formatter("")
    if 0 < len(xs) <= MOST_TICKS and all(isinstance(x, int) for x in xs):
        places = sorted(axes.xaxis.get_transform().transform(xs).ravel())
        if all(b - a > (places[-1] - places[0]) / 12 for a, b in pairwise(places)):
            axes.set_xticks(xs, map(str, xs))
    if not plot.log_y and ys and all(isinstance(y, int | float) and y >= 0 for y in ys) and (top := max(ys)):
        axes.set_ylim(-0.04 * top, 1.08 * top)  # from zero, so that a small difference looks small


def _lines(plot: Plot, axes: Any, lines: dict[str, list[tuple[Any, Any]]], styles: list[str]) -> dict[str, Any]:
    handles = {}
    for label, points in lines.items():
        (xs, ys), style = zip(*points, strict=True), styles.index(label)
        joined = "" if isinstance(xs[0], str) else "-"
        look = f"C{style % 10}{MARKERS[style % len(MARKERS)]}{joined}"
        [handles[label]] = axes.plot(xs, ys, look, markerfacecolor="none")
    _scale(plot, axes, [point for points in lines.values() for point in points])
    axes.grid(alpha=0.3)
    return handles


def _bars(axes: Any, lines: dict[str, list[tuple[Any, Any]]], styles: list[str], longest: float) -> dict[str, Any]:
    """A panel of zeros takes its scale from the `longest` bar of all."""
    handles = {}
    names = list(dict.fromkeys(x for points in lines.values() for x, _ in points))
    sharing = {name: [label for label, points in lines.items() if name in dict(points)] for name in names}
    for label, points in lines.items():
        heights = [0.8 / len(sharing[x]) for x, _ in points]
        tops = [names.index(x) - 0.4 + 0.8 * sharing[x].index(label) / len(sharing[x]) for x, _ in points]
        lengths, colour = [y for _, y in points], f"C{styles.index(label) % 10}"
        handles[label] = axes.barh(tops, lengths, heights, align="edge", color=colour)
        axes.bar_label(handles[label], fmt=lambda y: f"{float(f'{y:.3g}'):g}", padding=2)
    axes.set_yticks(range(len(names)), map(str, names))
    axes.margins(x=BAR_MARGIN, y=0.02)
    ys = [y for points in lines.values() for _, y in points]
    axes.set_xlim(min([0, *ys]), max(axes.get_xlim()[1] if any(ys) else (1 + BAR_MARGIN) * longest, 1))
    axes.invert_yaxis()
    return handles


def draw(plot: Plot, rows: Rows) -> bytes:
    """A PNG. Its title gives the kinds of the timings, if the rows have any."""
    from matplotlib import rc_context
    from matplotlib.figure import Figure

    panels = _panels(plot, rows) or {"": {}}
    styles = list(dict.fromkeys(label for lines in panels.values() for label in lines))
    across = 1 if plot.bars else 2 if len(panels) == 4 else min(len(panels), PANELS_ACROSS)
    down = ceil_div(len(panels), across)
    labels = [_spoken(plot.x), plot.y_label or _spoken(plot.y if isinstance(plot.y, str) else ", ".join(plot.y))]
    width, heights, longest = 3.4, [3.0] * down, 0
    if plot.bars:
        bars = [[y for points in lines.values() for _, y in points] for lines in panels.values()]
        width, heights, labels = 6.5, [0.2 * max(len(own), 2) for own in bars], [labels[1], ""]
        longest = max((y for own in bars for y in own), default=0)
    with rc_context({"text.parse_math": False, "axes.formatter.use_mathtext": False, "axes.titlesize": "medium"}):
        figure = Figure(figsize=(width * across + 2, sum(heights) + 1.1 * down * plot.bars), layout="constrained")
        grid = figure.add_gridspec(down, across, height_ratios=heights)
        handles: dict[str, Any] = {}
        for index, (title, lines) in enumerate(panels.items()):
            axes = figure.add_subplot(
                grid[index], title=textwrap.fill(title, TITLE_WIDTH), xlabel=labels[0], ylabel=labels[1]
            )
            handles |= _bars(axes, lines, styles, longest) if plot.bars else _lines(plot, axes, lines, styles)
        if any(styles):
            heading = _spoken(", ".join(plot.lines)) or None
            figure.legend(list(handles.values()), list(handles), title=heading, loc="outside right center")
        if kinds := dict.fromkeys(row["kind"] for row in rows if isinstance(row.get("kind"), str)):
            figure.suptitle(f"timings: {', '.join(kinds)}", fontsize="medium")
        figure.savefig(image := io.BytesIO(), format="png", dpi=110)
    return image.getvalue()
