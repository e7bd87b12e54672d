"""Writes a record's rows as Markdown, LaTeX and CSV tables. Text is escaped, so that it never acts as markup."""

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
_LATEX_ESCAPES = {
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
    """Return the columns of a table, in the order in which they first occur. Samples and dicts are left out."""
    left_out = {name for row in rows for name, value in row.items() if isinstance(value, dict) or name == "samples"}
    names = dict.fromkeys(name for row in rows for name in row)
    return [name for name in names if name not in left_out]


def _cell_text(value: Any) -> str:
    """Format a value on one line. A float gets four significant digits, or all of its whole digits if it is large."""
    if value is None:
        return ""
    if isinstance(value, float):
        return f"{value:.0f}" if 1e4 <= abs(value) < 1e15 else f"{value:.4g}"
    return " ".join(str(value).splitlines())


def _cells(rows: Rows) -> list[list[str]]:
    """Return the texts of a table line by line, with the headings first."""
    names = columns_of(rows)
    lines = [[name.replace("_", " ") for name in names]]
    for row in rows:
        lines.append([_cell_text(row.get(name)) for name in names])
    return lines


def _numeric_columns(rows: Rows) -> list[bool]:
    """Return for each column whether it holds only numbers, and so is aligned to the right."""
    return [all(isinstance(row.get(name), int | float | None) for row in rows) for name in columns_of(rows)]


def markdown(rows: Rows) -> str:
    """Return the rows as a Markdown table."""

    def escaped(cell: str) -> str:
        return re.sub(r"[\\`*_\[\]<>|$~&]", r"\\\g<0>", cell)

    head, *body = (list(map(escaped, line)) for line in _cells(rows))
    rule = ["---:" if is_numeric else "---" for is_numeric in _numeric_columns(rows)]
    return "".join(f"| {' | '.join(line)} |\n" for line in (head, rule, *body))


def latex(rows: Rows) -> str:
    """Return the rows as a LaTeX table, which needs the package booktabs."""

    def escaped(cell: str) -> str:
        return re.sub(r"[\\~^<>|\[*&%$#_{}]", lambda match: _LATEX_ESCAPES.get(match[0], f"\\{match[0]}"), cell)

    head, *body = (" & ".join(map(escaped, line)) + r" \\" for line in _cells(rows))
    alignment = "".join("r" if is_numeric else "l" for is_numeric in _numeric_columns(rows))
    lines = [
        rf"\begin{{tabular}}{{{alignment}}}",
        r"\toprule",
        head,
        r"\midrule",
        *body,
        r"\bottomrule",
        r"\end{tabular}",
    ]
    return "\n".join([*lines, ""])


def comma_separated(rows: Rows) -> str:
    """Return the rows as CSV, at full precision.

    A text that a spreadsheet would take for a formula gets an apostrophe before it.
    """

    def escaped(value: Any) -> Any:
        return f"'{value}" if isinstance(value, str) and value.startswith(tuple("=+-@\t\r")) else value

    names = columns_of(rows)
    text = io.StringIO()
    writer = csv.writer(text, lineterminator="\n")
    writer.writerow(map(escaped, names))
    for row in rows:
        writer.writerow(escaped(row.get(name)) for name in names)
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
                path.unlink(missing_ok=True)  # It would show an earlier run.
