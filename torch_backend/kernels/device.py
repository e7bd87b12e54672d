"""The card that this process builds its kernels for."""

from functools import cache

import torch

from samesum.core.cards import BLACKWELL, HOPPER, Card, require_fp8, require_supported


def blackwell_ptxas() -> tuple[int, ...]:
    """Return the release of the assembler that Triton runs for Blackwell."""
    import triton

    return tuple(map(int, triton.knobs.nvidia.ptxas_blackwell.version.split(".")))


def card_of(device: torch.device | None = None) -> Card:
    """Describe a GPU, by default the current one."""
    properties = torch.cuda.get_device_properties(device)
    architecture = 10 * properties.major + properties.minor
    return Card(properties.name, architecture, blackwell_ptxas() if architecture >= BLACKWELL else None)


@cache
def card() -> Card:
    """Return the GPU that was current at the first launch. Raises `InputError` if no kernel can be built for it."""
    current = card_of()
    require_supported(current)
    return current


def is_hopper() -> bool:
    """Return whether the kernels in `hopper` can run. Later cards do not have their `wgmma` instruction."""
    return card().architecture == HOPPER


def require_scheme(scheme: str | None) -> None:
    """Refuse to quantise on a card that has no FP8."""
    if scheme:
        require_fp8(card())
