"""Turns a record's rows into the points of a plot, with their labels and error bars."""

import math
from collections.abc import Sequence
from itertools import product
from typing import TYPE_CHECKING, Any

import numpy as np

from samesum.core.errors import InputError, some_of, warn
from samesum.experiments.harness.plots.plot import Plot, y_columns

if TYPE_CHECKING:
    from pandas import DataFrame

Rows = Sequence[dict[str, Any]]


def with_spaces(name: str) -> str:
    """Return a column's name as a reader sees it, with spaces for its underscores."""
    return name.replace("_", " ")


def _label(row: dict[str, Any], names: Sequence[str]) -> list[str]:
    """Describe a row's value in each of these columns. A text stands alone, and a number follows its column's name."""
    parts = []
    for name in names:
        value = row.get(name)
        parts.append(value if isinstance(value, str) else f"{with_spaces(name)} {value}")
    return parts


def _candidate(row: dict[str, Any], column: str) -> str:
    """Return what a column measures. For `peer_us` that is the text in the row's `peer`, or else "peer"."""
    stem = column.rpartition("_")[0]
    return row[stem] if isinstance(row.get(stem), str) else stem


def _legend_name(row: dict[str, Any], column: str) -> str:
    """Return a column's name for the legend. A time loses its unit, which belongs on the axis."""
    return with_spaces(_candidate(row, column) if column.endswith(("_us", "_ms")) else column)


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


def rows_to_draw(plot: Plot, rows: Rows) -> Rows:
    """Return the rows that `where` picks and that have a point. Raises `InputError` if the plot would be blank.

    Only where cases were skipped, and so lack their results, may there be none.
    """
    picked = [row for row in rows if all(row.get(name) in values for name, values in plot.where.items())]
    drawn = [row for row in picked if any(_has_point(row, plot.x, column) for column in y_columns(plot))]
    skipped = [row for row in rows if "skipped" in row]
    might_have_points = any(
        all(name not in row or row[name] in values for name, values in plot.where.items()) for row in skipped
    )
    if not drawn and (might_have_points or not rows):
        return []
    columns = list(dict.fromkeys(name for row in rows for name in row))
    needed = [plot.x, *plot.lines, *plot.panels, *plot.where]
    if not set(y_columns(plot)) & set(columns):  # A run may lack some of them, such as a baseline's times.
        needed += y_columns(plot)
    if unknown := [name for name in needed if name not in columns]:
        raise InputError(
            f"the plot names the column {unknown[0]!r}, which no row has; they have {some_of(columns, 12)}"
        )
    if not picked:
        raise InputError(f"the plot would be blank: no row fits where={plot.where}")
    if not drawn:
        raise InputError(f"the plot would be blank: no row that it picks has a finite {plot.x!r} and {plot.y!r}")
    if not skipped and (absent := [name for name in y_columns(plot) if name not in columns]):
        warn(f"the plot leaves out the column {absent[0]!r}, which no row has")
    return drawn


def points_table(plot: Plot, rows: Rows) -> "DataFrame":
    """Return a table of the points to draw, each with its panel, its line and its error bar."""
    import pandas

    columns = y_columns(plot)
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


def error_bars(points: "DataFrame") -> np.ndarray | None:
    """Return the lengths [2, points] of the error bars, or None if no point has one."""
    return points[["below", "above"]].to_numpy(float).T if points["below"].notna().any() else None
