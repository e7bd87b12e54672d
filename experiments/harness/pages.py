"""Tables inside Markdown pages. A comment names the records and chooses, in TOML, their rows and columns."""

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
    r"^```.*?^```"  # an example stays as it is
    rf"|(?P<head><!-- table:(?P<names>[^\n]*?)(?P<choice>\n.*?)?-->)(?P<body>(?:(?!<!-- table:).)*?{END})?",
    re.M | re.S,
)


def _frame(rows: Rows, columns: Iterable[str]) -> "DataFrame":
    """Of Python's own objects, so that a whole number stays one beside a missing value."""
    import pandas

    return pandas.DataFrame({name: pandas.Series([row.get(name) for row in rows], dtype=object) for name in columns})


def _range(values: "Series") -> str | None:
    return f"{values.min():.2f} to {values.max():.2f}" if len(values) else None


def _groups(frame: "DataFrame", names: Sequence[str]) -> "DataFrameGroupBy":
    """In the sequence in which they first occur. As texts, a missing value and a list can be keys too."""
    return frame.groupby([frame[name].map(repr) for name in names] or [0] * len(frame), sort=False)


@dataclass(frozen=True, kw_only=True)
class Choice:
    """Applied in the sequence of its fields."""

    where: Mapping[str, Any] = field(default_factory=dict)  # by column, the value or values to keep
    having: Sequence[str] = ()  # columns that a row must have
    ratios: Mapping[str, str] = field(default_factory=dict)  # new columns, each as "a / b"
    group: Sequence[str] = ()
    sums: Sequence[str] = ()
    below: Mapping[str, float] = field(default_factory=dict)  # by column, the limit under which a row is kept
    columns: Sequence[str] = ()
    across: str = ""  # its values become columns, and the last of `columns` fills them
    headings: Mapping[str, str] = field(default_factory=dict)

    def _kept(self, frame: "DataFrame") -> "DataFrame":
        for name, values in self.where.items():
            frame = frame.loc[
                frame[name].map((values if isinstance(values, list) else [values]).__contains__).astype(bool)
            ]
        return frame.dropna(subset=list(self.having))

    def _with_ratios(self, row: dict[str, Any]) -> dict[str, Any]:
        terms = {name: [row.get(term.strip()) for term in ratio.split("/")] for name, ratio in self.ratios.items()}
        return row | {name: a / b if a and b else None for name, (a, b) in terms.items()}

    def _joined(self, column: "Series") -> Any:
        """The geometric mean of a ratio, the total of one of `sums`, and the distinct values of any other column."""
        values = [value for value in column if value not in (None, "")]
        if values and column.name in (*self.ratios, *self.sums):
            return sum(values) if column.name in self.sums else statistics.geometric_mean(values)
        texts = dict.fromkeys(map(str, values))
        return ", ".join(texts) if len(texts) > 1 else next(iter(values), None)

    def _summaries(self, frame: "DataFrame") -> Rows:
        return [
            {name: self._joined(part[name]) for name in part}
            | {f"{name}_range": _range(part[name].dropna()) for name in self.ratios}
            | {"rows": len(part)}
            for _, part in _groups(frame, self.group)
        ]

    def _pivoted(self, frame: "DataFrame") -> Rows:
        *labels, figure = self.columns
        groups = _groups(frame, labels)
        cells = frame[[figure]].set_index([groups.ngroup(), headings := frame[self.across].map(str)])[figure]
        if cells.index.has_duplicates:
            raise InputError(f"several rows share a cell; add to where, or to columns before {figure}")
        wide = cells.unstack()[headings.iloc[groups.ngroup().argsort(kind="stable")].unique()]
        lines = zip(groups.head(1).to_dict("records"), wide.where(wide.notna(), None).to_dict("records"), strict=True)
        return [{name: first[name] for name in labels} | line for first, line in lines]

    def table(self, records: Mapping[str, dict[str, Any]]) -> Rows:
        """Where a row lacks a column, its record's provenance may have it. `record` is the record's name."""
        own = [row for record in records.values() for row in record["rows"]]
        rows = [{"record": name} | each["provenance"] | row for name, each in records.items() for row in each["rows"]]
        known = {name for row in rows for name in row} | {
            *self.ratios,
            *(f"{name}_range" for name in self.ratios),
            "rows",
            "",
        }
        terms = [term.strip() for ratio in self.ratios.values() for term in ratio.split("/")]
        for name in (
            *self.where,
            *self.having,
            *terms,
            *self.below,
            *self.group,
            *self.sums,
            *self.columns,
            self.across,
        ):
            if name not in known:
                raise InputError(f"there is no column {name!r}; use {', '.join(columns_of(own))}")
        if not (rows := self._kept(_frame(rows, known)).to_dict("records")):
            raise InputError("no row fits its where and having")
        rows = list(map(self._with_ratios, rows))
        if self.group:
            rows = self._summaries(_frame(rows, known))
        rows = [row | {name: round(row[name], 2) for name in self.ratios if row[name]} for row in rows]
        rows = [
            row
            for row in rows
            if all(row.get(name) is not None and row[name] < most for name, most in self.below.items())
        ]
        if self.across:
            rows = self._pivoted(_frame(rows, known))
        else:
            usual = [*self.group, "rows", *self.sums] if self.group else columns_of(own)
            rows = [{name: row.get(name) for name in self.columns or [*usual, *self.ratios]} for row in rows]
        return [{self.headings.get(name, name): value for name, value in row.items()} for row in rows]


def _table(names: Sequence[str], choice: str, folder: Path) -> str:
    paths = {name: folder / f"{name}.json" for name in names}
    records = {name: read_record(path) for name, path in paths.items() if path.exists()}
    try:
        chosen = Choice(**tomllib.loads(choice))
        if missing := [name for name in names if name not in records]:
            return f"*Not recorded: `{missing[0]}.json`.*\n"
        return markdown(chosen.table(records))
    except (TypeError, ValueError, AttributeError) as error:  # the choice is the user's text, of any shape
        raise InputError(str(error)) from None


def refreshed(page: Path, folder: Path) -> str:
    """The page's text, with its tables made anew from the records in `folder`."""
    try:
        text = page.read_text(encoding="utf-8")
    except (OSError, UnicodeDecodeError) as error:
        raise InputError(f"cannot read {page}: {getattr(error, 'strerror', 'not UTF-8')}") from None

    def block(found: re.Match[str]) -> str:
        if not found["head"]:
            return found[0]
        try:
            if not (found["body"] and (names := found["names"].split())):
                raise InputError(f"a table needs a record's name, and {END} after it")
            return f"{found['head']}\n{_table(names, found['choice'] or '', folder)}\n{END}"
        except InputError as error:
            line = text.count("\n", 0, found.start()) + 1
            raise InputError(f"{page}, line {line}: {error}") from None

    return _BLOCK.sub(block, text)
