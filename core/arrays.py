"""Arrays of any of the three libraries, and the state dicts that trainers hold, as NumPy's."""

import sys
from collections.abc import Iterator
from typing import Any

import numpy as np

from samesum.core.errors import InputError
from samesum.core.model.updates import gathered, named_tensors
from samesum.core.numerics.formats import dtype_name


def as_numpy(x: Any) -> np.ndarray:
    """Return an array as NumPy's, with the same bits. Torch's go through integers: NumPy cannot read bf16 or FP8."""
    if (torch := sys.modules.get("torch")) and isinstance(x, torch.Tensor):
        integer_dtype = getattr(torch, f"int{8 * x.itemsize}")
        return x.detach().cpu().view(integer_dtype).numpy().view(dtype_name(x.dtype))
    return np.asarray(x)


def is_on_a_gpu(x: Any) -> bool:
    """Say whether an array is on a GPU. A JAX array counts only if it is on exactly one."""
    if (jax := sys.modules.get("jax")) and isinstance(x, jax.Array):
        return [device.platform for device in x.devices()] == ["gpu"]
    return getattr(x, "is_cuda", False)


def named_arrays(weights: Any) -> Iterator[tuple[str, np.ndarray]]:
    """Yield each name and tensor of `weights`, as a NumPy array. Only one is gathered at a time."""
    for name, tensor in named_tensors(weights):
        try:
            array = as_numpy(gathered(tensor))
        except (TypeError, ValueError, RuntimeError) as error:
            raise InputError(f"tensor {name}, a {type(tensor).__name__}, cannot be read: {error}") from None
        yield name, array
