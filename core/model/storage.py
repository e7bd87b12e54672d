"""Where a checkpoint's tensors lie in its safetensors files."""

import json
import math
from collections import defaultdict
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

import numpy as np
from safetensors import SafetensorError, safe_open

from samesum.core.errors import InputError, require_choice, some_of, warn
from samesum.core.files import read_json
from samesum.core.model.source import Source
from samesum.core.model.tensors import Shape
from samesum.core.numerics.fp8 import E4M3

FLOATS = {"F32": "float32", "BF16": "bfloat16", "F16": "float16", "F64": "float64"}
STORED_AS = {name: stored for stored, name in FLOATS.items()}
STORED_E4M3 = "F8_E4M3"
STORED_BYTES = "U8"
_DTYPES = FLOATS | {STORED_E4M3: E4M3, STORED_BYTES: "uint8"}
_INDEX = ".safetensors.index.json"
_ROWS_AT_ONCE = 1024


def _stamp(path: Path) -> tuple[int, int] | None:
    """Return a file's size and modification time, or None if it is gone."""
    with suppress(FileNotFoundError):
        status = path.stat()
        return status.st_size, status.st_mtime_ns
    return None


class Stored(NamedTuple):
    """Where a tensor is in a file, and how it is laid out."""

    path: Path
    offset: int
    dtype: str  # as safetensors names it
    shape: tuple[int, ...]
    stamp: tuple[int, int] | None = None  # the file's `_stamp`, if someone else may write to it
    saved_as: str = ""  # its name in the file, once it has been renamed to ours
    strides: Shape | None = None  # in elements; None for one row after the other
    expanded: Callable[[], np.ndarray] | None = None  # returns its values, if they are stored in fewer bits

    @property
    def span(self) -> int:
        """Return the number of elements in the file from its first to its last."""
        if self.strides is None:
            return math.prod(self.shape)
        return 1 + sum((size - 1) * stride for size, stride in zip(self.shape, self.strides, strict=True))

    def mapped(self) -> np.ndarray:
        """Return the tensor as a memory map, so that only what is indexed is read. An expanded one is read whole.

        The NumPy reader of safetensors is not used, because it has no FP8.
        """
        if self.expanded:
            return self.expanded()
        if self.stamp and self.stamp != _stamp(self.path):
            raise InputError(f"{self.path} has changed since the model was opened; open it again, or use a copy")
        flat = np.memmap(self.path, _DTYPES[self.dtype], "r", self.offset, self.span)
        strides = self.strides and tuple(stride * flat.itemsize for stride in self.strides)
        return np.ndarray(self.shape, flat.dtype, flat, strides=strides)

    def view_of(self, file_bytes: np.ndarray) -> np.ndarray:
        """Return the tensor as a view of its whole file's bytes."""
        dtype = np.dtype(_DTYPES[self.dtype])
        strides = self.strides and tuple(stride * dtype.itemsize for stride in self.strides)
        return np.ndarray(self.shape, dtype, file_bytes, self.offset, strides)

    def part(self, first: int, shape: Shape, strides: Shape | None = None) -> "Stored":
        """Return a view of this `shape` that starts at the element `first`."""
        offset = self.offset + first * np.dtype(_DTYPES[self.dtype]).itemsize
        return self._replace(offset=offset, shape=shape, strides=strides)


def tensors_in(path: Path) -> dict[str, Stored]:
    """Return the tensors of one safetensors file, by name."""
    try:
        with safe_open(path, framework="numpy"), path.open("rb") as file:  # the library checks the header
            header_bytes = int.from_bytes(file.read(8), "little")
            header = json.loads(file.read(header_bytes))
            start = file.tell()
            stamp = _stamp(path)
    except OSError as error:
        raise InputError(f"cannot read {path}: {error}") from None
    except SafetensorError as error:
        raise InputError(f"{path} is cut off or damaged ({error}); fetch it again") from None
    header.pop("__metadata__", None)
    return {
        name: Stored(path, start + entry["data_offsets"][0], entry["dtype"], tuple(entry["shape"]), stamp)
        for name, entry in header.items()
    }


def _indexed(source: Source, index: Path) -> dict[str, Stored]:
    """Return the tensors of the files in an index. If several hold a tensor, use the one that the index names."""
    weight_map = read_json(index).get("weight_map")
    if not isinstance(weight_map, dict):
        raise InputError(f"{index} has no weight_map")
    files = sorted(set(map(str, weight_map.values())))
    if pickled := [name for name in files if not name.endswith(".safetensors")]:
        raise InputError(f"{index} names {pickled[0]}; only safetensors are read, and no pickled checkpoints")
    copies: dict[str, dict[str, Stored]] = defaultdict(dict)
    for file, path in zip(files, source.find_all(files), strict=True):
        if path is None:
            raise InputError(f"{source.folder} has no {file}, which {index.name} names")
        for name, stored in tensors_in(path).items():
            copies[name][file] = stored
    if repeated := [name for name, by_file in copies.items() if len(by_file) > 1]:
        for name in repeated:
            if weight_map.get(name) not in copies[name]:
                raise InputError(f"tensor {name} is in {some_of(list(copies[name]))}, and {index} names none of them")
            copies[name] = {weight_map[name]: copies[name][weight_map[name]]}
        warn(f"several files hold {some_of(repeated)}; only the copies that {index} names are used")
    return {name: stored for name, by_file in copies.items() for stored in by_file.values()}


def stored_tensors(source: Source, named_in_config: object = None) -> dict[str, Stored]:
    """Return the tensors of the files that transformers would load.

    `named_in_config` is the config's `transformers_weights`, which may name another file or index.
    """
    if rank_files := sorted(source.folder.glob("shard-?????-model-?????-of-?????.safetensors")):
        raise InputError(f"{rank_files[0]} is one rank's part of a distributed checkpoint; consolidate it first")
    names = ["model.safetensors", f"model{_INDEX}"]
    if named_in_config is not None:
        names = [str(named_in_config)]
        path = Path(names[0])
        if path.is_absolute() or ".." in path.parts or not path.name.endswith((".safetensors", _INDEX)):
            raise InputError(f"transformers_weights is {names[0]!r}; use safetensors inside the model's folder")
    for name in names:
        if file := source.find(name):
            return _indexed(source, file) if name.endswith(_INDEX) else tensors_in(file)
    raise InputError(f"{source.folder} has no {names[0]}; pickled checkpoints are not read")


def require_tensor(
    tensors: dict[str, Stored],
    name: str,
    shape: Shape | None = None,
    *,
    may_be_fp8: bool = False,
    holds_bytes: bool = False,
) -> Stored:
    """Return a tensor, or refuse it if it is missing or has the wrong dtype or shape.

    It must hold floats, which include FP8 with `may_be_fp8`. With `holds_bytes` it must hold bytes instead.
    """
    if name not in tensors:
        raise InputError(f"tensor {name} is missing")
    stored = tensors[name]
    name = stored.saved_as or name
    float_dtypes = [*FLOATS, STORED_E4M3] if may_be_fp8 else [*FLOATS]
    dtypes = [STORED_BYTES] if holds_bytes else float_dtypes
    require_choice(f"tensor {name}: dtype", stored.dtype, dtypes)
    if shape not in (None, stored.shape):
        raise InputError(f"tensor {name} has shape {list(stored.shape)}, but the config implies {list(shape or ())}")
    return stored


def same_values(a: Stored, b: Stored) -> bool:
    """Say whether two matrices of one shape have equal values, whatever their dtypes."""
    parts = (slice(first, first + _ROWS_AT_ONCE) for first in range(0, a.shape[0], _ROWS_AT_ONCE))
    a_values, b_values = a.mapped(), b.mapped()
    return all(
        np.array_equal(a_values[rows].astype("f8"), b_values[rows].astype("f8"), equal_nan=True) for rows in parts
    )
