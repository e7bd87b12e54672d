"""RoPE and attention, on tensors with no cache."""

from collections.abc import Sequence

import torch
from torch import Tensor

from samesum.core.errors import require_positive_number
from samesum.core.model.attention_arguments import checked_attention, require_heads
from samesum.core.numerics.rope import Scaling, require_scaling, scaling_numbers
from samesum.core.numerics.versions import chosen_version
from samesum.core.scheduling.steps import pages_for
from samesum.torch_backend import ops
from samesum.torch_backend.ops.checked.dense import require_shape
from samesum.torch_backend.ops.checked.vocabulary import whole_numbers


def rope(
    x: Tensor, positions: Tensor | Sequence[int], *, theta: float = 10000.0, scaling: Scaling | None = None
) -> Tensor:
    """Rotate x [T H d] by the angles of `positions` [T]. The pairs are (i, i + d/2), as in transformers.

    Raises `InputError` for other shapes, or an odd d.
    """
    require_shape("x", None, (), x)
    require_heads("x", x.shape)
    require_scaling(scaling)
    positions = whole_numbers("the positions", positions, x.device, x.shape[0])
    return ops.rope(
        x,
        positions,
        theta=require_positive_number("rope_theta", theta),
        scaling_kind=type(scaling).__name__ if scaling else "",
        scaling=scaling_numbers(scaling) if scaling else [],
        inverse=False,
    )


def attention(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    *,
    lengths: Sequence[int] | None = None,
    scale: float | None = None,
    window: int | None = None,
    bits_version: int | None = None,
) -> Tensor:
    """Return causal attention's result [T H d], for queries [T H d] and keys and values [T Hkv d].

    Args:
        q: The queries.
        k: The keys. Each KV head serves H / Hkv consecutive query heads.
        v: The values.
        lengths: The lengths of the sequences that the rows are cut into. By default they are one sequence.
        scale: Multiplies q.k. It defaults to 1 / sqrt(d).
        window: A query sees only so many keys, its own among them.
        bits_version: The bits version, which defaults to the newest.

    Raises:
        InputError: If the shapes, dtypes or lengths do not fit.
    """
    lengths = checked_attention(q.shape, k.shape, lengths, scale, window)
    require_shape("k", k, tuple(k.shape), q)
    require_shape("v", v, tuple(k.shape), q)
    heads = int(q.shape[1])
    head_size = int(q.shape[2])
    slots, extents, host_extents, pages = ops.lay_out_sequences(q, lengths)
    results = ops.attention(
        torch.cat([q, k, v], dim=1).flatten(1),
        head_size=head_size,
        head_borders=[0, heads],
        heads_per_kv=heads // int(k.shape[1]),
        cache_pages=sum([pages_for(length) for length in lengths]),
        slots=slots,
        extents=extents,
        host_extents=host_extents,
        pages=pages,
        scale=None if scale is None else float(scale),
        version=chosen_version(bits_version),
        window=window and int(window),
    )
    return results[0].view(q.shape)
