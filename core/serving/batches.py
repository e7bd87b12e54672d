"""A step's chunks as padded arrays. `torch_backend.ops.cache` describes them."""

from collections.abc import Sequence
from dataclasses import replace
from itertools import accumulate
from typing import NamedTuple

import numpy as np

from samesum.core.numerics.constants import KEY_BLOCK, NO_TARGET
from samesum.core.serving.sampling import GREEDY
from samesum.core.serving.steps import Chunk, pages_for

PADDING_TOKEN = 0


class BatchArrays(NamedTuple):
    tokens: np.ndarray
    positions: np.ndarray
    slots: np.ndarray  # negative in a padded row, so it writes to no cache and goes to no expert
    extents: np.ndarray
    pages: np.ndarray


class Targets(NamedTuple):
    rows: np.ndarray  # of the step
    tokens: np.ndarray
    draws: np.ndarray  # float64 [rows fields of a `Draw`]
    seen: np.ndarray  # int32 [rows n]: the tokens that a row's penalty applies to, and then its last one again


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


def batch_arrays(chunks: Sequence[Chunk], rows: int, page_count: int, *, padding_apart: bool) -> BatchArrays:
    """Padded rows form a sequence of length 0, or one each, so that a graph's shapes follow `rows` alone."""
    counts = [len(chunk.tokens) for chunk in chunks]
    real, sequences = sum(counts), len(chunks)
    counts += [1] * (rows - real) if padding_apart else [rows - real] * (rows > real)
    extents, pages = np.zeros((len(counts), 3), np.int32), np.zeros((len(counts), page_count), np.int32)
    extents[:, 1] = counts
    extents[:, 0] = extents[:, 1].cumsum() - extents[:, 1]
    extents[:sequences, 2] = [chunk.stop for chunk in chunks]
    for row, chunk in zip(pages, chunks, strict=False):
        row[: pages_for(chunk.stop)] = chunk.pages[: pages_for(chunk.stop)]

    tokens, positions, slots = (np.full(rows, fill, np.int64) for fill in (PADDING_TOKEN, 0, -1))
    sequence = np.repeat(np.arange(sequences), extents[:sequences, 1])
    tokens[:real] = [token for chunk in chunks for token in chunk.tokens]
    positions[:real] = np.arange(real) + (extents[:, 2] - extents[:, 1] - extents[:, 0])[sequence]
    page, offset = np.divmod(positions[:real], KEY_BLOCK)
    slots[:real] = pages[sequence, page].astype(np.int64) * KEY_BLOCK + offset
    return BatchArrays(tokens, positions, slots, extents, pages)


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
