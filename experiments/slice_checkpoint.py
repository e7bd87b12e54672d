"""Saves a checkpoint's first layers and first tokens as a small checkpoint, to check real weights quickly.

python -m samesum.experiments.slice_checkpoint HuggingFaceTB/SmolLM2-135M-Instruct checkpoints/smollm2-slice
"""

import json
from dataclasses import replace
from pathlib import Path

import typer
from safetensors.numpy import save_file

from samesum.core.model.checkpoint import open_checkpoint
from samesum.core.model.storage import read_json
from samesum.core.model.tensors import tensor_shapes


def main(model: str, out: Path, layers: int = 4, vocabulary: int = 4096) -> None:
    checkpoint = open_checkpoint(model, layers=layers)
    if checkpoint.folder is None or checkpoint.weight_scales:
        raise typer.BadParameter("give a checkpoint that is not a preset and not in FP8")
    config = replace(checkpoint.config, vocabulary=min(vocabulary, checkpoint.config.vocabulary))
    fields = read_json(checkpoint.folder / "config.json") | {
        "num_hidden_layers": layers,
        "vocab_size": config.vocabulary,
    }
    out.mkdir(parents=True)
    (out / "config.json").write_text(json.dumps(fields | {"layer_types": None}, indent=1))
    weights = {name: checkpoint.read(name, config.dtype, slice(shape[0])) for name, shape in tensor_shapes(config)}
    save_file(weights, out / "model.safetensors", metadata={"format": "pt"})


if __name__ == "__main__":
    typer.run(main)
