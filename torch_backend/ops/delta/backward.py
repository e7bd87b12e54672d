"""The CPU form of the gated delta layer's backward pass. It is recurrent, and keeps no state for a token."""

from collections.abc import Callable
from itertools import pairwise
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import pad

from samesum.core.model.spec.gated_delta import TAPS
from samesum.core.numerics.constants import DELTA_LEAST_DECAY, GRADIENT_ROWS, delta_query_scale
from samesum.torch_backend.delta import Convolved, Heads, Parameters, Runs, Saved
from samesum.torch_backend.ops.delta.convolution import tap_chain, windows_of
from samesum.torch_backend.ops.delta.gated_norm import by_head
from samesum.torch_backend.ops.delta.rule import Tokens
from samesum.torch_backend.ops.delta.steps import dot, exp, in_step, inverse_length, log_decay, quick_fma
from samesum.torch_backend.ops.functions import inverse_rms, pairwise_sum, sigmoid
from samesum.torch_backend.ops.rows import norm, sum_rows

Step = Callable[[Tensor, Tensor], Tensor]  # takes what some runs carry and a row of each, and returns what they pass on


def _scan(step: Step, shape: tuple[int, ...], runs: Runs) -> None:
    """Take a tree's rows from the first on. A run starts with what its parent has left, or with zeros of `shape`."""
    carried = torch.zeros((len(runs.extents), *shape), dtype=torch.float32, device="cpu")
    for first, count, _ in runs.levels:
        if first:
            carried[first : first + count] = carried[runs.state_slots[first : first + count, 0].long()]
        for indices, rows in in_step(runs.extents[first : first + count]):
            carried[first + indices] = step(carried[first + indices], rows)


def _scan_back(step: Step, shape: tuple[int, ...], runs: Runs) -> None:
    """Take a tree's rows from the last on. A run adds what its children have left to zeros of `shape`, in order."""
    carried = torch.zeros((len(runs.extents), *shape), dtype=torch.float32, device="cpu")
    for first, count, _ in reversed(runs.levels):
        for run, children in enumerate(runs.children[first : first + count].tolist(), first):
            for child in range(*children):
                carried[run] += carried[child]
        for indices, rows in in_step(runs.extents[first : first + count], reverse=True):
            carried[first + indices] = step(carried[first + indices], rows)


class _RuleGradients(NamedTuple):
    """The fp32 gradients of what the recurrence reads, for each value head, with their padding."""

    dq: Tensor
    dk_read: Tensor
    dk_write: Tensor
    dv: Tensor


def _rule_gradients(grad_out: Tensor, tokens: Tokens, deltas: Tensor, runs: Runs) -> _RuleGradients:
    """Go back through the recurrence, from the gradient [T H Vp] of its results."""
    dq, dk_read, dk_write = (torch.empty_like(tokens.k) for _ in range(3))
    dv = torch.empty_like(tokens.v)

    def through_state_gradient(grad_state: Tensor, rows: Tensor) -> Tensor:
        token = tokens.at(rows)
        grad_state = quick_fma(token.q[..., None], grad_out[rows, :, None], grad_state)
        dv[rows] = token.beta * dot(grad_state.mT, token.k)
        dk_write[rows] = dot(grad_state, deltas[rows])
        return token.decay[..., None] * quick_fma(token.k[..., None], -dv[rows, :, None], grad_state)

    def through_state(state: Tensor, rows: Tensor) -> Tensor:
        token = tokens.at(rows)
        dk_read[rows] = token.decay * dot(state, dv[rows])
        state = quick_fma(token.k[..., None], deltas[rows, :, None], token.decay[..., None] * state)
        dq[rows] = dot(state, grad_out[rows])
        return state

    shape = (*tokens.k.shape[1:], tokens.v.shape[2])
    _scan_back(through_state_gradient, shape, runs)
    _scan(through_state, shape, runs)
    return _RuleGradients(dq, dk_read, dk_write, dv)


def _sums_from_the_end(terms: Tensor, decays: Tensor, runs: Runs) -> Tensor:
    """Add to each row of [T H] the sums of the rows that go on from it. The least decays give +0 instead."""
    sums = torch.empty_like(terms)

    def add_row(total: Tensor, rows: Tensor) -> Tensor:
        sums[rows] = torch.where(decays[rows] < DELTA_LEAST_DECAY, 0, total + terms[rows])
        return sums[rows]

    _scan_back(add_row, (terms.shape[1],), runs)
    return sums


def _row_dots(a: Tensor, b: Tensor, size: int) -> Tensor:
    """Sum the rounded products of the first `size` columns of a and b pairwise."""
    return pairwise_sum(a[..., :size] * b[..., :size])[..., 0]


def _silu_slope(x: Tensor) -> Tensor:
    gate = sigmoid(x)
    return gate * (1 + x * (1 - gate))


def _convolved_gradient(grads: _RuleGradients, convolved: Tensor, heads: Heads) -> Tensor:
    """Return the rounded gradient of `convolved`. A key head adds those of its value heads from the first on."""
    sizes = heads.sizes
    by_key_head = []
    for by_value_head in (grads.dq, grads.dk_write - grads.dk_read):
        for first, stop in pairwise(heads.first_readers):
            first_term, *later_terms = by_value_head[:, first:stop, : sizes.key_size].unbind(1)
            by_key_head.append(sum(later_terms, first_term))
    grad_unit = torch.stack(by_key_head, dim=1)
    grad_unit[:, : sizes.key_heads] *= delta_query_scale(sizes.key_size)

    x = by_head(convolved[:, : sizes.values_column], sizes.key_size)
    scale = inverse_length(x)
    unit = x * scale
    grad_x = (grad_unit - unit * pairwise_sum(grad_unit * unit)) * scale
    return torch.cat([grad_x.flatten(1), grads.dv[..., : sizes.value_size].flatten(1)], dim=1).to(convolved.dtype)


def _convolution_input_gradient(grad_chain: Tensor, taps: Tensor, runs: Runs) -> Tensor:
    """Return the fp32 gradient of the convolution's input. A row adds the later branches' chains to its own."""

    def chains(first_rows: Tensor, counts: Tensor, distances: Tensor) -> Tensor:
        """Sum over `counts` rows from each of `first_rows` on, for the inputs that lie `distances` before those."""
        windows = []
        for delay in reversed(range(TAPS)):
            offsets = delay - distances
            is_read = (offsets >= 0) & (offsets < counts)
            windows.append(torch.where(is_read[:, None], grad_chain[(first_rows + offsets) * is_read], 0))
        return tap_chain(windows, taps)

    later_rows, distances, first_runs, stop_runs = runs.readers.long().unbind(1)
    grad_x = chains(torch.arange(len(later_rows), device="cpu"), later_rows + 1, torch.zeros_like(later_rows))
    for branch in range(int((stop_runs - first_runs).max())):
        has_branch = first_runs + branch < stop_runs
        first_rows, counts, _ = runs.extents[first_runs[has_branch] + branch].long().unbind(1)
        grad_x[has_branch] += chains(first_rows, counts, distances[has_branch])
    return grad_x


def on_cpu(
    grad: Tensor,
    saved: Saved,
    inputs: Convolved,
    parameters: Parameters,
    eps: float,
    runs: Runs,
    heads: Heads,
    with_parameters: bool,
) -> tuple[Tensor, Tensor]:
    """Return the gradient of `projected`, and the fp32 sums over the rows that `delta_attention_backward` describes."""
    sizes = heads.sizes
    projected = saved.projected
    dtype = projected.dtype

    grad = by_head(grad, sizes.value_size)
    out = by_head(saved.out, sizes.value_size)
    z = by_head(projected[:, sizes.channels : sizes.beta_column], sizes.value_size)
    grad_z = grad * (out * inverse_rms(out, eps) * parameters.norm_weight.float()) * _silu_slope(z)
    grad_out, norm_terms = norm.backward_on_cpu(grad * (z * sigmoid(z)), out, parameters.norm_weight, eps)
    grad_out = pad(grad_out.to(dtype).float(), (0, sizes.padded_values - sizes.value_size))

    tokens = Tokens.of(inputs, heads)
    grads = _rule_gradients(grad_out, tokens, saved.deltas, runs)
    grad_b = _row_dots(tokens.k, grads.dk_write, sizes.key_size) * (1 - tokens.beta[..., 0])
    decay_terms = _row_dots(tokens.q, grads.dq, sizes.key_size) - _row_dots(tokens.v, grads.dv, sizes.value_size)
    grad_log_decay = _sums_from_the_end(decay_terms, tokens.decay[..., 0], runs)
    a = projected[:, sizes.beta_column + sizes.heads :].float()
    grad_a = (grad_log_decay * -exp(parameters.a_log) * sigmoid(a + parameters.dt_bias.float())).to(dtype)

    windows = windows_of(projected, None, runs.histories, sizes)
    grad_convolved = _convolved_gradient(grads, inputs.convolved, heads)
    grad_chain = grad_convolved.float() * _silu_slope(tap_chain(windows, parameters.taps))
    grad_x = _convolution_input_gradient(grad_chain, parameters.taps, runs)
    grad_projected = torch.cat([grad_x, grad_z.flatten(1), grad_b, grad_a.float()], dim=1).to(dtype)
    if not with_parameters:
        return grad_projected, grad_chain.new_empty(0)

    tap_terms = [grad_chain * window for window in windows]
    a_log_terms = grad_log_decay * log_decay(a, parameters.a_log, parameters.dt_bias)
    terms = torch.cat([*tap_terms, norm_terms.flatten(1), a_log_terms, grad_a.float()], dim=1)
    return grad_projected, sum_rows.on_cpu(terms, None, GRADIENT_ROWS, torch.float32).flatten()
