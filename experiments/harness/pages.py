"""Refreshes the tables inside Markdown pages.

A comment before each table names the records, and chooses their rows and columns in TOML.
"""

import re
import statistics
import tomllib
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING, Any

from samesum.core.errors import InputError
from samesum.core.records import read_record
from samesum.experiments.harness.tables import Rows, columns_of, markdown

if TYPE_CHECKING:
    from pandas import DataFrame, Series
    from pandas.api.typing import DataFrameGroupBy

END = "<!-- end table -->"
_BLOCK = re.compile(
    r"^```.*?^```"  # A fenced example is matched whole, so that it stays as it is.
    rf"|(?P<head><!-- table:(?P<names>[^\n]*?)(?P<choice>\n.*?)?-->)(?P<body>(?:(?!<!-- table:).)*?{END})?",
    re.M | re.S,
)


def _frame(rows: Rows, columns: Iterable[str]) -> "DataFrame":
    """Make a data frame of Python objects, so that an integer stays one beside a missing value."""
    import pandas

    return pandas.DataFrame({name: pandas.Series([row.get(name) for row in rows], dtype=object) for name in columns})


def _range(values: "Series") -> str | None:
    """Describe the least and the greatest value, or return None if there are none."""
    return f"{values.min():.2f} to {values.max():.2f}" if len(values) else None


def _groups(frame: "DataFrame", names: Sequence[str]) -> "DataFrameGroupBy":
    """Group the rows by these columns, in the order in which the groups first occur. No columns give one group."""
    keys = [frame[name].map(repr) for name in names]  # As texts, a missing value and a list can be keys too.
    return frame.groupby(keys or [0] * len(frame), sort=False)


@dataclass(frozen=True, kw_only=True)
class Choice:
    """The rows and columns that a table shows. The fields are applied in the order in which they stand here."""

    where: Mapping[str, Any] = field(default_factory=dict)  # by column, the value or values to keep
    having: Sequence[str] = ()  # columns that a row must have
    ratios: Mapping[str, str] = field(default_factory=dict)  # new columns, each as "a / b"
    group: Sequence[str] = ()  # rows that agree in these columns become one row
    sums: Sequence[str] = ()  # columns that are added up within a group
    below: Mapping[str, float] = field(default_factory=dict)  # by column, the limit under which a row is kept
    columns: Sequence[str] = ()  # the columns to show
    across: str = ""  # its values become columns, and the last of `columns` fills them
    headings: Mapping[str, str] = field(default_factory=dict)  # by column, another heading

    def _kept(self, frame: "DataFrame") -> "DataFrame":
        """Keep the rows that fit `where` and `having`."""
        for name, values in self.where.items():
            allowed = values if isinstance(values, list) else [values]
            fits = frame[name].map(allowed.__contains__).astype(bool)
            frame = frame.loc[fits]
        return frame.dropna(subset=list(self.having))

    def _with_ratios(self, row: dict[str, Any]) -> dict[str, Any]:
        """Add the columns of `ratios` to a row. A ratio is None if either term is missing or zero."""
        ratios = {}
        for name, ratio in self.ratios.items():
            numerator, denominator = (row.get(term.strip()) for term in ratio.split("/"))
            ratios[name] = numerator / denominator if numerator and denominator else None
        return row | ratios

    def _joined(self, column: "Series") -> Any:
        """Summarise a group's column: total one of `sums`, average a ratio geometrically, and list any other."""
        values = [value for value in column if value not in (None, "")]
        if not values:
            return None
        if column.name in self.sums:
            return sum(values)
        if column.name in self.ratios:
            return statistics.geometric_mean(values)
        distinct_texts = dict.fromkeys(map(str, values))
        return ", ".join(distinct_texts) if len(distinct_texts) > 1 else values[0]

    def _summaries(self, frame: "DataFrame") -> Rows:
        """Return one row for each group, with the range of each ratio and the number of rows."""
        summaries = []
        for _, members in _groups(frame, self.group):
            joined = {name: self._joined(members[name]) for name in members}
            ranges = {f"{name}_range": _range(members[name].dropna()) for name in self.ratios}
            summaries.append(joined | ranges | {"rows": len(members)})
        return summaries

    def _pivoted(self, frame: "DataFrame") -> Rows:
        """Turn the values of `across` into columns. The last of `columns` fills them, and the others label the rows."""
        *labels, figure = self.columns
        groups = _groups(frame, labels)
        line_numbers = groups.ngroup()
        headings = frame[self.across].map(str)
        cells = frame[[figure]].set_index([line_numbers, headings])[figure]
        if cells.index.has_duplicates:
            raise InputError(f"several rows share a cell; add to where, or to columns before {figure}")
        headings_as_read = headings.iloc[line_numbers.argsort(kind="stable")].unique()
        wide = cells.unstack()[headings_as_read]
        first_rows = groups.head(1).to_dict("records")
        lines = wide.where(wide.notna(), None).to_dict("records")
        return [{name: first[name] for name in labels} | line for first, line in zip(first_rows, lines, strict=True)]

    def _named_columns(self) -> list[str]:
        """Return every column that this choice refers to."""
        terms = [term.strip() for ratio in self.ratios.values() for term in ratio.split("/")]
        return [*self.where, *self.having, *terms, *self.below, *self.group, *self.sums, *self.columns, self.across]

    def _is_below_limits(self, row: dict[str, Any]) -> bool:
        return all(row.get(name) is not None and row[name] < limit for name, limit in self.below.items())

    def table(self, records: Mapping[str, dict[str, Any]]) -> Rows:
        """Return the chosen rows and columns of the records, which are given by name.

        A column that a row lacks may come from its record's provenance, and the column `record` is the record's name.
        Raises `InputError` if the choice names an unknown column or fits no row.
        """
        recorded_columns = columns_of([row for record in records.values() for row in record["rows"]])
        rows = []
        for name, record in records.items():
            rows += [{"record": name} | record["provenance"] | row for row in record["rows"]]

        range_columns = [f"{name}_range" for name in self.ratios]
        known = {name for row in rows for name in row}
        known |= {*self.ratios, *range_columns, "rows", ""}  # The empty name is the default of `across`.
        for name in self._named_columns():
            if name not in known:
                raise InputError(f"there is no column {name!r}; use {', '.join(recorded_columns)}")

        rows = self._kept(_frame(rows, known)).to_dict("records")
        if not rows:
            raise InputError("no row fits its where and having")
        rows = [self._with_ratios(row) for row in rows]
        if self.group:
            rows = self._summaries(_frame(rows, known))
        rows = [row | {name: round(row[name], 2) for name in self.ratios if row[name]} for row in rows]
        rows = [row for row in rows if self._is_below_limits(row)]
        if self.across:
            rows = self._pivoted(_frame(rows, known))
        else:
            default_columns = [*self.group, "rows", *self.sums] if self.group else recorded_columns
            shown = self.columns or [*default_columns, *self.ratios]
            rows = [{name: row.get(name) for name in shown} for row in rows]
        return [{self.headings.get(name, name): value for name, value in row.items()} for row in rows]


def _table(names: Sequence[str], choice: str, folder: Path) -> str:
    """Return the Markdown table that the TOML text `choice` makes of the named records in `folder`."""
    paths = {name: folder / f"{name}.json" for name in names}
    records = {name: read_record(path) for name, path in paths.items() if path.exists()}
    try:
        chosen = Choice(**tomllib.loads(choice))
        if missing := [name for name in names if name not in records]:
            return f"*Not recorded: `{missing[0]}.json`.*\n"
        return markdown(chosen.table(records))
    except (TypeError, ValueError, AttributeError) as error:  # The choice is the user's text, of any shape.
        raise InputError(str(error)) from None


def refreshed(page: Path, folder: Path) -> str:
    """Return the page's text, with its tables made anew from the records in `folder`.

    Raises `InputError` if the page cannot be read, or with the line number if a table's comment is wrong.
    """
    try:
        text = page.read_text(encoding="utf-8")
    except (OSError, UnicodeDecodeError) as error:
        raise InputError(f"cannot read {page}: {getattr(error, 'strerror', 'not UTF-8')}") from None

    def refreshed_block(match: re.Match[str]) -> str:
        if not match["head"]:
            return match[0]
        try:
            if not (match["body"] and (names := match["names"].split())):
                raise InputError(f"a table needs a record's name, and {END} after it")
            return f"{match['head']}\n{_table(names, match['choice'] or '', folder)}\n{END}"
        except InputError as error:
            line = text.count("\n", 0, match.start()) + 1
            raise InputError(f"{page}, line {line}: {error}") from None

    return _BLOCK.sub(refreshed_block, text)
