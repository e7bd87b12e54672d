"""A rank's part of an FP8 weight, as it is when the weight is quantised whole."""

import torch
from torch import Tensor

from samesum.core.numerics.formats import ceil_div
from samesum.core.numerics.fp8 import BLOCK, BLOCKWISE, TENSOR, TOKEN
from samesum.torch_backend.arrays import to_torch
from samesum.torch_backend.nn.readers import Reader
from samesum.torch_backend.ops.matmuls.quantize import quantize_weight


def _whole_blocks(part: slice) -> slice:
    return slice(part.start // BLOCK * BLOCK, ceil_div(part.stop, BLOCK) * BLOCK)


def read_in_fp8(
    reader: Reader, projection: str, scheme: str, like: Tensor, rows: slice, columns: slice
) -> tuple[Tensor, Tensor]:
    """The values, and scales for each of their rows. `like` has the dtype that a weight is first rounded to."""
    outputs, inputs = reader.shapes[name := f"{projection}.weight"]
    if (stored := reader.stored_scales(projection)) is not None:
        values, scales, top, left = reader.read(name, like, rows, columns), to_torch(stored, like.device), 0, 0
        each = 1 if len(scales) == outputs else BLOCK if scheme == BLOCKWISE else outputs
    else:  # read all that shares a scale with our part
        each = {TENSOR: outputs, TOKEN: 1, BLOCKWISE: BLOCK}[scheme]
        across = _whole_blocks(columns) if scheme == BLOCKWISE else slice(0, inputs)
        down = slice(0, outputs) if scheme == TENSOR else _whole_blocks(rows)
        values, scales = quantize_weight(reader.read(name, like, down, across), scheme)
        top, left = down.start, across.start
        values = values[rows.start - top : rows.stop - top, columns.start - left : columns.stop - left]
    scales = scales[(torch.arange(rows.start, rows.stop, device=like.device) - top) // each]
    blocks = slice(ceil_div(columns.start - left, BLOCK), ceil_div(columns.stop - left, BLOCK))
    return values, scales[:, blocks] if scheme == BLOCKWISE else scales[:, 0]
