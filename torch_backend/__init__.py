"""The PyTorch path: ranks, collectives with a fixed order, and Triton kernels."""

from samesum.torch_backend.comm.group import Group
from samesum.torch_backend.ranks.launcher import Ranks, launch

__all__ = ["Group", "Ranks", "launch"]
