"""`linear` in FP8."""

from collections.abc import Sequence
from itertools import pairwise

import torch
from torch import Tensor

from samesum.core.numerics.fp8 import BLOCK
from samesum.torch_backend.ops.functions import fma
from samesum.torch_backend.ops.library import define, triton_form
from samesum.torch_backend.ops.matmuls.linear import join_leaves, product_like
from samesum.torch_backend.ops.matmuls.logits import exact_product
from samesum.torch_backend.packing import unpack_for


def scaled_product(
    x: Tensor,
    x_scales: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    borders: Sequence[int],
    scales: Tensor,
    dtype: torch.dtype,
) -> Tensor:
    blockwise = scales.dim() == 2
    if len(scales) != len(weight):
        scales = scales.repeat_interleave(BLOCK, dim=0)[: len(weight)]
    x, weight = x.float(), weight.float()
    leaves = x.new_full((len(borders) - 1, *x.shape[:-1], len(weight)), -0.0)
    for leaf, (start, stop) in enumerate(pairwise(borders)):
        acc = torch.zeros_like(leaves[leaf])
        for first in range(start, stop, BLOCK):
            chain = exact_product(*(side[..., first : min(first + BLOCK, stop)] for side in (x, weight)))
            block = first // BLOCK
            acc = fma(chain, x_scales[..., block, None] * scales[:, block], acc) if blockwise else acc + chain
        if stop > start:
            leaves[leaf] = (acc if blockwise else acc * (x_scales[..., leaf, None] * scales)) + 0.0
    return join_leaves(leaves, bias, dtype)


def on_cpu(
    x: Tensor, weight: Tensor, bias: Tensor | None, borders: Sequence[int], scales: Tensor, dtype: torch.dtype
) -> Tensor:
    return scaled_product(
        *unpack_for(x.contiguous(), weight, scales, len(borders) - 1), weight, bias, borders, scales, dtype
    )


# `linear` of packed rows and an e4m3 weight, whose scales are [N] or, by block, [N K/128] or [N/128 K/128].
FACTORS = "Tensor weight, Tensor? bias, int[] borders, Tensor? scales, ScalarType? dtype"
scaled_linear = define(
    f"scaled_linear(Tensor x, {FACTORS}) -> Tensor",
    cpu=on_cpu,
    cuda=triton_form("matmul", "multiply"),
    fake=product_like,
)
