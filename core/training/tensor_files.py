"""The tensors of a run, as its saves and its state dicts hold them: a whole model's, or an adapter's."""

import json
import math
import re
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import replace
from functools import cache, partial
from itertools import chain
from pathlib import Path
from typing import Any, NamedTuple, Protocol

import numpy as np

from samesum.core.adapters.peft_export import PeftExport
from samesum.core.adapters.peft_sources import ADAPTER_WEIGHTS
from samesum.core.model import multimodal
from samesum.core.model.checkpoint import Checkpoint
from samesum.core.model.families import mixtral
from samesum.core.model.family import peft_names_of
from samesum.core.model.interleaved import interleaved
from samesum.core.model.names import (
    apply_renamings,
    joined_shapes,
    our_name,
    parts_of_joined,
    stacked_experts,
)
from samesum.core.model.storage import STORED_AS, STORED_E4M3, stored_tensors
from samesum.core.model.tensors import EMBEDDING, Shape, tensor_shapes
from samesum.core.model.tied_head import with_head
from samesum.core.numerics.formats import DTYPES, tensor_bytes
from samesum.core.numerics.fp8 import E4M3
from samesum.core.training.folder import Chunks
from samesum.core.training.fp8_files import Fp8Weights, quantized_names, with_dequantized_weights
from samesum.core.training.learner import MASTERS, first_values, saved_dtype
from samesum.core.training.saved import STATE_FILES, WEIGHTS
from samesum.core.training.trainable import Trainable

# Yields the named tensors of one of the optimiser's states, whole and in float32. A launcher's processes that write
# no save must run it to its end too, and get nothing.
Fetch = Callable[[str, Sequence[str]], Iterator[tuple[str, np.ndarray]]]


class RunTensors(Protocol):
    """Turns the optimiser's states into the files of a save, or into a state dict."""

    def chunks(self, fetch: Fetch) -> Chunks:
        """Yield the chunks of the weights' file and of the states' files. The masters are gathered once, for both."""

    def state_dict(self, fetch: Fetch, state: str | None) -> dict[str, np.ndarray]:
        """Return the tensors of one of the optimiser's states, or with None, the weights that the model runs with."""


class Entry(NamedTuple):
    """A tensor in a saved file. It holds the tensors of ours that `parts` names, one after the other."""

    shape: Shape
    parts: list[str]


def _header(layouts: Mapping[str, tuple[np.dtype, Shape]]) -> bytes:
    """Return the start of a safetensors file. The library's own writer would need all tensors in memory at once."""
    header: dict[str, Any] = {"__metadata__": {"format": "pt"}}
    start = 0
    for name, (dtype, shape) in layouts.items():
        stop = start + dtype.itemsize * math.prod(shape)
        stored_dtype = STORED_E4M3 if dtype.name == E4M3 else STORED_AS[dtype.name]
        header[name] = {"dtype": stored_dtype, "shape": shape, "data_offsets": [start, stop]}
        start = stop
    text = json.dumps(header).encode()
    text += b" " * (-len(text) % 8)
    return len(text).to_bytes(8, "little") + text


def _state_header(shapes: Mapping[str, Shape]) -> bytes:
    return _header({name: (DTYPES["float32"], shape) for name, shape in shapes.items()})


def _dummy_entries(checkpoint: Checkpoint, model_type: str) -> Iterator[tuple[str, Entry]]:
    """Yield the entries of a model that has no files, under the names that transformers expects."""
    renamings = mixtral.RENAMINGS if model_type == mixtral.FAMILY.model_type else ()
    for name, shape in joined_shapes(checkpoint.spec).items():
        saved_as = name
        if checkpoint.spec.interleaved_experts:  # such a family saves its modules under their own names
            saved_as = apply_renamings(name, peft_names_of(model_type).in_model)
        for pattern, replacement in renamings:
            saved_as = saved_as.replace(replacement, pattern.replace("\\", ""))
        if checkpoint.fields.get("text_config"):
            saved_as = apply_renamings(saved_as, multimodal.IN_MODEL)
        yield saved_as, Entry(shape, parts_of_joined(name))


def _held_open(checkpoint: Checkpoint, names: frozenset[str]) -> Checkpoint:
    """Return a checkpoint that can still read these tensors once their files have been replaced or deleted."""

    @cache  # each memory map keeps a file descriptor, and there may be thousands of tensors
    def file_bytes(path: Path) -> np.ndarray:
        return np.memmap(path, np.uint8, "r")

    files = {
        name: stored._replace(expanded=stored.expanded or partial(stored.view_of, file_bytes(stored.path)))
        for name, stored in checkpoint.files.items()
        if name in names
    }
    return with_dequantized_weights(replace(checkpoint, files=files))


class ModelTensors:
    """A whole model's tensors, in the layout of the checkpoint that it started from.

    It needs nothing of the checkpoint's folder later, so a run may replace or outlive that.
    """

    def __init__(self, checkpoint: Checkpoint, model_type: str, dtype: str, trainable: Trainable) -> None:
        self._spec = checkpoint.spec
        self._dtype = dtype
        self._trainable = trainable
        self._fp8_names = quantized_names(checkpoint)
        self._frozen_source = _held_open(checkpoint, trainable.frozen)
        self._entries: dict[str, Entry] = {}  # by their names in a saved file
        self._others: dict[str, np.ndarray] = {}  # stored tensors that are no part of our model, like a vision tower's
        if not (checkpoint.source and checkpoint.files):
            self._entries.update(_dummy_entries(checkpoint, model_type))
        else:
            self._take_layout_of(checkpoint)
        if self._spec.interleaved_experts:
            self._interleave_experts()

    def _take_layout_of(self, checkpoint: Checkpoint) -> None:
        """Make an entry for each tensor in the checkpoint's files, and keep those that are no part of our model."""
        assert checkpoint.source
        stored = stored_tensors(checkpoint.source, checkpoint.fields.get("transformers_weights"))
        for name, part in sorted(checkpoint.files.items(), key=lambda item: item[1].offset):
            entry = self._entries.setdefault(part.saved_as, Entry(stored[part.saved_as].shape, []))
            entry.parts.append(name)
        if ignored := checkpoint.spec.ignored:
            for name, tensor in stored.items():
                if re.match(ignored, our_name(name, ())):
                    self._others[name] = tensor.mapped()

    def _interleave_experts(self) -> None:
        """Give the experts the entries of gpt-oss in floats, whether or not the checkpoint had them in MXFP4."""
        self._entries = {name: entry for name, entry in self._entries.items() if ".experts." not in entry.parts[0]}
        self._entries |= {name: Entry(shape, parts) for name, shape, parts in stacked_experts(self._spec)}

    def _weight_chunks(self, name: str, weight: np.ndarray, gates: list[np.ndarray]) -> Chunks:
        """Yield a rounded tensor's chunk of the weights' file. An interleaved gate waits in `gates` for its up."""
        if not (self._spec.interleaved_experts and ".experts." in name):
            yield WEIGHTS, tensor_bytes(weight)
        elif ".gate_proj." in name:
            gates.append(weight)
        else:
            yield WEIGHTS, tensor_bytes(interleaved([*gates, weight]))
            gates.clear()

    def rounded(self, name: str, values: np.ndarray) -> np.ndarray:
        """Round a tensor's float32 values to the dtype in which it is saved."""
        return values.astype(saved_dtype(self._spec, name, self._dtype), copy=False)

    def frozen_weight(self, name: str) -> np.ndarray:
        """Return a frozen tensor as it is saved. It has no master, so it is read from the checkpoint."""
        return self.rounded(name, first_values(self._frozen_source, name, self._dtype))

    def _weights_header(self, fp8: Fp8Weights) -> bytes:
        layouts = {
            name: (np.dtype(saved_dtype(self._spec, entry.parts[0], self._dtype)), entry.shape)
            for name, entry in self._entries.items()
        }
        layouts = fp8.layouts(layouts)
        return _header(layouts | {name: (values.dtype, values.shape) for name, values in self._others.items()})

    def chunks(self, fetch: Fetch) -> Chunks:
        names = [name for entry in self._entries.values() for name in entry.parts]
        trained = [name for name in names if self._trainable.trains(name)]
        state_shapes = {name: entry.shape for name, entry in self._entries.items()}
        # An entry may be only partly trained, or hold its parts interleaved. The states then have our names.
        if self._trainable.frozen or self._spec.interleaved_experts:
            state_shapes = {name: self._trainable.shape(self._spec, name) for name in trained}

        gates: list[np.ndarray] = []
        fp8 = Fp8Weights(self._spec, self._fp8_names, {name: entry.parts for name, entry in self._entries.items()})
        yield WEIGHTS, self._weights_header(fp8)
        for state, file in STATE_FILES.items():
            yield file, _state_header(state_shapes)
            fetched = fetch(state, trained)
            for name in names:
                if name in self._trainable.frozen:
                    if state == MASTERS:
                        yield from self._weight_chunks(name, fp8.stored(name, self.frozen_weight(name)), gates)
                elif pair := next(fetched, None):
                    _, values = pair
                    yield file, tensor_bytes(values)
                    if state == MASTERS:
                        yield from self._weight_chunks(name, fp8.stored(name, self.rounded(name, values)), gates)
        for values in chain(fp8.scales(), self._others.values()):
            yield WEIGHTS, tensor_bytes(values)

    def state_dict(self, fetch: Fetch, state: str | None) -> dict[str, np.ndarray]:
        fetched = fetch(state or MASTERS, list(self._trainable.shapes(self._spec)))
        if state:
            tensors = dict(fetched)
        else:
            trained = {name: self.rounded(name, values) for name, values in fetched}
            names = (name for name, _ in tensor_shapes(self._spec))
            tensors = {name: trained[name] if name in trained else self.frozen_weight(name) for name in names}
        return with_head(tensors, self._spec) if self._spec.tied_head and EMBEDDING in tensors else tensors


class AdapterTensors:
    """An adapter's tensors. Its weights and state dicts have PEFT's names, and the states in a save have ours."""

    def __init__(self, shapes: Mapping[str, Shape], export: PeftExport, dtype: str) -> None:
        self._shapes = shapes
        self._export = export
        self._dtype = DTYPES[dtype]

    def chunks(self, fetch: Fetch) -> Chunks:
        weights: dict[str, np.ndarray] = {}
        for state, file in STATE_FILES.items():
            yield file, _state_header(self._shapes)
            for name, values in fetch(state, list(self._shapes)):
                yield file, tensor_bytes(values)
                if state == MASTERS:
                    weights[name] = values.astype(self._dtype)
        if weights:
            tensors = self._export.tensors(weights)
            yield ADAPTER_WEIGHTS, _header({name: (values.dtype, values.shape) for name, values in tensors.items()})
            yield from ((ADAPTER_WEIGHTS, tensor_bytes(values)) for values in tensors.values())

    def state_dict(self, fetch: Fetch, state: str | None) -> dict[str, np.ndarray]:
        fetched = fetch(state or MASTERS, list(self._shapes))
        return self._export.tensors({name: values if state else values.astype(self._dtype) for name, values in fetched})
