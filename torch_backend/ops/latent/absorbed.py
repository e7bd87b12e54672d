"""Latent attention in the absorbed form, which every forward pass takes, and the record that describes its rows."""

from typing import Any, NamedTuple

from torch import Tensor

from samesum.torch_backend.ops.latent.attention import latent_attention
from samesum.torch_backend.ops.latent.by_head import absorb, head_values
from samesum.torch_backend.ops.latent.compress import ROPE_ARGUMENTS

# The fields of `Sequences`, as the last arguments of an op.
SEQUENCE_ARGUMENTS = (
    "SymInt cache_pages, Tensor slots, Tensor extents, Tensor host_extents, Tensor pages, float scale, int version, "
    f"{ROPE_ARGUMENTS}"
)


class Sequences(NamedTuple):
    """Says how the rows lie in their sequences, as a `Batch` does, and how they attend."""

    cache_pages: int
    slots: Tensor
    extents: Tensor
    host_extents: Tensor
    pages: Tensor
    scale: float  # turns q.k into an exponent of 2
    version: int
    positions: Tensor
    cos: Tensor
    sin: Tensor
    interleaved: bool

    @property
    def rope(self) -> dict[str, Any]:
        """The keywords for RoPE, which `compress` and `absorb` take."""
        return {"positions": self.positions, "cos": self.cos, "sin": self.sin, "interleaved": self.interleaved}


def absorbed_attention(
    q: Tensor,
    cache: Tensor,
    weight: Tensor,
    sequences: Sequences,
    *,
    head_size: int,
    value_size: int,
    rank: int,
    plan: Tensor | None = None,
) -> Tensor:
    """Attend with the queries [T (heads d)] over a cache that has their latents already, into [T (heads v)]."""
    attended = latent_attention(
        absorb(q, weight, size=head_size, **sequences.rope),
        cache,
        extents=sequences.extents,
        host_extents=sequences.host_extents,
        pages=sequences.pages,
        rank=rank,
        scale=sequences.scale,
        version=sequences.version,
        plan=plan,
    )
    return head_values(attended, weight, size=value_size)
