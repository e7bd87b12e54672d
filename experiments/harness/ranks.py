"""Ranks, and what they have loaded, that stay up from one case of an experiment to the next."""

import gc
from collections.abc import Callable, Hashable
from functools import partial
from typing import Any, TypeVar
from unittest import SkipTest

from samesum.core.launchers import existing_ranks

Result = TypeVar("Result")

NO_SYMMETRIC_MEMORY = "needs at most 8 ranks in one node, with peer access"
_KEPT: dict[Hashable, Any] = {}  # in a rank's process


def _forget(_: object = None) -> None:
    import torch

    if _KEPT:
        _KEPT.clear()
        gc.collect()
    torch.cuda.empty_cache()


def kept(key: Hashable, make: Callable[[], Result]) -> Result:
    """On a rank: what `make` gave for this key. Another key, or another rank count, frees it first."""
    if key not in _KEPT:
        _forget()
        _KEPT[key] = make()
    return _KEPT[key]


def _or_skip(fn: Callable[[Any], Result], group: Any) -> Result | SkipTest:
    """An exception would end the ranks, and the next case would wait for new ones."""
    try:
        return fn(group)
    except SkipTest as skip:
        return skip


class StandingRanks:
    """They are started again only when a case needs more of them, so cases should go from most ranks to fewest."""

    def __init__(self) -> None:
        self._ranks: Any = None
        self._layout: tuple[Any, ...] = ()

    def run(
        self, fn: Callable[[Any], Result], device: str, size: int, transport: str | None, replicas: int
    ) -> list[Result]:
        from samesum.torch_backend import Ranks

        if size > (existing_ranks() or size):
            raise SkipTest(f"needs {size} ranks, and torchrun started {existing_ranks()}")
        if self._ranks and (self._ranks.device != device or self._ranks.world_size < size):
            self.close()
        if self._ranks and self._layout != (size, transport, replicas):
            self._ranks.run(_forget, world_size=self._layout[0], transport=self._layout[1])
        self._ranks, self._layout = self._ranks or Ranks(size, device=device), (size, transport, replicas)
        results = self._ranks.run(partial(_or_skip, fn), world_size=size, transport=transport, replicas=replicas)
        for result in results:
            if isinstance(result, SkipTest):
                raise result
        return results

    def close(self) -> None:
        ranks, self._ranks = self._ranks, None
        _KEPT.clear()  # under torchrun, this process is the rank
        if ranks:
            ranks.close()


STANDING = StandingRanks()
