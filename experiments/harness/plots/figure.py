"""Lays out a plot's panels, legend and title in a figure, and saves that as images."""

import io
import textwrap
from dataclasses import replace
from typing import TYPE_CHECKING, Any

from samesum.core.numerics.formats import ceil_div
from samesum.experiments.harness.plots.panels import draw_bars, draw_lines
from samesum.experiments.harness.plots.plot import Plot, y_columns
from samesum.experiments.harness.plots.points import Rows, error_bars, points_table, rows_to_draw, with_spaces

if TYPE_CHECKING:
    from pandas import DataFrame

PANELS_ACROSS = 3
TITLE_WIDTH = 36
# Users' text is never read as mathematics, and journals refuse PDF fonts of type 3.
_STYLE = {
    "text.parse_math": False,
    "axes.formatter.use_mathtext": False,
    "axes.titlesize": "medium",
    "pdf.fonttype": 42,
}

IMAGE_SUFFIXES = (".png", ".pdf")


def _title(rows: Rows, points: "DataFrame") -> str:
    """Return a title that says what kind the timings are, and what the error bars show."""
    kinds = dict.fromkeys(row["kind"] for row in rows if isinstance(row.get("kind"), str))
    parts = [f"timings: {', '.join(kinds)}"] if kinds else []
    if error_bars(points) is not None:
        parts.append("error bars: the samples' quartiles")
    return "; ".join(parts)


def _panels_across(plot: Plot, panel_count: int) -> int:
    if plot.bars:
        return 1
    return 2 if panel_count == 4 else min(panel_count, PANELS_ACROSS)


def figure_of(plot: Plot, rows: Rows) -> Any:
    """Return matplotlib's figure, or None if the cases that it would show were skipped."""
    from matplotlib.figure import Figure

    rows = rows_to_draw(plot, rows)
    if not rows:
        return None
    points = points_table(plot, rows)
    if plot.y_label == "µs" and max(points["y"], default=0) >= 1e6:
        plot = replace(plot, y_label="s")
        points = points.assign(**points[["y", "below", "above"]] / 1e6)
    panels = list(points.groupby("panel", sort=False))
    styles = list(points["line"].unique())  # A line's place in this list gives it the same style in every panel.

    across = _panels_across(plot, len(panels))
    down = ceil_div(len(panels), across)
    value_label = plot.y_label or with_spaces(", ".join(y_columns(plot)))
    if plot.bars:
        width = 6.5
        heights = [0.2 * max(len(panel), 2) for _, panel in panels]
        x_label, y_label = value_label, ""
    else:
        width = 3.4
        heights = [3.0] * down
        x_label, y_label = with_spaces(plot.x), value_label
    figure = Figure(figsize=(width * across + 2, sum(heights) + 1.1 * down * plot.bars), layout="constrained")
    grid = figure.add_gridspec(down, across, height_ratios=heights)

    handles: dict[str, Any] = {}
    for index, (title, panel) in enumerate(panels):
        axes = figure.add_subplot(grid[index], title=textwrap.fill(title, TITLE_WIDTH), xlabel=x_label, ylabel=y_label)
        if plot.bars:
            handles |= draw_bars(axes, panel, styles, max(points["y"], default=0))
        else:
            handles |= draw_lines(plot, axes, panel, styles)
    if any(styles):
        heading = with_spaces(", ".join(plot.lines)) or None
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
