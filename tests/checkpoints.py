"""Small checkpoints on disk."""

import json

from safetensors.numpy import save_file

from samesum.core.model.checkpoint import Checkpoint
from samesum.core.model.config import config_from_hugging_face
from samesum.core.model.tensors import tensor_shapes

# SmolLM2's 9 heads and 3 KV heads, which divide by none of 2, 4 and 8.
FIELDS = {
    "model_type": "llama",
    "num_hidden_layers": 2,
    "hidden_size": 72,
    "intermediate_size": 300,
    "num_attention_heads": 9,
    "num_key_value_heads": 3,
    "head_dim": 16,
    "vocab_size": 211,
    "max_position_embeddings": 128,
}


def save_small(folder, change=None, **fields):
    """Dummy weights in fp32. `change` replaces tensors, or with None removes them."""
    fields = FIELDS | fields
    dummy = Checkpoint("small", config_from_hugging_face(fields))
    weights = {name: dummy.read(name, "float32") for name, _ in tensor_shapes(dummy.config)} | (change or {})
    folder.mkdir(exist_ok=True)
    save_file({name: x for name, x in weights.items() if x is not None}, folder / "model.safetensors")
    (folder / "config.json").write_text(json.dumps(fields))
    return folder
