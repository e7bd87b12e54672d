"""The description of a plot: which columns of a record it shows, and how."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from samesum.core.errors import InputError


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


def y_columns(plot: Plot) -> list[str]:
    """Return the columns that a plot draws, as a list even if there is one."""
    return [plot.y] if isinstance(plot.y, str) else list(plot.y)
