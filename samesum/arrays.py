"""Arrays of any of the three libraries, and the state dicts that trainers hold, as NumPy's."""

import sys
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

import numpy as np

from samesum.core.errors import InputError


def as_numpy(x: Any) -> np.ndarray:
    if "torch" in sys.modules and isinstance(x, sys.modules["torch"].Tensor):
        from samesum.torch_backend.arrays import to_numpy

        return to_numpy(x)
    return np.asarray(x)


def _whole(name: str, tensor: Any) -> np.ndarray:
    if getattr(tensor, "is_meta", False):
        raise InputError(f"tensor {name} is on the meta device, so it has no values")
    if hasattr(tensor, "full_tensor"):  # a DTensor
        tensor = tensor.detach().full_tensor()
    try:
        return as_numpy(tensor)
    except (TypeError, ValueError, RuntimeError) as error:
        raise InputError(f"tensor {name}, a {type(tensor).__name__}, cannot be read: {error}") from None


def named_arrays(given: Any) -> Iterator[tuple[str, np.ndarray]]:
    """From a mapping, pairs of names and tensors, or a module. Only one tensor is held whole at a time."""
    given = given.state_dict() if hasattr(given, "state_dict") else given
    if isinstance(given, str) or not isinstance(given, Iterable):
        raise InputError(f"the weights are a {type(given).__name__}; give a state dict, or pairs of names and tensors")
    count = 0
    for pair in given.items() if isinstance(given, Mapping) else given:
        if not (isinstance(pair, tuple | list) and len(pair) == 2 and isinstance(pair[0], str)):
            raise InputError(f"the weights hold a {type(pair).__name__} without a name; give named_parameters()")
        count += 1
        yield pair[0], _whole(*pair)
    if not count and isinstance(given, Iterator):
        raise InputError("the iterator gave no weights; it may have been used up")
