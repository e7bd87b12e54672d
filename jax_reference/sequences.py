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
from samesum.core.model.attention_arguments import checked_attention, checked_lengths, require_heads
from samesum.core.numerics.arithmetics import ARITHMETICS
from samesum.core.numerics.constants import LEAVES, MAX_VOCABULARY, VOCABULARY_UNIT, score_scale
from samesum.core.numerics.rope import MAX_POSITION, Rope, Scaling, rope_at
from samesum.core.numerics.versions import chosen_version
from samesum.core.scheduling.sampling import logit_scales, scoring_draw
from samesum.core.settings.filters import NO_FILTERS, Filters, checked_entropy, checked_filters, require_inputs
from samesum.core.training.prefix_tree import PrefixTree
from samesum.jax_reference.arrays import on_cpu, pad_rows, to_dtype, to_float64, xp
from samesum.jax_reference.functional import Gradients, checked_like, linear, weight_gradient
from samesum.jax_reference.ieee import rounded
from samesum.jax_reference.model import layers, scores
from samesum.jax_reference.model.attention import Rules, by_branch, whole_attention
from samesum.jax_reference.model.attention import attention as one_sequence
from samesum.jax_reference.model.gradients import rows as backward
from samesum.jax_reference.model.gradients.attention import attention_backward
from samesum.jax_reference.model.runner import LOGIT_ROWS
from samesum.jax_reference.staging import is_staging
from samesum.jax_reference.tracing import traceable


def _whole_numbers(name: str, values: Any, rows: int) -> Any:
    """Return `values` as int64 [rows], or raise `InputError`."""
    array = values if isinstance(values, jax.core.Tracer) else np.asarray(values)
    if array.shape != (rows,) or (array.size and array.dtype.kind not in "iu"):
        raise InputError(f"{name} are {array.dtype}{list(array.shape)}; give integers [{rows}]")
    return array.astype(np.int64)


def _wide(x: Array) -> Any:
    """Return x in float64, as an array of `xp`."""
    return xp.asarray(to_float64(x))


def _angles(spec: Rope, size: int, positions: Any) -> tuple[Any, Any]:
    """Return RoPE's cosines and sines [T size/2]. A traced position that is out of range gives NaN.

    NumPy computes them for traced positions too, because XLA would contract the polynomials.
    """
    if not isinstance(positions, jax.core.Tracer):
        return rope_at(spec, size, pad_rows(positions))

    def on_host(host_positions: Array) -> np.ndarray:
        flat = np.asarray(host_positions).ravel()
        clipped = flat.clip(0, MAX_POSITION - 1)
        tables = np.stack(rope_at(spec, size, clipped), axis=1)
        tables[flat != clipped] = np.nan
        return tables.reshape(*host_positions.shape, 2, size // 2)

    tables_type = jax.ShapeDtypeStruct((len(positions), 2, size // 2), np.float32)
    narrow_positions = positions.clip(-1, MAX_POSITION).astype(np.int32)
    tables = jax.pure_callback(on_host, tables_type, narrow_positions, vmap_method="expand_dims")
    return tables[:, 0], tables[:, 1]


def _rotated(x: ArrayLike, positions: Any, spec: Rope, direction: int) -> Array:
    """Rotate x [T H d] by its positions' angles, or with a `direction` of -1 back by them."""
    x = on_cpu(x)
    require_heads("x", x.shape)
    cos, sin = _angles(spec, x.shape[2], _whole_numbers("the positions", positions, len(x)))
    rotated = layers.rope(pad_rows(_wide(x)), cos, sin if direction > 0 else -sin, x.dtype.name)
    return to_dtype(xp.asarray(rotated)[: len(x)], x.dtype.name)


def _rope_backward(grad: Array, positions: Any, *, theta: float, scaling: Any, **_: Any) -> Gradients:
    return {"x": _rotated(grad, positions, Rope(theta, scaling), -1)}


@traceable(_rope_backward)
def rope(
    x: ArrayLike, positions: ArrayLike | Sequence[int], *, theta: float = 10000.0, scaling: Scaling | None = None
) -> Array:
    """Apply RoPE to x [T, H, d] at integer `positions` [T]. It rotates the pairs (i, i + d/2), as transformers does.

    `theta` is the base of the frequencies, and `scaling` adjusts them. Raises `InputError` for other shapes.
    """
    return _rotated(x, positions, Rope(theta, scaling), 1)


def _by_sequence(compute: Callable[..., Any], lengths: list[int], *arrays: Array) -> Any:
    """Apply `compute` to each sequence in float64, and convert its results to the dtype of the first array."""
    results = by_branch(compute, PrefixTree.unshared(lengths), *map(to_float64, arrays))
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
    lengths = checked_attention(q.shape, k.shape, lengths, scale, None)
    if not lengths:  # the arrays are empty, and so are their gradients
        return {"q": q, "k": k, "v": v}
    rules = Rules.of(q.dtype.name, arithmetic, chosen_version(bits_version), window)
    compute = partial(attention_backward, scale=score_scale(q.shape[2], scale), rules=rules)
    dq, dk, dv = _by_sequence(compute, lengths, grad, q, k, v)
    return {"q": dq, "k": dk, "v": dv}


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
    """Compute causal attention of q [T, H, d] over k and v [T, Hkv, d] -> [T, H, d].

    `lengths` cuts the rows into sequences, each of which attends only to itself. `scale` defaults to 1 / sqrt(d). With
    a `window`, a query sees only that many keys, its own among them. Raises `InputError` if the shapes, dtypes or
    lengths do not match.
    """
    require_choice("arithmetic", arithmetic, ARITHMETICS)
    q = on_cpu(q)
    k = on_cpu(k)
    lengths = checked_attention(q.shape, k.shape, lengths, scale, window)
    base_2_scale = score_scale(q.shape[2], scale)
    k = checked_like("k", k, k.shape, q.dtype)
    v = checked_like("v", v, k.shape, q.dtype)
    rules = Rules.of(q.dtype.name, arithmetic, chosen_version(bits_version), window)
    if is_staging() and lengths:
        compute = partial(whole_attention, scale=base_2_scale, rules=rules)
        return _by_sequence(compute, lengths, q, k, v)

    queries, keys, values = map(_wide, (q, k, v))
    heads = np.zeros(q.shape)
    for start, stop in pairwise(accumulate(lengths, initial=0)):
        rows = slice(start, stop)
        heads[rows] = one_sequence(queries[rows], keys[rows], values[rows], base_2_scale, rules)
    return to_dtype(heads, q.dtype.name)


def _checked_tokens(name: str, values: Any, rows: int, vocabulary: int) -> tuple[Any, Any]:
    """Return tokens as int64 [rows], and which are outside the vocabulary. If not traced, those raise `InputError`."""
    tokens = _whole_numbers(name, values, rows)
    outside = (tokens < 0) | (tokens >= vocabulary)
    if isinstance(outside, np.ndarray) and outside.any():
        raise InputError(f"{name} hold {tokens[outside][0]}, which is out of range; use 0 to {vocabulary - 1}")
    return tokens, outside


def _seen(filters: Filters, inputs: Any, lengths: Any, rows: int, vocabulary: int) -> Array | None:
    """Return the tokens that each row's repetition penalty applies to as bool [T V], or None if there is no penalty."""
    if not filters.penalises:
        return None
    tokens, _ = _checked_tokens("the inputs", require_inputs(inputs), rows, vocabulary)
    return scores.seen_tokens(tokens, PrefixTree.unshared(checked_lengths(lengths, rows)), vocabulary)


def _logprobs_backward(
    grad: Any,
    hidden: Array,
    head: Array,
    targets: Any,
    *,
    temperature: float,
    inputs: Any,
    lengths: Any,
    entropy: bool,
    arithmetic: str,
    **filter_options: Any,
) -> Gradients:
    """For the gradient of `hidden`, the vocabulary is cut into the leaves, as any sum that ranks share is."""
    dtype = head.dtype.name
    filters = checked_filters(**filter_options)
    logits = layers.logits(to_float64(hidden), head, arithmetic)
    tokens = xp.asarray(targets)
    if filters == NO_FILTERS and not entropy:
        wide_grad = backward.logprobs(to_float64(grad), logits, tokens, logit_scales(temperature), dtype)
    else:
        grad_logprobs, grad_entropies = map(to_float64, grad) if entropy else (to_float64(grad), None)
        seen = _seen(filters, inputs, lengths, *logits.shape)
        draw = scoring_draw(temperature, filters)
        wide_grad = rounded(scores.gradient(grad_logprobs, grad_entropies, logits, tokens, seen, draw), dtype)
    grad_logits = to_dtype(wide_grad, dtype)
    return {
        "hidden": linear(grad_logits, head.T, leaves=LEAVES, unit=VOCABULARY_UNIT, arithmetic=arithmetic),
        "head": weight_gradient(grad_logits, hidden, arithmetic),
    }


@traceable(_logprobs_backward)
def logprobs(
    hidden: ArrayLike,
    head: ArrayLike,
    targets: ArrayLike | Sequence[int],
    *,
    temperature: float = 1.0,
    top_k: int = 0,
    top_p: float = 1.0,
    min_p: float = 0.0,
    repetition_penalty: float = 1.0,
    inputs: ArrayLike | Sequence[int] | None = None,
    lengths: Sequence[int] | None = None,
    entropy: bool = False,
    arithmetic: str = "hopper",
) -> Any:
    """Return each target's logprob under softmax(hidden @ head.T / temperature), as float32 [T].

    `hidden` is [T, D], `head` is [V, D] of the same dtype, and `targets` are integers [T]. Anything else raises
    `InputError`, as does a token outside the vocabulary. A traced token outside it gives NaN instead.

    `top_k`, `top_p`, `min_p` and `repetition_penalty` act as in sampling, but never drop the target. The penalty needs
    `inputs` [T], the token that each row reads, and applies to those of the row's sequence so far. The rows are one
    sequence, or sequences of these `lengths`. With `entropy` the result is a pair: the logprobs, and the entropies [T]
    at the temperature, which none of the other four changes.
    """
    require_choice("arithmetic", arithmetic, ARITHMETICS)
    hidden = on_cpu(hidden)
    head = on_cpu(head)
    filters = checked_filters(top_k, top_p, min_p, repetition_penalty)
    entropy = checked_entropy(entropy)
    draw = scoring_draw(temperature, filters)
    if hidden.ndim != 2 or head.ndim != 2 or not 0 < len(head) <= MAX_VOCABULARY:
        raise InputError(
            f"hidden is {list(hidden.shape)} and the head {list(head.shape)}; "
            f"give [T, D] and [V, D], with V from 1 to {MAX_VOCABULARY}"
        )
    head = checked_like("the head", head, (len(head), hidden.shape[1]), hidden.dtype)
    tokens, outside = _checked_tokens("the targets", targets, len(hidden), len(head))
    seen = _seen(filters, inputs, lengths, len(hidden), len(head))

    def score(wide_hidden: Any, row_tokens: Any, row_seen: Any) -> list[Array]:
        """Return the rows' logprobs, and their entropies if those are wanted."""
        logits = layers.logits(wide_hidden, head, arithmetic)
        results = [scores.logprobs(logits, row_tokens, row_seen, draw)]
        return [*results, scores.entropies(logits, np.array([draw], np.float64))] if entropy else results

    wide_hidden = _wide(hidden)
    if is_staging():
        if seen is not None:
            outside |= _checked_tokens("the inputs", inputs, len(hidden), len(head))[1].any()
        results = [xp.where(outside, np.nan, traced) for traced in score(wide_hidden, tokens, seen)]
    else:
        on_host = np.zeros((2 if entropy else 1, len(tokens)), np.float32)
        for first in range(0, len(tokens), LOGIT_ROWS):
            rows = slice(first, first + LOGIT_ROWS)
            row_seen = None if seen is None else pad_rows(np.asarray(seen)[rows])
            padded = score(pad_rows(wide_hidden[rows]), pad_rows(tokens[rows]), row_seen)
            on_host[:, rows] = np.asarray(padded)[:, : len(tokens[rows])]
        results = [on_cpu(result) for result in on_host]
    return tuple(results) if entropy else results[0]
