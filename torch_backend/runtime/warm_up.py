"""The steps that a runner goes through while it loads its kernels, so that no real step has to compile one."""

from collections.abc import Iterable

from samesum.core.numerics.constants import BEST_TOKEN, KEY_BLOCK
from samesum.core.scheduling.sampling import Draw
from samesum.core.scheduling.steps import Chunk
from samesum.core.settings.pass_ranges import TokenRange

MANY_SEQUENCES = 256  # A decode step of so many has more blocks than a GPU has SMs, and takes another attention kernel.
DRAW_WITH_EVERY_KERNEL = Draw(uniform=0, penalty=2, top_k=1, top_p=0.5, processed=True, top=1, entropy=True)


def warm_up_sizes(ranges: Iterable[TokenRange], max_tokens: int) -> list[int]:
    """Return token counts in ascending order, whose steps together use the kernels of all steps up to `max_tokens`.

    The choice of a kernel changes only with the token range, above a power of two, or between prefill and decode.
    """
    range_ends = {end for token_range in ranges for end in (token_range.first, token_range.last) if end <= max_tokens}
    powers_of_two = {min(1 << bits, max_tokens) for bits in range(max_tokens.bit_length() + 1)}
    return sorted(range_ends | powers_of_two)


def warm_up_chunks(tokens: int, longest_sequence: int) -> list[Chunk]:
    """Return the chunks of a step with so many tokens, all on the first page. A step of one token also samples."""
    longest = min(longest_sequence, KEY_BLOCK)
    draw = DRAW_WITH_EVERY_KERNEL if tokens == 1 else None
    lengths = [min(longest, tokens - first) for first in range(0, tokens, longest)]
    return [Chunk(0, (0,) * length, (BEST_TOKEN,) * length, (0,), draw) for length in lengths]
