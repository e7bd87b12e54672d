"""Where a checkpoint's tensors lie in its safetensors files."""

import json
import math
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from safetensors import SafetensorError, safe_open

from samesum.core.errors import InputError, require_choice
from samesum.core.model.config import ModelConfig
from samesum.core.model.tensors import Shape, fused_experts, tensor_shape
from samesum.core.numerics.fp8 import E4M3

FLOATS = {"F32": "float32", "BF16": "bfloat16", "F16": "float16", "F64": "float64"}
STORED_E4M3 = "F8_E4M3"


class Stored(NamedTuple):
    path: Path
    offset: int
    dtype: str  # as safetensors names it
    shape: tuple[int, ...]

    def mapped(self) -> np.ndarray:
        """Only what is indexed is read. The library's own NumPy reader has no FP8."""
        return np.memmap(self.path, (FLOATS | {STORED_E4M3: E4M3})[self.dtype], "r", self.offset, self.shape)


def read_json(path: Path) -> dict[str, Any]:
    try:
        contents = json.loads(path.read_bytes())
    except OSError as error:
        raise InputError(f"cannot read {path}: {error.strerror}") from None
    except ValueError as error:
        raise InputError(f"{path} is not valid JSON: {error}") from None
    if not isinstance(contents, dict):
        raise InputError(f"{path} does not hold a JSON object")
    return contents


def _weight_files(folder: Path) -> list[Path]:
    if (single := folder / "model.safetensors").exists():
        return [single]
    if not (index := folder / "model.safetensors.index.json").exists():
        raise InputError(f"{folder} has no model.safetensors; pickled checkpoints are not read")
    weight_map = read_json(index).get("weight_map")
    if not isinstance(weight_map, dict):
        raise InputError(f"{index} has no weight_map")
    return [folder / name for name in sorted(set(map(str, weight_map.values())))]


def stored_tensors(folder: Path) -> dict[str, Stored]:
    found = {}
    for path in _weight_files(folder):
        try:
            with safe_open(path, framework="numpy"), path.open("rb") as file:  # the library checks the header
                header = json.loads(file.read(int.from_bytes(file.read(8), "little")))
                start = file.tell()
        except OSError as error:
            raise InputError(f"cannot read {path}: {error}") from None
        except SafetensorError as error:
            raise InputError(f"{path} is cut off or damaged ({error}); fetch it again") from None
        header.pop("__metadata__", None)
        for name, entry in header.items():
            found[name] = Stored(path, start + entry["data_offsets"][0], entry["dtype"], tuple(entry["shape"]))
    return found


def require_tensor(
    found: dict[str, Stored], name: str, shape: Shape | None = None, *, may_be_fp8: bool = False
) -> Stored:
    if name not in found:
        raise InputError(f"tensor {name} is missing")
    require_choice(f"tensor {name}: dtype", found[name].dtype, [*FLOATS, *[STORED_E4M3] * may_be_fp8])
    if shape not in (None, found[name].shape):
        raise InputError(
            f"tensor {name} has shape {list(found[name].shape)}, but the config implies {list(shape or ())}"
        )
    return found[name]


def with_experts_apart(found: dict[str, Stored], config: ModelConfig) -> dict[str, Stored]:
    """Replaces each tensor that holds all experts by views of its parts."""
    found = dict(found)
    for name, shape, parts in fused_experts(config):
        if name in found:
            whole, each = require_tensor(found, name, shape), tensor_shape(config, parts[0])
            size = math.prod(each) * np.dtype(FLOATS[whole.dtype]).itemsize
            found |= {part: whole._replace(offset=whole.offset + i * size, shape=each) for i, part in enumerate(parts)}
            del found[name]
    return found
