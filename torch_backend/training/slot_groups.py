"""Runs AdamW on neighbouring short slots at once. An adapter has hundreds, and each takes less time than a launch."""

from collections.abc import Iterator, Sequence
from itertools import groupby

import torch
from torch import Tensor

from samesum.core.training.learner import STATES
from samesum.core.training.recipe import Update
from samesum.torch_backend.ops.optimizer.adamw import adamw
from samesum.torch_backend.training.gradient_norm import JOINED_RUNS, SHORT_RUN
from samesum.torch_backend.training.slots import Slot

MOST_JOINED_SLOTS = JOINED_RUNS  # Their joined copies then fit in the room that those for the gradient's norm had.


class SlotGroup:
    """Slots whose optimiser's states lie side by side. Making a group gives its slots their states, which are zeros."""

    def __init__(self, slots: Sequence[Slot]) -> None:
        self.slots = slots
        self._sizes = [slot.local_size for slot in slots]
        self._states = [slots[0].weight.new_zeros(sum(self._sizes), dtype=torch.float32) for _ in STATES]
        for name, joined_state in zip(STATES, self._states, strict=True):
            for slot, state in zip(slots, joined_state.split(self._sizes), strict=True):
                slot.states[name] = state

    def step(self, grads: Sequence[Tensor], update: Update) -> list[Tensor]:
        """Run AdamW, and return each slot's `flat_weight`, with the new master weights rounded into its local slice."""
        coefficients = update.for_tensor(self.slots[0].weight.dim())
        flat_weights = [slot.flat_weight() for slot in self.slots]
        outs = [flat_weight[slot.local_slice] for slot, flat_weight in zip(self.slots, flat_weights, strict=True)]
        if len(outs) == 1:
            adamw(grads[0], *self._states, outs[0], coefficients)
        else:
            joined_out = outs[0].new_empty(sum(self._sizes))
            adamw(torch.cat(list(grads)), *self._states, joined_out, coefficients)
            torch._foreach_copy_(outs, joined_out.split(self._sizes))
        return flat_weights


def slot_groups(slots: Sequence[Slot]) -> Iterator[SlotGroup]:
    """Group the slots in their order. Short neighbours share a group if they have the same dtype and dimensions."""

    def kind(slot: Slot) -> tuple[bool, torch.dtype, int]:
        return slot.slices[-1].stop <= SHORT_RUN, slot.weight.dtype, slot.weight.dim()

    for (is_short, _, _), same_kind in groupby(slots, kind):
        neighbours = list(same_kind)
        size = MOST_JOINED_SLOTS if is_short else 1
        for first in range(0, len(neighbours), size):
            yield SlotGroup(neighbours[first : first + size])
