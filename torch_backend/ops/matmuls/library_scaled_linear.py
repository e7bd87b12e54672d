"""Multiplies in block FP8 through `torch._scaled_mm`, for `off` mode. That call needs a multiple of 4 rows.

The padding stays inside one opaque op. Where a compiler can see it, a wrong bound on the padded size lets it pad in
place, past the end of the buffer.
"""

from collections.abc import Sequence

import torch
from torch import Tensor

from samesum.core.cards import HOPPER
from samesum.core.numerics.fp8 import BLOCK
from samesum.torch_backend.kernels.device import card_of
from samesum.torch_backend.ops.library import define
from samesum.torch_backend.ops.matmuls.scaled_linear import FACTORS, scaled_product, scaled_product_like
from samesum.torch_backend.packing import unpack_for

ROW_MULTIPLE = 4


def takes(weight: Tensor, scales: Tensor) -> bool:
    """Return whether PyTorch can multiply by this weight. Of all cards, it takes block scales only on Hopper.

    It needs whole blocks, and a row of the weight's scales to be a multiple of 16 bytes.
    """
    if weight.is_cuda and card_of(weight.device).architecture != HOPPER:
        return False
    has_aligned_scales = weight.shape[1] % (4 * BLOCK) == 0
    has_whole_blocks = weight.shape == tuple(BLOCK * blocks for blocks in scales.shape)
    return weight.numel() > 0 and has_aligned_scales and has_whole_blocks


def pad_rows(values: Tensor, rows: int) -> Tensor:
    """Append rows of zeros to the FP8 `values` [T K], until there are `rows`."""
    if len(values) == rows:
        return values
    padded = values.new_empty((rows, values.shape[1]))
    padded[: len(values)] = values
    padded[len(values) :].view(torch.uint8).zero_()
    return padded


def _scaled_mm(values: Tensor, row_scales: Tensor, weight: Tensor, scales: Tensor, dtype: torch.dtype) -> Tensor:
    """Call PyTorch's kernel. A CPU has no such kernel, so it runs our arithmetic, under the same rule for the rows."""
    if values.is_cuda:
        return torch._scaled_mm(values, weight.T, row_scales, scales.T, out_dtype=dtype)
    assert len(values) % ROW_MULTIPLE == 0
    one_leaf = [0, weight.shape[1]]
    return scaled_product(values, row_scales, weight, bias=None, borders=one_leaf, scales=scales, dtype=dtype)


def _multiply(
    x: Tensor, weight: Tensor, bias: Tensor | None, borders: Sequence[int], scales: Tensor, dtype: torch.dtype
) -> Tensor:
    """Compute `library_scaled_linear`, on any device."""
    values, row_scales = unpack_for(x.contiguous().view(-1, x.shape[-1]), weight, scales, leaves=1)
    tokens = len(values)
    if not tokens:
        return x.new_empty((*x.shape[:-1], len(weight)), dtype=dtype)
    rows = tokens + -tokens % ROW_MULTIPLE
    padded_scales = row_scales.new_empty((row_scales.shape[1], rows)).T  # PyTorch reads them in column-major order
    padded_scales[:tokens] = row_scales
    padded_scales[tokens:] = 1
    padded_product = _scaled_mm(pad_rows(values, rows), padded_scales, weight, scales, dtype)
    product = padded_product[:tokens].view(*x.shape[:-1], -1)
    return product if bias is None else product.add_(bias)


# Computes the product of `scaled_linear` in PyTorch's own order, for a weight that `takes` accepts:
# packed rows of [... K], e4m3 [N K] -> `dtype` [... N]. It ignores `borders`, and adds the bias after rounding.
library_scaled_linear = define(
    f"library_scaled_linear(Tensor x, {FACTORS}) -> Tensor",
    cpu=_multiply,
    fake=scaled_product_like,
)
