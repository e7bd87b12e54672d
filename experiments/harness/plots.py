"""Plots, from a record alone."""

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
    """Column `y` against column `x`, with a line for each value of `lines` and a panel for each of `panels`.

    If `y` lists several columns, each gets its own line, and `y_label` names their axis. With `bars`, each value of `x`
    is a horizontal bar, and `lines` gives its colour. A figure whose row has its `samples` gets an error bar.
    """

    x: str
    y: str | Sequence[str]
    lines: str | Sequence[str] = ()
    panels: str | Sequence[str] = ()
    log_x: bool = False
    log_y: bool = False
    y_label: str = ""
    bars: bool = False
    where: Mapping[str, Any] = field(default_factory=dict)  # by column, the value or values to draw

    def __post_init__(self) -> None:
        for name in ("lines", "panels"):
            if isinstance(one := getattr(self, name), str):
                object.__setattr__(self, name, [one])
        lists = {name: list(x) if isinstance(x, list | tuple) else [x] for name, x in dict(self.where).items()}
        object.__setattr__(self, "where", lists)

    @classmethod
    def read(cls, fields: Any, source: Path) -> "Plot":
        try:
            return cls(**fields)
        except (TypeError, ValueError):
            raise InputError(f"{source} is damaged: its plot is {fields!r:.80}") from None


def _y_columns(plot: Plot) -> list[str]:
    return [plot.y] if isinstance(plot.y, str) else list(plot.y)


def _spoken(name: str) -> str:
    return name.replace("_", " ")


def _label(row: dict[str, Any], names: Sequence[str]) -> list[str]:
    return [value if isinstance(value := row.get(name), str) else f"{_spoken(name)} {value}" for name in names]


def _subject(row: dict[str, Any], column: str) -> str:
    """Of `peer_us`: the text in the row's `peer`, or else "peer"."""
    stem = column.rpartition("_")[0]
    return row[stem] if isinstance(row.get(stem), str) else stem


def _name(row: dict[str, Any], column: str) -> str:
    """A time's unit belongs on the axis."""
    return _spoken(_subject(row, column) if column.endswith(("_us", "_ms")) else column)


def _spread(row: dict[str, Any], column: str) -> tuple[float, float]:
    """How far the samples' quartiles lie below and above the figure, if it is one of their kind.

    `samples` is one list, or has one under the name of the column or of its subject. Units may differ by 1000^n.
    """
    samples, figure = row.get("samples"), row[column]
    if isinstance(samples, dict):
        samples = samples.get(column, samples.get(_subject(row, column)))
    numbers = isinstance(samples, list) and all(isinstance(x, int | float) for x in (*samples, figure))
    if not (numbers and samples and len(samples) > 1):
        return math.nan, math.nan
    least, low, middle, high, most = np.percentile(samples, (0, 25, 50, 75, 100))
    unit = 1000.0 ** round(math.log(figure / middle, 1000)) if middle and 0 < figure / middle < math.inf else 1.0
    if not least - 0.01 * abs(least) <= figure / unit <= most + 0.01 * abs(most):  # it may be rounded
        return math.nan, math.nan
    return max(figure - low * unit, 0), max(high * unit - figure, 0)


def _has_point(row: dict[str, Any], x: str, y: str) -> bool:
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
    if not set(_y_columns(plot)) & set(columns):  # of several, a run may lack some, such as the times of a baseline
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
    """Return a table with a line for each point to draw."""
    import pandas

    columns, points = _y_columns(plot), []
    for row, column in product(rows, columns):
        if _has_point(row, plot.x, column):
            line = _label(row, plot.lines) + ([_name(row, column)] if len(columns) > 1 else [])
            points.append(
                [", ".join(_label(row, plot.panels)), ", ".join(line), row[plot.x], row[column], *_spread(row, column)]
            )
    return pandas.DataFrame(points, columns=["panel", "line", "x", "y", "below", "above"], dtype=object)


def _errors(points: "DataFrame") -> np.ndarray | None:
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


def _scale(plot: Plot, axes: Any, points: "DataFrame") -> None:
    xs, ys = sorted(set(points["x"]), key=str), list(points["y"])
    for name, values, is_logarithmic in (("x", xs, plot.log_x), ("y", ys, plot.log_y)):
        if is_logarithmic and any(isinstance(value, str) for value in values):
            raise InputError(f"the plot has log_{name}, and its {name} is text; drop log_{name}")
    if plot.log_x:
        _make_logarithmic(axes.xaxis, axes.set_xscale, xs)
    if plot.log_y:
        _make_logarithmic(axes.yaxis, axes.set_yscale, ys)
    if 0 < len(xs) <= MOST_TICKS and all(isinstance(x, int) for x in xs):
        places = sorted(axes.xaxis.get_transform().transform(xs).ravel())
        if all(b - a > (places[-1] - places[0]) / 12 for a, b in pairwise(places)):
            axes.set_xticks(xs, map(str, xs))
    if not plot.log_y and ys and all(isinstance(y, int | float) and y >= 0 for y in ys) and (top := max(ys)):
        top = max(top, *(points["y"] + points["above"]).dropna(), 0)
        axes.set_ylim(-0.04 * top, 1.08 * top)  # from zero, so that a small difference looks small


def _lines(plot: Plot, axes: Any, panel: "DataFrame", styles: list[str]) -> dict[str, Any]:
    handles = {}
    for label, points in panel.groupby("line", sort=False):
        xs, style = list(points["x"]), styles.index(label)
        handles[label] = axes.errorbar(
            xs,
            list(points["y"]),
            _errors(points),
            color=COLOURS[style % len(COLOURS)],
            marker=MARKERS[style % len(MARKERS)],
            linestyle="" if isinstance(xs[0], str) else "-",
            markerfacecolor="none",
            capsize=2,
        )
    _scale(plot, axes, panel)
    axes.grid(alpha=0.3)
    return handles


def _bars(axes: Any, panel: "DataFrame", styles: list[str], longest: float) -> dict[str, Any]:
    """A panel of zeros takes its scale from the `longest` bar of all."""
    handles, by_name = {}, panel.groupby("x", sort=False)
    heights = 0.8 / by_name["y"].transform("size")
    panel = panel.assign(height=heights, top=by_name.ngroup() - 0.4 + heights * by_name.cumcount())
    for label, bars in panel.groupby("line", sort=False):
        colour, sizes = (
            COLOURS[styles.index(label) % len(COLOURS)],
            (list(bars[name]) for name in ("top", "y", "height")),
        )
        handles[label] = axes.barh(*sizes, align="edge", color=colour, xerr=_errors(bars), capsize=2)
        axes.bar_label(handles[label], fmt=lambda y: f"{float(f'{y:.3g}'):g}", padding=2)
    axes.set_yticks(range(by_name.ngroups), map(str, panel["x"].unique()))
    axes.margins(x=BAR_MARGIN, y=0.02)
    ys = list(panel["y"])
    axes.set_xlim(min([0, *ys]), max(axes.get_xlim()[1] if any(ys) else (1 + BAR_MARGIN) * longest, 1))
    axes.invert_yaxis()
    return handles


def _title(rows: Rows, points: "DataFrame") -> str:
    kinds = dict.fromkeys(row["kind"] for row in rows if isinstance(row.get("kind"), str))
    parts = [f"timings: {', '.join(kinds)}"] if kinds else []
    if _errors(points) is not None:
        parts.append("error bars: the samples' quartiles")
    return "; ".join(parts)


def figure_of(plot: Plot, rows: Rows) -> Any:
    """Return matplotlib's figure, or None if the cases that it would show were skipped."""
    from matplotlib.figure import Figure

    if not (rows := _rows_to_draw(plot, rows)):
        return None
    points = _points(plot, rows)
    if plot.y_label == "µs" and max(points["y"], default=0) >= 1e6:
        plot, points = replace(plot, y_label="s"), points.assign(**points[["y", "below", "above"]] / 1e6)
    panels, styles = list(points.groupby("panel", sort=False)), list(points["line"].unique())
    across = 1 if plot.bars else 2 if len(panels) == 4 else min(len(panels), PANELS_ACROSS)
    down = ceil_div(len(panels), across)
    labels = [_spoken(plot.x), plot.y_label or _spoken(", ".join(_y_columns(plot)))]
    width, heights = 3.4, [3.0] * down
    if plot.bars:
        width, heights, labels = 6.5, [0.2 * max(len(panel), 2) for _, panel in panels], [labels[1], ""]
    figure = Figure(figsize=(width * across + 2, sum(heights) + 1.1 * down * plot.bars), layout="constrained")
    grid = figure.add_gridspec(down, across, height_ratios=heights)
    handles: dict[str, Any] = {}
    for index, (title, panel) in enumerate(panels):
        axes = figure.add_subplot(
            grid[index], title=textwrap.fill(title, TITLE_WIDTH), xlabel=labels[0], ylabel=labels[1]
        )
        handles |= (
            _bars(axes, panel, styles, max(points["y"], default=0)) if plot.bars else _lines(plot, axes, panel, styles)
        )
    if any(styles):
        heading = _spoken(", ".join(plot.lines)) or None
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
        figure.set_layout_engine("none")  # it is laid out now
        figure.savefig(pdf, format="pdf", metadata={"CreationDate": None})
    return {".png": png.getvalue(), ".pdf": pdf.getvalue()}
