"""What a trainer learns, as the host sees it: the model's own tensors, or an adapter."""

import json
import uuid
from collections.abc import Collection, Iterator
from contextlib import AbstractContextManager, contextmanager
from dataclasses import replace
from typing import Any, Protocol

import numpy as np

from samesum.core.adapters.adapter import Adapter
from samesum.core.adapters.lora import LoRA, RankAndScale
from samesum.core.adapters.names import LORA_A, LORA_B
from samesum.core.adapters.peft_config import read_config
from samesum.core.adapters.peft_export import PeftExport
from samesum.core.adapters.peft_sources import in_memory, with_config
from samesum.core.adapters.peft_tensors import read_adapter, rounded
from samesum.core.errors import InputError, warn
from samesum.core.files import reporting
from samesum.core.model.checkpoint import Checkpoint
from samesum.core.model.source import ADAPTER_CONFIG
from samesum.core.model.updates import write_tensors
from samesum.core.scratch import ScratchFolder
from samesum.core.training.base_model import base_digest, base_fields
from samesum.core.training.contents import Contents, model_type_of
from samesum.core.training.tensor_files import AdapterTensors, ModelTensors, RunTensors
from samesum.core.training.trainable import Trainable
from samesum.core.training.trained_context import CONTEXT_ATTRIBUTE
from samesum.loaded import LoadedModel
from samesum.opening import OpenedModel


class Subject(Protocol):
    """The parts of a trainer that differ between training a model and training an adapter.

    Attributes:
        trainable: The tensors that the optimiser holds.
        masters: Their values at the start of a new run.
        contents: The files of a save that hold no tensors.
        saved_options: The options that a resume needs to train the same tensors of the same model.
        base_digest: For an adapter, what tells its base model from another.
    """

    trainable: Trainable
    masters: Checkpoint
    contents: Contents
    saved_options: dict[str, Any]
    base_digest: str | None

    @property
    def tensors(self) -> RunTensors:
        """Return what makes the files of a save that hold tensors, and the state dicts."""

    def new_masters(self, weights: Any) -> AbstractContextManager[Checkpoint]:
        """Check what `load_weights` got, and for the block, keep it in the `updates` of a checkpoint."""

    def labelled(self, tensors: dict[str, Any]) -> dict[str, Any]:
        """Return a state dict of these tensors, with whatever else `Engine` needs to load it."""


def _sizes_of(adapter: Adapter) -> dict[str, RankAndScale]:
    return {name: RankAndScale(len(term.a), term.scale) for name, term in adapter.items()}


def trainable_of(opened: OpenedModel, lora: LoRA | None, frozen: Collection[str]) -> Trainable:
    """Return what a run trains. One that starts from a PEFT adapter goes on with that."""
    requested = Trainable.of(opened.checkpoint.spec, lora=lora, frozen=frozen)
    if opened.adapter is None:
        return requested
    adapted = _sizes_of(opened.adapter.terms)
    folder = opened.adapter.source.folder
    if requested.frozen:
        raise InputError(f"{folder} is an adapter, so its whole base model is frozen already; drop frozen")
    if lora and requested.adapted != adapted:
        raise InputError(f"the adapter in {folder} has other ranks, alphas or targets; drop the LoRA settings to go on")
    return Trainable(adapted=adapted)


class ModelSubject:
    """The model's own tensors, except those that match the `frozen` patterns."""

    base_digest: str | None = None

    def __init__(self, model: LoadedModel, trainable: Trainable, frozen: Collection[str]) -> None:
        checkpoint = model.checkpoint
        dtype = model.settings.dtype
        self._model = model
        self.trainable = trainable
        self.masters = checkpoint
        self.contents = Contents.of_model(checkpoint, model.tokenizer, dtype)
        self.tensors = ModelTensors(checkpoint, model_type_of(checkpoint), dtype, trainable)
        self.saved_options: dict[str, Any] = {}
        if trainable.frozen:
            self.saved_options["frozen"] = [frozen] if isinstance(frozen, str) else sorted(frozen)

    @contextmanager
    def new_masters(self, weights: Any) -> Iterator[Checkpoint]:
        source = self._model.updated(replace(self._model.checkpoint, updates={}), weights)
        for name in sorted(source.updates.keys() & self.trainable.frozen):
            new = self.tensors.surviving(name, self.tensors.rounded(name, source.read(name, "float32")))
            old = self.tensors.surviving(name, self.tensors.frozen_weight(name))
            if not np.array_equal(new, old):
                raise InputError(f"tensor {name} is frozen, and these weights would change it; leave it out")
        trained = {name: stored for name, stored in source.updates.items() if self.trainable.trains(name)}
        yield replace(source, updates=trained)

    def labelled(self, tensors: dict[str, Any]) -> dict[str, Any]:
        return tensors


class AdapterSubject:
    """An adapter: a new one, or the one that the model was opened with."""

    def __init__(self, model: LoadedModel, trainable: Trainable, opened: OpenedModel, lora: LoRA | None) -> None:
        checkpoint = model.checkpoint
        options = model.options
        self._model = model
        self._scratch: ScratchFolder | None = None
        self.trainable = trainable
        if opened.adapter:
            lora = opened.adapter.config.lora
            self.masters = self._stored(opened.adapter.terms)
            if opened.adapter.config.dropout:
                warn(f"the adapter has lora_dropout {opened.adapter.config.dropout}, and goes on without dropout")
        else:
            self.masters = trainable.with_new_adapter(checkpoint, options.seed)
        assert lora is not None

        export = PeftExport(checkpoint, model_type_of(checkpoint), trainable.adapted)
        self._config = base_fields(checkpoint) | export.config(use_rslora=lora.use_rslora)
        config_file = {ADAPTER_CONFIG: json.dumps(self._config, indent=2).encode()}
        adapter_source = opened.adapter.source if opened.adapter else None
        self.contents = Contents(checkpoint, model.tokenizer, config_file, first_source=adapter_source)
        self.tensors = AdapterTensors(trainable.shapes(checkpoint.spec), export, model.settings.dtype)
        self.saved_options: dict[str, Any] = {"layers": opened.layers, "load_format": options.load_format}
        self.base_digest: str | None = opened.base_digest or base_digest(checkpoint)

    def _stored(self, adapter: Adapter) -> Checkpoint:
        """Write an adapter's matrices to a temporary file, and return a checkpoint that has them as its `updates`.

        Values that are not finite in the model's dtype are refused.
        """
        for name, term in adapter.items():  # one at a time, since an adapter on experts may be very large
            rounded({name: term}, self._model.settings.dtype)
        self._scratch = self._scratch or ScratchFolder("samesum-adapter-")
        matrices = (
            (name + suffix, values)
            for name, term in adapter.items()
            for suffix, values in ((LORA_A, term.a), (LORA_B, term.b))
        )
        with reporting(f"write the adapter to {self._scratch.path}, which TMPDIR chooses"):
            return replace(
                self._model.checkpoint, updates=write_tensors(matrices, self._scratch.path / uuid.uuid4().hex)
            )

    @contextmanager
    def new_masters(self, weights: Any) -> Iterator[Checkpoint]:
        config, tensors = in_memory(weights, fallback=read_config(self._config))
        adapter = read_adapter(tensors, config, self._model.checkpoint.spec)
        for name, size in _sizes_of(adapter).items():
            if name not in self.trainable.adapted:
                raise InputError(f"{name} has no adapter in this run; leave its tensors out")
            if size != self.trainable.adapted[name]:
                rank, scale = self.trainable.adapted[name]
                raise InputError(
                    f"{name} has rank {size.rank} and scale {size.scale:g} in these weights, "
                    f"but rank {rank} and scale {scale:g} in this run"
                )
        source = self._stored(adapter)
        try:
            yield source
        finally:
            next(iter(source.updates.values())).path.unlink()

    def labelled(self, tensors: dict[str, Any]) -> dict[str, Any]:
        state_dict = with_config(tensors, self._config)
        setattr(state_dict, CONTEXT_ATTRIBUTE, self._model.checkpoint.spec.context)
        return state_dict
