"""Draws an experiment's plot from its record alone."""

import io
import math
import textwrap
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from itertools import pairwise, product
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np

from samesum.core.errors import InputError, some_of, warn
from samesum.core.numerics.formats import ceil_div

if TYPE_CHECKING:
    from pandas import DataFrame

PANELS_ACROSS = 3
TITLE_WIDTH = 36
MOST_TICKS = 7  # up to this many values of x each get a tick
BAR_MARGIN = 0.15  # room for the longest bar's label
MARKERS = "os^Dv<>PX*"
# Okabe and Ito's colours, which readers with any common colour blindness can tell apart. Their yellow is too pale.
COLOURS = ("#0072B2", "#D55E00", "#009E73", "#CC79A7", "#E69F00", "#56B4E9", "#000000")
# Users' text is never read as mathematics, and journals refuse PDF fonts of type 3.
_STYLE = {
    "text.parse_math": False,
    "axes.formatter.use_mathtext": False,
    "axes.titlesize": "medium",
    "pdf.fonttype": 42,
}

IMAGE_SUFFIXES = (".png", ".pdf")

Rows = Sequence[dict[str, Any]]


@dataclass(frozen=True, kw_only=True)
class Plot:
    """A plot of column `y` against column `x`.

    Attributes:
        x: The column on the horizontal axis, or with `bars` the column that names each bar.
        y: The column to draw. If it lists several, each gets its own line.
        lines: One or more columns. Each combination of their values gets a line, or with `bars` a colour.
        panels: One or more columns. Each combination of their values gets a panel.
        log_x: Whether the x axis is logarithmic.
        log_y: Whether the y axis is logarithmic.
        y_label: The name of the y axis. The default is the name of `y`.
        bars: Whether to draw horizontal bars in place of lines.
        where: By column, the value or values of the rows to draw.

    A value whose row has its `samples` gets an error bar.
    """

    x: str
    y: str | Sequence[str]
    lines: str | Sequence[str] = ()
    panels: str | Sequence[str] = ()
    log_x: bool = False
    log_y: bool = False
    y_label: str = ""
    bars: bool = False
    where: Mapping[str, Any] = field(default_factory=dict)

    def __post_init__(self) -> None:
        for name in ("lines", "panels"):
            columns = getattr(self, name)
            if isinstance(columns, str):
                object.__setattr__(self, name, [columns])
        where = {}
        for name, values in dict(self.where).items():
            where[name] = list(values) if isinstance(values, list | tuple) else [values]
        object.__setattr__(self, "where", where)

    @classmethod
    def read(cls, fields: Any, source: Path) -> "Plot":
        """Make a plot from its fields in the record at `source`. Raises `InputError` if they are damaged."""
        try:
            return cls(**fields)
        except (TypeError, ValueError):
            raise InputError(f"{source} is damaged: its plot is {fields!r:.80}") from None


def _y_columns(plot: Plot) -> list[str]:
    return [plot.y] if isinstance(plot.y, str) else list(plot.y)


def _with_spaces(name: str) -> str:
    return name.replace("_", " ")


def _label(row: dict[str, Any], names: Sequence[str]) -> list[str]:
    """Describe a row's value in each of these columns. A text stands alone, and a number follows its column's name."""
    parts = []
    for name in names:
        value = row.get(name)
        parts.append(value if isinstance(value, str) else f"{_with_spaces(name)} {value}")
    return parts


def _candidate(row: dict[str, Any], column: str) -> str:
    """Return what a column measures. For `peer_us` that is the text in the row's `peer`, or else "peer"."""
    stem = column.rpartition("_")[0]
    return row[stem] if isinstance(row.get(stem), str) else stem


def _legend_name(row: dict[str, Any], column: str) -> str:
    """Return a column's name for the legend. A time loses its unit, which belongs on the axis."""
    return _with_spaces(_candidate(row, column) if column.endswith(("_us", "_ms")) else column)


def _spread(row: dict[str, Any], column: str) -> tuple[float, float]:
    """Return how far the samples' quartiles lie below and above a row's value, or NaNs if it has no such samples.

    `samples` is one list, or a dict with a list under the name of the column or of its candidate. The units of the
    value and the samples may differ by a power of 1000.
    """
    samples = row.get("samples")
    value = row[column]
    if isinstance(samples, dict):
        samples = samples.get(column, samples.get(_candidate(row, column)))
    if not isinstance(samples, list) or len(samples) < 2:
        return math.nan, math.nan
    if not all(isinstance(number, int | float) for number in (*samples, value)):
        return math.nan, math.nan
    least, low, median, high, most = np.percentile(samples, (0, 25, 50, 75, 100))
    unit = 1.0
    if median and 0 < value / median < math.inf:
        unit = 1000.0 ** round(math.log(value / median, 1000))
    # A value outside its samples is another kind of quantity. The margin allows for rounding.
    if not least - 0.01 * abs(least) <= value / unit <= most + 0.01 * abs(most):
        return math.nan, math.nan
    return max(value - low * unit, 0), max(high * unit - value, 0)


def _has_point(row: dict[str, Any], x: str, y: str) -> bool:
    """Return whether the row has a value in both columns, and a finite one if it is a float."""
    values = (row.get(x), row.get(y))
    return all(math.isfinite(value) if isinstance(value, float) else value is not None for value in values)


def _rows_to_draw(plot: Plot, rows: Rows) -> Rows:
    """Return the rows that `where` picks and that have a point. Raises `InputError` if the plot would be blank.

    Only where cases were skipped, and so lack their results, may there be none.
    """
    picked = [row for row in rows if all(row.get(name) in values for name, values in plot.where.items())]
    drawn = [row for row in picked if any(_has_point(row, plot.x, column) for column in _y_columns(plot))]
    skipped = [row for row in rows if "skipped" in row]
    might_have_points = any(
        all(name not in row or row[name] in values for name, values in plot.where.items()) for row in skipped
    )
    if not drawn and (might_have_points or not rows):
        return []
    columns = list(dict.fromkeys(name for row in rows for name in row))
    needed = [plot.x, *plot.lines, *plot.panels, *plot.where]
    if not set(_y_columns(plot)) & set(columns):  # A run may lack some of them, such as a baseline's times.
        needed += _y_columns(plot)
    if unknown := [name for name in needed if name not in columns]:
        raise InputError(
            f"the plot names the column {unknown[0]!r}, which no row has; they have {some_of(columns, 12)}"
        )
    if not picked:
        raise InputError(f"the plot would be blank: no row fits where={plot.where}")
    if not drawn:
        raise InputError(f"the plot would be blank: no row that it picks has a finite {plot.x!r} and {plot.y!r}")
    if not skipped and (absent := [name for name in _y_columns(plot) if name not in columns]):
        warn(f"the plot leaves out the column {absent[0]!r}, which no row has")
    return drawn


def _points(plot: Plot, rows: Rows) -> "DataFrame":
    """Return a table of the points to draw, each with its panel, its line and its error bar."""
    import pandas

    columns = _y_columns(plot)
    points = []
    for row, column in product(rows, columns):
        if not _has_point(row, plot.x, column):
            continue
        panel = _label(row, plot.panels)
        line = _label(row, plot.lines)
        if len(columns) > 1:
            line.append(_legend_name(row, column))
        points.append([", ".join(panel), ", ".join(line), row[plot.x], row[column], *_spread(row, column)])
    return pandas.DataFrame(points, columns=["panel", "line", "x", "y", "below", "above"], dtype=object)


def _error_bars(points: "DataFrame") -> np.ndarray | None:
    """Return the lengths [2, points] of the error bars, or None if no point has one."""
    return points[["below", "above"]].to_numpy(float).T if points["below"].notna().any() else None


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
    if not plot.log_y and ys and all(isinstance(y, int | float) and y >= 0 for y in ys) and (top := max(ys)):
        top = max(top, *(points["y"] + points["above"]).dropna(), 0)
        axes.set_ylim(-0.04 * top, 1.08 * top)  # It starts at zero, so that a small difference looks small.


def _draw_lines(plot: Plot, axes: Any, panel: "DataFrame", styles: list[str]) -> dict[str, Any]:
    """Draw a panel of lines, and return the legend's handles by label."""
    handles = {}
    for label, points in panel.groupby("line", sort=False):
        xs = list(points["x"])
        style = styles.index(label)
        handles[label] = axes.errorbar(
            xs,
            list(points["y"]),
            _error_bars(points),
            color=COLOURS[style % len(COLOURS)],
            marker=MARKERS[style % len(MARKERS)],
            linestyle="" if isinstance(xs[0], str) else "-",
            markerfacecolor="none",
            capsize=2,
        )
    _set_scales(plot, axes, panel)
    axes.grid(alpha=0.3)
    return handles


def _draw_bars(axes: Any, panel: "DataFrame", styles: list[str], longest: float) -> dict[str, Any]:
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
            color=COLOURS[styles.index(label) % len(COLOURS)],
            xerr=_error_bars(bars),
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


def _title(rows: Rows, points: "DataFrame") -> str:
    """Return a title that says what kind the timings are, and what the error bars show."""
    kinds = dict.fromkeys(row["kind"] for row in rows if isinstance(row.get("kind"), str))
    parts = [f"timings: {', '.join(kinds)}"] if kinds else []
    if _error_bars(points) is not None:
        parts.append("error bars: the samples' quartiles")
    return "; ".join(parts)


def _panels_across(plot: Plot, panel_count: int) -> int:
    if plot.bars:
        return 1
    return 2 if panel_count == 4 else min(panel_count, PANELS_ACROSS)


def figure_of(plot: Plot, rows: Rows) -> Any:
    """Return matplotlib's figure, or None if the cases that it would show were skipped."""
    from matplotlib.figure import Figure

    rows = _rows_to_draw(plot, rows)
    if not rows:
        return None
    points = _points(plot, rows)
    if plot.y_label == "µs" and max(points["y"], default=0) >= 1e6:
        plot = replace(plot, y_label="s")
        points = points.assign(**points[["y", "below", "above"]] / 1e6)
    panels = list(points.groupby("panel", sort=False))
    styles = list(points["line"].unique())  # A line's place in this list gives it the same style in every panel.

    across = _panels_across(plot, len(panels))
    down = ceil_div(len(panels), across)
    value_label = plot.y_label or _with_spaces(", ".join(_y_columns(plot)))
    if plot.bars:
        width = 6.5
        heights = [0.2 * max(len(panel), 2) for _, panel in panels]
        x_label, y_label = value_label, ""
    else:
        width = 3.4
        heights = [3.0] * down
        x_label, y_label = _with_spaces(plot.x), value_label
    figure = Figure(figsize=(width * across + 2, sum(heights) + 1.1 * down * plot.bars), layout="constrained")
    grid = figure.add_gridspec(down, across, height_ratios=heights)

    handles: dict[str, Any] = {}
    for index, (title, panel) in enumerate(panels):
        axes = figure.add_subplot(grid[index], title=textwrap.fill(title, TITLE_WIDTH), xlabel=x_label, ylabel=y_label)
        if plot.bars:
            handles |= _draw_bars(axes, panel, styles, max(points["y"], default=0))
        else:
            handles |= _draw_lines(plot, axes, panel, styles)
    if any(styles):
        heading = _with_spaces(", ".join(plot.lines)) or None
        figure.legend(list(handles.values()), list(handles), title=heading, loc="outside right center")
    if title := _title(rows, points):
        figure.suptitle(title, fontsize="medium")
    return figure


def draw(plot: Plot, rows: Rows) -> dict[str, bytes]:
    """Return a PNG and a PDF by suffix, or neither if the cases were skipped. The same rows give the same bytes.

    Raises `InputError` for a plot that would be blank, or that names a column which no row has.
    """
    from matplotlib import rc_context

    png, pdf = io.BytesIO(), io.BytesIO()
    with rc_context(_STYLE):  # type: ignore[arg-type]
        if (figure := figure_of(plot, rows)) is None:
            return {}
        figure.savefig(png, format="png", dpi=110)
        figure.set_layout_engine("none")  # The PDF keeps the layout that the PNG got.
        figure.savefig(pdf, format="pdf", metadata={"CreationDate": None})
    return {".png": png.getvalue(), ".pdf": pdf.getvalue()}
