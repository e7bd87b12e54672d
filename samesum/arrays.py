"""Arrays of any of the three libraries, and the state dicts that trainers hold, as NumPy's."""

import sys
from collections.abc import Iterator
from typing import Any

import numpy as np

from samesum.core.errors import InputError
from samesum.core.model.updates import named_tensors


def as_numpy(x: Any) -> np.ndarray:
    if "torch" in sys.modules and isinstance(x, sys.modules["torch"].Tensor):
        from samesum.torch_backend.arrays import to_numpy

        return to_numpy(x)
    return np.asarray(x)


def named_arrays(given: Any) -> Iterator[tuple[str, np.ndarray]]:
    """Only one tensor is held whole at a time."""
    for name, tensor in named_tensors(given):
        try:
            array = as_numpy(tensor)
        except (TypeError, ValueError, RuntimeError) as error:
            raise InputError(f"tensor {name}, a {type(tensor).__name__}, cannot be read: {error}") from None
        yield name, array
