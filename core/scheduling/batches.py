"""A step's chunks as padded arrays. `torch_backend.ops.cache` describes them."""

from collections.abc import Iterable, Sequence
from dataclasses import replace
from itertools import accumulate
from typing import NamedTuple

import numpy as np

from samesum.core.numerics.constants import KEY_BLOCK, NO_TARGET
from samesum.core.numerics.formats import ceil_div, next_power_of_two
from samesum.core.scheduling.sampling import GREEDY
from samesum.core.scheduling.steps import Chunk, pages_for

PADDING_TOKEN = 0


class BatchArrays(NamedTuple):
    tokens: np.ndarray
    positions: np.ndarray
    slots: np.ndarray  # negative in a padded row, so it writes to no cache and goes to no expert
    extents: np.ndarray
    pages: np.ndarray
    window_slots: np.ndarray  # these two are empty unless they are asked for
    window_pages: np.ndarray


class Targets(NamedTuple):
    rows: np.ndarray  # of the step
    tokens: np.ndarray
    draws: np.ndarray  # float64 [rows fields of a `Draw`]
    seen: np.ndarray  # int32 [rows n]: the tokens that a row's penalty applies to, and then its last one again


class Mix(NamedTuple):
    """The padded sizes of a step with prompts. They are coarse, so that many steps share a graph."""

    rows: int
    decoded: int  # sequences of one token, which come first
    prompts: int
    targets: int

    @classmethod
    def of(cls, chunks: Sequence[Chunk]) -> "Mix":
        count = _count_decoded(chunks)
        decoded, prompts = count and max(next_power_of_two(count), 16), max(next_power_of_two(len(chunks) - count), 4)
        rows = decoded + sum(len(chunk.tokens) for chunk in chunks[count:])
        step, targets = max(next_power_of_two(rows) // 8, 32), sum(chunk.outputs for chunk in chunks)
        return cls(ceil_div(rows, step) * step, decoded, prompts, next_power_of_two(max(targets, decoded, prompts)))

    def pad(self, chunks: Sequence[Chunk]) -> list[Chunk]:
        """The padding comes before the prompts, where it does not unbalance attention's list of tiles."""
        count = _count_decoded(chunks)
        rows = self.rows - self.decoded - sum(len(chunk.tokens) for chunk in chunks[count:])
        counts = [1] * (self.decoded - count) + [rows] + [0] * (self.prompts - len(chunks) + count)
        return [
            *chunks[:count],
            *(Chunk(-n, (PADDING_TOKEN,) * n, (NO_TARGET,) * n, ()) for n in counts),
            *chunks[count:],
        ]

    def bounds(self, longest: int) -> np.ndarray:
        """Extents that a launch must have room for: no sequence of a padded step has more rows or keys."""
        return np.array([(0, 1, longest)] * self.decoded + [(0, self.rows, longest)] * (self.prompts + 1), np.int32)


def _count_decoded(chunks: Sequence[Chunk]) -> int:
    return next((index for index, chunk in enumerate(chunks) if len(chunk.tokens) != 1), len(chunks))


def split_chunks(chunks: Sequence[Chunk], rows: int) -> tuple[list[Chunk], list[Chunk]]:
    """The first `rows` tokens, and the rest. A chunk that is cut appears in both."""
    first, second = [], []
    for chunk in chunks:
        cut, rows = max(rows, 0), rows - len(chunk.tokens)
        if cut:
            first.append(replace(chunk, tokens=chunk.tokens[:cut]) if rows < 0 else chunk)
        if rows < 0:
            second.append(replace(chunk, start=chunk.start + cut, tokens=chunk.tokens[cut:]) if cut else chunk)
    return first, second


def batch_arrays(
    chunks: Sequence[Chunk], rows: int, page_count: int, *, padding_apart: bool, windows: bool = False
) -> BatchArrays:
    """Padded rows form a sequence of length 0, or one each, so that a graph's shapes follow `rows` alone.

    A chunk that stops at 0 is padding too.
    """
    counts = [len(chunk.tokens) for chunk in chunks]
    real, sequences = sum(counts), len(chunks)
    counts += [1] * (rows - real) if padding_apart else [rows - real] * (rows > real)
    extents = np.zeros((len(counts), 3), np.int32)
    extents[:, 1] = counts
    extents[:, 0] = extents[:, 1].cumsum() - extents[:, 1]
    extents[:sequences, 2] = [chunk.stop for chunk in chunks]

    tokens, positions = (np.full(rows, fill, np.int64) for fill in (PADDING_TOKEN, 0))
    sequence = np.repeat(np.arange(sequences), extents[:sequences, 1])
    tokens[:real] = [token for chunk in chunks for token in chunk.tokens]
    positions[:real] = np.arange(real) + (extents[:, 2] - extents[:, 1] - extents[:, 0])[sequence]
    is_padding, positions = positions[:real] < 0, positions.clip(0)
    page, offset = np.divmod(positions[:real], KEY_BLOCK)

    def places(by_chunk: Iterable[Sequence[int]]) -> tuple[np.ndarray, np.ndarray]:
        slots, pages = np.full(rows, -1, np.int64), np.zeros((len(counts), page_count), np.int32)
        for row, chunk, own in zip(pages, chunks, by_chunk, strict=False):
            row[: pages_for(chunk.stop)] = own[: pages_for(chunk.stop)]
        slots[:real] = np.where(is_padding, -1, pages[sequence, page].astype(np.int64) * KEY_BLOCK + offset)
        return slots, pages

    slots, pages = places(chunk.pages for chunk in chunks)
    of_windows = places(chunk.window_pages or chunk.pages for chunk in chunks) if windows else (slots[:0], pages[:0])
    return BatchArrays(tokens, positions, slots, extents, pages, *of_windows)


def whole_sequences(lengths: Sequence[int]) -> BatchArrays:
    """On consecutive pages. The tokens are padding."""
    firsts = accumulate(map(pages_for, lengths), initial=0)
    chunks = [
        Chunk(0, (PADDING_TOKEN,) * length, (), tuple(range(first, first + pages_for(length))))
        for length, first in zip(lengths, firsts, strict=False)
    ]
    return batch_arrays(chunks, sum(lengths), pages_for(max(lengths, default=1)), padding_apart=False)


def targets_of(chunks: Sequence[Chunk], padded: int = 0, longest: int = 0) -> Targets:
    """The rows that have a target, and then row 0 again until there are `padded`. `seen` has room for `longest`."""
    tokens = np.array([target for chunk in chunks for target in chunk.targets], np.int64)
    rows = np.flatnonzero(tokens != NO_TARGET)
    counts = [chunk.outputs for chunk in chunks]
    missing = max(padded - len(rows), 0)
    draws = np.array([*(chunk.draw or GREEDY for chunk in chunks), GREEDY], np.float64).repeat([*counts, missing], 0)
    ends = zip(chunks, accumulate(counts), strict=True)
    penalised = [(chunk, end - 1) for chunk, end in ends if chunk.draw and chunk.draw.penalty != 1]
    seen = np.zeros((len(draws), max((max(chunk.stop, longest) for chunk, _ in penalised), default=0)), np.int32)
    for chunk, row in penalised:
        seen[row, : chunk.stop - 1], seen[row, chunk.stop - 1 :] = chunk.earlier, chunk.tokens[-1]
    return Targets(np.pad(rows, (0, missing)), np.pad(tokens[rows], (0, missing)), draws, seen)
