# mypy: disable-error-code="no-untyped-def, assignment"
"""Computes what the recurrence reads: the convolution with SiLU, the norms of q and k, and beta and the decay."""

import torch
import triton
import triton.language as tl

from samesum.core.model.spec import gated_delta
from samesum.core.numerics.constants import DELTA_NORM_EPS, delta_query_scale
from samesum.core.numerics.formats import ceil_div, next_power_of_two
from samesum.torch_backend.delta import Convolved, Sizes
from samesum.torch_backend.kernels import chaining, launcher
from samesum.torch_backend.kernels.delta.rows import exp, load_wide, silu, tile_of, tile_rows
from samesum.torch_backend.kernels.functions import pairwise_sum, sigmoid, softplus

TAPS = tl.constexpr(gated_delta.TAPS)
_NORM_EPS = tl.constexpr(DELTA_NORM_EPS)


@triton.jit
def carried_inputs(cache, slot, DTYPE: tl.constexpr, SLOT_SIZE: tl.constexpr, SIZES: tl.constexpr):
    """Return a pointer to the convolution's last inputs in a slot, which are [TAPS-1 channels] of the dtype."""
    carried = (cache + SIZES.matrices).to(tl.pointer_type(DTYPE))
    return carried + slot.to(tl.int64) * (SLOT_SIZE * 32 // DTYPE.primitive_bitwidth)


@triton.jit
def load_windows(
    projected,
    cache,
    histories,
    rows,
    is_row,
    channels,
    is_channel,
    STRIDE: tl.constexpr,
    SLOT_SIZE: tl.constexpr,
    SIZES: tl.constexpr,
):
    """Return the fp32 inputs of each tap, the oldest first, for `rows` [n 1] and `channels` [1 m]."""
    earlier_rows = tl.load(histories + 2 * rows, is_row, other=0)
    origins = tl.load(histories + 2 * rows + 1, is_row, other=-1)
    windows = ()
    for tap in tl.static_range(TAPS):
        delay = TAPS - 1 - tap
        is_inside = is_row & (earlier_rows >= delay)
        is_carried = (earlier_rows < delay) & (origins >= 0)
        if cache is None:
            read_rows = tl.where(is_inside, rows, origins + earlier_rows) - delay
            window = load_wide(projected + read_rows * STRIDE + channels, (is_inside | is_carried) & is_channel)
        else:
            window = load_wide(projected + (rows - delay) * STRIDE + channels, is_inside & is_channel)
            if tap < TAPS - 1:
                carried = carried_inputs(cache, origins, projected.dtype.element_ty, SLOT_SIZE, SIZES)
                carried += (tap + earlier_rows) * SIZES.channels + channels
                window = tl.where(is_inside, window, load_wide(carried, is_carried & is_channel))
        windows += (window,)
    return windows


@triton.jit
def load_taps(taps, channels, is_channel):
    """Return the fp32 taps of `channels` [1 m], the oldest first."""
    offsets = channels[:, :, None] * TAPS + tl.arange(0, TAPS)[None, None, :]
    pairs = tl.reshape(load_wide(taps + offsets, is_channel[:, :, None]), (1, channels.shape[1], 2, 2))
    even, odd = tl.split(pairs)
    first, third = tl.split(even)
    second, fourth = tl.split(odd)
    return first, second, third, fourth


@triton.jit
def tap_chain(windows, taps):
    """Multiply each window by its tap, and sum the products as one chain of FMAs from +0."""
    chain = tl.zeros(windows[0].shape, tl.float32)
    for tap in tl.static_range(TAPS):
        chain = tl.fma(windows[tap], tl.broadcast_to(taps[tap], chain.shape), chain)
    return chain


@triton.jit
def inverse_length(x):
    """Return 1 / sqrt(sum(x^2) + 1e-6) of each row, with the squares summed pairwise."""
    return tl.div_rn(1.0, tl.sqrt_rn(pairwise_sum(x * x) + _NORM_EPS))


@triton.jit
def log_decay(shifted_a, a_log):
    """Return -(e^A_log * softplus(x)), where x is a + dt_bias."""
    return exp(a_log) * softplus(shifted_a) * -1.0


@triton.jit(do_not_specialize=["count"])
def _convolve(
    projected,
    gates,
    taps,
    a_log,
    dt_bias,
    cache,
    histories,
    convolved,
    unit,
    rates,
    count,
    query_scale,
    STRIDE: tl.constexpr,
    SLOT_SIZE: tl.constexpr,
    SIZES: tl.constexpr,
    HEAD_TILE: tl.constexpr,
    COLUMNS: tl.constexpr,
    ROWS: tl.constexpr,
):
    """Compute some rows of one head of q, k or v, or else their beta and decay for all heads."""
    chaining.follow_and_lead()
    UNIT_HEADS: tl.constexpr = 2 * SIZES.key_heads
    rows, is_row, head = tile_of(count, UNIT_HEADS + SIZES.heads + 1, ROWS)
    if head < UNIT_HEADS + SIZES.heads:
        is_unit = head < UNIT_HEADS
        first = tl.where(is_unit, head * SIZES.key_size, SIZES.values_column + (head - UNIT_HEADS) * SIZES.value_size)
        columns = tl.arange(0, COLUMNS)[None, :]
        channels = tl.multiple_of(first, 8) + columns
        is_channel = columns < tl.where(is_unit, SIZES.key_size // 8, SIZES.value_size // 8) * 8
        windows = load_windows(
            projected, cache, histories, rows, is_row, channels, is_channel, STRIDE, SLOT_SIZE, SIZES
        )
        values = silu(tap_chain(windows, load_taps(taps, channels, is_channel))).to(convolved.dtype.element_ty)
        tl.store(convolved + rows * SIZES.channels + channels, values, is_row & is_channel)
        if is_unit:
            wide = values.to(tl.float32)
            normalised = wide * inverse_length(wide) * tl.where(head < SIZES.key_heads, query_scale, 1.0)
            unit_rows = unit + (rows * UNIT_HEADS + head) * SIZES.padded_keys
            tl.store(unit_rows + columns, normalised, is_row & (columns < SIZES.padded_keys))
    else:
        heads = tl.arange(0, HEAD_TILE)[None, :]
        is_head = heads < SIZES.heads
        b = projected + rows * STRIDE + SIZES.beta_column if gates is None else gates + rows * (2 * SIZES.heads)
        beta = sigmoid(load_wide(b + heads, is_row & is_head))
        shifted_a = load_wide(b + SIZES.heads + heads, is_row & is_head) + load_wide(dt_bias + heads, is_head)
        decay = exp(log_decay(shifted_a, load_wide(a_log + heads, is_head)))
        tl.store(rates + (rows * SIZES.heads + heads) * 2, beta, is_row & is_head)
        tl.store(rates + (rows * SIZES.heads + heads) * 2 + 1, decay, is_row & is_head)


def convolve(
    projected: torch.Tensor,
    gates: torch.Tensor | None,
    taps: torch.Tensor,
    a_log: torch.Tensor,
    dt_bias: torch.Tensor,
    cache: torch.Tensor | None,
    histories: torch.Tensor,
    sizes: Sizes,
) -> Convolved:
    """Compute `ops.delta_convolution`. Without a cache, the origins in `histories` are rows and not slots."""
    results = Convolved.empty(projected, sizes)
    if not sizes.heads:
        return results
    count, stride = projected.shape
    rows = tile_rows(count)
    launcher.run(
        _convolve,
        (ceil_div(count, rows) * (2 * sizes.key_heads + sizes.heads + 1),),
        projected.contiguous(),
        None if gates is None else gates.contiguous(),
        taps,
        a_log,
        dt_bias,
        cache,
        histories,
        *results,
        count,
        delta_query_scale(sizes.key_size),
        stride,
        sizes.slot_size(projected.itemsize),
        sizes,
        next_power_of_two(sizes.heads),
        max(next_power_of_two(sizes.padded_keys), sizes.value_tile),
        rows,
        **chaining.early(),
    )
    return results
