"""New weights for a model that is running. Those on the host go through a file, of which a rank reads its shard."""

import re
import uuid
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np

from samesum.core.errors import InputError, require_choice, warn
from samesum.core.model.checkpoint import Checkpoint
from samesum.core.model.names import under_our_names
from samesum.core.model.storage import STORED_AS, Stored, require_tensor, same_values
from samesum.core.model.tensors import EMBEDDING, HEAD, SELECTION_BIAS, tensor_shapes
from samesum.core.model.tied_head import merge_head
from samesum.core.numerics.formats import dtype_name, tensor_bytes


def named_tensors(weights: Any) -> Iterator[tuple[str, Any]]:
    """Yield the names and tensors of a mapping, a module, or an iterable of such pairs."""
    if hasattr(weights, "state_dict"):
        weights = weights.state_dict()
    if isinstance(weights, str) or not isinstance(weights, Iterable):
        kind = type(weights).__name__
        raise InputError(f"the weights are a {kind}; give a state dict, or pairs of names and tensors")
    is_empty = True
    for pair in weights.items() if isinstance(weights, Mapping) else weights:
        if not (isinstance(pair, tuple | list) and len(pair) == 2 and isinstance(pair[0], str)):
            raise InputError(f"the weights hold a {type(pair).__name__} without a name; give named_parameters()")
        name, tensor = pair
        is_empty = False
        if isinstance(tensor, Mapping):
            raise InputError(f"the weights are nested under {name}; give the model, or its state_dict()")
        if getattr(tensor, "is_meta", False):
            raise InputError(f"tensor {name} is on the meta device, so it has no values")
        yield name, tensor
    if is_empty and isinstance(weights, Iterator):
        raise InputError("the iterator gave no weights; it may have been used up")


def gathered(tensor: Any) -> Any:
    """Return a DTensor whole, and any other tensor as it is. Every process of a DTensor's mesh must call this."""
    return tensor.detach().full_tensor() if hasattr(tensor, "full_tensor") else tensor


def note_tensor(tensors: dict[str, Stored], name: str, tensor: Any, path: Path = Path(), offset: int = 0) -> None:
    """Check a tensor, and enter its dtype, shape and place in a file into `tensors`."""
    dtype = dtype_name(tensor.dtype)
    require_choice(f"tensor {name}: dtype", dtype, STORED_AS)
    if name in tensors:
        raise InputError(f"tensor {name} is given twice")
    if tuple(tensor.shape) == (0,):
        raise InputError(f"tensor {name} is empty, as DeepSpeed's ZeRO-3 leaves it; gather the parameters first")
    tensors[name] = Stored(path, offset, STORED_AS[dtype], tuple(tensor.shape))


def write_tensors(tensors: Iterable[tuple[str, np.ndarray]], path: Path) -> dict[str, Stored]:
    """Write the tensors to one file, and return where each is."""
    written: dict[str, Stored] = {}
    with path.open("wb") as file:
        for name, values in tensors:
            note_tensor(written, name, values, path, file.tell())
            file.write(tensor_bytes(values))  # NumPy's `tofile` can hide a failed write
    return written


def fitted(
    tensors: dict[str, Stored], checkpoint: Checkpoint, same: Callable[[Stored, Stored], bool] = same_values
) -> dict[str, Stored]:
    """Return new tensors under our names, after checking them against the model.

    A tied head must equal the embedding, as `same` judges, and is returned as the embedding.
    """
    tensors = under_our_names(tensors, checkpoint.spec)
    shapes = dict(tensor_shapes(checkpoint.spec))
    if not merge_head(tensors, checkpoint.spec, same):
        raise InputError(f"tensor {HEAD} differs from {EMBEDDING}, but this model ties them")
    for name in tensors:
        if ".lora_" in name:
            raise InputError(f"tensor {name} belongs to an adapter; give that to load_adapter")
        if name not in shapes:
            layer = re.match(r"model\.layers\.(\d+)\.", name)
            is_cut = layer and int(layer[1]) >= checkpoint.spec.layers
            raise InputError(
                f"{checkpoint.name} has no tensor {name}"
                + (f": its last layer here is {checkpoint.spec.layers - 1}" if is_cut else "")
            )
        require_tensor(tensors, name, shapes[name])
    missing = sorted(shapes.keys() - tensors.keys())
    if missing == [HEAD]:
        warn(f"the weights have every tensor but {HEAD}, which {checkpoint.name} does not tie; it keeps its old one")
    elif missing and all(name.endswith(SELECTION_BIAS) for name in missing):
        warn(f"the weights lack the routers' {SELECTION_BIAS}, a buffer, so the old stays; give the state_dict()")
    return tensors


def updated(checkpoint: Checkpoint, tensors: Iterable[tuple[str, np.ndarray]], folder: Path) -> Checkpoint:
    """Write new tensors into `folder`, and return a checkpoint in which they replace the old.

    Files in `folder` that the result does not need are removed.
    """
    try:
        new = fitted(write_tensors(tensors, folder / uuid.uuid4().hex), checkpoint)
        checkpoint = replace(checkpoint, updates=checkpoint.updates | new)
    except OSError as error:
        raise InputError(f"cannot write the new weights to {folder}: {error.strerror}; set TMPDIR") from None
    finally:
        for path in set(folder.iterdir()) - {stored.path for stored in checkpoint.updates.values()}:
            path.unlink()
    return checkpoint
