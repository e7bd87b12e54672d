"""Markdown, LaTeX and CSV tables, from a record alone. In each, text stays text."""

import csv
import io
import re
from pathlib import Path
from typing import Any

from samesum.core.errors import placed
from samesum.core.files import reporting, write_whole
from samesum.core.records import read_record
from samesum.experiments.harness.plots import IMAGE_SUFFIXES, Plot, draw

Rows = list[dict[str, Any]]
_LATEX = {
    "\\": r"\textbackslash{}",
    "~": r"\textasciitilde{}",
    "^": r"\textasciicircum{}",
    "<": r"\textless{}",
    ">": r"\textgreater{}",
    "|": r"\textbar{}",
    "[": "{[}",
    "*": "{*}",
}


def columns_of(rows: Rows) -> list[str]:
    """Samples and nested objects stay in the record."""
    nested = {name for row in rows for name, value in row.items() if isinstance(value, dict) or name == "samples"}
    return [name for name in dict.fromkeys(name for row in rows for name in row) if name not in nested]


def _cells(rows: Rows) -> list[list[str]]:
    def text(value: Any) -> str:
        if isinstance(value, float):
            return f"{value:.0f}" if 1e4 <= abs(value) < 1e15 else f"{value:.4g}"
        return "" if value is None else " ".join(str(value).splitlines())

    names = columns_of(rows)
    return [[name.replace("_", " ") for name in names], *([text(row.get(name)) for name in names] for row in rows)]


def _are_figures(rows: Rows) -> list[bool]:
    return [all(isinstance(row.get(name), int | float | None) for row in rows) for name in columns_of(rows)]


def markdown(rows: Rows) -> str:
    head, *body = ([re.sub(r"[\\`*_\[\]<>|$~&]", r"\\\g<0>", cell) for cell in line] for line in _cells(rows))
    rule = ["---:" if figure else "---" for figure in _are_figures(rows)]
    return "".join(f"| {' | '.join(line)} |\n" for line in (head, rule, *body))


def latex(rows: Rows) -> str:
    """It needs the package booktabs."""

    def escaped(cell: str) -> str:
        return re.sub(r"[\\~^<>|\[*&%$#_{}]", lambda found: _LATEX.get(found[0], f"\\{found[0]}"), cell)

    head, *body = (" & ".join(map(escaped, line)) + r" \\" for line in _cells(rows))
    layout = "".join("r" if figure else "l" for figure in _are_figures(rows))
    lines = [rf"\begin{{tabular}}{{{layout}}}", r"\toprule", head, r"\midrule", *body, r"\bottomrule", r"\end{tabular}"]
    return "\n".join([*lines, ""])


def comma_separated(rows: Rows) -> str:
    """At full precision. A text that a spreadsheet would take for a formula gets an apostrophe before it."""

    def inert(value: Any) -> Any:
        return f"'{value}" if isinstance(value, str) and value.startswith(tuple("=+-@\t\r")) else value

    names, text = columns_of(rows), io.StringIO()
    lines: list[list[Any]] = [names, *([row.get(name) for name in names] for row in rows)]
    csv.writer(text, lineterminator="\n").writerows(map(inert, line) for line in lines)
    return text.getvalue()


FORMATS = {".md": markdown, ".tex": latex, ".csv": comma_separated}


def write_reports(record_path: Path) -> None:
    """Write the tables and the plot beside the record. If the plot is refused, the tables are still written."""
    record = read_record(record_path)
    for suffix, table in FORMATS.items():
        write_whole(record_path.with_suffix(suffix), table(record["rows"]))
    if not (plot_fields := record["provenance"].get("plot")):
        return
    plot = Plot.read(plot_fields, record_path)
    with placed(str(record_path)):
        images = draw(plot, record["rows"])
    for suffix in IMAGE_SUFFIXES:
        path = record_path.with_suffix(suffix)
        if images:
            write_whole(path, images[suffix])
        else:
            with reporting(f"remove {path}"):
                path.unlink(missing_ok=True)  # it would show an earlier run
