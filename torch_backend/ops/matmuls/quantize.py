"""Quantisation to FP8. Weights are quantised with plain torch ops, on a GPU too."""

from collections.abc import Sequence

import torch
from torch import Tensor
from torch.nn.functional import pad

from samesum.core.numerics.fp8 import BLOCK, BLOCKWISE, LARGEST, LEAST_MAGNITUDE, TENSOR
from samesum.torch_backend import packing
from samesum.torch_backend.ops.library import define, triton_form


def _scales(x: Tensor) -> Tensor:
    """[... n] -> [... 1]"""
    largest = pad(x.abs(), (0, 1), value=LEAST_MAGNITUDE).amax(-1, keepdim=True)
    return largest / torch.full_like(largest, LARGEST)  # by a scalar, CUDA would multiply with its reciprocal


def _to_e4m3(x: Tensor, scales: Tensor) -> Tensor:
    return (x / scales.expand_as(x)).clamp(-LARGEST, LARGEST).to(torch.float8_e4m3fn)


def _in_blocks(x: Tensor) -> Tensor:
    return pad(x, (0, -x.shape[-1] % BLOCK)).unflatten(-1, ((x.shape[-1] + BLOCK - 1) // BLOCK, BLOCK))


def on_cpu(x: Tensor, scheme: str, borders: Sequence[int], static: Tensor | None) -> Tensor:
    wide = x.float()
    if scheme == BLOCKWISE:
        scales = _scales(blocks := _in_blocks(wide))
        return packing.pack(_to_e4m3(blocks, scales).flatten(-2)[..., : x.shape[-1]], scales[..., 0])
    leaves = wide.tensor_split(list(borders[1:-1]), dim=-1)
    each = [_scales(leaf) if static is None else static.reshape(()).expand(*x.shape[:-1], 1) for leaf in leaves]
    return packing.pack(torch.cat(list(map(_to_e4m3, leaves, each)), dim=-1), torch.cat(each, dim=-1))


def quantize_weight(weight: Tensor, scheme: str) -> tuple[Tensor, Tensor]:
    wide, (outputs, inputs) = weight.float(), weight.shape
    if scheme == BLOCKWISE:
        blocks = _in_blocks(_in_blocks(wide).permute(1, 2, 0)).permute(2, 3, 0, 1)  # [N/128 128 K/128 128]
        scales = _scales(blocks.abs().amax(1))
        values = _to_e4m3(blocks, scales[:, None]).flatten(2).flatten(0, 1)
        return values[:outputs, :inputs].contiguous(), scales[..., 0]
    scales = _scales(wide.reshape(1, -1) if scheme == TENSOR else wide)
    return _to_e4m3(wide, scales), scales


# [... K] -> uint8 rows, as `packing` lays them out. `scale` is the static one of fp8-tensor.
quantize = define(
    "quantize(Tensor x, str scheme, int[] borders, Tensor? scale) -> Tensor",
    cpu=on_cpu,
    cuda=triton_form("quantize", "quantize"),
    fake=lambda x, scheme, borders, _: packing.packed_like(x, scheme, len(borders) - 1),
)
pack = define("pack(Tensor values, Tensor scales) -> Tensor", cpu=packing.pack, fake=packing.pack)
