"""The time of a collective, within a node and across nodes, and the fit of its curves."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

from samesum.core.cost.constants import Constants, is_positive
from samesum.core.cost.curves import SUM, Point, error_summary, fit_on_half
from samesum.core.errors import InputError, require_positive
from samesum.core.settings.protocols import COMM_SMS
from samesum.core.settings.settings import MAX_SYMMETRIC_RANKS

NCCL_ALL_REDUCE = "nccl_all_reduce"
SMS = 132
WAVE = SMS * 128 * 256  # the outputs that a matmul works on at once: its largest tile on each SM


class Overlapped(NamedTuple):
    """The matmul next to a collective."""

    us: float
    outputs: int


def message(size: float) -> dict[str, float]:
    """The work of a collective on this many bytes. Filling a pipeline of chunks takes a time that grows as the root."""
    return {"bytes": size, "root_bytes": math.sqrt(size)}


def fit_links(times: Mapping[tuple[str, int, str], Sequence[tuple[int, float]]]) -> list[dict[str, Any]]:
    """A record's rows, from bytes and microseconds by collective, rank count and kind of timing."""
    rows, errors = [], []
    for (op, ranks, kind), line in times.items():
        fit = fit_on_half([Point(size, message(size), us) for size, us in line], SUM)
        rate = {"gb_per_s": round(fit["per_us"]["bytes"] / 1000)}
        rows.append({"curve": op, "ranks": ranks, "kind": kind} | rate | fit)
        errors += fit["samples"]["error_percent"]
    return rows + ([{"check": "all curves"} | error_summary(errors)] if errors else [])


@dataclass(frozen=True, kw_only=True)
class Cluster:
    """`gbps` is the network's bandwidth for each GPU, in gigabits a second each way."""

    gpus_per_node: int = MAX_SYMMETRIC_RANKS
    gbps: float | None = None
    latency_us: float | None = None

    def __post_init__(self) -> None:
        require_positive("--gpus-per-node", self.gpus_per_node)
        if self.gpus_per_node > MAX_SYMMETRIC_RANKS:
            raise InputError(f"--gpus-per-node is {self.gpus_per_node}; the model covers up to {MAX_SYMMETRIC_RANKS}")
        for flag, value in (("--network-gbps", self.gbps), ("--network-latency-us", self.latency_us)):
            if value is not None and not is_positive(value):
                raise InputError(f"{flag} is {value}; use a positive number")
        if (self.gbps is None) != (self.latency_us is None):
            raise InputError("a network needs both --network-gbps and --network-latency-us")

    def local(self, ranks: int, world: int) -> int:
        """The fewest ranks that a group of neighbours has in one node."""
        return ranks if world <= self.gpus_per_node else math.gcd(ranks, self.gpus_per_node)

    def crossing_us(self, size: float) -> float:
        assert self.gbps and self.latency_us
        return self.latency_us + 8 * size / (1000 * self.gbps)


@dataclass(frozen=True)
class Links:
    """Those of a group of `ranks` in a run on `world`. Sizes are the whole tensor's bytes, and times microseconds."""

    constants: Constants
    ranks: int
    world: int
    cluster: Cluster
    comm_sms: int = COMM_SMS

    @property
    def senders_share(self) -> float:
        """Of the SMs, while an overlapped collective runs."""
        return min(self.comm_sms / SMS, 0.5)

    @property
    def symmetric(self) -> bool:
        """If not, NCCL moves the terms as all-to-alls, and the fused ops run as their parts."""
        return self._local == self.ranks

    @property
    def _local(self) -> int:
        return self.cluster.local(self.ranks, self.world)

    def _within(self, op: str, size: float) -> float:
        return self.constants.link(op, self._local).us(message(size)) if self._local > 1 else 0

    def us(self, op: str, size: float) -> float:
        if self.symmetric:
            return self._within(op, size)
        share = self._local / self.ranks
        across = self.cluster.crossing_us(size * (1 - share)) if share < 1 else 0
        return max(self._within("all_to_all", size * share), across) * (2 if op == "all_reduce" else 1)

    def library_all_reduce_us(self, size: float) -> float:
        """Across nodes NCCL sums within each node first, so a GPU sends only its slice."""
        if self.symmetric:
            return self.us("all_reduce", size)
        sent = size / self._local * (1 - self._local / self.ranks)
        return self._within(NCCL_ALL_REDUCE, size) + (2 * self.cluster.crossing_us(sent) if sent else 0)

    def exposed_us(self, op: str, size: float, matmul: Overlapped | None) -> float:
        """What an all-gather or a reduce-scatter adds to the matmul that it overlaps, if there is one.

        The first wave of tiles waits for its rows, or the last one's rows leave after it, unless they are the rank's
        own. The matmul cannot end before the link has, and the last rank's rows are done.
        """
        whole = self.us(op, size)
        if not (matmul and self.symmetric and whole):
            return whole
        latency, foreign = self.us(op, 0), 1 - 1 / self.ranks
        waiting = max(min(WAVE / matmul.outputs, 1) - 1 / self.ranks, 0) / foreign
        share = waiting + (1 - waiting) * self.senders_share * (op == "all_gather")
        return max(latency + share * (whole - latency), whole - matmul.us * foreign)
