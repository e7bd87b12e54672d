"""What a trained model keeps of the one that it started from: its config, its tokenizer, and its tensors' layout."""

import json
import math
import re
from collections.abc import Iterable, Iterator, Mapping
from typing import Any, NamedTuple

import numpy as np

from samesum.core.files import read_bytes
from samesum.core.model.checkpoint import Checkpoint
from samesum.core.model.families import mixtral
from samesum.core.model.family import with_layers
from samesum.core.model.names import our_name
from samesum.core.model.presets import config_of
from samesum.core.model.source import CONFIG, TOKENIZER_FILES
from samesum.core.model.storage import STORED_AS, stored_tensors
from samesum.core.model.tensors import Shape, tensor_shapes
from samesum.core.numerics.formats import as_bits

SIDE_FILES = (*TOKENIZER_FILES, "generation_config.json", "preprocessor_config.json", "processor_config.json")


class Entry(NamedTuple):
    """A tensor of a file, which is some of ours, one after the other."""

    shape: Shape
    parts: list[str]


def _config(checkpoint: Checkpoint, dtype: str) -> dict[str, Any]:
    left_out = ("torch_dtype", "transformers_weights")
    fields = {key: x for key, x in (checkpoint.fields or config_of(checkpoint.spec)).items() if key not in left_out}
    fields = with_layers(fields, checkpoint.spec) | {"dtype": dtype}
    if text := fields.get("text_config"):
        text["dtype"] = dtype
    if fields.get("tie_word_embeddings", True) and not checkpoint.spec.tied_head:
        fields["tie_word_embeddings"] = False
    return fields


def _dummy_entries(checkpoint: Checkpoint, model_type: str) -> Iterator[tuple[str, Entry]]:
    for name, shape in tensor_shapes(checkpoint.spec):
        saved_as = name
        for pattern, ours in mixtral.RENAMINGS if model_type == mixtral.FAMILY.model_type else ():
            saved_as = saved_as.replace(ours, pattern.replace("\\", ""))
        yield saved_as, Entry(shape, [name])


class Contents:
    """It needs nothing of the checkpoint's folder later, so a run may replace or outlive that."""

    def __init__(self, checkpoint: Checkpoint, dtype: str) -> None:
        config, source, spec = _config(checkpoint, dtype), checkpoint.source, checkpoint.spec
        found = source.find_all(SIDE_FILES) if source else ()
        self.files = {path.name: read_bytes(path) for path in found if path}
        self.files[CONFIG] = json.dumps(config, indent=2).encode()
        self.others: dict[str, np.ndarray] = {}  # tensors that are no part of our model, such as a vision tower's
        self.entries: dict[str, Entry] = {}
        if not (source and checkpoint.files):
            self.entries.update(_dummy_entries(checkpoint, config["model_type"]))
            return
        stored = stored_tensors(source, checkpoint.fields.get("transformers_weights"))
        for name, part in sorted(checkpoint.files.items(), key=lambda item: item[1].offset):
            self.entries.setdefault(part.saved_as, Entry(stored[part.saved_as].shape, [])).parts.append(name)
        self.others = {
            name: x.mapped()
            for name, x in stored.items()
            if spec.ignored and re.match(spec.ignored, our_name(name, ()))
        }

    @property
    def names(self) -> list[str]:
        """Ours, in the order in which `safetensors` takes them."""
        return [name for entry in self.entries.values() for name in entry.parts]

    def safetensors(self, values: Iterable[np.ndarray], dtypes: Mapping[str, str], *, whole: bool) -> Iterator[Any]:
        """The bytes of a file, a tensor at a time: the library's own writer needs all of them in memory at once.

        It takes the float32 values of the `names`, and rounds them to `dtypes`. A `whole` model has the `others` too.
        """
        others, header, size = self.others if whole else {}, dict[str, Any](__metadata__={"format": "pt"}), 0
        kinds = {name: (np.dtype(dtypes[entry.parts[0]]), entry.shape) for name, entry in self.entries.items()}
        for name, (dtype, shape) in (kinds | {name: (x.dtype, x.shape) for name, x in others.items()}).items():
            start, size = size, size + dtype.itemsize * math.prod(shape)
            header[name] = {"dtype": STORED_AS[dtype.name], "shape": shape, "data_offsets": [start, size]}
        text = json.dumps(header).encode()
        text += b" " * (-len(text) % 8)
        yield len(text).to_bytes(8, "little") + text
        for name, x in zip(self.names, values, strict=True):
            yield as_bits(x.astype(dtypes[name], copy=False)).data
        yield from (as_bits(np.ascontiguousarray(x)).data for x in others.values())
