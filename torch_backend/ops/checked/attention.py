"""RoPE and attention, on tensors with no cache."""

from collections.abc import Sequence

from torch import Tensor

from samesum.core.errors import require_positive_number
from samesum.core.model.attention_arguments import checked_attention, require_heads
from samesum.core.numerics.rope import Scaling, require_scaling
from samesum.core.numerics.versions import chosen_version
from samesum.torch_backend import ops
from samesum.torch_backend.ops.checked.dense import require_shape
from samesum.torch_backend.ops.checked.vocabulary import whole_numbers


def rope(
    x: Tensor, positions: Tensor | Sequence[int], *, theta: float = 10000.0, scaling: Scaling | None = None
) -> Tensor:
    """[T H d] and [T] -> [T H d]. It turns the pairs (i, i + d/2), as transformers does."""
    require_shape("x", None, (), x)
    require_heads("x", x.shape)
    require_scaling(scaling)
    positions = whole_numbers("the positions", positions, x.device, x.shape[0])
    kind, names = (type(scaling).__name__, scaling.__match_args__) if scaling else ("", ())
    factors = [float(getattr(scaling, name)) for name in names]  # torch 2.11 cannot compile `vars`
    return ops.turn(x, positions, require_positive_number("rope_theta", theta), kind, factors, False)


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
    """[T H d], [T Hkv d] twice -> [T H d]. Causal within each of the sequences that `lengths` cuts the rows into.

    `scale` defaults to 1 / sqrt(d). With a `window`, a query sees only so many keys, its own among them.
    """
    lengths = checked_attention(q.shape, k.shape, lengths, scale, window)
    require_shape("k", k, tuple(k.shape), q)
    require_shape("v", v, tuple(k.shape), q)
    return ops.attend(q, k, v, lengths, scale, chosen_version(bits_version), window and int(window))[0]
