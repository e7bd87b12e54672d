"""Checks that indices are in range. The check is an op, so that it also runs in a compiled graph."""

import zlib

import torch
from torch import Tensor

from samesum.core.errors import InputError
from samesum.torch_backend.comm.channel import CHANNELS
from samesum.torch_backend.ops.library import define


def _check_on_host(x: Tensor, stop: int, name: str, group: str) -> Tensor:
    """Check the values of `x` on the host, unless a CUDA graph is being captured, and return a copy."""
    if x.is_cuda and torch.cuda.is_current_stream_capturing():
        return x.clone()
    values = x.cpu().contiguous().numpy()
    if group:
        CHANNELS[group].peers.agree(f"{name}, {len(values)} with the checksum {zlib.crc32(values.data):08x}")
    outside = values[(values < 0) | (values >= stop)]
    if outside.size:
        raise InputError(f"{name} hold {outside[0]}, which is out of range; use 0 to {stop - 1}")
    return x.clone()


def _fake(x: Tensor, *_: object) -> Tensor:
    return torch.empty_like(x)


# Returns a copy of the integers x, or raises an `InputError` that calls them `name` if one is outside [0, stop).
# If `group` is not empty, all of its ranks must have the same x. A CUDA graph makes the copy, and checks nothing.
in_range = define(
    "in_range(Tensor x, SymInt stop, str name, str group) -> Tensor",
    cpu=_check_on_host,
    fake=_fake,
)
