"""What each kind of NVIDIA card offers our kernels, and which cards are refused."""

from typing import NamedTuple

from samesum.core.errors import InputError
from samesum.core.numerics.constants import KEY_BLOCK
from samesum.core.numerics.formats import ceil_div, next_power_of_two

AMPERE = 80
ADA = 89
HOPPER = 90
BLACKWELL = 100
CONSUMER_BLACKWELL = 120
# ptxas 12.9 fuses Blackwell's packed mul.rn.f32x2 and add.rn.f32x2 into an FMA, even under --fmad=false.
FIRST_EXACT_PTXAS = (13, 1)
# The most shared memory that one block can have, by architecture, as in NVIDIA's CUDA programming guide.
SHARED_KIB = {80: 163, 86: 99, 87: 163, 89: 99, 90: 227, 100: 227, 103: 227, 110: 227, 120: 99, 121: 99}
SPARE_BYTES = 3 << 10  # of shared memory, which a kernel needs for barriers and scales
LATENT_ROWS = 16  # the queries that a block of portable latent attention takes
LATENT_PIECE = 128  # the columns of a latent that it holds in one tile


class Card(NamedTuple):
    """A GPU. Its `architecture` is the number in `sm_90`."""

    name: str
    architecture: int
    ptxas: tuple[int, ...] | None = None  # from Blackwell on, the release of the assembler that builds for it

    def __str__(self) -> str:
        return f"{self.name} (sm_{self.architecture})"

    @property
    def shared_memory(self) -> int:
        """The bytes that one block can have. An architecture that is not listed gets the least of those that are."""
        return 1024 * SHARED_KIB.get(self.architecture, min(SHARED_KIB.values()))

    @property
    def has_tma(self) -> bool:
        return self.architecture >= HOPPER

    def most_stages(self, step_bytes: int, other_bytes: int = 0) -> int:
        """Return how many stages a Triton loop can have, if each of its steps loads `step_bytes` into shared memory.

        Where the tensor cores take their factors from registers, the stage that is being multiplied needs no buffer.
        """
        buffers = (self.shared_memory - SPARE_BYTES - other_bytes) // step_bytes
        multiplies_from_shared_memory = HOPPER <= self.architecture < CONSUMER_BLACKWELL
        return buffers if multiplies_from_shared_memory else buffers + 1


def why_unsupported(card: Card) -> str:
    """Return why our kernels cannot be built for a card, or "" if they can."""
    if card.architecture < AMPERE:
        return f"{card} is too old: samesum's kernels need sm_{AMPERE} or later"
    if card.ptxas and card.ptxas < FIRST_EXACT_PTXAS:
        release = ".".join(map(str, card.ptxas))
        return f"{card} needs Triton 3.7 or later: ptxas {release} fuses multiplies and adds for it, which changes bits"
    return ""


def require_supported(card: Card) -> None:
    """Refuse a card for which our kernels cannot be built."""
    if reason := why_unsupported(card):
        raise InputError(reason)


def require_fp8(card: Card) -> None:
    """Refuse a card that cannot compute in FP8."""
    if card.architecture < ADA:
        raise InputError(f"{card} has no FP8; use 16-bit weights without quantization, or a card of sm_{ADA} or later")


def can_plan_latents(card: Card, rank: int, rope_size: int) -> bool:
    """Say whether this card has a kernel that decodes over 16-bit latents of this size, and reads shared pages once."""
    return card.architecture == HOPPER and rank in (128, 256, 512) and rope_size == 64


def require_room_for_latents(card: Card, rank: int, rope_size: int, itemsize: int) -> None:
    """Refuse a card whose shared memory cannot hold what latent attention keeps there: a page, and its queries."""
    columns = ceil_div(rank, LATENT_PIECE) * LATENT_PIECE + max(next_power_of_two(rope_size), 16)
    needed = (KEY_BLOCK + LATENT_ROWS) * columns * itemsize
    if needed + SPARE_BYTES > card.shared_memory:
        raise InputError(
            f"{card} has {card.shared_memory >> 10} KiB of shared memory, and attention over latents of {rank} "
            f"in {8 * itemsize} bits needs {needed >> 10}; use bfloat16 or float16"
        )
