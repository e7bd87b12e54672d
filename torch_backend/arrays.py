"""Converts between torch and NumPy, bit for bit. Neither library knows the other's bfloat16 or FP8."""

from functools import lru_cache
from typing import Any

import numpy as np
import torch

from samesum.core.arrays import as_numpy
from samesum.core.numerics.formats import dtype_name

INTEGERS = {1: torch.int8, 2: torch.int16, 4: torch.int32, 8: torch.int64}  # by their size in bytes


def describe(x: torch.Tensor) -> str:
    """Return a tensor's dtype and shape for a message, such as `bfloat16[4, 8]`."""
    return f"{dtype_name(x.dtype)}{list(x.shape)}"


def to_numpy(x: torch.Tensor) -> np.ndarray:
    """Return a tensor as a NumPy array on the host, with the same dtype and bits."""
    return as_numpy(x)


def to_torch(x: np.ndarray, device: torch.device | str = "cpu") -> torch.Tensor:
    """Return an array as a tensor with the same dtype and bits. On the CPU the two may share their memory."""
    bits = np.require(x, requirements=("C", "W")).view(f"i{x.itemsize}")
    return torch.from_numpy(bits).view(getattr(torch, x.dtype.name)).to(device)


def upload(x: np.ndarray, device: torch.device) -> torch.Tensor:
    """Do as `to_torch` for a small array, but queue the copy on the current stream, and do not wait for the GPU."""
    on_host = to_torch(x)
    return on_host.pin_memory().to(device, non_blocking=True) if device.type == "cuda" else on_host.to(device)


@lru_cache(maxsize=64)
def table_on(device: torch.device, values: tuple[Any, ...]) -> torch.Tensor:
    """Return the values as an int32 tensor on the device.

    It is cached, because each layer asks for the same few tables, and a copy from the host would wait for the GPU.
    """
    return torch.tensor(values, dtype=torch.int32, device=device)
