"""Users' arrays, on their way into the reference."""

from collections.abc import Collection

import jax
import numpy as np
from jax import Array
from jax.typing import ArrayLike

from samesum.core.errors import require_choice
from samesum.core.numerics.formats import DTYPES
from samesum.jax_reference import ieee

to_float64 = jax.jit(ieee.widen)
to_dtype = jax.jit(ieee.narrow, static_argnames="dtype")


def on_cpu(x: ArrayLike, dtypes: Collection[str] = DTYPES) -> Array:
    """A NumPy or JAX array as a JAX array on the CPU, with the same bits."""
    array = x if isinstance(x, Array) else np.asarray(x)
    require_choice("dtype", array.dtype.name, dtypes)
    return jax.device_put(array, jax.devices("cpu")[0])
