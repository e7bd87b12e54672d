"""A check of values. As an op, it also runs in a compiled graph."""

import torch
from torch import Tensor

from samesum.core.errors import InputError
from samesum.torch_backend.ops.library import define


def _in_range(x: Tensor, stop: int, name: str) -> Tensor:
    capturing = x.is_cuda and torch.cuda.is_current_stream_capturing()
    if not capturing and (outside := x[(x < 0) | (x >= stop)]).numel():
        raise InputError(f"{name} hold {outside[0].item()}, which is out of range; use 0 to {stop - 1}")
    return x.clone()


# A copy of x. It waits for the GPU, so a CUDA graph has only the copy.
in_range = define(
    "in_range(Tensor x, SymInt stop, str name) -> Tensor", cpu=_in_range, fake=lambda x, *_: torch.empty_like(x)
)
