"""Says which base model an adapter was trained on."""

import hashlib
import json
import zlib
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np

from samesum.core.model.checkpoint import Checkpoint
from samesum.core.model.source import is_hub_name
from samesum.core.model.storage import Stored

_READERS = 8  # threads
_BESIDE_THE_MODEL = ("_name_or_path", "transformers_version", "transformers_weights", "torch_dtype", "dtype")


def base_fields(checkpoint: Checkpoint) -> dict[str, str | None]:
    """Return the fields of adapter_config.json that name this model: a preset, a full path, or a commit on the hub."""
    name = checkpoint.name
    revision = None
    if checkpoint.folder and is_hub_name(name):
        revision = checkpoint.folder.name
    elif checkpoint.folder:
        name = str(Path(name).expanduser().absolute())
    return {"base_model_name_or_path": name, "revision": revision}


def _checksum(stored: Stored) -> int:
    return zlib.crc32(np.ascontiguousarray(stored.mapped()).reshape(-1).view(np.uint8).data)


def base_digest(checkpoint: Checkpoint) -> str:
    """Hash a model's config and its tensors, which reads each once. Its folder and its files' names do not count."""
    config = {name: value for name, value in checkpoint.fields.items() if name not in _BESIDE_THE_MODEL}
    dummy_seed = None if checkpoint.files else checkpoint.seed
    hasher = hashlib.sha256(json.dumps([config, checkpoint.spec.layers, dummy_seed], sort_keys=True).encode())
    tensors = [stored for _, stored in sorted(checkpoint.files.items())]
    with ThreadPoolExecutor(_READERS) as readers:
        hasher.update(json.dumps(list(readers.map(_checksum, tensors))).encode())
    for _, scales in sorted(checkpoint.weight_scales.items()):
        hasher.update(scales.tobytes())
    return hasher.hexdigest()
