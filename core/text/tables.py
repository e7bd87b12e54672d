"""Reads CSV and TSV text. Every cell stays the text that it is."""

import csv
import io
from collections.abc import Iterator
from itertools import islice
from pathlib import Path

from samesum.core.errors import InputError

DELIMITERS = {".csv": ",;\t", ".tsv": "\t"}  # those that a file with this suffix may have


def _header_cells(text: str, delimiter: str) -> list[str]:
    return text.lstrip("\n").partition("\n")[0].split(delimiter)


def column_names(text: str, delimiter: str) -> list[str]:
    """Return the names in a table's first row, in lower case."""
    return [name.strip().strip('"').lower() for name in _header_cells(text, delimiter)]


def table_rows(text: str, path: Path, delimiter: str) -> Iterator[tuple[str, dict[str, str]]]:
    """Yield the place and the named cells of each row under the first. Blank rows are left out."""
    names = column_names(text, delimiter)
    if repeated := [name for name in names if name and names.count(name) > 1]:
        raise InputError(f"{path}: two columns are named {repeated[0]!r:.40}")
    # A space at the start of a cell is part of its text, unless the header shows that one follows every delimiter.
    is_spaced = len(names) > 1 and all(cell.startswith(" ") for cell in _header_cells(text, delimiter)[1:])
    rows = csv.reader(io.StringIO(text), delimiter=delimiter, strict=True, skipinitialspace=is_spaced)
    usual_limit = csv.field_size_limit(len(text) + 1)
    try:
        for cells in islice((cells for cells in rows if any(map(str.strip, cells))), 1, None):
            where = f"{path}, line {rows.line_num}"
            if len(cells) != len(names):
                raise InputError(f"{where}: {len(cells)} cells under {len(names)} columns; put texts in quotes")
            yield where, {name: cell for name, cell in zip(names, cells, strict=True) if name}
    except csv.Error as error:
        raise InputError(f"{path}, line {rows.line_num}: not a valid table ({error})") from None
    finally:
        csv.field_size_limit(usual_limit)
