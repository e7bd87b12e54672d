"""Block FP8 through `torch._scaled_mm`, for `off` mode. It needs a multiple of 4 rows.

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
from samesum.torch_backend.ops.matmuls.linear import product_like
from samesum.torch_backend.ops.matmuls.scaled_linear import FACTORS, scaled_product
from samesum.torch_backend.packing import unpack_for

ROW_MULTIPLE = 4


def takes(weight: Tensor, scales: Tensor) -> bool:
    """Return whether PyTorch can multiply by this weight. Of all cards, it takes block scales only on Hopper.

    It needs whole blocks, and a row of the weight's scales to be a multiple of 16 bytes.
    """
    if weight.is_cuda and card_of(weight.device).architecture != HOPPER:
        return False
    outputs, inputs = weight.shape
    return (
        bool(weight.numel())
        and not inputs % (4 * BLOCK)
        and (outputs, inputs) == tuple(BLOCK * n for n in scales.shape)
    )


def pad_rows(values: Tensor, rows: int) -> Tensor:
    """With rows of zeros, up to `rows`."""
    if len(values) == rows:
        return values
    padded = values.new_empty((rows, values.shape[1]))
    padded[: len(values)] = values
    padded[len(values) :].view(torch.uint8).zero_()
    return padded


def _scaled_mm(values: Tensor, row_scales: Tensor, weight: Tensor, scales: Tensor, dtype: torch.dtype) -> Tensor:
    if values.is_cuda:
        return torch._scaled_mm(values, weight.T, row_scales, scales.T, out_dtype=dtype)
    assert not len(values) % ROW_MULTIPLE  # a CPU has no such kernel, and runs ours under the same rule
    return scaled_product(values, row_scales, weight, None, [0, weight.shape[1]], scales, dtype)


def _multiply(
    x: Tensor, weight: Tensor, bias: Tensor | None, _: Sequence[int], scales: Tensor, dtype: torch.dtype
) -> Tensor:
    values, row_scales = unpack_for(x.contiguous().view(-1, x.shape[-1]), weight, scales, 1)
    if not (tokens := len(values)):
        return x.new_empty((*x.shape[:-1], len(weight)), dtype=dtype)
    rows = tokens + -tokens % ROW_MULTIPLE
    by_column = row_scales.new_empty((row_scales.shape[1], rows)).T  # the layout that it reads
    by_column[:tokens], by_column[tokens:] = row_scales, 1
    product = _scaled_mm(pad_rows(values, rows), by_column, weight, scales, dtype)[:tokens].view(*x.shape[:-1], -1)
    return product if bias is None else product.add_(bias)


library_scaled_linear = define(
    f"library_scaled_linear(Tensor x, {FACTORS}) -> Tensor", cpu=_multiply, fake=product_like
)
