"""Chooses each rank's GPU and each group's transport, from what the ranks' processes see."""

from collections import Counter
from collections.abc import Sequence
from itertools import permutations
from typing import NamedTuple

from samesum.core.errors import InputError
from samesum.core.settings.settings import MAX_SYMMETRIC_RANKS


class View(NamedTuple):
    """What one rank's process sees. GPUs go by UUID, because a launcher may number them anew for each rank."""

    node: str
    gpus: Sequence[str]
    cut_off: Sequence[Sequence[str]] = ()  # pairs of which the first has no peer access to the second


def _hand_out(views: Sequence[View]) -> list[str]:
    """Give each rank in turn the first of the least used GPUs that it sees."""
    gpus: list[str] = []
    for view in views:
        gpus.append(min(view.gpus, key=gpus.count))
    return gpus


class Machine:
    """What each rank sees, and which GPU it runs on. GPUs are handed out unless the ranks have `chosen` theirs."""

    def __init__(self, views: Sequence[View], chosen: Sequence[str] | None = None) -> None:
        self._views = views
        self._gpus = chosen or _hand_out(views)

    def index(self, rank: int) -> int:
        """Return the index of a rank's GPU, as that rank's process numbers them."""
        return self._views[rank].gpus.index(self._gpus[rank])

    def sharing(self, size: int) -> int:
        """Return the largest number of the first `size` ranks that share one GPU."""
        return max(Counter(self._gpus[:size]).values())

    def why_not_symmetric(self, ranks: range) -> str:
        """Return why these ranks cannot share symmetric memory, or "" if they can."""
        if len(ranks) > MAX_SYMMETRIC_RANKS:
            return f"takes at most {MAX_SYMMETRIC_RANKS} ranks"
        for rank, peer in permutations(ranks, 2):
            view = self._views[rank]
            gpu, peer_gpu = self._gpus[rank], self._gpus[peer]
            if view.node != self._views[peer].node:
                return "stays within one node"
            if peer_gpu not in view.gpus:
                return f"needs each rank to see its peers' GPUs, and rank {rank} does not see that of rank {peer}"
            if gpu != peer_gpu and self.index(rank) == self.index(peer):  # PyTorch takes them for one GPU
                return f"needs one numbering of the GPUs, and ranks {rank} and {peer} both have cuda:{self.index(rank)}"
            if [gpu, peer_gpu] in map(list, view.cut_off):
                return f"needs peer access, and the GPU of rank {rank} has none to that of rank {peer}"
        return ""

    def transport(self, groups: Sequence[range], asked: str | None) -> str:
        """Return one transport for all these groups: the one that is `asked` for, or else the fastest that works."""
        reason = next(filter(None, map(self.why_not_symmetric, groups)), "")
        if reason and asked == "symmetric":
            raise InputError(f"the symmetric transport {reason}; use nccl")
        return asked or ("nccl" if reason else "symmetric")
