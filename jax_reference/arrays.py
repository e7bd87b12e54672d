"""Users' arrays, on their way into the reference."""

from collections.abc import Collection

import jax
import numpy as np
from jax import Array
from jax.typing import ArrayLike

from samesum.core.errors import require_choice
from samesum.core.numerics.formats import DTYPES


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
