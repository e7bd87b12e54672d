"""Random adapters on disk, which are made without PEFT."""

import json

import numpy as np
from safetensors.numpy import save_file

from samesum import LoRA
from samesum.core.model.checkpoint import open_checkpoint
from samesum.core.training.trainable import Trainable


def save_random_adapter(folder, base, *, seed, **fields):
    """Save an adapter for the model in `base`. `fields` are those of `LoRA`."""
    lora = LoRA(alpha=4, **fields)
    spec = open_checkpoint(base).spec
    random = np.random.default_rng(seed)
    shapes = Trainable.of(spec, lora=lora).shapes(spec)
    tensors = {f"base_model.model.{name}": random.normal(0, 0.1, shape).astype("f4") for name, shape in shapes.items()}
    folder.mkdir()
    save_file(tensors, folder / "adapter_model.safetensors")
    config = {"r": lora.r, "lora_alpha": 4, "use_rslora": lora.use_rslora, "base_model_name_or_path": str(base)}
    (folder / "adapter_config.json").write_text(json.dumps(config))
    return folder
