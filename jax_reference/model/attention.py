"""Causal attention as an online softmax whose steps sit at fixed positions.

The keys are cut into segments, and those into blocks. Each segment starts afresh and takes its blocks in turn; the
segments are then folded from left to right. So a query's bits depend only on the keys up to its own position.
A window is a mask on the same blocks, and a block that it hides changes nothing. A sink is folded as a last segment.
"""

from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from einops import rearrange
from jax import Array, lax

from samesum.core.numerics.constants import KEY_BLOCK, KEY_SEGMENT, LEAST_TOP, LOG2_E
from samesum.core.numerics.versions import CUBIC, INSTRUCTION, softmax_power
from samesum.core.training.prefix_tree import PrefixTree
from samesum.jax_reference.dots import dot
from samesum.jax_reference.ieee import add, div, fma, mul, rounded, sub
from samesum.jax_reference.model.functions import exp2, instruction_exp2

QUERY_TILE = 16  # has no effect on the bits; one fixed shape means one compilation


class Rules(NamedTuple):
    """What fixes attention's bits, apart from its inputs and its scale."""

    dtype: str
    arithmetic: str
    power: str  # which form of 2^x the softmax uses
    window: int | None = None

    @classmethod
    def of(cls, dtype: str, arithmetic: str, version: int, window: int | None = None) -> "Rules":
        """Return the rules for a dtype under a bits version."""
        return cls(dtype, arithmetic, softmax_power(dtype, version), window and int(window))

    @property
    def least_top(self) -> float:
        """The value that the running maximum starts from. It is finite under a window, as -inf - -inf is NaN."""
        return LEAST_TOP if self.window else -np.inf

    def visible(self, keys: Any, positions: Any) -> Any:
        """Return whether the queries at `positions` see the keys at the positions `keys`. The two broadcast."""
        causal = keys <= positions
        if not self.window:
            return causal
        return causal & (keys > positions - self.window)


class Softmax(NamedTuple):
    """The running state of the online softmax, for each KV head and query."""

    top: Array | np.ndarray  # [kv rows 1]: the largest score so far
    acc: Array | np.ndarray  # [kv rows d+1]: the weighted sum of the values, and last the sum of the weights


def _exp2(x: Array, power: str) -> Array:
    """Return 2^x in the form that `power` names."""
    if power == INSTRUCTION:
        return instruction_exp2(x)
    return exp2(x, cubic=power == CUBIC)


def raw_weights(dots: Array, scale: float, top: Array, power: str) -> Array:
    """Return the softmax weights 2^(dots * scale - top) in fp32, not yet divided by their sum.

    With the GPU's instruction, the exponent is one FMA. With a polynomial, the product is rounded first.
    """
    if power == INSTRUCTION:
        return _exp2(fma(dots, scale, -top), power)
    return _exp2(sub(mul(dots, scale), top), power)


@partial(jax.jit, static_argnames="rules")
def _take_block(state: Softmax, q: Array, k: Array, v: Array, visible: Array, scale: float, rules: Rules) -> Softmax:
    """Add a block of keys and values [kv 64 d] to the state of the queries [kv rows d].

    The weights are rounded to the dtype. Their chain with the values starts from the rescaled old sum.
    """
    dtype, arithmetic, power, _ = rules

    def one_head(state: Softmax, q: Array, k: Array, v: Array) -> Softmax:
        dots = jnp.where(visible, dot(q, k, dtype, arithmetic), -jnp.inf)
        block_top = mul(dots.max(axis=1, keepdims=True), scale)
        top = jnp.maximum(state.top, block_top)
        weights = rounded(raw_weights(dots, scale, top, power), dtype)
        rescale = _exp2(sub(jnp.asarray(state.top), top), power)
        carried = mul(jnp.asarray(state.acc), rescale)
        # A column of ones makes the same product sum the weights too.
        values_and_ones = jnp.pad(v, ((0, 0), (0, 1)), constant_values=1.0)
        return Softmax(top, dot(weights, values_and_ones.T, dtype, arithmetic, carried))

    return jax.vmap(one_head)(state, q, k, v)


@partial(jax.jit, static_argnames="power")
def _fold(left: Softmax, right: Softmax, reaches_right: Array, power: str) -> Softmax:
    """Merge two states: rescale each to the larger maximum, and add them.

    A query for which `reaches_right` is false keeps its state from `left`.
    """
    top = jnp.maximum(left.top, right.top)
    rescales = _exp2(sub(jnp.stack([left.top, right.top]), top), power)
    left_acc, right_acc = mul(jnp.stack([left.acc, right.acc]), rescales)
    return Softmax(
        top=jnp.where(reaches_right, top, left.top),
        acc=jnp.where(reaches_right, add(left_acc, right_acc), left.acc),
    )


@partial(jax.jit, static_argnames="power")
def with_sinks(state: Softmax, sinks: Array | None, power: str) -> Softmax:
    """Fold in the sinks [heads], each as a last segment with one key whose value is zero."""
    if sinks is None:
        return state
    tops = mul(sinks, LOG2_E).reshape(len(state.top), -1, 1)
    tokens = state.top.shape[1] // tops.shape[1]
    weight_of_one = jnp.zeros(state.acc.shape).at[..., -1].set(1.0)
    sink = Softmax(jnp.tile(tops, (1, tokens, 1)), weight_of_one)
    return _fold(state, sink, jnp.array(True), power)


@partial(jax.jit, static_argnames=("dtype", "power"))
def finish(acc: Array, dtype: str, power: str) -> Array:
    """Divide the weighted values by the sum of the weights, and round to the dtype: [... d+1] -> [... d].

    The form with the GPU's instruction multiplies by the rounded reciprocal instead.
    """
    values = acc[..., :-1]
    total = acc[..., -1:]
    if power == INSTRUCTION:
        return rounded(mul(values, div(1.0, total)), dtype)
    return rounded(div(values, total), dtype)


def _rows(x: np.ndarray, first: int, rows: int) -> np.ndarray:
    """Return `rows` rows of [T heads d] from `first` on, with zeros past the end."""
    part = x[first : first + rows]
    return np.pad(part, ((0, rows - len(part)), (0, 0), (0, 0)))


def attention(
    q: np.ndarray, k: np.ndarray, v: np.ndarray, scale: float, rules: Rules, sinks: Array | None = None
) -> np.ndarray:
    """Compute one sequence's attention eagerly, a tile of queries at a time -> [T heads d].

    q [T heads d] are the sequence's last T queries, and k and v [L kv d] are all of its keys and values.
    """
    kv_heads, value_size = v.shape[1:]
    group = q.shape[1] // kv_heads  # query heads for each KV head
    tile = 1 if len(q) == 1 else QUERY_TILE
    empty = Softmax(
        top=np.full((kv_heads, tile * group, 1), rules.least_top),
        acc=np.zeros((kv_heads, tile * group, value_size + 1)),
    )
    outputs = []
    for first in range(0, len(q), tile):
        queries = rearrange(_rows(q, first, tile), "t (kv g) d -> kv (t g) d", g=group)
        positions = np.repeat(len(k) - len(q) + first + np.arange(tile), group)[:, None]

        # Blocks that no query of this tile sees would change nothing, so they are skipped.
        end = min(positions.max() + 1, len(k))
        first_visible = max(positions.min() + 1 - (rules.window or end), 0)
        begin = first_visible // KEY_BLOCK * KEY_BLOCK

        total = empty
        for segment in range(begin - begin % KEY_SEGMENT, end, KEY_SEGMENT):
            state = empty
            for block in range(max(segment, begin), min(segment + KEY_SEGMENT, end), KEY_BLOCK):
                keys = rearrange(_rows(k, block, KEY_BLOCK), "l kv d -> kv l d")
                values = rearrange(_rows(v, block, KEY_BLOCK), "l kv d -> kv l d")
                visible = rules.visible(block + np.arange(KEY_BLOCK), positions)
                state = _take_block(state, queries, keys, values, visible, scale, rules)
            total = _fold(total, state, positions >= segment, rules.power)
        total = with_sinks(total, sinks, rules.power)
        outputs.append(finish(total.acc, rules.dtype, rules.power))
    return rearrange(np.stack(outputs), "tile kv (t g) d -> (tile t) (kv g) d", g=group)[: len(q)]


def in_blocks(x: Array) -> Array:
    """Pad [T heads d] with rows of zeros to a whole number of key blocks."""
    return jnp.pad(x, ((0, -len(x) % KEY_BLOCK), (0, 0), (0, 0)))


def whole_softmax(q: Array, k: Array, v: Array, scale: float, rules: Rules) -> Softmax:
    """Return the softmax state of all of a sequence's queries after all of its keys.

    The steps are those of `attention`, written as a scan so that a traced program holds one copy of each.
    """
    kv_heads, value_size = v.shape[1:]
    group = q.shape[1] // k.shape[1]
    queries = rearrange(q, "t (kv g) d -> kv (t g) d", g=group)
    positions = jnp.repeat(jnp.arange(len(q)), group)[:, None]
    empty = Softmax(
        top=jnp.full((kv_heads, len(positions), 1), rules.least_top),
        acc=jnp.zeros((kv_heads, len(positions), value_size + 1)),
    )
    keys = rearrange(in_blocks(k), "(b l) kv d -> b kv l d", l=KEY_BLOCK)
    values = rearrange(in_blocks(v), "(b l) kv d -> b kv l d", l=KEY_BLOCK)

    def step(carried: tuple[Softmax, Softmax], block: tuple[Array, ...]) -> tuple[tuple[Softmax, Softmax], None]:
        total, state = carried  # of the finished segments, and of the current one
        first, block_keys, block_values = block
        visible = rules.visible(first + jnp.arange(KEY_BLOCK), positions)
        state = _take_block(state, queries, block_keys, block_values, visible, scale, rules)

        stop = first + KEY_BLOCK
        ends_segment = (stop % KEY_SEGMENT == 0) | (stop >= len(k))
        segment_start = first - first % KEY_SEGMENT
        total = _fold(total, state, ends_segment & (positions >= segment_start), rules.power)
        state = jax.tree.map(partial(jnp.where, ends_segment), empty, state)
        return (total, state), None

    block_starts = jnp.arange(0, len(k), KEY_BLOCK)
    (total, _), _ = lax.scan(step, (empty, empty), (block_starts, keys, values))
    return total


def whole_attention(q: Array, k: Array, v: Array, scale: float, rules: Rules, sinks: Array | None = None) -> Array:
    """Compute a whole sequence's attention in a traced program: q [T heads d], k and v [T kv d] -> [T heads d]."""
    state = with_sinks(whole_softmax(q, k, v, scale, rules), sinks, rules.power)
    heads = finish(state.acc, rules.dtype, rules.power)
    return rearrange(heads, "kv (t g) d -> t (kv g) d", t=len(q))


def padded_paths(tree: PrefixTree, width: int) -> tuple[np.ndarray, np.ndarray]:
    """Return the row of each position of each branch's path, and whether it is the branch's own: both [branches width].

    Past a path's end the row is T, which `with_zero_row` appends.
    """
    zero_row = sum(tree.lengths)
    rows = np.stack([np.pad(path, (0, width - len(path)), constant_values=zero_row) for path in tree.paths()])
    is_in_branch = (rows >= np.array(tree.first_rows)[:, None]) & (rows < zero_row)
    return rows, is_in_branch


def with_zero_row(x: Array) -> Array:
    """Append a row of zeros to [T heads d]."""
    return jnp.pad(x, ((0, 1), (0, 0), (0, 0)))


def by_branch(compute: Callable[..., Any], tree: PrefixTree, *arrays: Array) -> Any:
    """Apply `compute` to each branch's path in the arrays [T heads d], and join the results of the branches' own rows.

    This is for a traced program. Each path is padded with zeros to the longest, so one copy of `compute` serves all.
    """
    rows, is_in_branch = padded_paths(tree, max(tree.stops))
    padded = [with_zero_row(x)[rows] for x in arrays]
    results = lax.map(lambda sequence: compute(*sequence), padded)
    return jax.tree.map(lambda x: x[is_in_branch], results)
