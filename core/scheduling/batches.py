"""A step's chunks as padded arrays. `torch_backend.ops.softmax_attention` describes them."""

from collections.abc import Iterable, Sequence
from dataclasses import replace
from itertools import accumulate
from typing import NamedTuple

import numpy as np

from samesum.core.adapters.adapter import NO_ADAPTER
from samesum.core.model.spec import CacheForm
from samesum.core.numerics.constants import KEY_BLOCK, NO_TARGET
from samesum.core.numerics.formats import ceil_div, next_power_of_two
from samesum.core.scheduling.sampling import GREEDY, Draw
from samesum.core.scheduling.steps import NO_SLOT, Chunk, pages_for

PADDING_TOKEN = 0
_NO_STATES = np.zeros((0, 4), np.int32)
_NO_HISTORIES = np.zeros((0, 2), np.int32)


class BatchArrays(NamedTuple):
    """The model's inputs for a step. The first three have an entry for each row, and the next two for each sequence."""

    tokens: np.ndarray
    positions: np.ndarray
    slots: np.ndarray  # negative in a padded row, so it writes to no cache and goes to no expert
    extents: np.ndarray  # [sequences 3]: its first row, its number of rows, and its length with them
    pages: np.ndarray
    window_slots: np.ndarray  # these five are empty unless they are asked for
    window_pages: np.ndarray
    adapter_slots: np.ndarray  # int32, for each row
    state_slots: np.ndarray  # int32 [sequences 4]: see `_state_table`
    histories: np.ndarray  # int32 [rows 2]: how many rows of its sequence come before a row, and that sequence's source


class Targets(NamedTuple):
    """The rows of a step whose logits are wanted, and what to do with each."""

    rows: np.ndarray  # their indices in the step
    tokens: np.ndarray  # whose logprobs are wanted, or BEST_TOKEN
    draws: np.ndarray  # float64 [rows fields of a `Draw`]
    seen: np.ndarray  # int32 [chunks n]: the tokens of each sequence that has a penalty, up to its chunk's last one
    spans: np.ndarray  # [rows 2]: where a row's tokens start and end in the flattened `seen`. [rows 0] with no penalty


class Mix(NamedTuple):
    """The padded sizes of a step with prompts. They are coarse, so that many steps share a graph."""

    rows: int
    decoded: int  # sequences of one token, which come first
    prompts: int
    targets: int

    @classmethod
    def of(cls, chunks: Sequence[Chunk]) -> "Mix":
        """Round up the sizes of a step with these chunks."""
        count = _count_decoded(chunks)
        decoded = max(next_power_of_two(count), 16) if count else 0
        prompts = max(next_power_of_two(len(chunks) - count), 4)
        rows = decoded + sum(len(chunk.tokens) for chunk in chunks[count:])
        granularity = max(next_power_of_two(rows) // 8, 32)
        targets = sum(chunk.outputs for chunk in chunks)
        return cls(
            rows=ceil_div(rows, granularity) * granularity,
            decoded=decoded,
            prompts=prompts,
            targets=next_power_of_two(max(targets, decoded, prompts)),
        )

    def pad(self, chunks: Sequence[Chunk]) -> list[Chunk]:
        """Add chunks of padding until the step has these sizes.

        The padding comes before the prompts, where it does not unbalance attention's list of tiles.
        """
        count = _count_decoded(chunks)
        decodes, prompts = chunks[:count], chunks[count:]
        missing_rows = self.rows - self.decoded - sum(len(chunk.tokens) for chunk in prompts)
        lengths = [1] * (self.decoded - len(decodes)) + [missing_rows] + [0] * (self.prompts - len(prompts))
        padding = [Chunk(-length, (PADDING_TOKEN,) * length, (NO_TARGET,) * length, ()) for length in lengths]
        return [*decodes, *padding, *prompts]

    def bounds(self, longest: int) -> np.ndarray:
        """Return the extents that a launch must have room for. No sequence of a padded step has more rows or keys."""
        return np.array([(0, 1, longest)] * self.decoded + [(0, self.rows, longest)] * (self.prompts + 1), np.int32)


def _count_decoded(chunks: Sequence[Chunk]) -> int:
    """Count the chunks of one token that the step starts with."""
    return next((index for index, chunk in enumerate(chunks) if len(chunk.tokens) != 1), len(chunks))


def split_chunks(chunks: Sequence[Chunk], rows: int) -> tuple[list[Chunk], list[Chunk]]:
    """Split a step into its first `rows` tokens and the rest. A chunk that is cut appears in both halves."""
    first, second = [], []
    rows_left = rows
    for chunk in chunks:
        cut = max(rows_left, 0)
        rows_left -= len(chunk.tokens)
        overflows = rows_left < 0
        if cut:
            first.append(replace(chunk, tokens=chunk.tokens[:cut]) if overflows else chunk)
        if overflows:
            second.append(chunk.after(cut) if cut else chunk)
    return first, second


def batch_arrays(
    chunks: Sequence[Chunk],
    rows: int,
    page_count: int,
    *,
    padding_apart: bool,
    windows: bool = False,
    adapters: bool = False,
    states: bool = False,
) -> BatchArrays:
    """Lay the chunks out as arrays of `rows` rows, with room for `page_count` pages for each sequence.

    The padded rows form one sequence of length 0. With `padding_apart` each forms its own, so that a graph's shapes
    follow `rows` alone. A chunk that stops at 0 is padding too.
    """
    row_counts = [len(chunk.tokens) for chunk in chunks]
    real_rows = sum(row_counts)
    if padding_apart:
        row_counts += [1] * (rows - real_rows)
    elif rows > real_rows:
        row_counts.append(rows - real_rows)
    extents = np.zeros((len(row_counts), 3), np.int32)
    first_rows, counts, lengths = extents.T  # views, which fill `extents`
    counts[:] = row_counts
    first_rows[:] = counts.cumsum() - counts
    lengths[: len(chunks)] = [chunk.stop for chunk in chunks]

    tokens = np.full(rows, PADDING_TOKEN, np.int64)
    tokens[:real_rows] = [token for chunk in chunks for token in chunk.tokens]
    sequence_of_row = np.repeat(np.arange(len(chunks)), counts[: len(chunks)])
    positions = np.zeros(rows, np.int64)
    positions[:real_rows] = np.arange(real_rows) + (lengths - counts - first_rows)[sequence_of_row]
    is_padding = positions[:real_rows] < 0
    positions = positions.clip(0)
    page_index, offset = np.divmod(positions[:real_rows], KEY_BLOCK)

    def slots_and_page_table(pages_by_chunk: Iterable[Sequence[int]]) -> tuple[np.ndarray, np.ndarray]:
        table = np.zeros((len(row_counts), page_count), np.int32)
        for table_row, chunk, chunk_pages in zip(table, chunks, pages_by_chunk, strict=False):
            used = pages_for(chunk.stop)
            table_row[:used] = chunk_pages[:used]
        page_of_row = table[sequence_of_row, page_index].astype(np.int64)
        slots = np.full(rows, -1, np.int64)
        slots[:real_rows] = np.where(is_padding, -1, page_of_row * KEY_BLOCK + offset)
        return slots, table

    slots, pages = slots_and_page_table(chunk.pages for chunk in chunks)
    if windows:
        form = CacheForm.WINDOW_PAGES
        window_slots, window_pages = slots_and_page_table(chunk.other_pages.get(form, chunk.pages) for chunk in chunks)
    else:
        window_slots, window_pages = slots[:0], pages[:0]
    adapter_slots = np.full(rows if adapters else 0, NO_ADAPTER, np.int32)
    if adapters:
        adapter_slots[:real_rows] = np.array([chunk.adapter for chunk in chunks], np.int32)[sequence_of_row]
    state_slots = _state_table(chunks, len(row_counts)) if states else _NO_STATES
    histories = _histories(extents, state_slots) if states else _NO_HISTORIES
    return BatchArrays(
        tokens, positions, slots, extents, pages, window_slots, window_pages, adapter_slots, state_slots, histories
    )


def _histories(extents: np.ndarray, state_slots: np.ndarray) -> np.ndarray:
    """Return for each row where its earlier inputs are: how many are rows of this step, and the slot of the others."""
    first_rows, counts, _ = extents.T
    earlier_rows = np.arange(counts.sum(), dtype=np.int32) - first_rows.repeat(counts)
    return np.stack([earlier_rows, state_slots[:, 0].repeat(counts)], axis=1)


def _state_table(chunks: Sequence[Chunk], sequences: int) -> np.ndarray:
    """Return each sequence's source, target and snapshot slots, and after how many of its rows the snapshot is taken.

    That count is 0 if there is no snapshot. Padding has no slots, so it starts from zeros and saves nothing.
    """
    table = np.full((sequences, 4), NO_SLOT, np.int32)
    if chunks:
        table[: len(chunks)] = [chunk.state_slots for chunk in chunks]
        table[: len(chunks), 3] -= np.array([chunk.start for chunk in chunks], np.int32)
    table[table[:, 2] == NO_SLOT, 3] = 0
    return table


def whole_sequences(lengths: Sequence[int]) -> BatchArrays:
    """Lay out whole sequences of these lengths on consecutive pages. Their tokens are padding."""
    first_pages = accumulate(map(pages_for, lengths), initial=0)
    chunks = [
        Chunk(0, (PADDING_TOKEN,) * length, (), tuple(range(first, first + pages_for(length))))
        for length, first in zip(lengths, first_pages, strict=False)
    ]
    return batch_arrays(chunks, sum(lengths), pages_for(max(lengths, default=1)), padding_apart=False)


def targets_of(chunks: Sequence[Chunk], padded: int = 0, longest: int = 0) -> Targets:
    """List the rows that have a target, and then row 0 again until there are `padded`.

    If a draw has a penalty, `seen` has room for at least `longest` tokens.
    """
    tokens = np.array([target for chunk in chunks for target in chunk.targets], np.int64)
    rows = np.flatnonzero(tokens != NO_TARGET)
    outputs = [chunk.outputs for chunk in chunks]
    missing = max(padded - len(rows), 0)
    draw_by_chunk = np.array([*(chunk.draw or GREEDY for chunk in chunks), GREEDY], np.float64)  # last for the padding
    draws = draw_by_chunk.repeat([*outputs, missing], 0)
    if any(chunk.redraws for chunk in chunks):
        uniforms = Draw(*draws.T).uniform  # a view, which fills `draws`
        for chunk, stop in zip(chunks, accumulate(outputs), strict=True):
            if chunk.redraws:
                uniforms[stop - chunk.outputs : stop] = chunk.redraws.uniforms

    seen, spans = _seen_tokens(chunks, len(draws), padded, longest)
    return Targets(np.pad(rows, (0, missing)), np.pad(tokens[rows], (0, missing)), draws, seen, spans)


def _seen_tokens(chunks: Sequence[Chunk], rows: int, padded: int, longest: int) -> tuple[np.ndarray, np.ndarray]:
    """Return `seen` and `spans` for so many `rows` of `Targets`. A chunk's targets are those of its last tokens."""
    penalised = [index for index, chunk in enumerate(chunks) if chunk.draw and chunk.draw.penalty != 1]
    if not penalised:
        return np.zeros((0, 0), np.int32), np.zeros((rows, 0), np.int64)
    width = max(longest, *(chunks[index].stop for index in penalised))
    seen = np.zeros((max(len(penalised), padded), width), np.int32)
    spans = np.zeros((rows, 2), np.int64)
    first_rows = list(accumulate((chunk.outputs for chunk in chunks), initial=0))
    for place, index in enumerate(penalised):
        chunk = chunks[index]
        seen[place, : chunk.stop - 1] = chunk.earlier
        seen[place, chunk.stop - 1] = chunk.tokens[-1]
        start = place * width
        last_tokens = range(start + chunk.stop - chunk.outputs, start + chunk.stop)
        for row, last in enumerate(last_tokens, first_rows[index]):
            spans[row] = start, last
    return seen, spans
