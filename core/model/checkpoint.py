"""Finds a model by name, checks it, and reads slices of its tensors."""

import json
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

import numpy as np
from safetensors import SafetensorError, safe_open

from samesum.core.errors import InputError, require_choice, require_positive
from samesum.core.model.config import PRESETS, ModelConfig, config_from_hugging_face
from samesum.core.model.dummy import dummy_tensor
from samesum.core.model.tensors import tensor_shape, tensor_shapes
from samesum.core.numerics.formats import DTYPES

LOAD_FORMATS = ("auto", "safetensors", "dummy")
_STORED_DTYPES = ("F32", "BF16", "F16", "F64")


@dataclass(frozen=True)
class Checkpoint:
    """A checked model. It holds no weights, so it is cheap to send to a rank."""

    name: str
    config: ModelConfig
    folder: Path | None = None  # None for a preset
    files: dict[str, Path] = field(default_factory=dict, repr=False)  # by tensor; empty for dummy weights
    seed: int = 0
    end_tokens: tuple[int, ...] = ()

    def read(self, name: str, dtype: str, rows: slice = slice(None), columns: slice = slice(None)) -> np.ndarray:
        """A slice of a tensor, rounded to `dtype`. The rest of the file is not read."""
        shape = tensor_shape(self.config, name)
        index = (rows, columns)[: len(shape)]
        sliced = [len(range(size)[part]) for size, part in zip(shape, index, strict=True)]
        if 0 in sliced:
            return np.zeros(sliced, DTYPES[dtype])
        if not self.files:
            return dummy_tensor(self.seed, name, shape, DTYPES[dtype], index)
        with safe_open(self.files[name], framework="numpy") as file:
            stored = file.get_slice(name)[index]
        return stored if stored.dtype == DTYPES[dtype] else stored.astype(np.float32).astype(DTYPES[dtype])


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


def _download(name: str, patterns: list[str]) -> Path:
    from huggingface_hub import snapshot_download

    try:
        return Path(snapshot_download(name, allow_patterns=patterns, ignore_patterns=["*/*"]))
    except Exception as error:  # the hub client raises its HTTP library's errors as well as its own
        reason = str(error).strip().partition("\n")[0]
        raise InputError(f"no model {name!r}: it is no folder, and the Hugging Face hub said: {reason}") from None


def _weight_files(folder: Path) -> list[Path]:
    if (single := folder / "model.safetensors").exists():
        return [single]
    if not (index := folder / "model.safetensors.index.json").exists():
        raise InputError(f"{folder} has no model.safetensors; pickled checkpoints are not read")
    weight_map = read_json(index).get("weight_map")
    if not isinstance(weight_map, dict):
        raise InputError(f"{index} has no weight_map")
    return [folder / name for name in sorted(set(map(str, weight_map.values())))]


def _locate_tensors(folder: Path, config: ModelConfig) -> dict[str, Path]:
    found = {}
    for path in _weight_files(folder):
        try:
            with safe_open(path, framework="numpy") as file:
                for name in file.keys():  # noqa: SIM118 (not a dict)
                    stored = file.get_slice(name)
                    found[name] = (path, tuple(stored.get_shape()), stored.get_dtype())
        except OSError as error:
            raise InputError(f"cannot read {path}: {error}") from None
        except SafetensorError as error:
            raise InputError(f"{path} is cut off or damaged ({error}); fetch it again") from None
    files = {}
    for name, expected in tensor_shapes(config):
        if name not in found:
            raise InputError(f"tensor {name} is missing from {folder}")
        files[name], shape, dtype = found[name]
        if shape != expected:
            raise InputError(f"tensor {name} has shape {list(shape)}, but config.json implies {list(expected)}")
        require_choice(f"tensor {name}: dtype", dtype, _STORED_DTYPES)
    return files


def _end_tokens(folder: Path, fields: dict[str, Any]) -> tuple[int, ...]:
    generation = folder / "generation_config.json"
    given = (read_json(generation) if generation.exists() else {}).get("eos_token_id", fields.get("eos_token_id"))
    return tuple(token for token in (given if isinstance(given, list) else [given]) if isinstance(token, int))


def open_checkpoint(
    model: str | Path, *, layers: int | None = None, load_format: str = "auto", seed: int = 0
) -> Checkpoint:
    """Opens a preset, a folder or a hub name. `layers` sets a preset's depth, or keeps a checkpoint's first layers."""
    require_choice("load format", load_format, LOAD_FORMATS)
    if layers is not None:
        require_positive("the layer count", layers)
    if seed < 0:
        raise InputError(f"the seed is {seed}; use 0 or more")
    name, folder = str(model), Path(model).expanduser().absolute()
    if isinstance(model, str) and (preset := PRESETS.get(name.lower())):
        return Checkpoint(name, replace(preset, layers=layers or preset.layers), seed=seed)
    on_hub = not folder.is_dir()
    if on_hub:
        if name.count("/") != 1 or name.startswith((".", "/", "~")) or folder.exists():
            raise InputError(f"no model {name!r}: give a folder, a hub name like org/model, or {', '.join(PRESETS)}")
        folder = _download(name, ["*.json"])
    fields = read_json(folder / "config.json")
    try:
        config = config_from_hugging_face(fields)
    except InputError as error:
        raise InputError(f"{folder / 'config.json'}: {error}") from None
    if layers and layers > config.layers and load_format != "dummy":
        raise InputError(f"{name} has {config.layers} layers, not {layers}; use fewer, or --load-format dummy")
    config = replace(config, layers=layers or config.layers)
    if load_format == "dummy":
        return Checkpoint(name, config, folder, seed=seed, end_tokens=_end_tokens(folder, fields))
    if on_hub:  # only now, so that a model that we refuse costs no download
        folder = _download(name, ["*.json", "model*.safetensors"])
    return Checkpoint(name, config, folder, _locate_tensors(folder, config), end_tokens=_end_tokens(folder, fields))
