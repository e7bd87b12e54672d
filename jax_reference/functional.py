"""The model's local ops on users' arrays. `torch_backend` has the same names."""

import numpy as np
from jax import Array
from jax.typing import ArrayLike

from samesum.core.errors import InputError, require_choice
from samesum.core.model.shards import leaf_borders
from samesum.core.numerics.constants import MLP_UNIT
from samesum.jax_reference import ieee
from samesum.jax_reference.arrays import as_rows, from_rows, on_cpu, to_dtype, to_float64
from samesum.jax_reference.collectives import all_reduce
from samesum.jax_reference.dots import ARITHMETICS
from samesum.jax_reference.gradients import without_backward
from samesum.jax_reference.model import layers


def checked_like(name: str, array: ArrayLike, shape: tuple[int, ...], dtype: np.dtype) -> Array:
    given = on_cpu(array)
    if (given.shape, given.dtype) != (shape, dtype):
        raise InputError(f"{name} is {given.dtype}{list(given.shape)}; give {dtype}{list(shape)}")
    return given


def checked_rows(x: ArrayLike) -> Array:
    rows = on_cpu(x)
    if not rows.ndim:
        raise InputError("x has no dimensions; give [..., width]")
    return rows


@without_backward
@ieee.float64_on_cpu()
def linear(
    x: ArrayLike,
    weight: ArrayLike,
    *,
    bias: ArrayLike | None = None,
    leaves: int = 1,
    unit: int = MLP_UNIT,
    arithmetic: str = "hopper",
) -> Array:
    """[..., K] and a weight [N, K] -> [..., N]. K is cut into 1, 2, 4 or 8 `leaves`, which meet pairwise.

    The cuts fall on multiples of `unit`. The model's `o_proj` has its head size there.
    """
    require_choice("arithmetic", arithmetic, ARITHMETICS)
    x, outputs = checked_rows(x), len(checked_rows(weight))
    weight = checked_like("the weight", weight, (outputs, x.shape[-1]), x.dtype)
    bias = None if bias is None else checked_like("the bias", bias, (outputs,), x.dtype)
    chains = layers.partials(as_rows(x), weight, bias, leaf_borders(x.shape[-1], leaves, None, unit), arithmetic)
    return from_rows(all_reduce(to_dtype(chains, x.dtype.name), order="pairwise-narrow"), x.shape, x.dtype.name)


@without_backward
@ieee.float64_on_cpu()
def norm(x: ArrayLike, weight: ArrayLike, *, eps: float = 1e-5) -> Array:
    """RMSNorm over the last dimension."""
    x = checked_rows(x)
    normed = layers.norm(as_rows(x), checked_like("the weight", weight, x.shape[-1:], x.dtype), eps)
    return from_rows(normed, x.shape, x.dtype.name)


@without_backward
@ieee.float64_on_cpu()
def add_norm(x: ArrayLike, residual: ArrayLike, weight: ArrayLike, *, eps: float = 1e-5) -> tuple[Array, Array]:
    """The RMSNorm of x + residual, and that sum."""
    x = checked_rows(x)
    residual, weight = (
        checked_like("the residual", residual, x.shape, x.dtype),
        checked_like("the weight", weight, x.shape[-1:], x.dtype),
    )
    normed, total = layers.add_norm(as_rows(x), as_rows(residual), weight, eps)
    return from_rows(normed, x.shape, x.dtype.name), from_rows(total, x.shape, x.dtype.name)


@without_backward
@ieee.float64_on_cpu()
def swiglu(x: ArrayLike) -> Array:
    """[..., 2F], the gate first -> silu(gate) * up, [..., F]."""
    x = checked_rows(x)
    if x.shape[-1] % 2:
        raise InputError(f"the width is {x.shape[-1]}; give the gate and the up projection side by side")
    return to_dtype(layers.swiglu(*np.split(to_float64(x), 2, axis=-1), x.dtype.name), x.dtype.name)
