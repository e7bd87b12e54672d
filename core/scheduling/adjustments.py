"""The masks, biases and penalties of a step's chunks as padded arrays. `constraints` says how they are applied."""

from collections.abc import Iterable, Iterator, Sequence
from itertools import accumulate
from typing import Any, NamedTuple

import numpy as np

from samesum.core.scheduling.steps import Adjustment, Chunk

NO_TOKEN = -1
_LEAST_WIDTH = 64
_WIDTH_FACTOR = 8


class Adjustments(NamedTuple):
    """Has a row for each of a step's targets, as arrays or as tensors. What no row uses has no columns."""

    masks: Any  # uint8 [T V/8]: bit k of byte b is set if the token 8b + k may be drawn
    bias_tokens: Any  # int32 [T n], padded with NO_TOKEN. No token is in a row twice
    biases: Any  # float32 [T n]
    generated: Any  # int32 [T m]: the new tokens that a row's penalties count, padded with zeros
    generated_counts: Any  # int32 [T]: how many those are
    frequency_penalties: Any  # float32 [T]
    presence_penalties: Any  # float32 [T]


def _coarse_width(lengths: Iterable[int]) -> int:
    """Return a width that holds each of these lengths. There are few widths, so that many steps share a graph."""
    longest = max(lengths, default=0)
    width = _LEAST_WIDTH if longest else 0
    while width < longest:
        width *= _WIDTH_FACTOR
    return width


def _adjusted_rows(chunks: Sequence[Chunk]) -> Iterator[tuple[int, Adjustment, int]]:
    """Yield each adjustment with its row among the targets before it, and that row's input token after it."""
    first_rows = accumulate((chunk.outputs for chunk in chunks), initial=0)
    for chunk, first_row in zip(chunks, first_rows, strict=False):
        if chunk.adjustment:
            yield first_row, chunk.adjustment, chunk.tokens[-1]
        elif chunk.redraws:
            tokens = chunk.tokens[-chunk.outputs :]
            for offset, adjustment in enumerate(chunk.redraws.adjustments):
                if adjustment:
                    yield first_row + offset, adjustment, tokens[offset]


def adjustments_of(chunks: Sequence[Chunk], rows: int) -> Adjustments | None:
    """Lay out the chunks' adjustments for so many `rows` of their `Targets`, or return None if they have none."""
    if not any(chunk.adjustment or chunk.redraws for chunk in chunks):
        return None
    adjusted_rows = list(_adjusted_rows(chunks))
    adjusted = [adjustment for _, adjustment, _ in adjusted_rows]
    if not adjusted:
        return None
    bias_width = _coarse_width(len(adjustment.biases) for adjustment in adjusted)
    histories = (adjustment.earlier_generated for adjustment in adjusted)
    generated_width = _coarse_width(len(earlier) + 1 for earlier in histories if earlier is not None)
    arrays = Adjustments(
        masks=np.full((rows, max(len(adjustment.mask) for adjustment in adjusted)), 0xFF, np.uint8),
        bias_tokens=np.full((rows, bias_width), NO_TOKEN, np.int32),
        biases=np.zeros((rows, bias_width), np.float32),
        generated=np.zeros((rows, generated_width), np.int32),
        generated_counts=np.zeros(rows, np.int32),
        frequency_penalties=np.zeros(rows, np.float32),
        presence_penalties=np.zeros(rows, np.float32),
    )
    for row, adjustment, token in adjusted_rows:
        arrays.masks[row, : len(adjustment.mask)] = np.frombuffer(adjustment.mask, np.uint8)
        arrays.bias_tokens[row, : len(adjustment.biases)] = adjustment.bias_tokens
        arrays.biases[row, : len(adjustment.biases)] = adjustment.biases
        if adjustment.earlier_generated is not None:
            earlier_count = len(adjustment.earlier_generated)
            arrays.generated[row, :earlier_count] = adjustment.earlier_generated
            arrays.generated[row, earlier_count] = token
            arrays.generated_counts[row] = earlier_count + 1
            arrays.frequency_penalties[row] = adjustment.frequency_penalty
            arrays.presence_penalties[row] = adjustment.presence_penalty
    return arrays
