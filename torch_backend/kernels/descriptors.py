"""Makes TMA descriptors without Triton's checks, which take longer than the rest of a launch.

The callers have chosen the blocks, and have checked the tensors with `suits_tma` or made them. The CUDA driver still
refuses a tensor that is not aligned.
"""

from typing import Any

import torch
from triton.experimental.gluon.nvidia import hopper
from triton.tools import tensor_descriptor


def for_triton(x: torch.Tensor, block_shape: list[int]) -> Any:
    """Return a descriptor with which a Triton kernel moves blocks of `x`."""
    descriptor = object.__new__(tensor_descriptor.TensorDescriptor)
    descriptor.__dict__ = {"base": x, "shape": x.shape, "strides": x.stride(), "block_shape": block_shape}
    return descriptor


def for_gluon(x: torch.Tensor, block_shape: list[int], layout: Any) -> Any:
    """Return a descriptor with which a Gluon kernel moves blocks of `x`, to or from shared memory in this layout."""
    descriptor = object.__new__(hopper.TensorDescriptor)
    descriptor.__dict__ = {
        "base": x,
        "shape": x.shape,
        "strides": x.stride(),
        "block_shape": block_shape,
        "layout": layout,
    }
    return descriptor
