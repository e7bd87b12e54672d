"""Causal attention as an online softmax whose steps sit at fixed positions.

The keys are cut into segments, and those into blocks. Each segment starts afresh and takes its blocks in turn; the
segments are then folded from left to right. So a query's bits depend only on the keys up to its own position.
A window is a mask on the same blocks, and a block that it hides changes nothing. A sink is folded as a last segment.
"""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from einops import rearrange
from jax import Array, lax

from samesum.core.numerics.constants import KEY_BLOCK, KEY_SEGMENT, LEAST_TOP, LOG2_E
from samesum.core.numerics.versions import CUBIC, INSTRUCTION, softmax_power
from samesum.jax_reference.dots import dot
from samesum.jax_reference.ieee import add, div, fma, mul, rounded, sub
from samesum.jax_reference.model.functions import exp2, instruction_exp2

QUERY_TILE = 16  # has no effect on the bits; one fixed shape means one compilation


class Rules(NamedTuple):
    dtype: str
    arithmetic: str
    power: str  # its 2^x
    window: int | None = None

    @classmethod
    def of(cls, dtype: str, arithmetic: str, version: int, window: int | None = None) -> "Rules":
        return cls(dtype, arithmetic, softmax_power(dtype, version), window and int(window))

    @property
    def least_top(self) -> float:
        return LEAST_TOP if self.window else -np.inf

    def visible(self, keys: Any, positions: Any) -> Any:
        return (keys <= positions) & (keys > positions - self.window) if self.window else keys <= positions


class Softmax(NamedTuple):
    """For each KV head and query: the largest score, and the weighted values with the weights' sum as last column."""

    top: Array | np.ndarray  # [kv rows 1]
    acc: Array | np.ndarray  # [kv rows d+1]


def _exp2(x: Array, power: str) -> Array:
    return instruction_exp2(x) if power == INSTRUCTION else exp2(x, cubic=power == CUBIC)


def raw_weights(dots: Array, scale: float, top: Array, power: str) -> Array:
    return _exp2(fma(dots, scale, -top) if power == INSTRUCTION else sub(mul(dots, scale), top), power)


@partial(jax.jit, static_argnames="rules")
def _take_block(state: Softmax, q: Array, k: Array, v: Array, visible: Array, scale: float, rules: Rules) -> Softmax:
    dtype, arithmetic, power, _ = rules

    def one_head(state: Softmax, q: Array, k: Array, v: Array) -> Softmax:
        dots = jnp.where(visible, dot(q, k, dtype, arithmetic), -jnp.inf)
        top = jnp.maximum(state.top, mul(dots.max(axis=1, keepdims=True), scale))
        weights = rounded(raw_weights(dots, scale, top, power), dtype)
        carried = mul(jnp.asarray(state.acc), _exp2(sub(jnp.asarray(state.top), top), power))
        values_and_ones = jnp.pad(v, ((0, 0), (0, 1)), constant_values=1.0)
        return Softmax(top, dot(weights, values_and_ones.T, dtype, arithmetic, carried))

    return jax.vmap(one_head)(state, q, k, v)


@partial(jax.jit, static_argnames="power")
def _fold(left: Softmax, right: Softmax, reaches_right: Array, power: str) -> Softmax:
    top = jnp.maximum(left.top, right.top)
    a, b = mul(jnp.stack([left.acc, right.acc]), _exp2(sub(jnp.stack([left.top, right.top]), top), power))
    return Softmax(jnp.where(reaches_right, top, left.top), jnp.where(reaches_right, add(a, b), left.acc))


@partial(jax.jit, static_argnames="power")
def _with_sinks(state: Softmax, sinks: Array | None, power: str) -> Softmax:
    """`sinks` has one for each head."""
    if sinks is None:
        return state
    tops = mul(sinks, LOG2_E).reshape(len(state.top), -1, 1)
    only_one = jnp.zeros(state.acc.shape).at[..., -1].set(1.0)
    sink = Softmax(jnp.tile(tops, (1, state.top.shape[1] // tops.shape[1], 1)), only_one)
    return _fold(state, sink, jnp.array(True), power)


@partial(jax.jit, static_argnames=("dtype", "power"))
def finish(acc: Array, dtype: str, power: str) -> Array:
    values, total = acc[..., :-1], acc[..., -1:]
    return rounded(mul(values, div(1.0, total)) if power == INSTRUCTION else div(values, total), dtype)


def _rows(x: np.ndarray, first: int, rows: int) -> np.ndarray:
    """`rows` rows of [n heads d] from `first` on, with zeros past the end."""
    part = x[first : first + rows]
    return np.pad(part, ((0, rows - len(part)), (0, 0), (0, 0)))


def attention(
    q: np.ndarray, k: np.ndarray, v: np.ndarray, scale: float, rules: Rules, sinks: Array | None = None
) -> np.ndarray:
    """One sequence: q [T heads d] are its last T queries, and k, v [L kv d] all its keys and values."""
    kv_heads, size = v.shape[1:]
    group, tile = q.shape[1] // kv_heads, 1 if len(q) == 1 else QUERY_TILE
    empty = Softmax(np.full((kv_heads, tile * group, 1), rules.least_top), np.zeros((kv_heads, tile * group, size + 1)))
    outputs = []
    for first in range(0, len(q), tile):
        queries = rearrange(_rows(q, first, tile), "t (kv g) d -> kv (t g) d", g=group)
        positions = np.repeat(len(k) - len(q) + first + np.arange(tile), group)[:, None]
        end, total = min(positions.max() + 1, len(k)), empty
        begin = max(positions.min() + 1 - (rules.window or end), 0) // KEY_BLOCK * KEY_BLOCK
        for segment in range(begin - begin % KEY_SEGMENT, end, KEY_SEGMENT):
            state = empty
            for block in range(max(segment, begin), min(segment + KEY_SEGMENT, end), KEY_BLOCK):
                keys, values = (rearrange(_rows(x, block, KEY_BLOCK), "l kv d -> kv l d") for x in (k, v))
                visible = rules.visible(block + np.arange(KEY_BLOCK), positions)
                state = _take_block(state, queries, keys, values, visible, scale, rules)
            total = _fold(total, state, positions >= segment, rules.power)
        outputs.append(finish(_with_sinks(total, sinks, rules.power).acc, rules.dtype, rules.power))
    return rearrange(np.stack(outputs), "tile kv (t g) d -> (tile t) (kv g) d", g=group)[: len(q)]


def in_blocks(x: Array) -> Array:
    return jnp.pad(x, ((0, -len(x) % KEY_BLOCK), (0, 0), (0, 0)))


def whole_softmax(q: Array, k: Array, v: Array, scale: float, rules: Rules) -> Softmax:
    """As `attention` for all of a sequence's queries, with one copy of each step in the program."""
    (kv_heads, size), group = v.shape[1:], q.shape[1] // k.shape[1]
    queries, positions = (
        rearrange(q, "t (kv g) d -> kv (t g) d", g=group),
        jnp.repeat(jnp.arange(len(q)), group)[:, None],
    )
    empty = Softmax(
        jnp.full((kv_heads, len(positions), 1), rules.least_top), jnp.zeros((kv_heads, len(positions), size + 1))
    )
    keys, values = (rearrange(in_blocks(x), "(b l) kv d -> b kv l d", l=KEY_BLOCK) for x in (k, v))

    def step(carried: tuple[Softmax, Softmax], block: tuple[Array, ...]) -> tuple[tuple[Softmax, Softmax], None]:
        (total, state), (first, own_keys, own_values) = carried, block
        visible, stop = rules.visible(first + jnp.arange(KEY_BLOCK), positions), first + KEY_BLOCK
        state = _take_block(state, queries, own_keys, own_values, visible, scale, rules)
        ends = (stop % KEY_SEGMENT == 0) | (stop >= len(k))
        total = _fold(total, state, ends & (positions >= first - first % KEY_SEGMENT), rules.power)
        return (total, jax.tree.map(partial(jnp.where, ends), empty, state)), None

    return lax.scan(step, (empty, empty), (jnp.arange(0, len(k), KEY_BLOCK), keys, values))[0][0]


def whole_attention(q: Array, k: Array, v: Array, scale: float, rules: Rules, sinks: Array | None = None) -> Array:
    heads = finish(_with_sinks(whole_softmax(q, k, v, scale, rules), sinks, rules.power).acc, rules.dtype, rules.power)
    return rearrange(heads, "kv (t g) d -> t (kv g) d", t=len(q))


def by_sequence(compute: Callable[..., Any], lengths: Sequence[int], *arrays: Array) -> Any:
    """`compute` on each sequence of [T heads d] in a traced program. Each is padded with zeros to the longest."""
    real = np.arange(max(lengths)) < np.array(lengths)[:, None]
    rows = np.where(real, real.cumsum().reshape(real.shape) - 1, sum(lengths))
    padded = [jnp.pad(x, ((0, 1), (0, 0), (0, 0)))[rows] for x in arrays]
    return jax.tree.map(lambda x: x[real], lax.map(lambda own: compute(*own), padded))
