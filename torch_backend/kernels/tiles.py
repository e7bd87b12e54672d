"""Chooses a matmul's tile, and counts the SMs that it may use. Both change its speed and never its bits.

The tiles come from sweeps on an H100.
"""

from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager
from contextvars import ContextVar
from functools import cache, lru_cache
from typing import Any, NamedTuple

import torch

from samesum.core.cards import Card
from samesum.core.numerics.formats import ceil_div, next_power_of_two

H100_SMS = 132
FEW_SHRINK_ROWS = 256  # Up to here, the time for LoRA's h is that of one block's chain.
_reserved_sms = ContextVar("reserved_sms", default=0)
_ranks_on_gpu = ContextVar("ranks_on_gpu", default=1)


@cache
def count_sms() -> int:
    """Return the GPU's number of SMs, or that of an H100 SXM if there is no GPU, so that kernels still compile."""
    return torch.cuda.get_device_properties().multi_processor_count if torch.cuda.is_available() else H100_SMS


@contextmanager
def _temporarily_set(variable: ContextVar[int], value: int) -> Iterator[None]:
    token = variable.set(value)
    try:
        yield
    finally:
        variable.reset(token)


def leaving_sms(count: int) -> AbstractContextManager[None]:
    """Keep `count` SMs out of `free_sms`, for collectives that run on another stream."""
    return _temporarily_set(_reserved_sms, count)


def in_parts(count: int) -> AbstractContextManager[None]:
    """Make each of `count` ranks that share a GPU keep to its part of the SMs, as if that were a GPU of its own."""
    return _temporarily_set(_ranks_on_gpu, count)


def free_sms() -> int:
    """Return how many SMs a persistent kernel may take, with one block on each."""
    return max((count_sms() - _reserved_sms.get()) // _ranks_on_gpu.get(), 1)


def blocks_beside(senders: int, tiles: int) -> int:
    """Return the blocks of a matmul that runs while `senders` SMs communicate.

    With a block for each tile, it takes over the senders' SMs as they end. On a shared GPU it would then take other
    ranks' SMs too, so there it keeps to those that are free.
    """
    return tiles if _ranks_on_gpu.get() == 1 else min(tiles, max(free_sms() - senders, 1))


class Shape(NamedTuple):
    """The part of a `Tile` that a kernel is compiled for, which it takes as `TILE`."""

    rows: int
    columns: int
    depth: int
    stages: int | None  # if set, the loop pipelines its loads of scales too
    band: int
    even: bool
    transposed: bool
    n_major: bool = False  # the weight is stored as [K N]. Only the matmul in `hopper` reads one.


class Tile(NamedTuple):
    """The piece of a matmul's result that a block computes at a time, and how the block is launched."""

    rows: int
    columns: int
    depth: int  # the columns of K in one step of the loop
    warps: int
    stages: int  # of the loop's pipeline
    prefetches_scales: bool = False
    band: int = 2048  # rows that go through the columns together, to share the weight in the L2 cache
    prefetch: int = 0  # bytes of each of the weight's rows that a block asks for before it may start
    even: bool = False  # no leaf is empty, and each but the last fills its steps
    transposed: bool = False  # its rows are the weight's, and its columns the tokens

    def grid(self, m: int, n: int) -> int:
        """Return the number of tiles in a result [m n]. With no columns, each row of tiles still has one."""
        return ceil_div(m, self.rows) * max(ceil_div(n, self.columns), 1)

    @property
    def fills_an_sm(self) -> bool:
        """Return whether the tile is too large for two blocks to share an SM."""
        return self.rows * self.columns > 128 * 128

    @property
    def beside_shrink(self) -> "Tile":
        """Return the tile with few enough stages that a block of LoRA's shrink fits on its SM too."""
        return self._replace(stages=min(self.stages, 6))

    @property
    def shape(self) -> Shape:
        """Return the fields that the kernel is compiled for."""
        stages = self.stages if self.prefetches_scales else None
        return Shape(self.rows, self.columns, self.depth, stages, self.band, self.even, self.transposed)

    @property
    def options(self) -> dict[str, Any]:
        """Return the keywords that launch a kernel with this tile."""
        return {"TILE": self.shape, "num_warps": self.warps, "num_stages": self.stages}


@cache
def _tile(rows: int, columns: int, **fields: Any) -> Tile:
    """Return a `Tile` that is built only once, because most tiles are chosen anew at every launch."""
    return Tile(rows, columns, **fields)


@lru_cache(maxsize=1024)
def within_shared_memory(tile: Tile, itemsize: int, card: Card, other_bytes: int = 0) -> Tile:
    """Fit a tile to the card's shared memory, with fewer stages, or with shorter steps if fewer than 3 would be left.

    Neither moves the border of a chain. In FP8 a step is a chain, so it keeps its depth. `other_bytes` are needed
    beside the stages.
    """
    stages = card.most_stages((tile.rows + tile.columns) * tile.depth * itemsize, other_bytes)
    if stages < min(tile.stages, 3) and tile.depth > 64 and itemsize > 1:
        return within_shared_memory(tile._replace(depth=tile.depth // 2), itemsize, card, other_bytes)
    return tile._replace(stages=min(tile.stages, stages))


def _waves(elements: int) -> float:
    """Return how many tiles of 128 x 128 each SM would compute, for a result with this many elements."""
    return elements / (128 * 128 * count_sms())


def _fp8_tile(waves: float) -> Tile:
    """Choose a tile for FP8, where a step is one chain of 128.

    Under 64 rows or 4 warps the compiler would take mma.sync, which has other bits.
    """
    if waves <= 0.25:
        return _tile(64, 64, depth=128, warps=4, stages=6, prefetches_scales=True)
    if waves <= 2:
        return _tile(64, 128, depth=128, warps=4, stages=3, prefetches_scales=True)
    return _tile(128, 128, depth=128, warps=8, stages=5)


def choose_tile(rows: int, columns: int, leaves: int, itemsize: int) -> Tile:
    """Choose the Triton matmul's tile for a result [rows columns], whose factors have `itemsize` bytes a value.

    The choice changes only above a power of two of rows, so a few token counts compile all kernels.
    """
    rows = next_power_of_two(rows)
    waves = _waves(max(rows, 64) * columns)
    if itemsize == 1:
        return _fp8_tile(waves)
    if itemsize == 4:
        return _tile(32, 64, depth=32, warps=4, stages=2)
    if rows <= 16:
        if columns > 8192:  # several blocks share an SM
            return _tile(16, 64, depth=256, warps=4, stages=3)
        if columns > 4224:
            return _tile(16, 64, depth=256, warps=4, stages=4, prefetch=1024)
        return _tile(16, 32, depth=256, warps=4, stages=8, prefetch=1024)
    if rows <= 64:
        if columns > 8192:  # several blocks share an SM
            return _tile(64, 64, depth=128, warps=4, stages=3)
        if columns > 4224:
            return _tile(64, 64, depth=128, warps=4, stages=6, prefetch=1024)
        return _tile(64, 32, depth=256, warps=4, stages=4, prefetch=1024)
    if rows <= 128 or waves <= 0.5:
        return _tile(64, 128, depth=128, warps=4, stages=4)
    if leaves > 2:  # the tree's open nodes take registers: with more than one, a larger tile spills
        return _tile(128, 128, depth=128, warps=8, stages=3)
    if waves <= 1:
        return _tile(128, 128, depth=64, warps=8, stages=5)
    return _tile(128, 256, depth=64, warps=8, stages=4)


def grouped_tile(rows_each: int, itemsize: int) -> Tile:
    """Choose the grouped matmul's tile, for experts that have at most `rows_each` rows on average."""
    if itemsize == 4:
        return _tile(32, 64, depth=32, warps=4, stages=2)
    if itemsize == 1:
        if rows_each <= 64:
            return _tile(64, 64, depth=128, warps=4, stages=6, prefetches_scales=True)
        return _tile(64, 128, depth=128, warps=4, stages=3, prefetches_scales=True)
    if rows_each <= 8:
        return _tile(16, 64, depth=256, warps=4, stages=3)
    if rows_each <= 64:
        return _tile(64, 128, depth=128, warps=4, stages=4)
    return _tile(128, 128, depth=64, warps=8, stages=3)


def shrink_tile(rows: int, columns: int, itemsize: int) -> Tile:
    """Choose the tile for a chain of LoRA's h [rows columns]."""
    if itemsize == 4:
        return _tile(32, 16, depth=32, warps=4, stages=2)
    if rows <= FEW_SHRINK_ROWS:  # K cannot be split, so only small tiles spread the work
        return _tile(16, 16, depth=256, warps=4, stages=6)
    return _tile(64, min(next_power_of_two(columns), 64), depth=128, warps=4, stages=4)


def gradient_tile(rows: int, columns: int, groups: int, itemsize: int, by_tma: bool) -> Tile:
    """Choose the tile for the gradients of `groups` weights [rows columns], whose sums run over the tokens."""
    waves = _waves(groups * rows * columns)
    if itemsize == 4:
        return _tile(32, 64, depth=32, warps=4, stages=2)
    if waves <= 0.5:
        return _tile(64, 64, depth=64, warps=4, stages=4)
    if by_tma and waves > 1:
        return _tile(128, 256, depth=64, warps=8, stages=4)
    return _tile(128, 128, depth=64, warps=8, stages=4)


def specialised_grouped_tile(rows_each: int, itemsize: int) -> Tile | None:
    """Choose the tile of the grouped matmul in `hopper`, or None where the Triton kernel is to run."""
    return _tile(128, 256, depth=64, warps=4, stages=4) if itemsize == 2 and rows_each > 128 else None


def _utilisation(tile: Tile, rows: int, columns: int) -> float:
    """Return the share of the SMs' time that has work, given that the last wave of tiles may leave some idle."""
    tiles = tile.grid(rows, columns)
    return tiles / (ceil_div(tiles, count_sms()) * count_sms())


def _specialised_fp8_tile(rows: int, columns: int, leaves: int, waves: float) -> Tile:
    """Choose the tile of the matmul in `hopper` for FP8."""
    if rows <= 64:
        if waves <= 0.25:
            return _tile(64, 64 if waves > 0.125 else 32, depth=128, warps=4, stages=12, prefetch=1024)
        return _tile(64, 128, depth=128, warps=4, stages=8)
    if waves <= 0.25:
        return _tile(64, 64, depth=128, warps=4, stages=12)
    if waves <= 0.5:
        return _tile(128, 64, depth=128, warps=4, stages=8)
    square = _tile(128, 128, depth=128, warps=4, stages=5 if leaves == 1 else 6)
    wide = _tile(128, 256, depth=128, warps=4, stages=4)
    prefers_wide = leaves == 1 and _utilisation(wide, rows, columns) > 0.9 * _utilisation(square, rows, columns)
    return wide if prefers_wide else square


@lru_cache(maxsize=1024)
def specialised_tile(rows: int, columns: int, leaves: int, itemsize: int, may_transpose: bool = False) -> Tile | None:
    """Choose the tile of the matmul in `hopper`, or None where the Triton kernel is the faster."""
    rows = next_power_of_two(rows)
    waves = _waves(max(rows, 64) * columns)
    if itemsize == 1:
        return _specialised_fp8_tile(rows, columns, leaves, waves)
    if itemsize == 4 or rows <= 64:
        return None
    if rows <= 128 or waves <= 0.5:
        if 0.125 < waves <= 0.25:
            return _tile(64, 64, depth=128, warps=4, stages=6)
        return _tile(128, 64, depth=64, warps=4, stages=8) if rows > 128 and waves > 0.25 else None
    square = _tile(128, 128, depth=64, warps=4, stages=6)
    wide = _tile(128, 256, depth=64, warps=4, stages=4 if leaves <= 2 else 3)
    if rows > 1024 and waves > 1:
        return wide
    # The factors are each tile's speed on a busy SM, relative to that of the wide one.
    speeds = {wide: _utilisation(wide, rows, columns), square: 0.9 * _utilisation(square, rows, columns)}
    if leaves == 1 and may_transpose:
        tall = _tile(192, 128, depth=64, warps=4, stages=4, transposed=True)
        speeds[tall] = 0.88 * _utilisation(tall, columns, rows)
    return max(speeds, key=speeds.__getitem__)
