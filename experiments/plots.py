"""Plots, from a record alone."""

import io
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from samesum.core.errors import InputError

PANELS_ACROSS = 3
MARKERS = "os^Dv<>PX*"


@dataclass(frozen=True, kw_only=True)
class Plot:
    """Column `y` against column `x`, with a line for each value of `lines` and a panel for each of `panels`."""

    x: str
    y: str
    lines: Sequence[str] = ()
    panels: Sequence[str] = ()
    log_x: bool = False
    log_y: bool = False

    @classmethod
    def read(cls, fields: Any, source: Path) -> "Plot":
        try:
            return cls(**fields)
        except TypeError:
            raise InputError(f"{source} is damaged: its plot is {fields!r:.80}") from None


def _grouped(rows: Sequence[dict[str, Any]], names: Sequence[str]) -> dict[str, list[dict[str, Any]]]:
    groups: dict[str, list[dict[str, Any]]] = {}
    for row in rows:
        label = ", ".join(value if isinstance(value := row.get(name), str) else f"{name} {value}" for name in names)
        groups.setdefault(label, []).append(row)
    return groups


def draw(plot: Plot, rows: Sequence[dict[str, Any]]) -> bytes:
    """A PNG. Rows without both values are left out."""
    from matplotlib import rc_context
    from matplotlib.figure import Figure

    rows = [row for row in rows if row.get(plot.x) is not None and row.get(plot.y) is not None]
    panels, styles = _grouped(rows, plot.panels) or {"": []}, list(_grouped(rows, plot.lines))
    across, down = min(len(panels), PANELS_ACROSS), -(-len(panels) // PANELS_ACROSS)
    with rc_context({"text.parse_math": False, "axes.formatter.use_mathtext": False}):
        figure, handles = Figure(figsize=(3.4 * across + 2, 3 * down), layout="constrained"), {}
        for index, (title, own) in enumerate(panels.items(), 1):
            axes = figure.add_subplot(
                down, across, index, title=title, xlabel=plot.x.replace("_", " "), ylabel=plot.y.replace("_", " ")
            )
            for label, line in _grouped(own, plot.lines).items():
                xs, ys, style = [row[plot.x] for row in line], [row[plot.y] for row in line], styles.index(label)
                joined = "" if isinstance(xs[0], str) else "-"
                [handles[label]] = axes.plot(
                    xs, ys, f"C{style % 10}{MARKERS[style % len(MARKERS)]}{joined}", markerfacecolor="none"
                )
            for axis, logarithmic, set_scale in (
                (axes.xaxis, plot.log_x, axes.set_xscale),
                (axes.yaxis, plot.log_y, axes.set_yscale),
            ):
                if logarithmic:
                    set_scale("log")
                    axis.set_major_formatter("{x:g}")
                    axis.set_minor_formatter("")
            axes.grid(alpha=0.3)
        if plot.lines:
            figure.legend(list(handles.values()), list(handles), loc="outside right upper")
        figure.savefig(image := io.BytesIO(), format="png", dpi=110)
    return image.getvalue()
