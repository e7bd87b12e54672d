"""Quantises activations and weights to FP8. Weights are quantised with plain torch ops, on a GPU too."""

from collections.abc import Sequence

import torch
from torch import Tensor
from torch.nn.functional import pad

from samesum.core.numerics.formats import ceil_div
from samesum.core.numerics.fp8 import BLOCK, BLOCKWISE, LARGEST, LEAST_MAGNITUDE, TENSOR
from samesum.torch_backend import packing
from samesum.torch_backend.ops.library import define, triton_form


def scales_of(x: Tensor) -> Tensor:
    """Return the scale that takes each row's largest magnitude to the largest e4m3 number: [... n] -> [... 1]."""
    largest = pad(x.abs(), (0, 1), value=LEAST_MAGNITUDE).amax(-1, keepdim=True)
    return largest / torch.full_like(largest, LARGEST)  # given a scalar, CUDA would multiply by its reciprocal


def to_e4m3(x: Tensor, scales: Tensor) -> Tensor:
    """Divide by the scales, and round to e4m3 with saturation."""
    return (x / scales.expand_as(x)).clamp(-LARGEST, LARGEST).to(torch.float8_e4m3fn)


def in_blocks(x: Tensor) -> Tensor:
    """Cut the last dimension into blocks, and fill the last of them with zeros: [... n] -> [... ceil(n / 128) 128]."""
    block_count = ceil_div(x.shape[-1], BLOCK)
    return pad(x, (0, -x.shape[-1] % BLOCK)).unflatten(-1, (block_count, BLOCK))


def quantize_weight(weight: Tensor, scheme: str) -> tuple[Tensor, Tensor]:
    """Return a weight's e4m3 values [N K], and its fp32 scales in the shape that `fp8.weight_scale_shape` gives."""
    wide = weight.float()
    if scheme == BLOCKWISE:
        outputs, inputs = weight.shape
        column_blocks = in_blocks(wide).permute(1, 2, 0)  # [K/128 128 N]
        blocks = in_blocks(column_blocks).permute(2, 3, 0, 1)  # [N/128 128 K/128 128]
        scales = scales_of(blocks.abs().amax(1))
        values = to_e4m3(blocks, scales[:, None]).flatten(2).flatten(0, 1)
        return values[:outputs, :inputs].contiguous(), scales[..., 0]
    scales = scales_of(wide.reshape(1, -1) if scheme == TENSOR else wide)
    return to_e4m3(wide, scales), scales


def on_cpu(x: Tensor, scheme: str, borders: Sequence[int], scale: Tensor | None) -> Tensor:
    """Compute `quantize`."""
    wide = x.float()
    if scheme == BLOCKWISE:
        blocks = in_blocks(wide)
        block_scales = scales_of(blocks)
        values = to_e4m3(blocks, block_scales).flatten(-2)[..., : x.shape[-1]]
        return packing.pack(values, block_scales[..., 0])
    leaves = wide.tensor_split(list(borders[1:-1]), dim=-1)
    if scale is None:
        leaf_scales = [scales_of(leaf) for leaf in leaves]
    else:
        leaf_scales = [scale.reshape(()).expand(*x.shape[:-1], 1)] * len(leaves)
    leaf_values = list(map(to_e4m3, leaves, leaf_scales))
    return packing.pack(torch.cat(leaf_values, dim=-1), torch.cat(leaf_scales, dim=-1))


def _fake(x: Tensor, scheme: str, borders: Sequence[int], *_: object) -> Tensor:
    return packing.packed_like(x, scheme, leaves=len(borders) - 1)


# Quantises activations [... K] to uint8 rows of e4m3 values and fp32 scales, as `packing` lays them out.
# In fp8-block a row has a scale for each 128 columns, and otherwise one for each leaf between two `borders`.
# `scale` is the static scale of fp8-tensor, which every leaf then takes.
quantize = define(
    "quantize(Tensor x, str scheme, int[] borders, Tensor? scale) -> Tensor",
    cpu=on_cpu,
    cuda=triton_form("quantize", "quantize"),
    fake=_fake,
)

# Copies e4m3 values [... K] and their fp32 scales [... n] into the uint8 rows that `quantize` would return.
pack = define("pack(Tensor values, Tensor scales) -> Tensor", cpu=packing.pack, fake=packing.pack)
