"""Compares what a save's configs mean with what they should. Under another config, tensors are another model."""

import json
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path, PurePosixPath
from typing import Any

from samesum.core.adapters.peft_config import read_config
from samesum.core.errors import InputError
from samesum.core.files import read_json
from samesum.core.model.family import read_spec
from samesum.core.model.source import ADAPTER_CONFIG, CONFIG

_LOADING_FIELDS = ("transformers_weights", "quantization_config", "compression_config", "auto_map")
_INDEX = "model.safetensors.index.json"


def configs_among(files: Mapping[str, bytes]) -> dict[str, dict[str, Any]]:
    """Return the fields of those of a save's files that describe its tensors, by file name."""
    names = [name for name in files if PurePosixPath(name).name in (CONFIG, ADAPTER_CONFIG)]
    return {name: json.loads(files[name]) for name in names}


def _meaning(name: str, fields: Mapping[str, Any]) -> object:
    """Return what a config says of the model, without where that was, or which release wrote it."""
    if name == ADAPTER_CONFIG:
        targets = [fields.get(field) for field in ("target_modules", "exclude_modules", "layers_to_transform")]
        return read_config(fields), targets
    return read_spec(fields), [fields.get(field) for field in _LOADING_FIELDS]


def _means_the_same(path: Path, name: str, fields: Mapping[str, Any]) -> bool:
    """Say whether the config in a file describes the model that these fields do."""
    with suppress(InputError):
        stated = read_json(path)
        return stated == fields or _meaning(name, stated) == _meaning(name, fields)
    return False


def other_model_in(folder: Path, configs: Mapping[str, Mapping[str, Any]]) -> str | None:
    """Name a changed or added file that makes a save load as another model than `configs` describe."""
    for name, fields in configs.items():
        if (folder / name).exists() and not _means_the_same(folder / name, name, fields):
            return name
    added = [name for name in (CONFIG, ADAPTER_CONFIG, _INDEX) if name not in configs and (folder / name).exists()]
    return min(added, default=None)
