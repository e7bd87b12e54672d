"""Conversions of users' arrays on their way into the reference and out of it.

An eager call slices and joins them in NumPy, which moves bits unchanged and compiles nothing. A traced call runs the
same code with JAX's functions.
"""

import math
from collections.abc import Callable, Collection
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.typing import ArrayLike

from samesum.core.errors import require_choice
from samesum.core.numerics.formats import DTYPES, ceil_div, next_power_of_two
from samesum.jax_reference import ieee
from samesum.jax_reference.staging import is_staging


class _ArrayModule:
    """Stands for `jax.numpy` while a program is traced, and for NumPy otherwise."""

    def __getattr__(self, name: str) -> Any:
        return getattr(jnp if is_staging() else np, name)


xp = _ArrayModule()


def for_each(count: int, compute: Callable[[Any], ArrayLike]) -> Any:
    """Stack `compute(index)` for each index below `count`. A traced program holds one copy of `compute`."""
    if is_staging():
        return lax.map(compute, jnp.arange(count))
    return np.stack([np.asarray(compute(index)) for index in range(count)])


def to_float64(x: ArrayLike) -> Array:
    """Widen an array of any float format to float64, exactly."""
    if is_staging():
        array = jnp.asarray(x)
        return array if array.dtype == np.float64 else ieee.widen(array)
    with np.errstate(invalid="ignore"):
        return on_cpu(np.asarray(x).astype(np.float64), ["float64"])


def to_dtype(x: ArrayLike, dtype: str) -> Array:
    """Convert an array to `dtype`. Its values must be numbers of `dtype` already."""
    if is_staging():
        array = jnp.asarray(x)
        return array if array.dtype == dtype else ieee.narrow(to_float64(array), dtype)
    with np.errstate(invalid="ignore"):
        return on_cpu(np.asarray(x).astype(np.float32).astype(dtype), [dtype])


def on_cpu(x: ArrayLike, dtypes: Collection[str] = DTYPES) -> Array:
    """Return a NumPy or JAX array as a JAX array with the same bits, or raise `InputError` if it has none of `dtypes`.

    A traced array stays on its program's device. Any other is put on the CPU but not committed to it, so the user's
    program may take it to its own devices.
    """
    array = x if isinstance(x, Array) else np.asarray(x)
    require_choice("dtype", array.dtype.name, dtypes)
    if is_staging():
        return jnp.asarray(array)
    if isinstance(array, Array) and not array.committed and array.device == jax.devices("cpu")[0]:
        return array
    with jax.default_device(jax.devices("cpu")[0]):
        return jax.device_put(np.asarray(array))


def as_float32(x: Any) -> Any:
    """Round a scale, which may be of any float type or a Python number, to float32."""
    if isinstance(x, jax.core.Tracer):
        return x if x.dtype == np.float32 else to_dtype(ieee.rounded(to_float64(x)), "float32")
    return xp.asarray(np.asarray(x, np.float32))


def pad_rows(x: Any, least: int = 16) -> Any:
    """Pad with rows of zeros to one of a few row counts, because each new shape is compiled anew. A trace pads none."""
    if is_staging():
        return x
    rows = min(next_power_of_two(max(len(x), least)), ceil_div(len(x), 128) * 128)
    return np.pad(x, [(0, rows - len(x))] + [(0, 0)] * (x.ndim - 1))


def flat_rows(x: ArrayLike) -> Any:
    """Merge the leading dimensions: [... n] -> [rows n]."""
    *others, width = np.shape(x)
    return xp.asarray(x).reshape(math.prod(others), width)


def as_rows(x: ArrayLike) -> Array:
    """Return [... n] as [rows n] in float64, with padded rows."""
    return to_float64(pad_rows(flat_rows(x)))


def from_rows(rows: ArrayLike, like: tuple[int, ...], dtype: str) -> Array:
    """Undo `as_rows` for an array of shape `like`, and convert to `dtype`. The rows may have another width."""
    leading = like[:-1]
    real_rows = xp.asarray(rows)[: math.prod(leading)]
    return to_dtype(real_rows.reshape(*leading, np.shape(rows)[-1]), dtype)
