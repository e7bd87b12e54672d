"""Saves a checkpoint's first layers and first tokens as a small checkpoint, to check real weights quickly.

python -m samesum.experiments.slice_checkpoint HuggingFaceTB/SmolLM2-135M-Instruct checkpoints/smollm2-slice
"""

import json
from dataclasses import replace
from pathlib import Path
from typing import Any

import typer
from safetensors.numpy import save_file

from samesum.core.files import read_json
from samesum.core.model.checkpoint import open_checkpoint
from samesum.core.model.tensors import tensor_shapes


def _cut_tokenizer(tokenizer: dict[str, Any], size: int) -> dict[str, Any]:
    """Keep only the first `size` tokens of a tokenizer.json.

    Without its later merges, byte-pair encoding spells the same text in more tokens.
    """
    model = tokenizer["model"]
    kept = {token: index for token, index in model["vocab"].items() if index < size}
    pairs = (merge.split(" ") if isinstance(merge, str) else merge for merge in model["merges"])
    merges = [[a, b] for a, b in pairs if {a, b, a + b} <= kept.keys()]
    added = [token for token in tokenizer["added_tokens"] if token["id"] < size]
    cut = {"model": model | {"vocab": kept, "merges": merges}, "added_tokens": added}
    return tokenizer | cut | {"post_processor": None}  # The post-processor may add a token that is gone.


def main(model: str, out: Path, layers: int = 4, vocabulary: int = 4096) -> None:
    checkpoint = open_checkpoint(model, layers=layers)
    if checkpoint.folder is None or checkpoint.weight_scales:
        raise typer.BadParameter("give a checkpoint that is not a preset and not in FP8")
    spec = replace(checkpoint.spec, vocabulary=min(vocabulary, checkpoint.spec.vocabulary))
    fields = checkpoint.fields | {"num_hidden_layers": layers, "vocab_size": spec.vocabulary}
    out.mkdir(parents=True)
    (out / "config.json").write_text(json.dumps(fields | {"layer_types": None}, indent=1))
    weights = {name: checkpoint.read(name, spec.dtype, slice(shape[0])) for name, shape in tensor_shapes(spec)}
    save_file(weights, out / "model.safetensors", metadata={"format": "pt"})
    path = checkpoint.folder / "tokenizer.json"
    if not path.exists():
        return
    tokenizer = read_json(path)
    if "merges" in tokenizer["model"]:
        (out / path.name).write_text(json.dumps(_cut_tokenizer(tokenizer, spec.vocabulary)))
        (out / "tokenizer_config.json").write_text(json.dumps({"tokenizer_class": "PreTrainedTokenizerFast"}))


if __name__ == "__main__":
    typer.run(main)
