"""Passes arrays and functions between JAX and PyTorch. Importing this loads both."""

from samesum.interop.arrays import to_jax, to_torch
from samesum.interop.functions import from_torch

__all__ = ["from_torch", "to_jax", "to_torch"]
