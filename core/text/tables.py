"""Reads CSV and TSV text. Every cell stays the text that it is, but for a prompt or completion of messages."""

import csv
import io
import json
import re
from collections.abc import Iterator
from itertools import islice
from pathlib import Path
from typing import Any

from samesum.core.errors import InputError
from samesum.core.text.conversations import is_message

DELIMITERS = {".csv": ",;\t", ".tsv": "\t"}  # those that a file with this suffix may have
_TEXT_OR_MESSAGES = ("prompt", "completion")
_PYTHON_MESSAGES = re.compile(r"\s*\[\{'(role|content)': .*'(role|content)': ", re.DOTALL)  # as pandas writes a list
_HOW_TO_QUOTE = 'put a cell that has quotes in quotes, and double its own, as in """Hi"" he said", or use JSON Lines'


def _header_cells(text: str, delimiter: str) -> list[str]:
    return text.lstrip("\n").partition("\n")[0].split(delimiter)


def column_names(text: str, delimiter: str) -> list[str]:
    """Return the names in a table's first row, in lower case."""
    return [name.strip().strip('"').lower() for name in _header_cells(text, delimiter)]


def _is_turn(value: Any) -> bool:
    """Say whether a value is a message, in OpenAI's form or in ShareGPT's."""
    if is_message(value):
        return not value.keys().isdisjoint(("content", "tool_calls", "function_call"))
    return isinstance(value, dict) and value.keys() >= {"from", "value"}


def _cell_value(where: str, name: str, cell: str) -> Any:
    """Parse a prompt or a completion that is a JSON list of messages. Any other cell is returned as it is."""
    if name not in _TEXT_OR_MESSAGES or not cell.lstrip().startswith("["):
        return cell
    if _PYTHON_MESSAGES.match(cell):
        raise InputError(f"{where}: the {name} holds messages in Python's notation; write them with json.dumps")
    try:
        values = json.loads(cell)
    except (ValueError, RecursionError):
        return cell
    return values if values and all(map(_is_turn, values)) else cell


def table_rows(text: str, path: Path, delimiter: str) -> Iterator[tuple[str, dict[str, Any]]]:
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
            yield where, {name: _cell_value(where, name, cell) for name, cell in zip(names, cells, strict=True) if name}
    except csv.Error as error:
        raise InputError(f"{path}, line {rows.line_num}: not a valid table ({error}); {_HOW_TO_QUOTE}") from None
    finally:
        csv.field_size_limit(usual_limit)
