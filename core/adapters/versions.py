"""One version of an adapter, as a request names it."""

import hashlib
from dataclasses import dataclass, field

from samesum.core.adapters.adapter import LEARNED_SLOT, NO_ADAPTER, Adapter
from samesum.core.numerics.formats import tensor_bytes


@dataclass(frozen=True)
class AdapterVersion:
    """Stands for an adapter's exact values, whatever its name. Two versions are equal if their digests are.

    On the host it holds those values, so a request keeps its version even if the name is then replaced or unloaded.
    On its way to a replica it gives them up for the slot that they were put in.
    """

    digest: bytes
    terms: Adapter | None = field(default=None, repr=False, compare=False)
    slot: int = field(default=NO_ADAPTER, repr=False, compare=False)
    name: str = field(default="", repr=False, compare=False)  # that it was loaded under
    weight_version: int = field(default=0, repr=False, compare=False)  # at which it replaced another of that name
    source: str | None = field(default=None, repr=False, compare=False)  # its folder, or its name on the hub

    @classmethod
    def of(cls, adapter: Adapter) -> "AdapterVersion":
        """Return the version that these values are."""
        hasher = hashlib.sha256()
        for name, (a, b, scale) in sorted(adapter.items()):
            hasher.update(f"{name} {a.dtype.name} {a.shape} {b.shape} {scale!r}".encode())
            hasher.update(tensor_bytes(a))
            hasher.update(tensor_bytes(b))
        return cls(hasher.digest(), adapter)

    def without_values(self) -> "AdapterVersion":
        """Return this version as a result remembers it, which must not keep the values alive."""
        return AdapterVersion(self.digest, source=self.source)

    def in_slot(self, slot: int) -> "AdapterVersion":
        """Return this version as a replica gets it: with its slot, and without its values."""
        return AdapterVersion(self.digest, slot=slot)


# Its values live on the ranks. They change only between turns, and each change empties the cache of prefixes.
LEARNED = AdapterVersion(b"learned", slot=LEARNED_SLOT)
