"""Keeps ranks, and what they have loaded, alive from one case of an experiment to the next."""

import gc
from collections.abc import Callable, Hashable
from functools import partial
from typing import Any, TypeVar
from unittest import SkipTest

from samesum.core.launchers import existing_ranks

Result = TypeVar("Result")

NO_SYMMETRIC_MEMORY = "needs at most 8 ranks in one node, with peer access"
_KEPT: dict[Hashable, Any] = {}  # Each rank's process has its own, with at most one entry.


def _forget(_: object = None) -> None:
    """Free what this rank has kept. The unused argument is the group that `Ranks.run` passes."""
    import torch

    if _KEPT:
        _KEPT.clear()
        gc.collect()
    torch.cuda.empty_cache()


def kept(key: Hashable, make: Callable[[], Result]) -> Result:
    """Return the result of `make()`, and keep it on this rank for later calls with the same key.

    A rank keeps one value at a time. Another key, or a case with another layout of ranks, frees it first.
    """
    if key not in _KEPT:
        _forget()
        _KEPT[key] = make()
    return _KEPT[key]


def _or_skip(fn: Callable[[Any], Result], group: Any) -> Result | SkipTest:
    """Call `fn(group)`, and return a `SkipTest` instead of raising it.

    An exception would end the ranks, and the next case would have to wait for new ones.
    """
    try:
        return fn(group)
    except SkipTest as skip:
        return skip


class StandingRanks:
    """Ranks that stay up between the cases of an experiment.

    They are started again only when a case needs more of them, so cases should go from most ranks to fewest.
    """

    def __init__(self) -> None:
        self._ranks: Any = None
        self._layout: tuple[Any, ...] = ()  # the size, transport and replicas of the last call

    def run(
        self, fn: Callable[[Any], Result], device: str, size: int, transport: str | None, replicas: int
    ) -> list[Result]:
        """Call `fn(group)` on `size` ranks, which are started if need be, and return the results by rank."""
        from samesum.torch_backend import Ranks

        if size > (existing_ranks() or size):
            raise SkipTest(f"needs {size} ranks, and torchrun started {existing_ranks()}")
        if self._ranks and (self._ranks.device != device or self._ranks.world_size < size):
            self.close()
        layout = (size, transport, replicas)
        if self._ranks and self._layout != layout:
            last_size, last_transport, _ = self._layout
            self._ranks.run(_forget, world_size=last_size, transport=last_transport)
        if not self._ranks:
            self._ranks = Ranks(size, device=device)
        self._layout = layout
        results = self._ranks.run(partial(_or_skip, fn), world_size=size, transport=transport, replicas=replicas)
        for result in results:
            if isinstance(result, SkipTest):
                raise result
        return results

    def close(self) -> None:
        """End the ranks. A later call of `run` starts new ones."""
        ranks = self._ranks
        self._ranks = None
        _KEPT.clear()  # Under torchrun, this process is itself a rank.
        if ranks:
            ranks.close()


STANDING = StandingRanks()
