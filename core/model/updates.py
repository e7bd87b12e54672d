"""New weights for a model that is running. They go through files, so that each rank reads only its shard."""

import uuid
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np

from samesum.core.errors import InputError, require_choice, warn
from samesum.core.model.checkpoint import Checkpoint
from samesum.core.model.names import under_our_names
from samesum.core.model.storage import FLOATS, Stored, require_tensor, same_values
from samesum.core.model.tensors import EMBEDDING, HEAD, tensor_shapes
from samesum.core.numerics.formats import as_bits

_STORED_AS = {name: stored for stored, name in FLOATS.items()}


def named_tensors(given: Any) -> Iterator[tuple[str, Any]]:
    """From a mapping, pairs of names and tensors, or a module. A DTensor is gathered."""
    given = given.state_dict() if hasattr(given, "state_dict") else given
    if isinstance(given, str) or not isinstance(given, Iterable):
        raise InputError(f"the weights are a {type(given).__name__}; give a state dict, or pairs of names and tensors")
    count = 0
    for pair in given.items() if isinstance(given, Mapping) else given:
        if not (isinstance(pair, tuple | list) and len(pair) == 2 and isinstance(pair[0], str)):
            raise InputError(f"the weights hold a {type(pair).__name__} without a name; give named_parameters()")
        (name, tensor), count = pair, count + 1
        if getattr(tensor, "is_meta", False):
            raise InputError(f"tensor {name} is on the meta device, so it has no values")
        yield name, tensor.detach().full_tensor() if hasattr(tensor, "full_tensor") else tensor
    if not count and isinstance(given, Iterator):
        raise InputError("the iterator gave no weights; it may have been used up")


def _write(tensors: Iterable[tuple[str, np.ndarray]], path: Path) -> dict[str, Stored]:
    found: dict[str, Stored] = {}
    with path.open("wb") as file:
        for name, values in tensors:
            require_choice(f"tensor {name}: dtype", values.dtype.name, _STORED_AS)
            if name in found:
                raise InputError(f"tensor {name} is given twice")
            if not values.size:
                raise InputError(
                    f"tensor {name} is empty, as DeepSpeed's ZeRO-3 leaves it; gather the parameters first"
                )
            found[name] = Stored(path, file.tell(), _STORED_AS[values.dtype.name], values.shape)
            as_bits(values).tofile(file)
    return found


def _checked(found: dict[str, Stored], checkpoint: Checkpoint) -> dict[str, Stored]:
    found, shapes = under_our_names(found, checkpoint.spec), dict(tensor_shapes(checkpoint.spec))
    if checkpoint.spec.tied_head and (head := found.pop(HEAD, None)):
        embedding = found.setdefault(EMBEDDING, head)
        if embedding.shape != head.shape or not same_values(embedding, head):
            raise InputError(f"tensor {HEAD} differs from {EMBEDDING}, but this model ties them")
    for name in found:
        if name not in shapes:
            raise InputError(f"{checkpoint.name} has no tensor {name}")
        require_tensor(found, name, shapes[name])
    if shapes.keys() - found.keys() == {HEAD}:
        warn(f"the weights have every tensor but {HEAD}, which {checkpoint.name} does not tie; it keeps its old one")
    return found


def updated(checkpoint: Checkpoint, tensors: Iterable[tuple[str, np.ndarray]], folder: Path) -> Checkpoint:
    """With these tensors in place of its own. Files in `folder` that the result does not need are removed."""
    try:
        new = _checked(_write(tensors, folder / uuid.uuid4().hex), checkpoint)
        checkpoint = replace(checkpoint, updates=checkpoint.updates | new)
    except OSError as error:
        raise InputError(f"cannot write the new weights to {folder}: {error.strerror}; set TMPDIR") from None
    finally:
        for path in set(folder.iterdir()) - {stored.path for stored in checkpoint.updates.values()}:
            path.unlink()
    return checkpoint
