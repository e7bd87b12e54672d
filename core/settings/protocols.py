"""How a group's collectives use the GPU and its links on symmetric memory. None of it changes a bit."""

from dataclasses import asdict, dataclass, replace
from typing import Self

from samesum.core.errors import InputError, require_positive, whole_number
from samesum.core.numerics.orders import KIB

PROTOCOLS = ("two stages", "one round", "two rounds")  # indexed by the result of `push_rounds`
COMM_SMS = 20  # as vLLM gives to communication under dual-batch overlap
# What NVLink moves in the time of one hop. Published all-reduces, with four hops, take 4.4 us and reach 370 GB/s.
HOP_BYTES = 400 * KIB


@dataclass(frozen=True, kw_only=True)
class Tuning:
    """The resources and protocols of the collectives. None leaves a field at its default."""

    comm_sms: int | None = None  # the SMs for a collective that overlaps with other work
    one_round_bytes: int | None = None  # the largest all-reduce that takes the one-round protocol
    two_round_bytes: int | None = None  # the same for the two-round protocol

    def __post_init__(self) -> None:
        if self.comm_sms is not None:
            object.__setattr__(self, "comm_sms", require_positive("--comm-sms", self.comm_sms))
        for name in ("one_round_bytes", "two_round_bytes"):
            if (value := getattr(self, name)) is None:
                continue
            if (size := whole_number(value)) is None or size < 0:
                flag = name.replace("_", "-")
                raise InputError(f"--{flag} is {value!r:.40}; use a whole number of bytes, or 0 for never")
            object.__setattr__(self, name, size)

    @classmethod
    def only(cls, rounds: int) -> Self:
        """Return the tuning under which every all-reduce takes the protocol with this many `rounds`."""
        unlimited = 1 << 62
        return cls(one_round_bytes=unlimited if rounds == 1 else 0, two_round_bytes=unlimited if rounds == 2 else 0)

    @classmethod
    def default(cls, ranks: int, *, shared: bool = False) -> Self:
        """Return the default tuning for this many ranks.

        Ranks on one `shared` GPU have no link, and their limits come from timings there. With a link, a protocol is
        taken while its extra bytes cost less than the hops that it saves. One round has one hop, two rounds have two,
        and the two stages have four.
        """
        peers = max(ranks - 1, 1)
        if shared:
            one_round, two_rounds = (512 * KIB, 0) if ranks <= 2 else (192 * KIB // peers, 2048 * KIB // ranks)
            return cls(one_round_bytes=one_round, two_round_bytes=two_rounds)
        one_round = 3 * HOP_BYTES if ranks <= 2 else HOP_BYTES * ranks // (2 * peers * (ranks - 2))
        return cls(comm_sms=COMM_SMS, one_round_bytes=one_round, two_round_bytes=HOP_BYTES * ranks // peers)

    def over(self, other: "Tuning") -> "Tuning":
        """Return this tuning, with the fields that it leaves at None taken from `other`."""
        return replace(other, **{name: value for name, value in asdict(self).items() if value is not None})


def push_rounds(size: int, tuning: Tuning) -> int:
    """Return the rounds of the barrier-free protocol for `size` bytes, or 0 for the two stages between barriers."""
    if size <= (tuning.one_round_bytes or -1):
        return 1
    if size <= (tuning.two_round_bytes or -1):
        return 2
    return 0


def bytes_sent(size: int, ranks: int, tuning: Tuning) -> int:
    """Return the bytes that each rank sends over its links in an all-reduce of `size` bytes.

    The barrier-free protocols send twice the data, because every word carries its epoch.
    """
    rounds = push_rounds(size, tuning.over(Tuning.default(ranks)))
    wire_size = 2 * size if rounds else size
    if rounds == 1:
        return (ranks - 1) * wire_size
    return 2 * (ranks - 1) * wire_size // ranks


def best_limits(times: dict[int, dict[int, float]]) -> dict[str, int]:
    """Return the limits that lose the least against each size's fastest protocol. `times` is by size and rounds."""

    def loss(tuning: Tuning) -> float:
        return sum(by_rounds[push_rounds(size, tuning)] / min(by_rounds.values()) for size, by_rounds in times.items())

    sizes = [0, *sorted(times)]
    choices = ({"one_round_bytes": one, "two_round_bytes": two} for one in sizes for two in sizes)
    return min(choices, key=lambda limits: loss(Tuning(**limits)))
