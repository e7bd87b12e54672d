"""Plans decode attention so that a page which several sequences share is read once for all of them.

A **tile** takes one segment of keys for a few sequences, its members. It **visits** each distinct page of theirs once,
in the order of the pages' positions, and a visit continues the softmax of only those members that have the page. So
every member meets its own pages in their usual order, wherever a shared prefix ends and however prefixes nest.

A plan is one int32 array. It starts with the number of tiles, and then has the fields of each `Tile`. Those point
to the tiles' members, which are indices of sequences, and to their visits. A visit has `VISIT_WORDS` entries: the page,
and then the other fields of a `Visit` as bytes, from the lowest. Each segment that a sequence reads is in one tile.
"""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from samesum.core.numerics.constants import KEY_BLOCK, KEY_SEGMENT
from samesum.core.numerics.formats import ceil_div

TILE_ROWS = 64  # the most pairs of a member and a query head of one KV head
SEGMENT_PAGES = KEY_SEGMENT // KEY_BLOCK
VISIT_WORDS = 2
# A tile is full once its members have added this many pages, so that all tiles take about as long.
_ADDED_PAGES = 2 * SEGMENT_PAGES


class Tile(NamedTuple):
    """One segment of a few sequences. All fields but the first are indices into the plan."""

    segment: int
    members_start: int
    members_stop: int
    visits_start: int
    visits_stop: int


class Visit(NamedTuple):
    """One page of a tile, and the consecutive members that have it."""

    page: int
    block: int  # the page's place in the segment
    keys: int  # how many of its rows are filled
    first_member: int
    stop_member: int


TILE_WORDS = len(Tile._fields)


class DecodePlan(NamedTuple):
    """A plan, and what it saves."""

    array: np.ndarray
    visits: int
    pages: int  # that the sequences would read one by one


def plan_capacity(sequences: int, table_width: int) -> int:
    """Return the greatest length of a plan for a page table of this shape."""
    segments = sequences * ceil_div(table_width, SEGMENT_PAGES)
    return 1 + segments * (TILE_WORDS + 1) + sequences * table_width * VISIT_WORDS


def order_by_prefix(pages: np.ndarray, lengths: np.ndarray) -> np.ndarray:
    """Sort the sequences of a page table so that those with the same first pages are neighbours. Leave out padding."""
    sequences = np.flatnonzero(lengths > 0)
    rows = pages[sequences, : ceil_div(int(lengths.max(initial=1)), KEY_BLOCK)]
    as_strings = rows.view(f"S{rows.shape[1] * rows.itemsize}")[:, 0]
    return sequences[as_strings.argsort(kind="stable")]


def count_repeated_pages(pages: np.ndarray, lengths: np.ndarray, order: np.ndarray) -> int:
    """Count the full pages that a sequence shares with the one before it in `order`. No plan saves more reads."""
    full_pages = lengths[order] // KEY_BLOCK
    width = int(full_pages.max(initial=0))
    rows = pages[order, :width]
    return int(np.count_nonzero((rows[1:] == rows[:-1]) & (np.arange(width, dtype=np.int32) < full_pages[1:, None])))


class _Cells(NamedTuple):
    """Lists each segment that a sequence reads, by segment and then in the order of the sequences."""

    segments: np.ndarray
    sequences: np.ndarray
    pages: np.ndarray  # [SEGMENT_PAGES cells], as the next two are
    keys: np.ndarray  # how many of a page's rows are filled, or 0 if it is not read
    repeats: np.ndarray  # whether the cell before reads the same full page


def _cells(pages: np.ndarray, lengths: np.ndarray, order: np.ndarray, window: int | None) -> _Cells:
    """Cut the sequences in `order` into their segments, and find the pages that neighbours share."""
    lengths = lengths[order]
    segment_starts = np.arange(0, lengths.max(), KEY_SEGMENT, dtype=np.int32)[:, None]
    is_read = segment_starts < lengths
    if window:
        is_read &= segment_starts + KEY_SEGMENT > lengths - window
    segments, places = np.nonzero(is_read)
    sequences = order[places]

    if missing := -pages.shape[1] % SEGMENT_PAGES:
        pages = np.concatenate([pages, np.zeros((len(pages), missing), pages.dtype)], axis=1)
    table_rows = sequences * (pages.shape[1] // SEGMENT_PAGES) + segments
    cell_pages = pages.reshape(-1, SEGMENT_PAGES).take(table_rows, axis=0).T.copy()

    page_starts = np.arange(0, KEY_SEGMENT, KEY_BLOCK, dtype=np.int32)[:, None]
    keys_left = (lengths[places] - segments * KEY_SEGMENT).astype(np.int32) - page_starts
    keys = keys_left.clip(np.int32(0), np.int32(KEY_BLOCK))
    if window:
        keys *= keys_left - KEY_BLOCK < window

    is_full = keys == KEY_BLOCK
    repeats = np.zeros(keys.shape, bool)
    is_same_segment = segments[1:] == segments[:-1]
    repeats[:, 1:] = (cell_pages[:, 1:] == cell_pages[:, :-1]) & is_full[:, 1:] & is_full[:, :-1] & is_same_segment
    return _Cells(segments, sequences, cell_pages, keys, repeats)


def _starts_of_tiles(cells: _Cells, most_members: int) -> np.ndarray:
    """Say for each cell whether a tile starts with it.

    A group is a run of cells, each of which shares at least half of its pages with the one before. Groups do not mix,
    because a cut through one makes two tiles read its pages. Cells in no group share tiles too, or short ones would
    each pay for the start of a tile.
    """
    read = (cells.keys > 0).sum(axis=0, dtype=np.int32)
    repeated = cells.repeats.sum(axis=0, dtype=np.int32)
    continues_group = 2 * repeated >= read
    starts_group = np.append(continues_group[1:], False) & ~continues_group
    is_alone = ~(continues_group | starts_group)
    starts_run = ~continues_group
    starts_run[1:] &= ~(is_alone[1:] & is_alone[:-1] & (cells.segments[1:] == cells.segments[:-1]))

    # A cell takes the larger of its shares of a tile's members and added pages. The group's own pages are not counted,
    # so those of a cell that is alone count twice.
    added_pages = (read - repeated) * (1 + is_alone)
    added_pages[starts_group] -= repeated[1:][starts_group[:-1]]
    shares = np.maximum(added_pages * most_members, _ADDED_PAGES)
    earlier_shares = shares.cumsum() - shares
    earlier_in_run = earlier_shares - np.maximum.accumulate(earlier_shares * starts_run)
    tile_in_run = earlier_in_run // (most_members * _ADDED_PAGES)
    starts_run[1:] |= tile_in_run[1:] != tile_in_run[:-1]
    return starts_run


def plan_decode(
    pages: np.ndarray, lengths: np.ndarray, order: np.ndarray, most_members: int, window: int | None = None
) -> DecodePlan:
    """Plan the attention of sequences that have one new token each.

    Args:
        pages: int32 [S n], the page table.
        lengths: Each sequence's length, with its new token.
        order: The sequences to plan for, from `order_by_prefix`. Only neighbours in it can share a visit.
        most_members: The most sequences in a tile, which is `TILE_ROWS` over the query heads of a KV head.
        window: The widest window of the layers that take the plan, or None if they see all keys.
    """
    if not len(order):
        return DecodePlan(np.zeros(1, np.int32), visits=0, pages=0)
    cells = _cells(pages, lengths, order, window)
    cell_count = len(cells.segments)
    starts_tile = _starts_of_tiles(cells, most_members)
    first_cells = np.flatnonzero(starts_tile)
    tile_of_cell = starts_tile.cumsum() - 1
    member_of_cell = np.arange(cell_count) - first_cells[tile_of_cell]

    # A visit is a run of cells in one tile with the same page. Flattened, the nth start and the nth end are one run's.
    is_read = (cells.keys > 0).ravel()
    continues_visit = (cells.repeats & ~starts_tile).ravel()
    firsts = np.flatnonzero(is_read & ~continues_visit)
    lasts = np.flatnonzero(is_read & ~np.append(continues_visit[1:], False))
    blocks = firsts // cell_count
    cell_of_visit = firsts - blocks * cell_count
    first_members = member_of_cell[cell_of_visit]
    stop_members = first_members + (lasts - firsts + 1)
    visits = np.empty((len(firsts), VISIT_WORDS), np.int32)
    visits[:, 0] = cells.pages.take(firsts)
    visits[:, 1] = blocks | cells.keys.take(firsts) << 8 | first_members << 16 | stop_members << 24

    tile_count = len(first_cells)
    tile_of_visit = tile_of_cell[cell_of_visit]
    visit_words = np.bincount(tile_of_visit) * VISIT_WORDS
    members_offset = 1 + tile_count * TILE_WORDS
    visits_stops = members_offset + cell_count + visit_words.cumsum()
    members_borders = members_offset + np.append(first_cells, cell_count)
    tiles = np.array(
        [
            cells.segments[first_cells],
            members_borders[:-1],
            members_borders[1:],
            visits_stops - visit_words,
            visits_stops,
        ]
    ).T
    longest_first = tiles[np.argsort(-visit_words, kind="stable")]  # so that the GPU's blocks end together
    by_tile = visits.take(tile_of_visit.argsort(kind="stable"), axis=0)  # which keeps a tile's blocks ascending
    array = np.concatenate([[tile_count], longest_first.ravel(), cells.sequences, by_tile.ravel()], dtype=np.int32)
    return DecodePlan(array, visits=len(firsts), pages=int(np.count_nonzero(is_read)))


def read_plan(plan: np.ndarray) -> Iterator[tuple[int, list[int], list[Visit]]]:
    """Yield each tile of a plan as its segment, its members and its visits."""
    for fields in plan[1 : 1 + plan[0] * TILE_WORDS].reshape(-1, TILE_WORDS).tolist():
        tile = Tile(*fields)
        words = plan[tile.visits_start : tile.visits_stop].reshape(-1, VISIT_WORDS).tolist()
        visits = [Visit(page, *packed.to_bytes(4, "little")) for page, packed in words]
        yield tile.segment, plan[tile.members_start : tile.members_stop].tolist(), visits
