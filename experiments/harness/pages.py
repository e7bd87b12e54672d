"""Tables inside Markdown pages. A comment names the records and chooses, in TOML, their rows and columns."""

import re
import statistics
import tomllib
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from samesum.core.errors import InputError
from samesum.core.records import read_record
from samesum.experiments.harness.tables import Rows, columns_of, markdown

END = "<!-- end table -->"
_BLOCK = re.compile(
    r"^```.*?^```"  # an example stays as it is
    rf"|(?P<head><!-- table:(?P<names>[^\n]*?)(?P<choice>\n.*?)?-->)(?P<body>(?:(?!<!-- table:).)*?{END})?",
    re.M | re.S,
)


def _grouped(rows: Rows, names: Sequence[str]) -> Iterable[Rows]:
    groups: dict[str, Rows] = {}
    for row in rows:
        groups.setdefault(repr([row.get(name) for name in names]), []).append(row)
    return groups.values()


@dataclass(frozen=True, kw_only=True)
class Choice:
    """Applied in the sequence of its fields."""

    where: Mapping[str, Any] = field(default_factory=dict)  # by column, the value or values to keep
    having: Sequence[str] = ()  # columns that a row must have
    ratios: Mapping[str, str] = field(default_factory=dict)  # new columns, each as "a / b"
    group: Sequence[str] = ()
    sums: Sequence[str] = ()
    columns: Sequence[str] = ()
    across: str = ""  # its values become columns, and the last of `columns` fills them
    headings: Mapping[str, str] = field(default_factory=dict)

    def _keeps(self, row: dict[str, Any]) -> bool:
        wanted = ((name, values if isinstance(values, list) else [values]) for name, values in self.where.items())
        return all(row.get(name) in values for name, values in wanted) and None not in map(row.get, self.having)

    def _with_ratios(self, row: dict[str, Any]) -> dict[str, Any]:
        terms = {name: [row.get(term.strip()) for term in ratio.split("/")] for name, ratio in self.ratios.items()}
        return row | {name: a / b if a and b else None for name, (a, b) in terms.items()}

    def _summary(self, rows: Rows) -> dict[str, Any]:
        """The geometric mean of a ratio, the total of one of `sums`, and the distinct values of any other column."""

        def joined(name: str) -> Any:
            values = [row[name] for row in rows if row.get(name) not in (None, "")]
            if values and name in (*self.ratios, *self.sums):
                return sum(values) if name in self.sums else statistics.geometric_mean(values)
            texts = dict.fromkeys(map(str, values))
            return ", ".join(texts) if len(texts) > 1 else next(iter(values), None)

        return {name: joined(name) for name in columns_of(rows)} | {"rows": len(rows)}

    def _spread(self, rows: Rows) -> dict[str, Any]:
        *labels, figure = self.columns
        cells = {str(row.get(self.across)): row.get(figure) for row in rows}
        if len(cells) < len(rows):
            raise InputError(f"several rows share a cell; add to where, or to columns before {figure}")
        return {name: rows[0].get(name) for name in labels} | cells

    def table(self, records: Mapping[str, dict[str, Any]]) -> Rows:
        """Where a row lacks a column, its record's provenance may have it. `record` is the record's name."""
        own = [row for record in records.values() for row in record["rows"]]
        rows = [{"record": name} | each["provenance"] | row for name, each in records.items() for row in each["rows"]]
        known = {name for row in rows for name in row} | {*self.ratios, "rows", ""}
        terms = [term.strip() for ratio in self.ratios.values() for term in ratio.split("/")]
        for name in (*self.where, *self.having, *terms, *self.group, *self.sums, *self.columns, self.across):
            if name not in known:
                raise InputError(f"there is no column {name!r}; use {', '.join(columns_of(own))}")
        if not (rows := [self._with_ratios(row) for row in rows if self._keeps(row)]):
            raise InputError("no row fits its where and having")
        if self.group:
            rows = list(map(self._summary, _grouped(rows, self.group)))
        rows = [row | {name: round(row[name], 2) for name in self.ratios if row[name]} for row in rows]
        if self.across:
            rows = list(map(self._spread, _grouped(rows, self.columns[:-1])))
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
