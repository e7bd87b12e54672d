"""Which protocol an all-reduce on symmetric memory takes. All give the same bits."""

from samesum.core.numerics.orders import KIB

PROTOCOLS = ("two stages", "one round", "two rounds")  # by `push_rounds`


def push_rounds(size: int, ranks: int) -> int:
    """For `size` bytes: the rounds of the barrier-free protocol, or 0 for the two stages between barriers."""
    if ranks <= 2:
        return int(size <= 512 * KIB)
    if size * (ranks - 1) <= 192 * KIB:
        return 1
    return 2 if size * ranks <= 2048 * KIB else 0


def bytes_sent(size: int, ranks: int) -> int:
    """By each rank. Without barriers, every word carries its epoch."""
    rounds = push_rounds(size, ranks)
    return (ranks - 1) * size * 2 if rounds == 1 else 2 * (ranks - 1) * size * (2 if rounds else 1) // ranks
