"""FP8 in plain torch ops. Weights are quantised with these on a GPU too."""

from collections.abc import Sequence
from itertools import pairwise

import torch
from torch import Tensor
from torch.nn.functional import pad

from samesum.core.numerics.fp8 import BLOCK, BLOCKWISE, LARGEST, LEAST_MAGNITUDE, TENSOR
from samesum.torch_backend.cpu.functions import fma
from samesum.torch_backend.cpu.layers import join_leaves, logits
from samesum.torch_backend.packing import pack, unpack_for


def _scales(x: Tensor) -> Tensor:
    """[... n] -> [... 1]"""
    largest = pad(x.abs(), (0, 1), value=LEAST_MAGNITUDE).amax(-1, keepdim=True)
    return largest / torch.full_like(largest, LARGEST)  # by a scalar, CUDA would multiply with its reciprocal


def _to_e4m3(x: Tensor, scales: Tensor) -> Tensor:
    return (x / scales.expand_as(x)).clamp(-LARGEST, LARGEST).to(torch.float8_e4m3fn)


def _in_blocks(x: Tensor) -> Tensor:
    return pad(x, (0, -x.shape[-1] % BLOCK)).unflatten(-1, ((x.shape[-1] + BLOCK - 1) // BLOCK, BLOCK))


def quantize(x: Tensor, scheme: str, borders: Sequence[int], static: Tensor | None) -> Tensor:
    wide = x.float()
    if scheme == BLOCKWISE:
        scales = _scales(blocks := _in_blocks(wide))
        return pack(_to_e4m3(blocks, scales).flatten(-2)[..., : x.shape[-1]], scales[..., 0])
    leaves = wide.tensor_split(list(borders[1:-1]), dim=-1)
    each = [_scales(leaf) if static is None else static.reshape(()).expand(*x.shape[:-1], 1) for leaf in leaves]
    return pack(torch.cat(list(map(_to_e4m3, leaves, each)), dim=-1), torch.cat(each, dim=-1))


def quantize_weight(weight: Tensor, scheme: str) -> tuple[Tensor, Tensor]:
    wide, (outputs, inputs) = weight.float(), weight.shape
    if scheme == BLOCKWISE:
        blocks = _in_blocks(_in_blocks(wide).permute(1, 2, 0)).permute(2, 3, 0, 1)  # [N/128 128 K/128 128]
        scales = _scales(blocks.abs().amax(1))
        values = _to_e4m3(blocks, scales[:, None]).flatten(2).flatten(0, 1)
        return values[:outputs, :inputs].contiguous(), scales[..., 0]
    scales = _scales(wide.reshape(1, -1) if scheme == TENSOR else wide)
    return _to_e4m3(wide, scales), scales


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
            chain = logits(*(side[..., first : min(first + BLOCK, stop)] for side in (x, weight)))
            block = first // BLOCK
            acc = fma(chain, x_scales[..., block, None] * scales[:, block], acc) if blockwise else acc + chain
        if stop > start:
            leaves[leaf] = (acc if blockwise else acc * (x_scales[..., leaf, None] * scales)) + 0.0
    return join_leaves(leaves, bias, dtype)


def scaled_linear(
    x: Tensor, weight: Tensor, bias: Tensor | None, borders: Sequence[int], scales: Tensor, dtype: torch.dtype
) -> Tensor:
    return scaled_product(
        *unpack_for(x.contiguous(), weight, scales, len(borders) - 1), weight, bias, borders, scales, dtype
    )
