"""Finds the sequences in a padded or packed batch."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from samesum.core.errors import InputError
from samesum.core.model.context import longer_context_advice
from samesum.core.model.spec import ModelSpec
from samesum.torch_backend.arrays import describe


class Sequences(NamedTuple):
    """Says where a batch's sequences lie. Both arrays have an entry for each token that is not padding."""

    places: np.ndarray  # the token's index in the flattened [B T]
    positions: np.ndarray  # the token's position in its sequence

    @property
    def lengths(self) -> list[int]:
        """Return the number of tokens in each sequence."""
        return np.diff(np.flatnonzero(self.positions == 0), append=len(self.positions)).tolist()

    def followed(self) -> "Sequences":
        """Return the sequences without the last token of each."""
        has_next = np.flatnonzero(self.positions[1:])
        return Sequences(self.places[has_next], self.positions[has_next])


def require_within(lengths: Sequence[int], spec: ModelSpec) -> None:
    """Refuse a sequence that the engine would refuse as too long."""
    if (longest := max(lengths, default=0)) > spec.context:
        advice = longer_context_advice(spec) or "; shorten it, or raise max_position_embeddings in the config"
        raise InputError(f"a sequence of {longest} tokens exceeds the context length of {spec.context}{advice}")


def _on_host(name: str, argument: object, shape: tuple[int, ...]) -> np.ndarray:
    """Return the argument called `name` as a float64 array [B T]. It must be a tensor [B T] or [1 T]."""
    if not isinstance(argument, Tensor) or argument.shape not in (shape, (1, shape[1])):
        kind = describe(argument) if isinstance(argument, Tensor) else f"a {type(argument).__name__}"
        raise InputError(f"{name} is {kind}; the patch takes only a tensor {list(shape)}")
    return argument.detach().to("cpu", torch.float64).expand(shape).numpy()


def find_sequences(shape: tuple[int, ...], attention_mask: Tensor | None, position_ids: Tensor | None) -> Sequences:
    """Find the sequences in a batch of `shape` [B T]. One starts in each row, and wherever `position_ids` are 0.

    Raises `InputError` unless a row's tokens lie side by side, and each sequence's `position_ids` count up by 1.
    """
    if attention_mask is None and position_ids is None:
        return Sequences(places=np.arange(shape[0] * shape[1]), positions=np.tile(np.arange(shape[1]), shape[0]))
    mask = np.ones(shape) if attention_mask is None else _on_host("attention_mask", attention_mask, shape)
    if ((mask != 0) & (mask != 1)).any():
        raise InputError("attention_mask has values other than 0 and 1; mark packed sequences with position_ids")
    rows, columns = mask.nonzero()
    starts = np.diff(rows, prepend=-1) > 0
    gaps = ~starts & (np.diff(columns, prepend=0) > 1)
    if gaps.any():
        raise InputError(f"attention_mask has a gap in row {rows[gaps][0]}; pad only on the left and the right")
    if position_ids is not None:
        stated_positions = _on_host("position_ids", position_ids, shape)[rows, columns]
        starts |= stated_positions == 0
        jumps = ~starts & (np.diff(stated_positions, prepend=0) != 1)
        if jumps.any():
            raise InputError(f"position_ids jump in row {rows[jumps][0]}; count up by 1, or start again at 0")
    indices = np.arange(len(rows))
    sequence_starts = np.maximum.accumulate(indices * starts)
    return Sequences(places=rows * shape[1] + columns, positions=indices - sequence_starts)
