"""Users' arrays, on their way into the reference and out.

An eager call cuts and joins them in NumPy, which moves bits as they are and compiles nothing. The same code is traced
with JAX's functions.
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


class _Mover:
    """`jax.numpy` while a program is traced, and otherwise NumPy."""

    def __getattr__(self, name: str) -> Any:
        return getattr(jnp if is_staging() else np, name)


xp = _Mover()


def for_each(count: int, compute: Callable[[Any], ArrayLike]) -> Any:
    """The results for 0, 1, ..., stacked. A traced program gets one copy of `compute`."""
    if is_staging():
        return lax.map(compute, jnp.arange(count))
    return np.stack([np.asarray(compute(index)) for index in range(count)])


def to_float64(x: ArrayLike) -> Array:
    if is_staging():
        return given if (given := jnp.asarray(x)).dtype == np.float64 else ieee.widen(given)
    with np.errstate(invalid="ignore"):
        return on_cpu(np.asarray(x).astype(np.float64), ["float64"])


def to_dtype(x: ArrayLike, dtype: str) -> Array:
    """From an array that holds numbers of `dtype`."""
    if is_staging():
        return given if (given := jnp.asarray(x)).dtype == dtype else ieee.narrow(to_float64(given), dtype)
    with np.errstate(invalid="ignore"):
        return on_cpu(np.asarray(x).astype(np.float32).astype(dtype), [dtype])


def on_cpu(x: ArrayLike, dtypes: Collection[str] = DTYPES) -> Array:
    """A NumPy or JAX array as a JAX array with the same bits. A traced one stays on its program's device.

    It is not committed to the CPU, so the user's program may take it to its own devices.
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
    """A scale, of any float type or a Python number."""
    if isinstance(x, jax.core.Tracer):
        return x if x.dtype == np.float32 else to_dtype(ieee.rounded(to_float64(x)), "float32")
    return xp.asarray(np.asarray(x, np.float32))


def pad_rows(x: Any, least: int = 16) -> Any:
    """Pads to one of a few row counts, because each new shape is compiled anew."""
    if is_staging():
        return x
    rows = min(next_power_of_two(max(len(x), least)), ceil_div(len(x), 128) * 128)
    return np.pad(x, [(0, rows - len(x))] + [(0, 0)] * (x.ndim - 1))


def flat_rows(x: ArrayLike) -> Any:
    """[... n] -> [rows n]"""
    *others, width = np.shape(x)
    return xp.asarray(x).reshape(math.prod(others), width)


def as_rows(x: ArrayLike) -> Array:
    """[... n] -> [rows n] in float64, with padded rows."""
    return to_float64(pad_rows(flat_rows(x)))


def from_rows(rows: ArrayLike, like: tuple[int, ...], dtype: str) -> Array:
    """Undoes `as_rows` of an array of shape `like`. The rows may have another width."""
    return to_dtype(xp.asarray(rows)[: math.prod(like[:-1])].reshape(*like[:-1], np.shape(rows)[-1]), dtype)
