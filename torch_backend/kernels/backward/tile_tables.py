"""The tables that tell each program of attention's gradients its tile, and in a tree what that tile meets."""

from functools import lru_cache
from itertools import pairwise
from typing import NamedTuple

import numpy as np
import torch

from samesum.core.numerics.constants import KEY_BLOCK
from samesum.core.scheduling.steps import pages_for
from samesum.core.training.prefix_tree import PrefixTree
from samesum.torch_backend.arrays import upload
from samesum.torch_backend.kernels.backward.tiles import Tile


class TileTable(NamedTuple):
    """Holds the `Tensors` of a `Job` that differ between the kernel for dQ and the one for dK and dV."""

    tiles: torch.Tensor
    visits: torch.Tensor | None = None
    visit_ranges: torch.Tensor | None = None


def _departures(tree: PrefixTree) -> list[set[int]]:
    """Return for each branch the positions at which the paths of later branches leave it."""
    departures: list[set[int]] = [set() for _ in tree.starts]
    path: list[int] = []
    for branch, start in enumerate(tree.starts):
        while path and tree.starts[path[-1]] >= start:
            path.pop()
        if path:
            departures[path[-1]].add(start)
        path.append(branch)
    return departures


def _cut(tree: PrefixTree, size: int) -> list[tuple[int, Tile]]:
    """Cut the branches into tiles of at most `size` positions, and return each tile after the index of its branch.

    A tile also ends where a path leaves its branch, so that all its keys are on the same paths.
    """
    tiles = []
    first_page = 0
    branches = zip(tree.first_rows, tree.starts, tree.stops, _departures(tree), strict=True)
    for branch, (first_row, start, stop, departures) in enumerate(branches):
        for piece_start, piece_stop in pairwise(sorted({start, *departures, stop})):
            tiles += [
                (branch, Tile(first_row - start, piece_stop, first_page - start // KEY_BLOCK, position))
                for position in range(piece_start, piece_stop, size)
            ]
        first_page += pages_for(stop - start)
    return tiles


@lru_cache(maxsize=8)
def page_tiles(tree: PrefixTree, device: torch.device) -> torch.Tensor:
    """Return a table [pages 4] with a tile for each page."""
    return upload(np.array([tile for _, tile in _cut(tree, KEY_BLOCK)], np.int32), device)


class _Tiles(NamedTuple):
    """Describes all tiles of one size, in the order of their rows."""

    table: np.ndarray  # int32 [tiles 4]
    branches: np.ndarray
    pages: np.ndarray  # the page in which each tile starts
    starts: np.ndarray  # its first position
    stops: np.ndarray  # the position after its last

    @classmethod
    def of(cls, tree: PrefixTree, size: int) -> "_Tiles":
        """Describe the tiles that `_cut` gives."""
        branches, tiles = zip(*_cut(tree, size), strict=True)
        table = np.array(tiles, np.int32)
        columns = Tile(*table.T)
        return cls(
            table=table,
            branches=np.array(branches),
            pages=columns.first_page + columns.start // KEY_BLOCK,
            starts=columns.start,
            stops=np.minimum(columns.start + size, columns.length),
        )


def _sees(queries: _Tiles, keys: _Tiles, tree: PrefixTree, window: int | None) -> np.ndarray:
    """Return bool [query tiles, key tiles]: whether any of the queries sees any of the keys."""
    is_on_path = np.zeros((len(tree.lengths), sum(map(pages_for, tree.lengths))), bool)
    for branch, pages in enumerate(tree.page_paths()):
        is_on_path[branch, pages] = True
    sees = is_on_path[:, keys.pages][queries.branches] & (keys.starts < queries.stops[:, None])
    if window is not None:
        sees &= keys.stops - 1 > queries.starts[:, None] - window
    return sees


def _with_visits(tiles: _Tiles, steps: _Tiles, meets: np.ndarray, device: torch.device) -> TileTable:
    """List the `steps` that each of `tiles` meets, from bool [tiles steps]."""
    counts = meets.sum(axis=1)
    visit_ranges = np.stack([counts.cumsum() - counts, counts], axis=1).astype(np.int32)
    longest_first = np.argsort(-counts, kind="stable")
    return TileTable(
        tiles=upload(tiles.table[longest_first], device),
        visits=upload(steps.table[meets.nonzero()[1]], device),
        visit_ranges=upload(visit_ranges[longest_first], device),
    )


@lru_cache(maxsize=8)
def tile_tables(
    tree: PrefixTree, size: int, step: int, window: int | None, device: torch.device
) -> tuple[TileTable, TileTable]:
    """Return a table for the queries and one for the keys. In each, the tiles with the most work come first.

    A tile has `size` positions, and takes the other side `step` positions at a time.
    """
    if not any(tree.starts):
        whole_tiles = [tile for _, tile in _cut(tree, size)]
        by_query_work = sorted(whole_tiles, key=lambda tile: -tile.start)
        by_key_work = sorted(whole_tiles, key=lambda tile: tile.start - tile.length)
        query_tiles, key_tiles = upload(np.array([by_query_work, by_key_work], np.int32), device)
        return TileTable(query_tiles), TileTable(key_tiles)
    tiles = _Tiles.of(tree, size)
    steps = _Tiles.of(tree, step)
    return (
        _with_visits(tiles, steps, _sees(tiles, steps, tree, window), device),
        _with_visits(tiles, steps, _sees(steps, tiles, tree, window).T, device),
    )
