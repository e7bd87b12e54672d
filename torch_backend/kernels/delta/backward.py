# mypy: disable-error-code="no-untyped-def, assignment"
"""The gated delta layer's backward pass: the kernels before and after its scans. docs/numerics.md has their steps.

For the parameters, each tile of 16 rows sums its terms as neighbours, into a row of `partials`. That has the columns of
the op's `sums`, and eight of its rows make a block of `GRADIENT_ROWS`.
"""

import torch
import triton
import triton.language as tl

from samesum.core.numerics.constants import GRADIENT_ROWS, delta_query_scale
from samesum.core.numerics.formats import ceil_div, next_power_of_two
from samesum.torch_backend.delta import Convolved, Heads, Parameters, Runs, Saved, head_table
from samesum.torch_backend.kernels import chaining, launcher
from samesum.torch_backend.kernels.backward.sums import pairwise_rows, sum_rows
from samesum.torch_backend.kernels.delta.backward_scans import rule_gradients, sums_from_the_end
from samesum.torch_backend.kernels.delta.convolution import (
    TAPS,
    inverse_length,
    load_taps,
    load_windows,
    log_decay,
    tap_chain,
)
from samesum.torch_backend.kernels.delta.rows import TILE_ROWS, exp, load_wide, silu_slope, tile_of
from samesum.torch_backend.kernels.functions import inverse_rms, pairwise_sum, sigmoid

_ROWS = tl.constexpr(TILE_ROWS)
_CHANNELS = tl.constexpr(128)  # of a tile of the gradient of the convolution's input


@triton.jit
def _store_partial(partials, terms, is_row, columns, is_column, PARTS: tl.constexpr, SIZES: tl.constexpr):
    """Sum a tile's terms over its rows, and store them at `columns` of its row of `partials`, if there are those."""
    if partials is not None:
        WIDTH: tl.constexpr = TAPS * SIZES.channels + SIZES.heads * (SIZES.value_size + 2)
        tile = (tl.program_id(0) // PARTS).to(tl.int64)
        tl.store(partials + tile * WIDTH + columns, pairwise_rows(tl.where(is_row, terms, 0.0)), is_column)


@triton.jit
def _as_column(x):
    """Return [rows 1] as it is. Without this, Triton 3.6 gives the whole tile a sum's layout, in far more registers."""
    return tl.reshape(x, (_ROWS,))[:, None]


@triton.jit(do_not_specialize=["count"])
def _gated_norm_backward(
    grad, out, projected, weight, grad_out, grad_projected, partials, count, eps, SIZES: tl.constexpr
):
    """Compute one head's gradients of z and of the recurrence's results. The second is rounded, and stored in fp32."""
    chaining.follow_and_lead()
    SIZE: tl.constexpr = SIZES.value_size
    rows, is_row, head = tile_of(count, SIZES.heads, _ROWS)
    columns = tl.arange(0, SIZES.value_tile)[None, :]
    inside = is_row & (columns < SIZE)
    head_rows = rows * SIZES.heads + head
    gate_offsets = rows * SIZES.width + SIZES.channels + head * SIZE + columns
    grad_result = load_wide(grad + head_rows * SIZE + columns, inside)
    values = load_wide(out + head_rows * SIZE + columns, inside)
    z = load_wide(projected + gate_offsets, inside)
    factors = load_wide(weight + tl.broadcast_to(columns, inside.shape), inside)  # This gives it the tile's layout.

    scale = _as_column(inverse_rms(values, SIZE, eps))
    normed = values * scale
    gate = sigmoid(z)
    tl.store(grad_projected + gate_offsets, grad_result * (normed * factors) * silu_slope(z, gate), inside)
    grad_weighted = grad_result * (z * gate)
    grad_normed = grad_weighted * factors
    along_normed = tl.div_rn(_as_column(pairwise_sum(grad_normed * normed)), tl.cast(SIZE, tl.float32))
    grad_values = ((grad_normed - normed * along_normed) * scale).to(out.dtype.element_ty).to(tl.float32)
    tl.store(grad_out + head_rows * SIZES.padded_values + columns, grad_values, inside)
    if SIZES.padded_values > SIZE:
        padding = SIZE + tl.arange(0, 32)[None, :]
        tl.store(grad_out + head_rows * SIZES.padded_values + padding, 0.0, is_row & (padding < SIZES.padded_values))
    sum_columns = TAPS * SIZES.channels + head * SIZE + columns
    _store_partial(partials, grad_weighted * normed, is_row, sum_columns, columns < SIZE, SIZES.heads, SIZES)


@triton.jit
def _store_chain_gradient(grad, convolution, rows, is_row, channels, is_channel, SIZES: tl.constexpr):
    """Round the gradient of some convolved channels, take it back through SiLU, and sum the taps' terms."""
    projected, taps, histories, grad_chain, partials = convolution
    windows = load_windows(projected, None, histories, rows, is_row, channels, is_channel, SIZES.width, 0, SIZES)
    chain = tap_chain(windows, load_taps(taps, channels, is_channel))
    grad = grad.to(projected.dtype.element_ty).to(tl.float32) * silu_slope(chain, sigmoid(chain))
    tl.store(grad_chain + rows * SIZES.channels + channels, grad, is_row & is_channel)
    PARTS: tl.constexpr = 2 * SIZES.key_heads + SIZES.heads
    for tap in tl.static_range(TAPS):
        _store_partial(partials, grad * windows[tap], is_row, tap * SIZES.channels + channels, is_channel, PARTS, SIZES)


@triton.jit
def _unit_gradient(dq, dk_read, dk_write, offsets, inside, is_query):
    """Load one value head's gradient of its normalised query or key."""
    if is_query:
        grad = load_wide(dq + offsets, inside)
    else:
        grad = load_wide(dk_write + offsets, inside) - load_wide(dk_read + offsets, inside)
    return grad


@triton.jit(do_not_specialize=["count"])
def _head_gradients(
    projected,
    taps,
    histories,
    grad_chain,
    partials,
    convolved,
    unit,
    rates,
    dq,
    dk_read,
    dk_write,
    dv,
    key_head_of,
    first_readers,
    grad_projected,
    decay_terms,
    count,
    query_scale,
    SIZES: tl.constexpr,
):
    """Compute the gradient of the convolution's chains in one head of q, k or v.

    A head of v also gives the gradient of its b, and its terms of the log decay's.
    """
    chaining.follow_and_lead()
    UNIT_HEADS: tl.constexpr = 2 * SIZES.key_heads
    rows, is_row, part = tile_of(count, UNIT_HEADS + SIZES.heads, _ROWS)
    convolution = (projected, taps, histories, grad_chain, partials)
    keys = tl.arange(0, SIZES.key_tile)[None, :]
    is_key = keys < SIZES.key_size
    inside = is_row & is_key
    key_offsets = rows * (SIZES.heads * SIZES.padded_keys) + keys  # in the first value head
    if part < UNIT_HEADS:
        is_query = part < SIZES.key_heads
        first_reader = tl.load(first_readers + part % SIZES.key_heads)
        grad = _unit_gradient(dq, dk_read, dk_write, key_offsets + first_reader * SIZES.padded_keys, inside, is_query)
        for reader in range(first_reader + 1, tl.load(first_readers + part % SIZES.key_heads + 1)):
            grad += _unit_gradient(dq, dk_read, dk_write, key_offsets + reader * SIZES.padded_keys, inside, is_query)
        grad *= tl.where(is_query, query_scale, 1.0)
        key_channels = part * SIZES.key_size + keys
        x = load_wide(convolved + rows * SIZES.channels + key_channels, inside)
        scale = inverse_length(x)
        normalised = x * scale
        grad = (grad - normalised * pairwise_sum(grad * normalised)) * scale
        _store_chain_gradient(grad, convolution, rows, is_row, key_channels, is_key, SIZES)
    else:
        head = part - UNIT_HEADS
        head_rows = rows * SIZES.heads + head
        values = tl.arange(0, SIZES.value_tile)[None, :]
        is_value = values < SIZES.value_size
        value_channels = SIZES.values_column + head * SIZES.value_size + values
        grad_v = load_wide(dv + head_rows * SIZES.padded_values + values, is_row & is_value)
        v = load_wide(convolved + rows * SIZES.channels + value_channels, is_row & is_value)
        queries = unit + (rows * UNIT_HEADS + tl.load(key_head_of + head)) * SIZES.padded_keys + keys
        q = load_wide(queries, inside)
        k = load_wide(queries + SIZES.key_heads * SIZES.padded_keys, inside)
        head_offsets = key_offsets + head * SIZES.padded_keys
        along_q = pairwise_sum(q * load_wide(dq + head_offsets, inside))
        along_k = pairwise_sum(k * load_wide(dk_write + head_offsets, inside))
        tl.store(decay_terms + head_rows, along_q - pairwise_sum(v * grad_v), is_row)
        beta = load_wide(rates + 2 * head_rows, is_row)
        tl.store(grad_projected + rows * SIZES.width + SIZES.beta_column + head, along_k * (1.0 - beta), is_row)
        _store_chain_gradient(grad_v, convolution, rows, is_row, value_channels, is_value, SIZES)


@triton.jit
def _chain_of_readers(grad_chain, taps, first_rows, counts, distances, channels, is_channel, SIZES: tl.constexpr):
    """Sum over `counts` rows from each of `first_rows` on, for the inputs that lie `distances` before those."""
    windows = ()
    for tap in tl.static_range(TAPS):
        offsets = TAPS - 1 - tap - distances
        pointers = grad_chain + (first_rows + offsets).to(tl.int64) * SIZES.channels + channels
        windows += (load_wide(pointers, (offsets >= 0) & (offsets < counts) & is_channel),)
    return tap_chain(windows, taps)


@triton.jit(do_not_specialize=["count"])
def _input_gradients(
    grad_chain,
    grad_log_decay,
    projected,
    taps,
    a_log,
    dt_bias,
    readers,
    extents,
    grad_projected,
    partials,
    count,
    SIZES: tl.constexpr,
    HEAD_TILE: tl.constexpr,
    PARTS: tl.constexpr,
):
    """Compute the gradient of some channels of the convolution's input. The last of the `PARTS` takes that of a."""
    chaining.follow_and_lead()
    rows, is_row, part = tile_of(count, PARTS, _ROWS)
    if part < PARTS - 1:
        channels = part * _CHANNELS + tl.arange(0, _CHANNELS)[None, :]
        is_channel = channels < SIZES.channels
        factors = load_taps(taps, channels, is_channel)
        later_rows = tl.load(readers + 4 * rows, is_row, other=-1)
        distances = tl.load(readers + 4 * rows + 1, is_row, other=0)
        first_runs = tl.load(readers + 4 * rows + 2, is_row, other=0)
        branches = tl.load(readers + 4 * rows + 3, is_row, other=0) - first_runs
        no_distances = tl.zeros_like(distances)
        grad = _chain_of_readers(grad_chain, factors, rows, later_rows + 1, no_distances, channels, is_channel, SIZES)
        for branch in range(tl.max(branches)):
            has_branch = branch < branches
            first_rows = tl.load(extents + 3 * (first_runs + branch), has_branch, other=0)
            counts = tl.load(extents + 3 * (first_runs + branch) + 1, has_branch, other=0)
            chain = _chain_of_readers(grad_chain, factors, first_rows, counts, distances, channels, is_channel, SIZES)
            grad = tl.where(has_branch, grad + chain, grad)
        tl.store(grad_projected + rows * SIZES.width + channels, grad, is_row & is_channel)
    else:
        heads = tl.arange(0, HEAD_TILE)[None, :]
        is_head = heads < SIZES.heads
        offsets = rows * SIZES.width + SIZES.beta_column + SIZES.heads + heads
        shifted_a = load_wide(projected + offsets, is_row & is_head) + load_wide(dt_bias + heads, is_head)
        log_rates = load_wide(a_log + heads, is_head)
        grad_g = load_wide(grad_log_decay + rows * SIZES.heads + heads, is_row & is_head)
        grad_a = (grad_g * (exp(log_rates) * -1.0) * sigmoid(shifted_a)).to(projected.dtype.element_ty)
        tl.store(grad_projected + offsets, grad_a, is_row & is_head)
        sum_columns = TAPS * SIZES.channels + SIZES.heads * SIZES.value_size + heads
        _store_partial(partials, grad_g * log_decay(shifted_a, log_rates), is_row, sum_columns, is_head, PARTS, SIZES)
        _store_partial(partials, grad_a.to(tl.float32), is_row, sum_columns + SIZES.heads, is_head, PARTS, SIZES)


def backward(
    grad: torch.Tensor,
    saved: Saved,
    inputs: Convolved,
    parameters: Parameters,
    eps: float,
    runs: Runs,
    heads: Heads,
    with_parameters: bool,
) -> tuple[torch.Tensor, torch.Tensor]:
    """Compute `delta_attention_backward`."""
    sizes = heads.sizes
    projected, out, deltas = saved
    count = len(projected)
    row_tiles = ceil_div(count, TILE_ROWS)
    grad_projected = torch.empty_like(projected)
    sum_count = TAPS.value * sizes.channels + sizes.heads * (sizes.value_size + 2)
    partials = deltas.new_empty((row_tiles, sum_count)) if with_parameters else None

    grad_out = torch.empty_like(deltas)
    launcher.run(
        _gated_norm_backward,
        (row_tiles * sizes.heads,),
        grad,
        out,
        projected,
        parameters.norm_weight,
        grad_out,
        grad_projected,
        partials,
        count,
        eps,
        sizes,
        num_warps=8,
        **chaining.early(),
    )
    grads = rule_gradients(grad_out, deltas, inputs, runs, heads)
    del grad_out

    grad_chain = deltas.new_empty((count, sizes.channels))
    decay_terms = deltas.new_empty((count, sizes.heads))
    launcher.run(
        _head_gradients,
        (row_tiles * (2 * sizes.key_heads + sizes.heads),),
        projected,
        parameters.taps,
        runs.histories,
        grad_chain,
        partials,
        *inputs,
        *grads,
        head_table(grad.device, heads.key_head_of),
        head_table(grad.device, heads.first_readers),
        grad_projected,
        decay_terms,
        count,
        delta_query_scale(sizes.key_size),
        sizes,
        num_warps=8,
        **chaining.early(),
    )

    parts = ceil_div(sizes.channels, _CHANNELS.value) + 1
    launcher.run(
        _input_gradients,
        (row_tiles * parts,),
        grad_chain,
        sums_from_the_end(decay_terms, inputs.rates, runs),
        projected,
        parameters.taps,
        parameters.a_log,
        parameters.dt_bias,
        runs.readers,
        runs.extents,
        grad_projected,
        partials,
        count,
        sizes,
        next_power_of_two(sizes.heads),
        parts,
        num_warps=8,
        **chaining.early(),
    )
    if partials is None:
        return grad_projected, deltas.new_empty(0)
    return grad_projected, sum_rows(partials, None, GRADIENT_ROWS // TILE_ROWS, torch.float32).flatten()
