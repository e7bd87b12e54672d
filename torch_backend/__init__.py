"""The PyTorch path: ranks, collectives with a fixed order, Triton kernels and graph passes."""

from samesum.torch_backend import nn
from samesum.torch_backend.ops.checked.attention import attention, rope
from samesum.torch_backend.ops.checked.dense import add_norm, linear, norm, swiglu
from samesum.torch_backend.ops.checked.fp8 import quantize, quantize_weight, scaled_linear, scaled_matmul
from samesum.torch_backend.ops.checked.vocabulary import logprobs
from samesum.torch_backend.passes.backend import PassBackend
from samesum.torch_backend.ranks.group import Group
from samesum.torch_backend.ranks.launcher import Ranks, launch

__all__ = [
    "Group",
    "PassBackend",
    "Ranks",
    "add_norm",
    "attention",
    "launch",
    "linear",
    "logprobs",
    "nn",
    "norm",
    "quantize",
    "quantize_weight",
    "rope",
    "scaled_linear",
    "scaled_matmul",
    "swiglu",
]
