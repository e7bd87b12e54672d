"""The steps of the gated delta layer between its projections. docs/numerics.md has the rules.

T counts tokens, H value heads and C channels. K and V are the sizes of a key head and of a value head.
"""

from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from samesum.core.numerics.constants import DELTA_CHAINS, DELTA_NORM_EPS, DELTA_RUN, delta_query_scale
from samesum.core.training.prefix_tree import PrefixTree
from samesum.jax_reference.ieee import add, div, fma, mul, rounded, sqrt, sub, widen
from samesum.jax_reference.model import layers
from samesum.jax_reference.model.attention import padded_paths
from samesum.jax_reference.model.functions import exp, pairwise_sum, sigmoid, softplus


class RuleInputs(NamedTuple):
    """What the recurrence reads, in fp32. Each value head has a copy of its key head."""

    q: Array  # [T H K], normalised and scaled
    k: Array  # [T H K], normalised
    v: Array  # [T H V]
    beta: Array  # [T H]
    decay: Array  # [T H]


class RuleOutputs(NamedTuple):
    """What the recurrence gives, in fp32."""

    out: Array  # [T H V]
    delta: Array  # [T H V]: the correction that each token writes into the state


def fma_chain(a: Array, b: Array) -> Array:
    """Sum the products of a and b over their first axis, as one chain of FMAs from +0. The other axes broadcast."""
    start = jnp.zeros(jnp.broadcast_shapes(a.shape[1:], b.shape[1:]))
    total, _ = lax.scan(lambda total, factors: (fma(factors[0], factors[1], total), None), start, (a, b))
    return total


def dot(matrix: Array, vector: Array) -> Array:
    """Multiply each head's matrix [H m n] by its vector [H n] -> [H m], in 8 chains that are added as neighbours."""

    def by_chain(x: Array) -> Array:
        """Deal runs of elements to the chains in turn: [H m n] -> [steps H m chains]."""
        padded = jnp.pad(x, ((0, 0), (0, 0), (0, -x.shape[2] % (DELTA_CHAINS * DELTA_RUN))))
        runs = padded.reshape(*x.shape[:2], -1, DELTA_CHAINS, DELTA_RUN)
        return runs.transpose(2, 4, 0, 1, 3).reshape(-1, *x.shape[:2], DELTA_CHAINS)

    return pairwise_sum(fma_chain(by_chain(matrix), by_chain(vector[:, None])))[..., 0]


def window_rows(tree: PrefixTree, width: int) -> np.ndarray:
    """Return the rows [width T] that each row's convolution reads, the oldest first. Before position 0 it is T."""
    zero_row = sum(tree.lengths)
    windows = []
    for path, start in zip(tree.paths(), tree.starts, strict=True):
        padded = np.pad(path, (width - 1, 0), constant_values=zero_row)
        windows.append(np.lib.stride_tricks.sliding_window_view(padded, width)[start:])
    return np.concatenate(windows).T


def tree_windows(x: Array, tree: PrefixTree, width: int) -> Array:
    """Return the inputs [width T C] of each row's convolution, from a tree's rows x [T C]."""
    return jnp.pad(x, ((0, 1), (0, 0)))[window_rows(tree, width)]


def convolution_chain(windows: Array, taps: Array) -> Array:
    """Return the fp32 chains [T C] of the windows [width T C] and the taps [C width], from the oldest input on."""
    return fma_chain(windows, taps.T[:, None])


def silu(x: Array) -> Array:
    """Return x / (1 + e^-x) in fp32."""
    return div(x, add(1.0, exp(-x)))


@partial(jax.jit, static_argnames="dtype")
def convolution(windows: Array, taps: Array, dtype: str) -> Array:
    """Apply the depthwise convolution and SiLU to the windows [width T C], and round to the dtype -> [T C]."""
    return rounded(silu(convolution_chain(windows, taps)), dtype)


def inverse_length(x: Array) -> Array:
    """Return 1 / sqrt(sum(x^2) + 1e-6) in fp32: [... n] -> [... 1]. The squares are summed pairwise."""
    return div(1.0, sqrt(add(pairwise_sum(mul(x, x)), DELTA_NORM_EPS)))


def log_decay(a: Array, a_log: Array, dt_bias: Array) -> Array:
    """Return g = -(e^A_log * softplus(a + dt_bias)) in fp32, for a [T H] and the parameters [H]."""
    return -mul(exp(a_log), softplus(add(a, dt_bias)))


@jax.jit
def rule_inputs(q: Array, k: Array, v: Array, b: Array, a: Array, a_log: Array, dt_bias: Array) -> RuleInputs:
    """Normalise the convolved q and k [T key_heads K], and turn b and a [T H] into the gates."""
    group = v.shape[1] // k.shape[1]  # value heads for each key head
    unit_q = mul(q, inverse_length(q))
    unit_k = mul(k, inverse_length(k))
    return RuleInputs(
        q=jnp.repeat(mul(unit_q, delta_query_scale(q.shape[2])), group, axis=1),
        k=jnp.repeat(unit_k, group, axis=1),
        v=v,
        beta=sigmoid(b),
        decay=exp(log_decay(a, a_log, dt_bias)),
    )


def written(state: Array, k: Array, delta: Array, decay: Array) -> Array:
    """Decay the state [H K V], and add the outer product of one token's k and delta with an FMA."""
    return fma(k[:, :, None], delta[:, None], mul(decay[:, None, None], state))


def take_token(state: Array, token: RuleInputs) -> tuple[Array, RuleOutputs]:
    """Return the state [H K V] after one token, and that token's outputs."""
    remembered = mul(token.decay[:, None], dot(state.mT, token.k))
    delta = mul(token.beta[:, None], sub(token.v, remembered))
    state = written(state, token.k, delta, token.decay)
    return state, RuleOutputs(out=dot(state.mT, token.q), delta=delta)


@jax.jit
def take_tokens(state: Array, tokens: RuleInputs, first: int, stop: int, out: Array) -> tuple[Array, Array]:
    """Return the state after the rows from `first` to `stop`, and `out` [T H V] with their fp32 results in it.

    The rows are not static, so one compiled program serves all the chunks of a step.
    """

    def take_row(row: Array, carried: tuple[Array, Array]) -> tuple[Array, Array]:
        state, out = carried
        state, outputs = take_token(state, jax.tree.map(lambda x: x[row], tokens))
        return state, out.at[row].set(outputs.out)

    return lax.fori_loop(first, stop, take_row, (state, out))


def zero_state(tokens: RuleInputs) -> Array:
    """Return the state [H K V] before a sequence's first token."""
    return jnp.zeros((*tokens.k.shape[1:], tokens.v.shape[2]))


def scan_paths(step: Callable[[Array, Any], tuple[Array, Any]], start: Array, tree: PrefixTree, inputs: Any) -> Any:
    """Scan `step` from `start` along each branch's path in the inputs [T ...], and return each row's outputs."""
    paths, is_in_branch = padded_paths(tree, max(tree.stops))

    def scan_path(path: Array) -> Any:
        on_path = jax.tree.map(lambda x: jnp.take(x, path, axis=0, mode="fill", fill_value=0), inputs)
        _, outputs = lax.scan(step, start, on_path)
        return outputs

    return jax.tree.map(lambda x: x[is_in_branch], lax.map(scan_path, jnp.asarray(paths)))


def tree_rule(tokens: RuleInputs, tree: PrefixTree) -> RuleOutputs:
    """Run the recurrence over a tree's rows in a traced program."""
    return scan_paths(take_token, zero_state(tokens), tree, tokens)


@partial(jax.jit, static_argnames="eps")
def gated_norm(out: Array, z: Array, weight: Array, eps: float) -> Array:
    """Apply RMSNorm to each head of `out` [T H V], multiply by silu(z), and round once, to the weight's dtype."""
    normed = mul(mul(out, layers.inverse_rms(out, eps)), widen(weight))
    return rounded(mul(normed, silu(z)), weight.dtype.name)
