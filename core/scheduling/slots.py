"""Which adapter is in which of the runners' slots, and which requests wait for a slot."""

from collections import OrderedDict
from itertools import chain

from samesum.core.adapters.adapter import LEARNED_SLOT, Adapter
from samesum.core.adapters.versions import LEARNED, AdapterVersion


class AdapterSlots:
    """Lets any number of adapters take turns in `max_loras` slots. The host has one table for all replicas.

    So a slot means the same on every rank, as it must where an expert gets tokens from other replicas. Adapters get
    their turns in the order in which they began to wait. While one waits, so does every later request for any adapter,
    even for one that has a slot. Hence a slot comes free, and no request waits for ever.
    """

    def __init__(self, count: int) -> None:
        self._all_slots = list(range(1, count + 1))
        self._slots: OrderedDict[AdapterVersion, int] = OrderedDict()  # the least recently used first
        self._users: dict[AdapterVersion, set[int]] = {}  # the ids of the requests that were let in and have not ended
        self._waiting: dict[AdapterVersion, set[int]] = {}  # the adapter that has waited longest first
        self._unsent: dict[int, Adapter] = {}  # by slot

    def keep_learned_slot(self) -> None:
        """Give no adapter the slot that a trainer's learner fills."""
        self._all_slots.remove(LEARNED_SLOT)

    @property
    def has_waiting(self) -> bool:
        """Say whether any request waits for a slot."""
        return bool(self._waiting)

    def wait(self, id: int, adapter: AdapterVersion) -> None:
        """Queue a request until `let_in` returns it."""
        self._waiting.setdefault(adapter, set()).add(id)

    def is_waiting(self, id: int, adapter: AdapterVersion) -> bool:
        """Say whether a request is still queued here."""
        return id in self._waiting.get(adapter, ())

    def leave(self, id: int, adapter: AdapterVersion) -> None:
        """Forget a request that has ended or was aborted, whether it ran or waited."""
        for ids_by_adapter in (self._users, self._waiting):
            ids = ids_by_adapter.get(adapter, set())
            ids.discard(id)
            if not ids:
                ids_by_adapter.pop(adapter, None)

    def _slot_for(self, adapter: AdapterVersion) -> int | None:
        """Return an adapter's slot. If it has none, give it an empty one, or else that of one that no request uses."""
        if adapter == LEARNED:
            return LEARNED_SLOT
        if adapter in self._slots:
            self._slots.move_to_end(adapter)
            return self._slots[adapter]
        empty = (slot for slot in self._all_slots if slot not in self._slots.values())
        evicted = (self._slots.pop(idle) for idle in list(self._slots) if idle not in self._users)
        slot = next(chain(empty, evicted), None)
        if slot is not None:
            assert adapter.terms is not None
            self._slots[adapter.in_slot(slot)] = slot
            self._unsent[slot] = adapter.terms
        return slot

    def let_in(self) -> dict[int, AdapterVersion]:
        """Give the waiting adapters the slots that can be had, and return their requests' ids with those slots."""
        admitted: dict[int, AdapterVersion] = {}
        for adapter in list(self._waiting):
            slot = self._slot_for(adapter)
            if slot is None:
                break
            ids = self._waiting.pop(adapter)
            in_slot = adapter.in_slot(slot)
            self._users.setdefault(in_slot, set()).update(ids)
            admitted |= dict.fromkeys(ids, in_slot)
        return admitted

    def take_unsent(self) -> dict[int, Adapter]:
        """Return the adapters that the ranks must put in slots before their next turn, and count them as sent."""
        unsent = self._unsent
        self._unsent = {}
        return unsent

    def forget_requests(self) -> None:
        """Forget every request. The slots keep their adapters."""
        self._users = {}
        self._waiting = {}

    def forget_adapters(self) -> None:
        """Count every slot as empty, because the ranks may have lost what it held."""
        self._slots.clear()
        self._unsent = {}
