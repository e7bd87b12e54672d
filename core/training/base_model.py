"""Says which base model an adapter was trained on."""

import hashlib
import json
from pathlib import Path

from samesum.core.model.checkpoint import Checkpoint
from samesum.core.model.source import is_hub_name

_SAMPLED = 64  # values at each end of a tensor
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


def base_digest(checkpoint: Checkpoint) -> str:
    """Hash a model's config, and the first and last values of each of its tensors. Its folder does not count."""
    config = {name: value for name, value in checkpoint.fields.items() if name not in _BESIDE_THE_MODEL}
    dummy_seed = None if checkpoint.files else checkpoint.seed
    hasher = hashlib.sha256(json.dumps([config, checkpoint.spec.layers, dummy_seed], sort_keys=True).encode())
    for _, stored in sorted(checkpoint.files.items()):
        values = stored.mapped().flat
        hasher.update(values[:_SAMPLED].astype("<f4").tobytes())
        hasher.update(values[-_SAMPLED:].astype("<f4").tobytes())
    return hasher.hexdigest()
