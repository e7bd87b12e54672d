"""Users' arrays, on their way into the reference."""

import math
from collections.abc import Collection

import jax
import numpy as np
from jax import Array
from jax.typing import ArrayLike

from samesum.core.errors import require_choice
from samesum.core.numerics.formats import DTYPES, ceil_div, next_power_of_two


def to_float64(x: ArrayLike) -> Array:
    """NumPy converts subnormals exactly, and compiles nothing."""
    with np.errstate(invalid="ignore"):
        return on_cpu(np.asarray(x).astype(np.float64), ["float64"])


def to_dtype(x: ArrayLike, dtype: str) -> Array:
    """From float64 that holds numbers of `dtype`."""
    with np.errstate(invalid="ignore"):
        return on_cpu(np.asarray(x).astype(np.float32).astype(dtype), [dtype])


def on_cpu(x: ArrayLike, dtypes: Collection[str] = DTYPES) -> Array:
    """A NumPy or JAX array as a JAX array on the CPU, with the same bits."""
    array = x if isinstance(x, Array) else np.asarray(x)
    require_choice("dtype", array.dtype.name, dtypes)
    return jax.device_put(array, jax.devices("cpu")[0])


def pad_rows(x: np.ndarray, least: int = 16) -> np.ndarray:
    """Pads to one of a few row counts, because each new shape is compiled anew."""
    rows = min(next_power_of_two(max(len(x), least)), ceil_div(len(x), 128) * 128)
    return np.pad(x, [(0, rows - len(x))] + [(0, 0)] * (x.ndim - 1))


def as_rows(x: ArrayLike) -> Array:
    """[... n] -> [rows n] in float64, with padded rows."""
    x = np.asarray(x)
    return to_float64(pad_rows(x.reshape(math.prod(x.shape[:-1]), x.shape[-1])))


def from_rows(rows: ArrayLike, like: tuple[int, ...], dtype: str) -> Array:
    """Undoes `as_rows` of an array of shape `like`. The rows may have another width."""
    rows = np.asarray(rows)
    return to_dtype(rows[: math.prod(like[:-1])].reshape(*like[:-1], rows.shape[-1]), dtype)
