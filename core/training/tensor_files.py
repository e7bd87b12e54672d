"""The tensors of a run, as its saves and its state dicts hold them: a whole model's, or an adapter's."""

import re
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import replace
from functools import cache, partial
from pathlib import Path
from typing import Protocol

import numpy as np

from samesum.core.adapters.peft_export import PeftExport
from samesum.core.adapters.peft_sources import ADAPTER_WEIGHTS
from samesum.core.model.checkpoint import Checkpoint
from samesum.core.model.family import peft_names_of
from samesum.core.model.fp8_formats import dequantized
from samesum.core.model.names import apply_renamings, our_name, stacked_experts
from samesum.core.model.spec import Renamings
from samesum.core.model.storage import stored_tensors
from samesum.core.model.tensors import EMBEDDING, Shape, tensor_shapes
from samesum.core.model.tied_head import with_head
from samesum.core.numerics.formats import DTYPES, tensor_bytes
from samesum.core.training.folder import Chunks
from samesum.core.training.fp8_files import fp8_folder, quantize_weight, quantized_names, with_dequantized_weights
from samesum.core.training.learner import MASTERS, first_values, saved_dtype
from samesum.core.training.saved import STATE_FILES, WEIGHTS
from samesum.core.training.trainable import Trainable
from samesum.core.training.weights_file import Entry, WeightsFile, dummy_entries, header, with_experts_apart

# Yields the named tensors of one of the optimiser's states, whole and in float32. A launcher's processes that write
# no save must run it to its end too, and get nothing.
Fetch = Callable[[str, Sequence[str]], Iterator[tuple[str, np.ndarray]]]


class RunTensors(Protocol):
    """Turns the optimiser's states into the files of a save, or into a state dict."""

    def chunks(self, fetch: Fetch) -> Chunks:
        """Yield the chunks of the weights' file and of the states' files. The masters are gathered once, for both."""

    def state_dict(self, fetch: Fetch, state: str | None) -> dict[str, np.ndarray]:
        """Return the tensors of one of the optimiser's states, or with None, the weights that the model runs with."""


def _state_header(shapes: Mapping[str, Shape]) -> bytes:
    return header({name: (DTYPES["float32"], shape) for name, shape in shapes.items()})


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
        self._fp8_folder = fp8_folder(checkpoint)
        self._fp8_names = quantized_names(checkpoint)
        self._frozen_source = _held_open(checkpoint, trainable.frozen)
        self._entries: dict[str, Entry] = {}  # by their names in a saved file
        self._others: dict[str, np.ndarray] = {}  # stored tensors that are no part of our model, like a vision tower's
        peft_names = peft_names_of(model_type)
        is_dummy = not (checkpoint.source and checkpoint.files)
        if is_dummy:
            self._entries.update(dummy_entries(checkpoint, model_type))
        else:
            self._take_layout_of(checkpoint)
        if self._spec.interleaved_experts or (is_dummy and peft_names.stacks_experts):
            self._stack_experts(peft_names.in_model)
        self._fp8_entries = self._entries
        # In FP8 the experts lie apart, unless transformers reads them only stacked. Interleaved ones have no FP8 form.
        if self._fp8_names and (self._spec.interleaved_experts or not peft_names.stacks_experts):
            self._fp8_entries = with_experts_apart(self._entries, checkpoint, model_type)
        if self._fp8_folder == "":  # the states have the layout of the weights beside them, as after a resume
            self._entries = self._fp8_entries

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

    def _stack_experts(self, in_model: Renamings) -> None:
        """Give the experts the entries that transformers' model has, in floats, even if they came in MXFP4."""
        self._entries = {name: entry for name, entry in self._entries.items() if ".experts." not in entry.parts[0]}
        for name, shape, parts in stacked_experts(self._spec):
            self._entries[apply_renamings(name, in_model)] = Entry(shape, parts)

    def rounded(self, name: str, values: np.ndarray) -> np.ndarray:
        """Round a tensor's float32 values to the dtype in which it is saved."""
        return values.astype(saved_dtype(self._spec, name, self._dtype), copy=False)

    def surviving(self, name: str, weight: np.ndarray) -> np.ndarray:
        """Return what a save keeps of a frozen tensor with these rounded values. In FP8, that is them dequantised."""
        if self._fp8_folder != "" or name not in self._fp8_names:
            return weight
        scheme = str(self._spec.quantization)
        return self.rounded(name, dequantized(*quantize_weight(weight, scheme), scheme))

    def frozen_weight(self, name: str) -> np.ndarray:
        """Return a frozen tensor in its saved dtype. It has no master, so it is read from the checkpoint."""
        return self.rounded(name, first_values(self._frozen_source, name, self._dtype))

    def _weights_files(self) -> Iterator[WeightsFile]:
        """Yield a writer for each file of weights: one that is not quantised, one in FP8, or both."""
        if self._fp8_folder != "":
            yield WeightsFile(WEIGHTS, self._spec, self._entries, self._others)
        if self._fp8_folder is not None:
            yield WeightsFile(self._fp8_folder + WEIGHTS, self._spec, self._fp8_entries, self._others, self._fp8_names)

    def chunks(self, fetch: Fetch) -> Chunks:
        names = [name for entry in self._entries.values() for name in entry.parts]
        trained = [name for name in names if self._trainable.trains(name)]
        state_shapes = {name: entry.shape for name, entry in self._entries.items()}
        # An entry may be only partly trained, or hold its parts interleaved. The states then have our names.
        if self._trainable.frozen or self._spec.interleaved_experts:
            state_shapes = {name: self._trainable.shape(self._spec, name) for name in trained}

        weights_files = list(self._weights_files())

        def weight_chunks(name: str, weight: np.ndarray) -> Chunks:
            for weights_file in weights_files:
                yield from weights_file.add(name, weight)

        for weights_file in weights_files:
            yield from weights_file.start(self._dtype)
        for state, file in STATE_FILES.items():
            yield file, _state_header(state_shapes)
            fetched = fetch(state, trained)
            for name in names:
                if name in self._trainable.frozen:
                    if state == MASTERS:
                        yield from weight_chunks(name, self.frozen_weight(name))
                elif pair := next(fetched, None):
                    _, values = pair
                    yield file, tensor_bytes(values)
                    if state == MASTERS:
                        yield from weight_chunks(name, self.rounded(name, values))
        for weights_file in weights_files:
            yield from weights_file.finish()

    def state_dict(self, fetch: Fetch, state: str | None) -> dict[str, np.ndarray]:
        fetched = fetch(state or MASTERS, list(self._trainable.shapes(self._spec)))
        if state:
            tensors = dict(fetched)
        else:
            trained = {name: self.rounded(name, values) for name, values in fetched}
            names = (name for name, _ in tensor_shapes(self._spec))
            tensors = {
                name: trained[name] if name in trained else self.surviving(name, self.frozen_weight(name))
                for name in names
            }
        return with_head(tensors, self._spec) if self._spec.tied_head and EMBEDDING in tensors else tensors


class AdapterTensors:
    """An adapter's tensors. Its weights and state dicts have PEFT's names, and the states in a save have ours."""

    def __init__(self, shapes: Mapping[str, Shape], export: PeftExport, dtype: str) -> None:
        self._shapes = shapes
        self._export = export
        self._dtype = DTYPES[dtype]

    def chunks(self, fetch: Fetch) -> Chunks:
        convert = self._export.converter()
        yield ADAPTER_WEIGHTS, header({name: (self._dtype, shape) for name, shape in self._export.shapes().items()})
        for state, file in STATE_FILES.items():
            yield file, _state_header(self._shapes)
            for name, values in fetch(state, list(self._shapes)):
                yield file, tensor_bytes(values)
                if state == MASTERS:
                    for _, tensor in convert(name, values.astype(self._dtype)):
                        yield ADAPTER_WEIGHTS, tensor_bytes(tensor)

    def state_dict(self, fetch: Fetch, state: str | None) -> dict[str, np.ndarray]:
        fetched = fetch(state or MASTERS, list(self._shapes))
        return self._export.tensors({name: values if state else values.astype(self._dtype) for name, values in fetched})
