"""Converts arrays by DLPack. Both libraries then see the same memory, and JAX assumes that nobody writes to it."""

from typing import Any

import jax
import numpy as np
import torch

from samesum.core.errors import InputError
from samesum.jax_reference.arrays import on_cpu
from samesum.torch_backend import arrays


def _one_to_jax(x: Any) -> Any:
    if isinstance(x, np.ndarray | np.generic):
        return jax.device_put(x)
    if not isinstance(x, torch.Tensor):
        return x
    if x.is_meta or x.layout != torch.strided or hasattr(x, "full_tensor"):
        raise InputError(f"a {type(x).__name__} on {x.device} with layout {x.layout} has no dense values of its own")
    try:
        with torch.cuda.device_of(x):  # torch exports a tensor only while its GPU is the current one
            array = jax.dlpack.from_dlpack(x.detach().resolve_conj().resolve_neg().contiguous())
    except (RuntimeError, BufferError) as error:
        raise InputError(f"JAX cannot take {arrays.describe(x)} on {x.device}: {error}") from None
    return on_cpu(array, [array.dtype.name]) if x.is_cpu else array  # uncommitted, so that it can go to a mesh


def to_jax(tree: Any) -> Any:
    """Convert each torch or NumPy array of a pytree to a JAX array with the same bits, also for 64-bit dtypes.

    A tensor is copied only if it is not contiguous or not aligned, so do not write to it afterwards.

    Args:
        tree: An array, or a pytree that holds arrays. Other leaves stay as they are.

    Raises:
        InputError: A tensor is sparse, distributed or on the meta device, or JAX cannot take it.
    """
    with jax.enable_x64():
        return jax.tree.map(_one_to_jax, tree)


def _one_to_torch(x: Any) -> Any:
    if isinstance(x, jax.core.Tracer):
        raise InputError("a traced array has no values yet; wrap the torch function in interop.from_torch")
    if isinstance(x, np.ndarray | np.generic):
        return arrays.to_torch(np.asarray(x))
    if not isinstance(x, jax.Array):
        return x
    if len(x.devices()) > 1:
        x = jax.device_put(x, min(x.devices(), key=lambda device: device.id))
    return torch.from_dlpack(x)


def to_torch(tree: Any) -> Any:
    """Convert each JAX or NumPy array of a pytree to a tensor with the same bits.

    A JAX array is copied only if it lies on several devices, so do not write to the tensor.

    Args:
        tree: An array, or a pytree that holds arrays. Other leaves stay as they are.

    Raises:
        InputError: An array is being traced, as under `jit`. Use `from_torch` there.
    """
    with jax.enable_x64():
        return jax.tree.map(_one_to_torch, tree)
