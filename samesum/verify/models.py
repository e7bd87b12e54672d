"""Finds and opens the weights and the adapters that an origin names."""

import os
import re
from collections.abc import Iterable, Sequence
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import Any, NamedTuple

from samesum.adapters import NamedAdapters, named_sources
from samesum.core.adapters.adapter import MAX_LORA_RANK
from samesum.core.adapters.peft_tensors import largest_rank
from samesum.core.adapters.versions import AdapterVersion
from samesum.core.errors import InputError, placed
from samesum.core.model.checkpoint import Checkpoint, open_checkpoint
from samesum.core.model.generation import GenerationDefaults
from samesum.core.model.presets import PRESETS
from samesum.core.model.source import ADAPTER_CONFIG, CONFIG, Source, is_hub_name
from samesum.core.model.storage import stored_tensors, tensors_in
from samesum.core.model.tensors import parameter_count
from samesum.core.model.updates import fitted
from samesum.core.model.weight_digests import cached_digests_of, config_digest, weights_digest
from samesum.core.numerics.orders import as_order
from samesum.core.origins import Origin
from samesum.core.training.saved import history_in
from samesum.loaded import LoadedModel
from samesum.opening import OpenedModel, open_model
from samesum.options import Options
from samesum.origins import adapter_digest, trained_label
from samesum.verify.machines import runner_for

_LABELLED = re.compile(r"(version:\d+|(?:trained:)?[0-9a-f]{32})=(.+)")
_LARGEST_FOR_PYTORCH = 1 << 25  # parameters. On a CPU, JAX prefills a larger model faster, though it must compile


class MissingError(Exception):
    """Weights or an adapter that an origin names are not at hand, so what they made stays unchecked."""


class Version(NamedTuple):
    """A path from `--weights`, with the label that the user gave it, if any."""

    path: Path
    label: str | None

    @classmethod
    def parse(cls, text: str | Path) -> "Version":
        """Read PATH or LABEL=PATH."""
        match = _LABELLED.fullmatch(str(text))
        path = Path(match[2] if match else text).expanduser()
        if not path.exists():
            raise InputError(f"--weights {path} does not exist; give a model's folder, an adapter's, or safetensors")
        return cls(path, match[1] if match else None)

    @property
    def is_adapter(self) -> bool:
        return (self.path / ADAPTER_CONFIG).is_file()


def _labels_of_run(folder: Path | None) -> list[str]:
    """Return the label of a trainer's weights, if they are saved in this folder."""
    history = history_in(folder) if folder else None
    return [trained_label(history)] if history else []


def place_of(checkpoint: Checkpoint) -> str:
    """Say where a model's weights were read."""
    if not (checkpoint.files and checkpoint.folder):
        return f"{checkpoint.name} with dummy weights"
    folder = next(iter(checkpoint.files.values())).path.parent
    if is_hub_name(checkpoint.name) and folder == checkpoint.folder:
        return f"{checkpoint.name} from the hub, at {folder.name}"
    return f"the local folder {folder}"


class Models:
    """Opens what origins name, each with the flags that its origin states.

    Args:
        options: The user's. Those that say where to run apply, and those that say where a model is win.
        versions: Further versions of the weights, and adapters.
        model: The user's own name for the model, if any.
        folder: Where to look for a relative path that is not in the working folder.

    Attributes:
        opened: Where each model that `open` has returned really is. A folder may have the name of a model on the hub.
    """

    def __init__(self, options: Options, versions: Sequence[Version], model: str | None, folder: Path | None) -> None:
        self._options = options
        self._versions = versions
        self._model = model
        self._folder = folder
        self._hashed: set[tuple[str, Path]] = set()  # each tensor's name and file
        self.opened: list[str] = []

    def _located(self, name: str) -> str:
        """Return a name as it is, unless it is a path that exists only beside the results."""
        with suppress(OSError, ValueError, RuntimeError):
            is_taken = name.lower() in PRESETS or Path(name).expanduser().exists()
            if self._folder and not is_taken and (self._folder / name).exists():
                return str(self._folder / name)
        return name

    def options_for(self, origin: Origin) -> Options:
        """Return the options that give an origin's bits on this machine."""
        options = self._options
        has_dummies = origin.weights_seed is not None and self._model is None
        calibration_prompts = options.calibration_prompts
        if calibration_prompts is None and origin.calibration_prompts:
            stated_path = self._located(origin.calibration_prompts)
            calibration_prompts = Path(stated_path).absolute() if os.path.isfile(stated_path) else None
        try:
            order: Any = origin.order and as_order(origin.order)
        except (ValueError, TypeError, SyntaxError):
            raise InputError(f"the results state the unknown order {origin.order!r:.40}") from None
        stated = replace(
            options,
            model=self._model or self._located(origin.model),
            revision=options.revision or (None if self._model else origin.revision),
            layers=origin.layers,
            max_model_len=origin.max_model_len,
            load_format="dummy" if has_dummies else options.load_format,
            seed=origin.weights_seed or 0,
            dtype=origin.dtype,
            quantization=origin.quantization,
            calibration_prompts=calibration_prompts if origin.calibration else None,
            invariance=origin.invariance,
            tp=origin.tp or options.tp,
            order=order,
            bits_version=origin.bits_version,
            lora_modules=None,
            max_lora_rank=None,
        )
        return runner_for(origin.arithmetic, stated)

    def _open_named(self, options: Options) -> OpenedModel:
        """Open the model. A cache or a mirror may lack the commit, and have the same weights under another."""
        try:
            return open_model(options, checks_base=False)
        except InputError as error:
            if options.revision and not self._options.revision:
                with suppress(InputError):
                    return open_model(replace(options, revision=None), checks_base=False)
            has_remedy = self._model or "give --model" in str(error)
            remedy = "" if has_remedy else ". The results name it; if it is elsewhere, give --model"
            raise InputError(f"{error}{remedy}") from None

    def _with_weights_in(self, path: Path, base: Checkpoint, origin: Origin) -> Checkpoint:
        """Return the model with the weights of a whole checkpoint, or with some safetensors in place of its own."""
        if (path / CONFIG).is_file():
            saved = open_checkpoint(
                path, layers=origin.layers, quantization=origin.quantization, max_model_len=origin.max_model_len
            )
            return replace(saved, source=base.source, fields=base.fields)
        return replace(base, updates=fitted(stored_tensors(Source(path)) if path.is_dir() else tensors_in(path), base))

    def _digest(self, checkpoint: Checkpoint) -> str:
        """Return the digest of a checkpoint's weights. An audit reads each file once, whatever the cache says of it."""
        tensors = {(name, stored.path) for name, stored in checkpoint.files.items()}
        if not tensors <= self._hashed:
            cached_digests_of(checkpoint.files, renews=True)
            self._hashed |= tensors
        return weights_digest(checkpoint)

    def _generation(self, base: Checkpoint, origin: Origin) -> GenerationDefaults:
        """Return the model's settings with the origin's end tokens, which the model or a trainer's save must have.

        Otherwise a generation could be cut off anywhere, by stating its last token as an end token.
        """
        if origin.end_tokens in (None, base.generation.end_tokens):
            return base.generation
        for folder in (version.path for version in self._versions if version.path.is_dir()):
            generation = GenerationDefaults.read(Source(folder), base.fields)
            if generation.end_tokens == origin.end_tokens:
                return generation
        raise MissingError(
            f"it states the end tokens {list(origin.end_tokens or ())}, and {base.name} has "
            f"{list(base.generation.end_tokens)}; give a model that has them to --model or --weights"
        )

    def _checkpoint(self, base: Checkpoint, origin: Origin) -> Checkpoint:
        """Return the checkpoint that has the origin's `weights`."""
        wanted = origin.weights
        versions = [version for version in self._versions if not version.is_adapter]
        for version in versions:
            if wanted == version.label or wanted in _labels_of_run(version.path):
                return self._with_weights_in(version.path, base, origin)
        if wanted in _labels_of_run(base.folder):
            return base
        if wanted.startswith("trained:"):
            raise MissingError(f"it needs the weights {wanted}; give the trainer's save of that step to --weights")
        if wanted.startswith("version:"):
            raise MissingError(f"it needs weights that came from a GPU; give --weights {wanted}=FOLDER")
        if (base_digest := self._digest(base)) == wanted:
            return base
        for version in versions:
            if self._digest(checkpoint := self._with_weights_in(version.path, base, origin)) == wanted:
                return checkpoint
        raise MissingError(
            f"it needs the weights {wanted}, and {base.name} has {base_digest}; give them to --model or --weights"
        )

    def _adapters(self, opened: OpenedModel, sources: Iterable[str]) -> dict[str, AdapterVersion]:
        """Load the user's adapters and those of the `sources` that are at hand, and return them by digest and label."""
        settings = replace(opened.settings, max_lora_rank=MAX_LORA_RANK)
        loader = NamedAdapters(
            opened.checkpoint.spec, settings, opened.tokenizer(), is_cut=True, next_weight_version=lambda: 0
        )
        adapters: dict[str, AdapterVersion] = {}

        def add(adapter: AdapterVersion, labels: Iterable[str | None] = ()) -> None:
            adapters.update(dict.fromkeys(filter(None, [adapter_digest(adapter), *labels]), adapter))

        if opened.adapter:
            add(loader.version_of(opened.adapter.terms), _labels_of_run(opened.adapter.source.folder))
        for source in sources:
            with suppress(InputError):  # it is reported as missing if nothing else has it
                add(loader.load(source, self._located(source)))
        for name, source in named_sources(self._options.lora_modules).items():
            add(loader.load(name, source))
        for path, label in (version for version in self._versions if version.is_adapter):
            add(loader.load(str(path), path), [label, *_labels_of_run(path)])
        return adapters

    def open(self, origin: Origin, adapter_sources: Iterable[str]) -> tuple[LoadedModel, dict[str, AdapterVersion]]:
        """Return the model with the origin's `weights`, which loads nothing yet, and the adapters that are at hand.

        It raises `MissingError` if the model is another one, and InputError if it cannot be opened.
        """
        options = self.options_for(origin)
        if origin.calibration and options.calibration_prompts is None:
            raise MissingError("it needs the prompts that FP8 was calibrated on; give --calibration-prompts")
        opened = self._open_named(options)
        base = opened.checkpoint
        if options.device == "cpu" and origin.dtype != "float32" and parameter_count(base.spec) > _LARGEST_FOR_PYTORCH:
            options = replace(options, backend="jax")  # in float32, the two may differ in a last bit
        if not opened.settings.ignores_the_batch:
            flag = f"--order {origin.order}" if origin.invariance != "off" else "--invariance off"
            raise InputError(f"with {flag} the bits follow the batch, so they cannot be verified; make them without it")
        if (config_digest(base.spec), base.spec.quantization) != (origin.config, origin.quantization):
            raise MissingError(f"{base.name} has another config than the model that made it; give that to --model")
        with placed("--weights"):
            checkpoint = self._checkpoint(base, origin)
        if origin.calibration and checkpoint is not base:
            raise MissingError("its FP8 scales were calibrated on earlier weights, which cannot be repeated")

        generation = self._generation(base, origin)
        adapters = self._adapters(opened, adapter_sources)
        ranks = [largest_rank(adapter.terms or {}) for adapter in adapters.values()]
        settings = replace(opened.settings, max_lora_rank=max([opened.settings.max_lora_rank, *ranks]))
        checkpoint = replace(checkpoint, generation=generation)
        model = LoadedModel(options, opened._replace(checkpoint=checkpoint, settings=settings))
        if model.origins.calibration != origin.calibration:
            raise MissingError("FP8 was calibrated on other prompts; give them to --calibration-prompts")
        if (place := place_of(checkpoint)) not in self.opened:
            self.opened.append(place)
        return model, adapters
