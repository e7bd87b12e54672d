"""A check of values. As an op, it also runs in a compiled graph."""

import zlib

import torch
from torch import Tensor

from samesum.core.errors import InputError
from samesum.torch_backend.comm.channel import CHANNELS
from samesum.torch_backend.ops.library import define


def _in_range(x: Tensor, stop: int, name: str, group: str) -> Tensor:
    if x.is_cuda and torch.cuda.is_current_stream_capturing():
        return x.clone()
    values = x.cpu().contiguous().numpy()
    if group:
        CHANNELS[group].peers.agree(f"{name}, {len(values)} with the checksum {zlib.crc32(values.data):08x}")
    if (outside := values[(values < 0) | (values >= stop)]).size:
        raise InputError(f"{name} hold {outside[0]}, which is out of range; use 0 to {stop - 1}")
    return x.clone()


# A copy of x. The ranks of `group`, if one is named, must all have the same. A CUDA graph has only the copy.
in_range = define(
    "in_range(Tensor x, SymInt stop, str name, str group) -> Tensor",
    cpu=_in_range,
    fake=lambda x, *_: torch.empty_like(x),
)
