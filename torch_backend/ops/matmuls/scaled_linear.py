"""Computes `linear` in FP8, with a new chain for each 128 columns of a leaf."""

from collections.abc import Sequence
from itertools import pairwise
from typing import Any

import torch
from torch import Tensor

from samesum.core.numerics.fp8 import BLOCK
from samesum.torch_backend.lora import LoraTerm, lora_term
from samesum.torch_backend.ops.functions import fma
from samesum.torch_backend.ops.library import define, triton_form
from samesum.torch_backend.ops.matmuls.products import (
    LORA_ARGUMENTS,
    continued,
    exact_product,
    join_leaves,
    product_like,
)
from samesum.torch_backend.packing import unpack_for

# The arguments after x, in the schema of each op that can multiply in FP8.
FACTORS = "Tensor weight, Tensor? bias, int[] borders, Tensor? scales, ScalarType? dtype"

_matmul_kernel = triton_form("matmul", "multiply")


def scaled_product(
    x: Tensor,
    x_scales: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    borders: Sequence[int],
    scales: Tensor,
    dtype: torch.dtype,
    lora: LoraTerm | None = None,
) -> Tensor:
    """Multiply e4m3 values `x` [... K], with their scales `x_scales`, by an e4m3 weight [N K] with `scales`.

    A leaf adds its chains in fp32 from left to right. With block scales, one FMA scales and adds each chain.
    Otherwise the leaf's sum is scaled at the end. An adapter's h B^T is a chain of its own, which is added to that.
    The leaves and the bias are then added as in `linear`.
    """
    is_blockwise = scales.dim() == 2
    if len(scales) != len(weight):  # 128 rows of the weight share each row of scales
        scales = scales.repeat_interleave(BLOCK, dim=0)[: len(weight)]
    x = x.float()
    weight = weight.float()
    leaves = x.new_full((len(borders) - 1, *x.shape[:-1], len(weight)), -0.0)  # an empty leaf then changes no sum
    for leaf, (start, stop) in enumerate(pairwise(borders)):
        if stop <= start:
            continue
        total = torch.zeros_like(leaves[leaf])
        for first in range(start, stop, BLOCK):
            columns = slice(first, min(first + BLOCK, stop))
            chain = exact_product(x[..., columns], weight[..., columns])
            if is_blockwise:
                block = first // BLOCK
                total = fma(chain, x_scales[..., block, None] * scales[:, block], total)
            else:
                total = total + chain
        if not is_blockwise:
            total = total * (x_scales[..., leaf, None] * scales)
        if lora:
            total = total + continued(torch.zeros_like(total), lora, leaf)
        leaves[leaf] = total + 0.0  # turns -0.0 into +0.0
    return join_leaves(leaves, bias, dtype)


def multiply(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    borders: Sequence[int],
    scales: Tensor,
    dtype: torch.dtype,
    *lora: Any,
) -> Tensor:
    """Compute `scaled_linear`."""
    term = lora_term(*lora)
    if x.is_cuda:
        return _matmul_kernel(x, weight, bias, borders, scales, dtype, term)
    values, x_scales = unpack_for(x.contiguous(), weight, scales, leaves=len(borders) - 1)
    return scaled_product(values, x_scales, weight, bias=bias, borders=borders, scales=scales, dtype=dtype, lora=term)


def scaled_product_like(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    borders: Sequence[int],
    scales: Tensor,
    dtype: torch.dtype,
    *_: object,
) -> Tensor:
    """Return an empty tensor with the shape and dtype of `scaled_linear`'s result."""
    return product_like(x, weight, dtype)


# Computes `linear` of quantised rows and an e4m3 weight: packed rows of [... K], [N K] -> `dtype` [... N].
# The weight's `scales` are [N], or by block they are [N K/128] or [N/128 K/128].
scaled_linear = define(
    f"scaled_linear(Tensor x, {FACTORS}, {LORA_ARGUMENTS}) -> Tensor",
    cpu=multiply,
    fake=scaled_product_like,
)
