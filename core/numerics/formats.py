"""The floating-point formats, by name."""

from typing import Any

import ml_dtypes
import numpy as np

DTYPES: dict[str, np.dtype] = {
    "float32": np.dtype(np.float32),
    "bfloat16": np.dtype(ml_dtypes.bfloat16),
    "float16": np.dtype(np.float16),
}


def dtype_name(dtype: Any) -> str:
    """Return the name of a NumPy, JAX or torch dtype, which is the same for all three."""
    return str(np.dtype(dtype) if isinstance(dtype, type) else dtype).removeprefix("torch.")


def finfo(name: str) -> Any:
    return ml_dtypes.finfo(np.dtype(name))


def as_bits(x: np.ndarray) -> np.ndarray:
    """View an array as unsigned integers of the same size."""
    return x.view(f"u{x.dtype.itemsize}")


def tensor_bytes(values: np.ndarray) -> memoryview:
    """Return an array's elements as a file holds them, one row after the other."""
    return as_bits(np.ascontiguousarray(values)).data


def ceil_div(a: int, b: int) -> int:
    return -(-a // b)


def next_power_of_two(n: int) -> int:
    """Return the smallest power of two that is at least `n`."""
    return 1 << max(n - 1, 0).bit_length()
