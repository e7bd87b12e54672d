"""Finds the least sampling weight that top-k or top-p keeps, by a radix search over its bits."""

import torch
from torch import Tensor

from samesum.torch_backend.ops.library import define, triton_form

DIGIT_BITS = 8
_DIGITS = 1 << DIGIT_BITS


def on_cpu(weights: Tensor, needed: Tensor, by_weight: bool) -> Tensor:
    """Fix the threshold's bits one digit at a time, from the top. Floats that are not negative sort as their bits."""
    keys = weights.view(torch.int32).clamp(min=0).long()  # a row with a NaN has no proper weights
    masses = weights.long() if by_weight else torch.ones_like(keys)
    threshold_bits = torch.zeros_like(needed)[:, None]
    for shift in range(32 - DIGIT_BITS, -1, -DIGIT_BITS):
        # Bin 0 takes the keys below the threshold so far, and bin d + 1 the digit d. Larger keys join the last bin.
        bins = ((keys - threshold_bits) >> shift).clamp_(-1, _DIGITS - 1) + 1
        mass_by_bin = keys.new_zeros((len(keys), _DIGITS + 1)).scatter_add_(1, bins, masses)
        mass_from_digit_up = mass_by_bin[:, 2:].flip(1).cumsum(1)  # for the digits from the largest down to 1
        digit = (mass_from_digit_up >= needed[:, None]).sum(1, keepdim=True)
        threshold_bits += digit << shift
    return threshold_bits[:, 0].int().view(torch.float32)


def _fake(weights: Tensor, *_: object) -> Tensor:
    return weights.new_empty(weights.shape[0])


# Returns each row's largest weight w such that the weights of at least w reach `needed`: fp32 [T V] -> fp32 [T].
# With `by_weight` their sum must reach it (top-p), and otherwise their number (top-k). If the whole row falls short,
# the result is 0. `weights` are `sampling_weights`, and `needed` is int64 [T] and at least 1.
threshold = define(
    "threshold(Tensor weights, Tensor needed, bool by_weight) -> Tensor",
    cpu=on_cpu,
    cuda=triton_form("threshold", "threshold"),
    fake=_fake,
)
