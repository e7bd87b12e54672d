"""RoPE, attention and logprobs on users' arrays. `torch_backend` has the same names."""

from collections.abc import Callable, Sequence
from functools import partial
from itertools import accumulate, pairwise
from typing import Any

import jax
import numpy as np
from jax import Array
from jax.typing import ArrayLike

from samesum.core.errors import InputError, require_choice
from samesum.core.model.attention_arguments import checked_attention, require_heads
from samesum.core.numerics.arithmetics import ARITHMETICS
from samesum.core.numerics.constants import LEAVES, MAX_VOCABULARY, VOCABULARY_UNIT, score_scale
from samesum.core.numerics.rope import MAX_POSITION, Rope, Scaling, rope_at
from samesum.core.numerics.versions import chosen_version
from samesum.core.scheduling.sampling import logit_scales
from samesum.jax_reference.arrays import on_cpu, pad_rows, to_dtype, to_float64, xp
from samesum.jax_reference.functional import Gradients, checked_like, linear, weight_gradient
from samesum.jax_reference.model import layers
from samesum.jax_reference.model.attention import Rules, by_sequence, whole_attention
from samesum.jax_reference.model.attention import attention as one_sequence
from samesum.jax_reference.model.gradients import rows as backward
from samesum.jax_reference.model.gradients.attention import attention_backward
from samesum.jax_reference.model.runner import LOGIT_ROWS
from samesum.jax_reference.staging import is_staging
from samesum.jax_reference.tracing import traceable


def _whole_numbers(name: str, given: Any, rows: int) -> Any:
    x = given if isinstance(given, jax.core.Tracer) else np.asarray(given)
    if x.shape != (rows,) or (x.size and x.dtype.kind not in "iu"):
        raise InputError(f"{name} are {x.dtype}{list(x.shape)}; give integers [{rows}]")
    return x.astype(np.int64)


def _wide(x: Array) -> Any:
    return xp.asarray(to_float64(x))


def _angles(spec: Rope, size: int, positions: Any) -> tuple[Any, Any]:
    """NumPy computes them for traced positions too, because XLA would contract the polynomials."""
    if not isinstance(positions, jax.core.Tracer):
        return rope_at(spec, size, pad_rows(positions))

    def on_host(given: Array) -> np.ndarray:
        places = np.asarray(given).ravel()
        tables = np.stack(rope_at(spec, size, inside := places.clip(0, MAX_POSITION - 1)), axis=1)
        tables[places != inside] = np.nan
        return tables.reshape(*given.shape, 2, size // 2)

    like = jax.ShapeDtypeStruct((len(positions), 2, size // 2), np.float32)
    both = jax.pure_callback(
        on_host, like, positions.clip(-1, MAX_POSITION).astype(np.int32), vmap_method="expand_dims"
    )
    return both[:, 0], both[:, 1]


def _turned(x: ArrayLike, positions: Any, spec: Rope, direction: int) -> Array:
    require_heads("x", (x := on_cpu(x)).shape)
    cos, sin = _angles(spec, x.shape[2], _whole_numbers("the positions", positions, len(x)))
    turned = layers.rope(pad_rows(_wide(x)), cos, sin if direction > 0 else -sin, x.dtype.name)
    return to_dtype(xp.asarray(turned)[: len(x)], x.dtype.name)


def _rope_backward(grad: Array, positions: Any, *, theta: float, scaling: Any, **_: Any) -> Gradients:
    return {"x": _turned(grad, positions, Rope(theta, scaling), -1)}


@traceable(_rope_backward)
def rope(
    x: ArrayLike, positions: ArrayLike | Sequence[int], *, theta: float = 10000.0, scaling: Scaling | None = None
) -> Array:
    """[T H d] and [T] -> [T H d]. It turns the pairs (i, i + d/2), as transformers does."""
    return _turned(x, positions, Rope(theta, scaling), 1)


def _by_sequence(compute: Callable[..., Any], lengths: list[int], *arrays: Array) -> Any:
    results = by_sequence(compute, lengths, *map(to_float64, arrays))
    return jax.tree.map(lambda x: to_dtype(x, arrays[0].dtype.name), results)


def _attention_backward(
    grad: Array,
    q: Array,
    k: Array,
    v: Array,
    *,
    lengths: Any,
    scale: float | None,
    window: int | None,
    arithmetic: str,
    bits_version: int | None,
    **_: Any,
) -> Gradients:
    if not (lengths := checked_attention(q.shape, k.shape, lengths, scale, None)):
        return {"q": q, "k": k, "v": v}
    rules = Rules.of(q.dtype.name, arithmetic, chosen_version(bits_version), window)
    compute = partial(attention_backward, scale=score_scale(q.shape[2], scale), rules=rules)
    return dict(zip("qkv", _by_sequence(compute, lengths, grad, q, k, v), strict=True))


@traceable(_attention_backward)
def attention(
    q: ArrayLike,
    k: ArrayLike,
    v: ArrayLike,
    *,
    lengths: Sequence[int] | None = None,
    scale: float | None = None,
    window: int | None = None,
    arithmetic: str = "hopper",
    bits_version: int | None = None,
) -> Array:
    """[T H d], [T Hkv d] twice -> [T H d]. Causal within each of the sequences that `lengths` cuts the rows into.

    `scale` defaults to 1 / sqrt(d). With a `window`, a query sees only so many keys, its own among them.
    """
    require_choice("arithmetic", arithmetic, ARITHMETICS)
    q, k = on_cpu(q), on_cpu(k)
    lengths, factor = checked_attention(q.shape, k.shape, lengths, scale, window), score_scale(q.shape[2], scale)
    arrays = (q, checked_like("k", k, k.shape, q.dtype), checked_like("v", v, k.shape, q.dtype))
    rules = Rules.of(q.dtype.name, arithmetic, chosen_version(bits_version), window)
    if is_staging() and lengths:
        compute = partial(whole_attention, scale=factor, rules=rules)
        return _by_sequence(compute, lengths, *arrays)
    wide, heads = list(map(_wide, arrays)), np.zeros(q.shape)
    for start, stop in pairwise(accumulate(lengths, initial=0)):
        queries, keys, values = (x[start:stop] for x in wide)
        heads[start:stop] = one_sequence(queries, keys, values, factor, rules)
    return to_dtype(heads, q.dtype.name)


def _logprobs_backward(
    grad: Array, hidden: Array, head: Array, targets: Any, *, temperature: float, arithmetic: str
) -> Gradients:
    """The vocabulary is cut into the leaves, as any sum over features that ranks share is."""
    dtype, logits = head.dtype.name, layers.logits(to_float64(hidden), head, arithmetic)
    own = to_dtype(
        backward.logprobs(to_float64(grad), logits, xp.asarray(targets), logit_scales(temperature), dtype), dtype
    )
    return {
        "hidden": linear(own, head.T, leaves=LEAVES, unit=VOCABULARY_UNIT, arithmetic=arithmetic),
        "head": weight_gradient(own, hidden, arithmetic),
    }


@traceable(_logprobs_backward)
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
    outside = (tokens < 0) | (tokens >= len(head))
    if isinstance(outside, np.ndarray) and outside.any():
        raise InputError(f"the targets hold {tokens[outside][0]}, which is out of range; use 0 to {len(head) - 1}")
    if is_staging():
        return xp.where(outside, np.nan, layers.logprobs(layers.logits(wide, head, arithmetic), tokens, scales)[1])
    result = np.zeros(len(tokens), np.float32)
    for rows in (slice(first, first + LOGIT_ROWS) for first in range(0, len(tokens), LOGIT_ROWS)):
        logits = layers.logits(pad_rows(wide[rows]), head, arithmetic)
        result[rows] = np.asarray(layers.logprobs(logits, pad_rows(tokens[rows]), scales)[1])[: len(tokens[rows])]
    return on_cpu(result)
