"""The gradients of the gated delta layer's steps. They are recurrent, and keep no state for a token or a chunk."""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from samesum.core.numerics.constants import DELTA_LEAST_DECAY
from samesum.core.training.prefix_tree import PrefixTree
from samesum.jax_reference.ieee import add, fma, mul, rounded, sub
from samesum.jax_reference.model import delta, layers
from samesum.jax_reference.model.delta import RuleInputs
from samesum.jax_reference.model.functions import exp, pairwise_sum, sigmoid
from samesum.jax_reference.model.gradients import rows


class RuleGradients(NamedTuple):
    """The fp32 gradients of what the recurrence reads, for each value head."""

    q: Array  # [T H K]
    k: Array  # [T H K]
    v: Array  # [T H V]
    b: Array  # [T H]: of beta before its sigmoid
    log_decay: Array  # [T H]


class DecayGradients(NamedTuple):
    """The gradients of what the decay is made from. a's is rounded to the dtype, and the parameters' are fp32."""

    a: Array  # [T H]
    a_log: Array  # [H]
    dt_bias: Array  # [H]


def _silu_slope(x: Array) -> Array:
    """Return SiLU's derivative in fp32."""
    gate = sigmoid(x)
    return mul(gate, add(1.0, mul(x, sub(1.0, gate))))


def _row_dots(a: Array, b: Array) -> Array:
    """Sum the rounded products of a and b pairwise, over the last axis."""
    return pairwise_sum(mul(a, b))[..., 0]


def _forking_branches(tree: PrefixTree) -> tuple[np.ndarray, np.ndarray]:
    """Return the later branches [T most] that go on from each row, in their order, and how many each row has."""
    counts = np.zeros(sum(tree.lengths), np.int64)
    branches = np.zeros((len(counts), len(tree.starts)), np.int64)
    for branch, (path, start) in enumerate(zip(tree.paths(), tree.starts, strict=True)):
        if start:
            row = path[start - 1]
            branches[row, counts[row]] = branch
            counts[row] += 1
    return branches[:, : max(counts.max(), 1)], counts


def scan_back(step: Callable[[Array, Any], tuple[Array, Any]], zeros: Array, tree: PrefixTree, inputs: Any) -> Any:
    """Scan `step` over a tree's inputs [T ...] from the last row to the first, and return each row's outputs.

    A row takes the gradient that its own branch carries, which starts as `zeros`. It adds to that, in their order,
    what the later branches that go on from it have left.
    """
    branch_of_row = np.repeat(np.arange(len(tree.lengths)), tree.lengths)

    def take_row(carried_by_branch: Array, scanned: tuple[Any, ...]) -> tuple[Array, Any]:
        branch, later_branches, later_count, row_inputs = scanned

        def add_branch(index: Array, total: Array) -> Array:
            return add(total, carried_by_branch[later_branches[index]])

        carried = lax.fori_loop(0, later_count, add_branch, carried_by_branch[branch])
        carried, outputs = step(carried, row_inputs)
        return carried_by_branch.at[branch].set(carried), outputs

    start = jnp.broadcast_to(zeros, (len(tree.lengths), *zeros.shape))
    _, outputs = lax.scan(take_row, start, (branch_of_row, *_forking_branches(tree), inputs), reverse=True)
    return outputs


def rule(grad: Array, tokens: RuleInputs, deltas: Array, tree: PrefixTree) -> RuleGradients:
    """Go back through the recurrence, from the gradient [T H V] of its results and the forward pass's `deltas`.

    A key has a gradient where it reads the state, and one where it writes. The gradient of a log decay is the next
    token's plus q.dq - v.dv. That sum starts afresh where the decay is tiny: the true gradient has the decay as a
    factor, while the sum's rounding errors would pile up, and be multiplied by a large logarithm for `A_log`.
    """

    def through_state_gradient(grad_state: Array, scanned: tuple[Any, ...]) -> tuple[Array, tuple[Array, Array]]:
        token, grad_out, token_delta = scanned
        grad_state = fma(token.q[:, :, None], grad_out[:, None], grad_state)
        dv = mul(token.beta[:, None], delta.dot(grad_state.mT, token.k))
        dk_write = delta.dot(grad_state, token_delta)
        grad_decayed = fma(token.k[:, :, None], -dv[:, None], grad_state)
        return mul(token.decay[:, None, None], grad_decayed), (dv, dk_write)

    def through_state(state: Array, scanned: tuple[Any, ...]) -> tuple[Array, tuple[Array, Array]]:
        token, grad_out, token_delta, dv = scanned
        dk_read = mul(token.decay[:, None], delta.dot(state, dv))
        state = delta.written(state, token.k, token_delta, token.decay)
        return state, (delta.dot(state, grad_out), dk_read)

    def running_sum(total: Array, scanned: tuple[Array, Array]) -> tuple[Array, Array]:
        term, decay = scanned
        total = jnp.where(decay < DELTA_LEAST_DECAY, 0.0, add(total, term))
        return total, total

    zeros = delta.zero_state(tokens)
    dv, dk_write = scan_back(through_state_gradient, zeros, tree, (tokens, grad, deltas))
    dq, dk_read = delta.scan_paths(through_state, zeros, tree, (tokens, grad, deltas, dv))
    decay_terms = sub(_row_dots(tokens.q, dq), _row_dots(tokens.v, dv))
    return RuleGradients(
        q=dq,
        k=sub(dk_write, dk_read),
        v=dv,
        b=mul(_row_dots(tokens.k, dk_write), sub(1.0, tokens.beta)),
        log_decay=scan_back(running_sum, jnp.zeros(len(zeros)), tree, (decay_terms, tokens.decay)),
    )


def log_decay(grad: Array, a: Array, a_log: Array, dt_bias: Array, dtype: str) -> DecayGradients:
    """Go back through `delta.log_decay`, from the fp32 gradient [T H] of its result."""
    grad_a = rounded(mul(mul(grad, -exp(a_log)), sigmoid(add(a, dt_bias))), dtype)
    return DecayGradients(
        a=grad_a,
        a_log=rows.sum_over_rows(mul(grad, delta.log_decay(a, a_log, dt_bias))),
        dt_bias=rows.sum_over_rows(grad_a),
    )


def unit_length(grad: Array, x: Array, dtype: str) -> Array:
    """Return the rounded gradient of x [... K], from the fp32 gradient of x times its `inverse_length`."""
    scale = delta.inverse_length(x)
    unit = mul(x, scale)
    projection = pairwise_sum(mul(grad, unit))
    return rounded(mul(sub(grad, mul(unit, projection)), scale), dtype)


def _reader_rows(tree: PrefixTree, width: int) -> tuple[np.ndarray, np.ndarray]:
    """List the chains of the gradient of the convolution's input: each row's own, and then those of later branches.

    Return the rows [width chains] that read a chain's input through each tap, with T for one outside the chain's
    branch, and the rows to which the later branches' chains belong.
    """
    zero_row = sum(tree.lengths)
    delays = np.arange(width)[::-1, None]
    within_branches = []
    before_branches = []
    earlier_rows = []
    for path, start, first_row, length in zip(tree.paths(), tree.starts, tree.first_rows, tree.lengths, strict=True):
        reach = min(width - 1, start)
        offsets = np.arange(-reach, length) + delays
        readers = np.where((offsets >= 0) & (offsets < length), first_row + offsets, zero_row)
        within_branches.append(readers[:, reach:])
        before_branches.append(readers[:, :reach])
        earlier_rows.append(path[start - reach : start])
    return np.concatenate(within_branches + before_branches, axis=1), np.concatenate(earlier_rows)


def convolution(grad: Array, x: Array, taps: Array, tree: PrefixTree, dtype: str) -> tuple[Array, Array]:
    """Go back through SiLU and the convolution of x [T C]. Return x's rounded gradient, and the taps' in fp32."""
    width = taps.shape[1]
    windows = delta.tree_windows(x, tree, width)
    grad_chain = mul(grad, _silu_slope(delta.convolution_chain(windows, taps)))
    grad_taps = rows.sum_over_rows(mul(grad_chain[:, :, None], jnp.moveaxis(windows, 0, 2)))

    readers, earlier_rows = _reader_rows(tree, width)
    chains = delta.convolution_chain(jnp.pad(grad_chain, ((0, 1), (0, 0)))[readers], taps)
    grad_x = rows.add_to_rows(chains[: len(x)], jnp.asarray(earlier_rows), chains[len(x) :])
    return rounded(grad_x, dtype), grad_taps


def gated_norm(grad: Array, out: Array, z: Array, weight: Array, eps: float, dtype: str) -> tuple[Array, Array, Array]:
    """Return the gated norm's rounded gradients for `out` and z [T H V], and each head's fp32 one for the weight."""
    normed = mul(mul(out, layers.inverse_rms(out, eps)), weight)
    grad_z = rounded(mul(mul(grad, normed), _silu_slope(z)), dtype)
    grad_out, grad_weight = rows.norm(mul(grad, mul(z, sigmoid(z))), out, weight, eps, dtype)
    return grad_out, grad_z, grad_weight
