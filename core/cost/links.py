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
    """Return the work of a collective on `size` bytes. The time to fill a pipeline of chunks grows as the root."""
    return {"bytes": size, "root_bytes": math.sqrt(size)}


def fit_links(times: Mapping[tuple[str, int, str], Sequence[tuple[int, float]]]) -> list[dict[str, Any]]:
    """Fit a curve for each collective, rank count and kind of timing, and return them as a record's rows.

    Each value of `times` is a list of (bytes, microseconds). A last row sums up the errors of all curves.
    """
    rows = []
    errors = []
    for (op, ranks, kind), timings in times.items():
        fit = fit_on_half([Point(size, message(size), us) for size, us in timings], SUM)
        gb_per_s = round(fit["per_us"]["bytes"] / 1000)
        rows.append({"curve": op, "ranks": ranks, "kind": kind, "gb_per_s": gb_per_s} | fit)
        errors += fit["samples"]["error_percent"]
    if errors:
        rows.append({"check": "all curves"} | error_summary(errors))
    return rows


@dataclass(frozen=True, kw_only=True)
class Cluster:
    """The nodes and their network. `gbps` is its bandwidth for each GPU, in gigabits a second each way."""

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
        """Return the fewest ranks that a group of `ranks` neighbours has in one node, in a run on `world` ranks."""
        return ranks if world <= self.gpus_per_node else math.gcd(ranks, self.gpus_per_node)

    def crossing_us(self, size: float) -> float:
        """Return the microseconds that `size` bytes take over the network."""
        assert self.gbps and self.latency_us
        return self.latency_us + 8 * size / (1000 * self.gbps)


@dataclass(frozen=True)
class Links:
    """The times of collectives in a group of `ranks`, within a run on `world` ranks.

    Sizes are the whole tensor's bytes, and times are microseconds.
    """

    constants: Constants
    ranks: int
    world: int
    cluster: Cluster
    comm_sms: int = COMM_SMS

    @property
    def senders_share(self) -> float:
        """The share of the SMs that a collective takes while it overlaps other work."""
        return min(self.comm_sms / SMS, 0.5)

    @property
    def symmetric(self) -> bool:
        """Whether the group lies in one node, and so can use symmetric memory.

        If not, NCCL moves the terms as all-to-alls, and the fused ops run as their parts.
        """
        return self._local == self.ranks

    @property
    def _local(self) -> int:
        return self.cluster.local(self.ranks, self.world)

    def _within_node_us(self, op: str, size: float) -> float:
        return self.constants.link(op, self._local).us(message(size)) if self._local > 1 else 0

    def us(self, op: str, size: float) -> float:
        """Return the time of one of our collectives."""
        if self.symmetric:
            return self._within_node_us(op, size)
        local_share = self._local / self.ranks
        across_nodes = self.cluster.crossing_us(size * (1 - local_share)) if local_share < 1 else 0
        rounds = 2 if op == "all_reduce" else 1
        return max(self._within_node_us("all_to_all", size * local_share), across_nodes) * rounds

    def library_all_reduce_us(self, size: float) -> float:
        """Return the time of an all-reduce in any order.

        Across nodes NCCL sums within each node first, so a GPU sends only its slice.
        """
        if self.symmetric:
            return self.us("all_reduce", size)
        sent = size / self._local * (1 - self._local / self.ranks)
        return self._within_node_us(NCCL_ALL_REDUCE, size) + (2 * self.cluster.crossing_us(sent) if sent else 0)

    def exposed_us(self, op: str, size: float, matmul: Overlapped | None) -> float:
        """Return the time that an all-gather or a reduce-scatter adds to the matmul that it overlaps, if any.

        The first wave of tiles waits for its rows, or the last one's rows leave after it, unless they are the rank's
        own. The matmul cannot end before the link has, and the last rank's rows are done.
        """
        alone_us = self.us(op, size)
        if not (matmul and self.symmetric and alone_us):
            return alone_us
        latency_us = self.us(op, 0)
        remote_share = 1 - 1 / self.ranks
        wave_share = min(WAVE / matmul.outputs, 1)
        waiting_share = max(wave_share - 1 / self.ranks, 0) / remote_share
        exposed_share = waiting_share + (1 - waiting_share) * self.senders_share * (op == "all_gather")
        return max(latency_us + exposed_share * (alone_us - latency_us), alone_us - matmul.us * remote_share)
