"""Tables on the terminal."""

from collections.abc import Iterable, Sequence

from rich import box
from rich.console import Console
from rich.table import Table


def print_table(
    words: Sequence[str], figures: Sequence[str], rows: Iterable[Sequence[object]], *, last: str = ""
) -> None:
    """Print a table whose columns have the titles `words`, `figures` and, if there is one, `last`.

    Only the columns of `figures` are aligned right. Cells are never read as markup.
    """
    table = Table(box=box.SIMPLE_HEAD, show_edge=False, pad_edge=False, collapse_padding=True, padding=(0, 0, 0, 1))
    for name in (*words, *figures, *filter(None, [last])):
        table.add_column(name, justify="right" if name in figures else "left")
    for row in rows:
        table.add_row(*map(str, row))
    Console(width=200, markup=False, emoji=False).print(table)
