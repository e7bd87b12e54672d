"""How a group's collectives use the GPU and its links on symmetric memory. None of it changes a bit."""

from dataclasses import asdict, dataclass, replace
from typing import Self

from samesum.core.errors import InputError, require_positive, whole_number
from samesum.core.numerics.orders import KIB

PROTOCOLS = ("two stages", "one round", "two rounds")  # by `push_rounds`
COMM_SMS = 20  # as vLLM gives to communication under dual-batch overlap
# What NVLink moves in the time of one hop. Published all-reduces, with four hops, take 4.4 us and reach 370 GB/s.
HOP_BYTES = 400 * KIB


@dataclass(frozen=True, kw_only=True)
class Tuning:
    """None leaves a default."""

    comm_sms: int | None = None  # for a collective that overlaps with other work
    one_round_bytes: int | None = None  # the largest all-reduce that takes this protocol
    two_round_bytes: int | None = None

    def __post_init__(self) -> None:
        if self.comm_sms is not None:
            object.__setattr__(self, "comm_sms", require_positive("--comm-sms", self.comm_sms))
        for name in ("one_round_bytes", "two_round_bytes"):
            if (given := getattr(self, name)) is None:
                continue
            if (size := whole_number(given)) is None or size < 0:
                flag = name.replace("_", "-")
                raise InputError(f"--{flag} is {given!r:.40}; use a whole number of bytes, or 0 for never")
            object.__setattr__(self, name, size)

    @classmethod
    def only(cls, rounds: int) -> Self:
        """Every all-reduce takes this protocol."""
        return cls(one_round_bytes=(rounds == 1) << 62, two_round_bytes=(rounds == 2) << 62)

    @classmethod
    def default(cls, ranks: int, *, shared: bool = False) -> Self:
        """Ranks that share a GPU have no link, and limits from timings there.

        With a link, a protocol is taken while its extra bytes cost less than the hops that it saves. One round has
        one hop, two rounds have two, and the two stages have four.
        """
        peers = max(ranks - 1, 1)
        if shared:
            one, two = (512 * KIB, 0) if ranks <= 2 else (192 * KIB // peers, 2048 * KIB // ranks)
            return cls(one_round_bytes=one, two_round_bytes=two)
        one = 3 * HOP_BYTES if ranks <= 2 else HOP_BYTES * ranks // (2 * peers * (ranks - 2))
        return cls(comm_sms=COMM_SMS, one_round_bytes=one, two_round_bytes=HOP_BYTES * ranks // peers)

    def over(self, other: "Tuning") -> "Tuning":
        return replace(other, **{name: value for name, value in asdict(self).items() if value is not None})


def push_rounds(size: int, tuning: Tuning) -> int:
    """For `size` bytes: the rounds of the barrier-free protocol, or 0 for the two stages between barriers."""
    return 1 if size <= (tuning.one_round_bytes or -1) else 2 if size <= (tuning.two_round_bytes or -1) else 0


def bytes_sent(size: int, ranks: int, tuning: Tuning) -> int:
    """By each rank, on links. Without barriers, every word carries its epoch."""
    rounds = push_rounds(size, tuning.over(Tuning.default(ranks)))
    return (ranks - 1) * size * 2 if rounds == 1 else 2 * (ranks - 1) * size * (2 if rounds else 1) // ranks


def best_limits(times: dict[int, dict[int, float]]) -> dict[str, int]:
    """From times by size and rounds: the limits under which each size loses the least against its fastest protocol."""

    def loss(tuning: Tuning) -> float:
        return sum(own[push_rounds(size, tuning)] / min(own.values()) for size, own in times.items())

    sizes = [0, *sorted(times)]
    choices = ({"one_round_bytes": one, "two_round_bytes": two} for one in sizes for two in sizes)
    return min(choices, key=lambda limits: loss(Tuning(**limits)))
