"""A quantised activation as one uint8 tensor: each row holds its e4m3 values and then its fp32 scales.

So scales follow their rows through any gather, scatter or padding, and the collectives need not know of FP8.
"""

from typing import Any

import torch
from torch import Tensor

from samesum.core.numerics.fp8 import BLOCKWISE, TOKEN, scales_per_row


def scales_offset(width: int) -> int:
    """Return the byte at which a row's scales start, after `width` values."""
    return (width + 15) // 16 * 16


def packed_width(width: int, scales: int) -> int:
    """Return the bytes in a packed row. They fill whole cache lines, which TMA reads fastest."""
    return (scales_offset(width) + 4 * max(scales, 1) + 127) // 128 * 128


def packed_like(x: Tensor, scheme: Any, leaves: int = 1) -> Tensor:
    """Allocate room for `x` once it is quantised under `scheme`, or for `x` as it is if that is None."""
    if scheme is None:
        return x.new_empty(x.shape)
    width = packed_width(x.shape[-1], scales_per_row(scheme, x.shape[-1], leaves))
    return x.new_empty((*x.shape[:-1], width), dtype=torch.uint8)


def unpack(packed: Tensor, width: int, scales: int) -> tuple[Tensor, Tensor]:
    """Return views of the values [... width] and of the scales [... scales]."""
    first = scales_offset(width) // 4
    return packed.view(torch.float8_e4m3fn)[..., :width], packed.view(torch.float32)[..., first : first + scales]


def unpack_for(packed: Tensor, weight: Tensor, weight_scales: Tensor, leaves: int) -> tuple[Tensor, Tensor]:
    """Unpack the input of a matmul with this weight [N K], whose scales tell the scheme.

    They are [N], or by block they are [N K/128] or [N/128 K/128].
    """
    scheme = BLOCKWISE if weight_scales.dim() == 2 else TOKEN
    return unpack(packed, weight.shape[1], scales_per_row(scheme, weight.shape[1], leaves))


def pack(values: Tensor, scales: Tensor) -> Tensor:
    """Copy e4m3 values and their fp32 scales into one packed tensor, whose spare bytes are zero."""
    width = values.shape[-1]
    scale_count = scales.shape[-1]
    packed = values.new_empty((*values.shape[:-1], packed_width(width, scale_count)), dtype=torch.uint8).zero_()
    packed_values, packed_scales = unpack(packed, width, scale_count)
    packed_values.copy_(values)
    packed_scales.copy_(scales)
    return packed
