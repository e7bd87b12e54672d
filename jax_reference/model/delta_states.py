"""The states that a gated delta layer carries from one eager step to the next."""

from collections.abc import Sequence
from itertools import accumulate
from typing import NamedTuple

import numpy as np

from samesum.core.model.spec import GatedDeltaSpec
from samesum.core.model.spec.gated_delta import TAPS
from samesum.core.scheduling.steps import NO_SLOT, Chunk
from samesum.jax_reference.model import delta


class DeltaState(NamedTuple):
    """A layer's state after some of a sequence's tokens, in float32. Nothing writes to its arrays."""

    matrix: np.ndarray  # [heads K V]
    last_inputs: np.ndarray  # [3 C]: of the convolution, the oldest first


States = dict[tuple[int, int], DeltaState]  # by layer and slot


class CarriedStates:
    """Takes the chunks of one step through one layer, each from the state in its source slot."""

    def __init__(
        self, chunks: Sequence[Chunk], slots: States, layer: int, spec: GatedDeltaSpec, channels: np.ndarray
    ) -> None:
        """`channels` [T C] are the convolution's inputs: the chunks' rows, and then any padding."""
        self._chunks = chunks
        self._slots = slots
        self._layer = layer
        self._channels = channels
        self._first_rows = list(accumulate((len(chunk.tokens) for chunk in chunks), initial=0))[:-1]
        empty = DeltaState(
            matrix=np.zeros((spec.heads, spec.key_size, spec.value_size), np.float32),
            last_inputs=np.zeros((TAPS - 1, channels.shape[1]), np.float32),
        )
        sources = [chunk.state_slots.source for chunk in chunks]
        self._sources = [empty if source == NO_SLOT else slots[layer, source] for source in sources]

    def _inputs(self, index: int) -> np.ndarray:
        """Return the convolution's inputs [3+rows C] for a chunk: those that it carries, and then its own."""
        first_row = self._first_rows[index]
        rows = self._channels[first_row : first_row + len(self._chunks[index].tokens)]
        return np.concatenate([self._sources[index].last_inputs, rows])

    def windows(self) -> np.ndarray:
        """Return the inputs [taps T C] of each row's convolution, the oldest first. The padding's are zeros."""
        windows = np.zeros((TAPS, *self._channels.shape))
        for index, (chunk, first_row) in enumerate(zip(self._chunks, self._first_rows, strict=True)):
            inputs = self._inputs(index)
            count = len(chunk.tokens)
            windows[:, first_row : first_row + count] = [inputs[tap : tap + count] for tap in range(TAPS)]
        return windows

    def advance(self, tokens: delta.RuleInputs) -> np.ndarray:
        """Run the recurrence, save each chunk's snapshot and last state, and return the fp32 results [T heads V]."""
        out = np.zeros(tokens.v.shape)
        for index, (chunk, first_row) in enumerate(zip(self._chunks, self._first_rows, strict=True)):
            slots = chunk.state_slots
            saves = [(slots.target, len(chunk.tokens))]  # each a slot, and the number of rows before its state
            if slots.snapshot != NO_SLOT:
                saves.insert(0, (slots.snapshot, slots.snapshot_at - chunk.start))

            inputs = self._inputs(index)
            matrix = self._sources[index].matrix.astype(np.float64)
            rows_taken = 0
            for slot, row_count in saves:
                matrix, out = delta.take_tokens(matrix, tokens, first_row + rows_taken, first_row + row_count, out)
                rows_taken = row_count
                if slot != NO_SLOT:
                    self._slots[self._layer, slot] = DeltaState(
                        matrix=np.asarray(matrix).astype(np.float32),  # in NumPy, which keeps subnormals
                        last_inputs=inputs[row_count : row_count + TAPS - 1].astype(np.float32),
                    )
        return out
