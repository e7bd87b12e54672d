"""A rank's running sums of the packs' gradients, which can go back to where a failed call found them."""

from typing import NamedTuple

from torch import Tensor

from samesum.core.training.memory import MOST_BYTES_KEPT_TWICE
from samesum.torch_backend.training.slots import Slot


class _Mark(NamedTuple):
    """The sums at the start of a call."""

    pack_count: int
    by_slot: dict[Slot, Tensor]


class GradientSums:
    """Adds fp32 terms to each slot's sum, from left to right.

    An add cannot be undone. So small sums, such as an adapter's, leave their marked values alone and go on in new
    memory. Large ones are added to in place, and their marked values are then gone.

    Args:
        total_bytes: The size of all slots' sums together.

    Attributes:
        by_slot: The sums. A slot that has had no term is missing.
        pack_count: The packs that all replicas together have added. The caller counts them.
    """

    def __init__(self, total_bytes: int) -> None:
        self._total_bytes = total_bytes
        self._keeps_marked_values = total_bytes <= MOST_BYTES_KEPT_TWICE
        self.by_slot: dict[Slot, Tensor] = {}
        self.pack_count = 0
        self._mark = _Mark(0, {})
        self._is_mark_whole = True

    @property
    def bytes_to_come(self) -> int:
        """The most memory that later terms may add to the sums."""
        return self._total_bytes if self._keeps_marked_values or not self.by_slot else 0

    def add(self, slot: Slot, term: Tensor) -> None:
        """Add a term to a slot's sum. The first term becomes the sum, so the caller must not use it again."""
        total = self.by_slot.get(slot)
        if total is None:
            self.by_slot[slot] = term
        elif total is not self._mark.by_slot.get(slot):
            total += term
        elif self._keeps_marked_values:
            self.by_slot[slot] = total + term
        else:
            self._is_mark_whole = False
            total += term

    def mark(self) -> None:
        """Remember the sums as they are now."""
        self._mark = _Mark(self.pack_count, dict(self.by_slot))
        self._is_mark_whole = True

    def roll_back(self, pack_count: int) -> bool:
        """Go back to the marked sums of `pack_count` packs, and say whether they are as they were."""
        if self._mark.pack_count != pack_count:  # the call failed before it could mark them
            return self.pack_count == pack_count
        self.by_slot = dict(self._mark.by_slot)
        self.pack_count = pack_count
        return self._is_mark_whole

    def take(self) -> dict[Slot, Tensor]:
        """Return the sums, and start again with none."""
        by_slot = self.by_slot
        self.by_slot = {}
        self.pack_count = 0
        self.mark()
        return by_slot
