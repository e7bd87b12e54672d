"""Finds the sequences in a padded or packed batch."""

from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from samesum.core.errors import InputError
from samesum.torch_backend.arrays import describe


class Sequences(NamedTuple):
    places: np.ndarray  # of their tokens, in the flattened [B T]
    positions: np.ndarray  # of each of those in its sequence

    @property
    def lengths(self) -> list[int]:
        return np.diff(np.flatnonzero(self.positions == 0), append=len(self.positions)).tolist()

    def followed(self) -> "Sequences":
        """Without each one's last token."""
        has_next = np.flatnonzero(self.positions[1:])
        return Sequences(self.places[has_next], self.positions[has_next])

    def require_within(self, context: int) -> None:
        """Refuse a sequence that the engine would refuse as too long."""
        if (longest := max(self.lengths, default=0)) > context:
            raise InputError(
                f"a sequence of {longest} tokens exceeds the context length of {context}; "
                "shorten it, or raise max_position_embeddings in the config"
            )


def _on_host(name: str, given: object, shape: tuple[int, ...]) -> np.ndarray:
    if not isinstance(given, Tensor) or given.shape not in (shape, (1, shape[1])):
        kind = describe(given) if isinstance(given, Tensor) else f"a {type(given).__name__}"
        raise InputError(f"{name} is {kind}; the patch takes only a tensor {list(shape)}")
    return given.detach().to("cpu", torch.float64).expand(shape).numpy()


def find_sequences(shape: tuple[int, ...], attention_mask: Tensor | None, position_ids: Tensor | None) -> Sequences:
    """A row's tokens lie side by side. A new sequence starts where `position_ids` go back to 0."""
    mask = np.ones(shape) if attention_mask is None else _on_host("attention_mask", attention_mask, shape)
    if not np.isin(mask, (0, 1)).all():
        raise InputError("attention_mask has values other than 0 and 1; mark packed sequences with position_ids")
    rows, columns = mask.nonzero()
    starts = np.diff(rows, prepend=-1) > 0
    if (gaps := ~starts & (np.diff(columns, prepend=0) > 1)).any():
        raise InputError(f"attention_mask has a gap in row {rows[gaps][0]}; pad only on the left and the right")
    if position_ids is not None:
        given = _on_host("position_ids", position_ids, shape)[rows, columns]
        starts |= given == 0
        if (jumps := ~starts & (np.diff(given, prepend=0) != 1)).any():
            raise InputError(f"position_ids jump in row {rows[jumps][0]}; count up by 1, or start again at 0")
    counted = np.arange(len(rows))
    return Sequences(rows * shape[1] + columns, counted - np.maximum.accumulate(counted * starts))
