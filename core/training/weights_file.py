"""Writes a model's weights as a safetensors file, one tensor at a time and in the layout that transformers reads."""

import json
import math
from collections.abc import Container, Iterator, Mapping
from itertools import chain
from typing import Any, NamedTuple

import numpy as np

from samesum.core.model import multimodal
from samesum.core.model.checkpoint import Checkpoint
from samesum.core.model.families import mixtral
from samesum.core.model.family import peft_names_of
from samesum.core.model.interleaved import interleaved
from samesum.core.model.names import apply_renamings, joined_shapes, parts_of_joined
from samesum.core.model.spec import ModelSpec
from samesum.core.model.storage import STORED_AS, STORED_E4M3
from samesum.core.model.tensors import Shape, tensor_shape
from samesum.core.numerics.formats import tensor_bytes
from samesum.core.numerics.fp8 import E4M3
from samesum.core.training.folder import Chunks
from samesum.core.training.fp8_files import Fp8Weights
from samesum.core.training.learner import saved_dtype


class Entry(NamedTuple):
    """A tensor in a saved file. It holds the tensors of ours that `parts` names, one after the other."""

    shape: Shape
    parts: list[str]


def header(layouts: Mapping[str, tuple[np.dtype, Shape]]) -> bytes:
    """Return the start of a safetensors file. The library's own writer would need all tensors in memory at once."""
    fields: dict[str, Any] = {"__metadata__": {"format": "pt"}}
    start = 0
    for name, (dtype, shape) in layouts.items():
        stop = start + dtype.itemsize * math.prod(shape)
        stored_dtype = STORED_E4M3 if dtype.name == E4M3 else STORED_AS[dtype.name]
        fields[name] = {"dtype": stored_dtype, "shape": shape, "data_offsets": [start, stop]}
        start = stop
    text = json.dumps(fields).encode()
    text += b" " * (-len(text) % 8)
    return len(text).to_bytes(8, "little") + text


def dummy_entries(checkpoint: Checkpoint, model_type: str) -> Iterator[tuple[str, Entry]]:
    """Yield the entries of a model that has no files, under the names that transformers expects."""
    renamings = mixtral.RENAMINGS if model_type == mixtral.FAMILY.model_type else ()
    peft_names = peft_names_of(model_type)
    for name, shape in joined_shapes(checkpoint.spec).items():
        saved_as = name
        for pattern, replacement in renamings:
            saved_as = saved_as.replace(replacement, pattern.replace("\\", ""))
        if peft_names.stacks_experts:  # such a family saves its modules under their own names
            saved_as = apply_renamings(name, peft_names.in_model)
        elif checkpoint.fields.get("text_config"):
            saved_as = apply_renamings(saved_as, multimodal.IN_MODEL)
        yield saved_as, Entry(shape, parts_of_joined(name))


def with_experts_apart(entries: Mapping[str, Entry], checkpoint: Checkpoint, model_type: str) -> dict[str, Entry]:
    """Return the entries with one for each tensor of stacked experts. The tensors keep their order."""
    saved_names = {entry.parts[0]: saved_as for saved_as, entry in dummy_entries(checkpoint, model_type)}
    apart: dict[str, Entry] = {}
    for saved_as, entry in entries.items():
        if ".experts." in entry.parts[0] and entry.shape != tensor_shape(checkpoint.spec, entry.parts[0]):
            apart |= {saved_names[part]: Entry(tensor_shape(checkpoint.spec, part), [part]) for part in entry.parts}
        else:
            apart[saved_as] = entry
    return apart


class WeightsFile:
    """Turns a model's tensors, which must come in the order of the entries' parts, into the chunks of one file.

    Args:
        file: The file's name in the save.
        spec: The model's spec.
        entries: The model's tensors in the file, by their names there.
        others: Tensors that are no part of our model, and are copied.
        fp8_names: Our names of the weights that are quantised. With any, no experts are interleaved.
    """

    def __init__(
        self,
        file: str,
        spec: ModelSpec,
        entries: Mapping[str, Entry],
        others: Mapping[str, np.ndarray],
        fp8_names: Container[str] = (),
    ) -> None:
        self._file = file
        self._spec = spec
        self._entries = entries
        self._others = others
        self._fp8 = Fp8Weights(spec, fp8_names, {name: entry.parts for name, entry in entries.items()})
        self._interleaves = spec.interleaved_experts and not fp8_names
        self._gates: list[np.ndarray] = []  # an interleaved gate waits here for its up

    def start(self, dtype: str) -> Chunks:
        """Yield the header for a model of this dtype."""
        unquantized = {
            name: (np.dtype(saved_dtype(self._spec, entry.parts[0], dtype)), entry.shape)
            for name, entry in self._entries.items()
        }
        copied = {name: (values.dtype, values.shape) for name, values in self._others.items()}
        yield self._file, header(self._fp8.layouts(unquantized) | copied)

    def add(self, name: str, weight: np.ndarray) -> Chunks:
        """Yield what can be written once this tensor, rounded to its saved dtype, has come."""
        if not (self._interleaves and ".experts." in name):
            yield self._file, tensor_bytes(self._fp8.stored(name, weight))
        elif ".gate_proj." in name:
            self._gates.append(weight)
        else:
            yield self._file, tensor_bytes(interleaved([*self._gates, weight]))
            self._gates.clear()

    def finish(self) -> Chunks:
        """Yield the FP8 scales and the copied tensors."""
        for values in chain(self._fp8.scales(), self._others.values()):
            yield self._file, tensor_bytes(values)
