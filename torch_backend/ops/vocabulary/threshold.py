"""The weight from which on top-k or top-p keeps a token, by a search over its bits."""

import torch
from torch import Tensor

from samesum.torch_backend.ops.library import define, triton_form

DIGIT_BITS = 8


def on_cpu(weights: Tensor, needed: Tensor, by_weight: bool) -> Tensor:
    keys = weights.view(torch.int32).clamp(min=0).long()  # a row with a NaN has no proper weights
    masses, found = weights.long() if by_weight else torch.ones_like(keys), torch.zeros_like(needed)[:, None]
    for shift in range(32 - DIGIT_BITS, -1, -DIGIT_BITS):
        digits = ((keys - found) >> shift).clamp_(-1, (1 << DIGIT_BITS) - 1) + 1  # 0: below what was found
        by_digit = keys.new_zeros((len(keys), (1 << DIGIT_BITS) + 1)).scatter_add_(1, digits, masses)
        from_each_on = by_digit[:, 2:].flip(1).cumsum(1)
        found += (from_each_on >= needed[:, None]).sum(1, keepdim=True) << shift
    return found[:, 0].int().view(torch.float32)


# Sampling weights as fp32 [T V], int64 [T] of at least 1 -> fp32 [T]: the largest weight such that those which are at
# least as heavy reach `needed`, in their sum or else in their number. It is 0 if they all do not.
threshold = define(
    "threshold(Tensor weights, Tensor needed, bool by_weight) -> Tensor",
    cpu=on_cpu,
    cuda=triton_form("threshold", "threshold"),
    fake=lambda weights, *_: weights.new_empty(weights.shape[0]),
)
