"""The matmul's tiles, from sweeps on an H100. They change its speed and never its bits."""

from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager
from contextvars import ContextVar
from functools import cache, lru_cache
from typing import Any, NamedTuple

import torch

from samesum.core.cards import Card
from samesum.core.numerics.formats import ceil_div, next_power_of_two

H100_SMS = 132
_left, _parts = ContextVar("left", default=0), ContextVar("parts", default=1)


@cache
def count_sms() -> int:
    """With no GPU, kernels can still be compiled, and are those of an H100 SXM."""
    return torch.cuda.get_device_properties().multi_processor_count if torch.cuda.is_available() else H100_SMS


@contextmanager
def _holding(variable: ContextVar[int], value: int) -> Iterator[None]:
    token = variable.set(value)
    try:
        yield
    finally:
        variable.reset(token)


def leaving_sms(count: int) -> AbstractContextManager[None]:
    """For collectives on another stream."""
    return _holding(_left, count)


def in_parts(count: int) -> AbstractContextManager[None]:
    """So many ranks on one GPU each keep to their part of it, as if that were a GPU of their own."""
    return _holding(_parts, count)


def free_sms() -> int:
    """For a kernel that keeps a block on each."""
    return max((count_sms() - _left.get()) // _parts.get(), 1)


def blocks_beside(senders: int, tiles: int) -> int:
    """For a matmul. With a block for each tile it would take the senders' SMs as they end, but other ranks' too."""
    return tiles if _parts.get() == 1 else min(tiles, max(free_sms() - senders, 1))


class Shape(NamedTuple):
    """The part of a `Tile` that a kernel is compiled for."""

    rows: int
    columns: int
    depth: int
    stages: int | None  # given: the loop pipelines its loads of scales too
    band: int
    even: bool
    transposed: bool


class Tile(NamedTuple):
    rows: int
    columns: int
    depth: int
    warps: int
    stages: int
    prefetches_scales: bool = False
    band: int = 2048  # rows that go through the columns together, to share the weight in the L2 cache
    prefetch: int = 0  # bytes of each of the weight's rows that a block asks for before it may start
    even: bool = False  # no leaf is empty, and each but the last fills its steps
    transposed: bool = False  # its rows are the weight's, and its columns the tokens

    def grid(self, m: int, n: int) -> int:
        return ceil_div(m, self.rows) * max(ceil_div(n, self.columns), 1)

    @property
    def fills_an_sm(self) -> bool:
        return self.rows * self.columns > 128 * 128

    @property
    def shape(self) -> Shape:
        stages = self.stages if self.prefetches_scales else None
        return Shape(self.rows, self.columns, self.depth, stages, self.band, self.even, self.transposed)

    @property
    def options(self) -> dict[str, Any]:
        return {"TILE": self.shape, "num_warps": self.warps, "num_stages": self.stages}


def within_shared_memory(tile: Tile, itemsize: int, card: Card) -> Tile:
    """Fit a tile to the card's shared memory, with fewer stages, or with shorter steps if fewer than 3 would be left.

    Neither moves the border of a chain. In FP8 a step is a chain, so it keeps its depth.
    """
    stages = card.most_stages((tile.rows + tile.columns) * tile.depth * itemsize)
    if stages < min(tile.stages, 3) and tile.depth > 64 and itemsize > 1:
        return within_shared_memory(tile._replace(depth=tile.depth // 2), itemsize, card)
    return tile._replace(stages=min(tile.stages, stages))


def _fp8_tile(squares: float) -> Tile:
    """A step is one chain of 128. Under 64 rows or 4 warps the compiler would take mma.sync, which has other bits."""
    if squares <= 0.25:
        return Tile(64, 64, 128, 4, 6, True)
    return Tile(64, 128, 128, 4, 3, True) if squares <= 2 else Tile(128, 128, 128, 8, 5)


def choose_tile(rows: int, columns: int, leaves: int, itemsize: int) -> Tile:
    """The choice changes only above a power of two of rows, so a few token counts compile all kernels."""
    rows = next_power_of_two(rows)
    squares = max(rows, 64) * columns / (128 * 128 * count_sms())  # for each SM
    if itemsize == 1:
        return _fp8_tile(squares)
    if itemsize == 4:
        return Tile(32, 64, 32, 4, 2)
    if rows <= 64 and columns > 8192:  # several blocks share an SM
        return Tile(16, 64, 256, 4, 3) if rows <= 16 else Tile(64, 64, 128, 4, 3)
    if rows <= 16:
        return Tile(16, 32, 256, 4, 8, prefetch=1024) if columns <= 4224 else Tile(16, 64, 256, 4, 4, prefetch=1024)
    if rows <= 64:
        return Tile(64, 32, 256, 4, 4, prefetch=1024) if columns <= 4224 else Tile(64, 64, 128, 4, 6, prefetch=1024)
    if rows <= 128 or squares <= 0.5:
        return Tile(64, 128, 128, 4, 4)
    if leaves > 2:  # the tree's open nodes take registers: with more than one, a larger tile spills
        return Tile(128, 128, 128, 8, 3)
    return Tile(128, 128, 64, 8, 5) if squares <= 1 else Tile(128, 256, 64, 8, 4)


def grouped_tile(rows_each: int, itemsize: int) -> Tile:
    """For experts that have at most this many rows on average."""
    if itemsize == 4:
        return Tile(32, 64, 32, 4, 2)
    if itemsize == 1:
        return Tile(64, 64, 128, 4, 6, True) if rows_each <= 64 else Tile(64, 128, 128, 4, 3, True)
    if rows_each <= 8:
        return Tile(16, 64, 256, 4, 3)
    return Tile(64, 128, 128, 4, 4) if rows_each <= 64 else Tile(128, 128, 64, 8, 3)


def gradient_tile(rows: int, columns: int, groups: int, itemsize: int, by_tma: bool) -> Tile:
    """For a weight's gradient, whose depth is the tokens."""
    squares = groups * rows * columns / (128 * 128 * count_sms())
    if itemsize == 4:
        return Tile(32, 64, 32, 4, 2)
    if squares <= 0.5:
        return Tile(64, 64, 64, 4, 4)
    return Tile(128, 256, 64, 8, 4) if by_tma and squares > 1 else Tile(128, 128, 64, 8, 4)


def specialised_grouped_tile(rows_each: int, itemsize: int) -> Tile | None:
    return Tile(128, 256, 64, 4, 4) if itemsize == 2 and rows_each > 128 else None


def _busy_share(tile: Tile, rows: int, columns: int) -> float:
    tiles = tile.grid(rows, columns)
    return tiles / (ceil_div(tiles, count_sms()) * count_sms())


@lru_cache(maxsize=1024)
def specialised_tile(rows: int, columns: int, leaves: int, itemsize: int, may_transpose: bool = False) -> Tile | None:
    """For the kernel in `hopper`, where that is the faster."""
    rows = next_power_of_two(rows)
    squares = max(rows, 64) * columns / (128 * 128 * count_sms())
    if itemsize == 1:
        if rows <= 64:
            narrow = Tile(64, 64 if squares > 0.125 else 32, 128, 4, 12, prefetch=1024)
            return narrow if squares <= 0.25 else Tile(64, 128, 128, 4, 8)
        if squares <= 0.5:
            return Tile(64, 64, 128, 4, 12) if squares <= 0.25 else Tile(128, 64, 128, 4, 8)
        square, wide = Tile(128, 128, 128, 4, 5 if leaves == 1 else 6), Tile(128, 256, 128, 4, 4)
        is_wide = leaves == 1 and _busy_share(wide, rows, columns) > 0.9 * _busy_share(square, rows, columns)
        return wide if is_wide else square
    if itemsize == 4 or rows <= 64:
        return None
    if rows <= 128 or squares <= 0.5:
        if 0.125 < squares <= 0.25:
            return Tile(64, 64, 128, 4, 6)
        return Tile(128, 64, 64, 4, 8) if rows > 128 and squares > 0.25 else None
    square, wide = Tile(128, 128, 64, 4, 6), Tile(128, 256, 64, 4, 4 if leaves <= 2 else 3)
    if rows > 1024 and squares > 1:
        return wide
    speeds = {wide: _busy_share(wide, rows, columns), square: 0.9 * _busy_share(square, rows, columns)}
    if leaves == 1 and may_transpose:
        tall = Tile(192, 128, 64, 4, 4, transposed=True)
        speeds[tall] = 0.88 * _busy_share(tall, columns, rows)
    return max(speeds, key=speeds.__getitem__)
