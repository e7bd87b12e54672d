"""RoPE, attention and logprobs on users' arrays. `torch_backend` has the same names."""

from collections.abc import Sequence
from itertools import accumulate, pairwise

import numpy as np
from jax import Array
from jax.typing import ArrayLike

from samesum.core.errors import InputError, require_choice
from samesum.core.numerics.constants import MAX_VOCABULARY, score_scale
from samesum.core.numerics.rope import Llama3Scaling, Rope, rope_at
from samesum.core.serving.calls import checked_attention, require_heads
from samesum.core.serving.sampling import logit_scales
from samesum.jax_reference import ieee
from samesum.jax_reference.arrays import on_cpu, pad_rows, to_dtype, to_float64
from samesum.jax_reference.dots import ARITHMETICS
from samesum.jax_reference.functional import checked_like
from samesum.jax_reference.gradients import without_backward
from samesum.jax_reference.model import layers
from samesum.jax_reference.model.attention import attention as one_sequence
from samesum.jax_reference.model.runner import LOGIT_ROWS


def _whole_numbers(name: str, given: ArrayLike | Sequence[int], rows: int) -> np.ndarray:
    x = np.asarray(given)
    if x.shape != (rows,) or (x.size and x.dtype.kind not in "iu"):
        raise InputError(f"{name} are {x.dtype}{list(x.shape)}; give integers [{rows}]")
    return x.astype(np.int64)


def _wide(x: Array) -> np.ndarray:
    return np.asarray(to_float64(x))


@without_backward
@ieee.float64_on_cpu()
def rope(
    x: ArrayLike, positions: ArrayLike | Sequence[int], *, theta: float = 10000.0, scaling: Llama3Scaling | None = None
) -> Array:
    """[T H d] and [T] -> [T H d]. It turns the pairs (i, i + d/2), as transformers does."""
    require_heads("x", (x := on_cpu(x)).shape)
    cos, sin = rope_at(Rope(theta, scaling), x.shape[2], pad_rows(_whole_numbers("the positions", positions, len(x))))
    return to_dtype(np.asarray(layers.rope(pad_rows(_wide(x)), cos, sin, x.dtype.name))[: len(x)], x.dtype.name)


@without_backward
@ieee.float64_on_cpu()
def attention(
    q: ArrayLike,
    k: ArrayLike,
    v: ArrayLike,
    *,
    lengths: Sequence[int] | None = None,
    scale: float | None = None,
    window: int | None = None,
    arithmetic: str = "hopper",
) -> Array:
    """[T H d], [T Hkv d] twice -> [T H d]. Causal within each of the sequences that `lengths` cuts the rows into.

    `scale` defaults to 1 / sqrt(d). A `window` must span every sequence.
    """
    require_choice("arithmetic", arithmetic, ARITHMETICS)
    q, k = on_cpu(q), on_cpu(k)
    lengths, factor = checked_attention(q.shape, k.shape, lengths, scale, window), score_scale(q.shape[2], scale)
    wide = [_wide(x) for x in (q, checked_like("k", k, k.shape, q.dtype), checked_like("v", v, k.shape, q.dtype))]
    heads = np.zeros(q.shape)
    for start, stop in pairwise(accumulate(lengths, initial=0)):
        queries, keys, values = (x[start:stop] for x in wide)
        heads[start:stop] = one_sequence(queries, keys, values, factor, q.dtype.name, arithmetic)
    return to_dtype(heads, q.dtype.name)


@without_backward
@ieee.float64_on_cpu()
def logprobs(
    hidden: ArrayLike,
    head: ArrayLike,
    targets: ArrayLike | Sequence[int],
    *,
    temperature: float = 1.0,
    arithmetic: str = "hopper",
) -> Array:
    """[T D], [V D], [T] -> float32 [T]: each target's logprob under softmax(hidden @ head.T / temperature)."""
    require_choice("arithmetic", arithmetic, ARITHMETICS)
    hidden, head, scales = on_cpu(hidden), on_cpu(head), logit_scales(temperature)
    if hidden.ndim != 2 or head.ndim != 2 or not 0 < len(head) <= MAX_VOCABULARY:
        raise InputError(
            f"hidden is {list(hidden.shape)} and the head {list(head.shape)}; "
            f"give [T, D] and [V, D], with V from 1 to {MAX_VOCABULARY}"
        )
    head = checked_like("the head", head, (len(head), hidden.shape[1]), hidden.dtype)
    tokens, wide = _whole_numbers("the targets", targets, len(hidden)), _wide(hidden)
    if (outside := tokens[(tokens < 0) | (tokens >= len(head))]).size:
        raise InputError(f"the targets hold {outside[0]}, which is out of range; use 0 to {len(head) - 1}")
    result = np.zeros(len(tokens), np.float32)
    for rows in (slice(first, first + LOGIT_ROWS) for first in range(0, len(tokens), LOGIT_ROWS)):
        logits = layers.logits(pad_rows(wide[rows]), head, arithmetic)
        result[rows] = np.asarray(layers.logprobs(logits, pad_rows(tokens[rows]), scales)[1])[: len(tokens[rows])]
    return on_cpu(result)
