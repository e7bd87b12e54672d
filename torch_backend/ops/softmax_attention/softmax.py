"""Attention's online softmax on a CPU, with the blocks, segments and roundings of the kernels."""

import torch
from torch import Tensor
from torch.nn.functional import pad

from samesum.core.numerics.constants import KEY_BLOCK, KEY_SEGMENT, LEAST_TOP, LOG2_E
from samesum.core.numerics.formats import dtype_name
from samesum.core.numerics.versions import CUBIC, INSTRUCTION, softmax_power
from samesum.core.scheduling.steps import pages_for
from samesum.torch_backend.ops.functions import exp2, fma, instruction_exp2

QUERY_TILE = 32  # so many queries at a time keep their scores in the processor's cache


def visible(keys: Tensor, positions: Tensor, window: int | None) -> Tensor:
    """Say which of the keys' positions a query at each of `positions` can see."""
    return (keys <= positions) & (keys > positions - window) if window else keys <= positions


def _two_to(x: Tensor, power: str) -> Tensor:
    """Return 2^x, computed in the way that `power` names."""
    return instruction_exp2(x) if power == INSTRUCTION else exp2(x, cubic=power == CUBIC)


def unrounded_weights(dots: Tensor, scale: float, top: Tensor, power: str) -> Tensor:
    """Return the softmax's fp32 weights, 2^(dots * scale - top)."""
    exponents = fma(dots, dots.new_tensor(scale), -top) if power == INSTRUCTION else dots * scale - top
    return _two_to(exponents, power)


def fold(left_top: Tensor, left: Tensor, right_top: Tensor, right: Tensor, power: str) -> tuple[Tensor, Tensor]:
    """Add two accumulators, each of which is relative to its own largest score. Return the new score and the sum."""
    top = torch.maximum(left_top, right_top)
    left_factor, right_factor = _two_to(torch.stack([left_top - top, right_top - top]), power)
    return top, left * left_factor + right * right_factor


def weigh_blocks(
    dots: Tensor, scale: float, dtype: torch.dtype, power: str, window: int | None
) -> tuple[Tensor, Tensor, Tensor]:
    """Weigh the masked q.k of one segment, [... blocks 64].

    Returns:
        The running maximum after each block, the weights in float64 after their rounding to `dtype`, and each block's
        factor for the sums of the blocks before it.
    """
    tops = dots.amax(-1).cummax(-1).values * scale
    if window:
        tops.clamp_(min=LEAST_TOP)
    weights = unrounded_weights(dots, scale, tops[..., None], power).to(dtype).double()
    rescales = _two_to(pad(tops[..., :-1], (1, 0), value=-torch.inf) - tops, power)
    return tops, weights, rescales


def add_block(acc: Tensor, rescale: Tensor, weights: Tensor, values: Tensor) -> Tensor:
    """Rescale an fp32 accumulator, and add a block's weighted values to it with one rounding."""
    return ((acc * rescale).double() + weights @ values).float() + 0.0


def finish(top: Tensor, total: Tensor, sinks: Tensor | None, power: str) -> tuple[Tensor, Tensor]:
    """Fold the sinks into `total` [... heads T d+1], and divide by its last column, which is the sum of the weights.

    Returns:
        The fp32 results, and [... heads T 2] with each row's largest score and that sum.
    """
    if sinks is not None:  # a sink is one more key, whose value is zero
        sink_acc = pad(total.new_ones(1), (total.shape[-1] - 1, 0))
        top, total = fold(top, total, sinks.float()[:, None, None] * LOG2_E, sink_acc, power)
    values = total[..., :-1]
    sums = total[..., -1:]
    results = values * (torch.ones_like(sums) / sums) if power == INSTRUCTION else values / sums
    return results, torch.cat([top, sums], dim=-1)


def online_softmax(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    positions: Tensor,
    scale: float,
    version: int,
    window: int | None,
    sinks: Tensor | None,
) -> tuple[Tensor, Tensor]:
    """Attend with queries [S heads T d], at `positions` [S 1 T 1], to keys and values [S heads L d] in whole blocks.

    Each segment of keys starts afresh and goes through its blocks in turn. The segments are folded from left to right.

    Returns:
        The results [S heads T d], and [S heads T 2] with each row's largest score and the sum of its weights.
    """
    dtype = q.dtype
    power = softmax_power(dtype_name(dtype), version)
    end = pages_for(int(positions.max()) + 1) * KEY_BLOCK
    begin = max(int(positions.min()) + 1 - (window or end), 0) // KEY_BLOCK * KEY_BLOCK
    q = q.double()

    for segment in range(begin - begin % KEY_SEGMENT, end, KEY_SEGMENT):
        start = max(segment, begin)
        stop = min(segment + KEY_SEGMENT, end)
        dots = (q @ k[:, :, start:stop].double().mT).float()
        dots = dots.where(visible(torch.arange(start, stop), positions, window), -torch.inf)
        tops, weights, rescales = weigh_blocks(dots.unflatten(-1, (-1, KEY_BLOCK)), scale, dtype, power, window)

        # A column of ones makes the sum of the weights the accumulator's last column.
        values_and_ones = pad(v[:, :, start:stop].double(), (0, 1), value=1.0)
        acc = torch.tensor(0.0, dtype=torch.float32)
        for block, values in enumerate(values_and_ones.split(KEY_BLOCK, dim=2)):
            acc = add_block(acc, rescales[..., block, None], weights[..., block, :], values)

        if start == begin:  # every query reaches the first segment, and a fold into nothing changes no bit
            total_top = tops[..., -1:]
            total = acc
            continue
        top, folded = fold(total_top, total, tops[..., -1:], acc, power)
        reaches_segment = positions >= segment
        total_top = torch.where(reaches_segment, top, total_top)
        total = torch.where(reaches_segment, folded, total)

    heads, sums = finish(total_top, total, sinks, power)
    return heads.to(dtype), sums
