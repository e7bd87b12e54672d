"""Finds a model by name, checks it, and reads slices of its tensors."""

import math
import os
import re
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

import numpy as np

from samesum.core.errors import InputError, placed, require_choice, require_positive, some_of, warn, whole_number
from samesum.core.files import read_json
from samesum.core.model import fp8_formats
from samesum.core.model.dummy import DUMMY_INPUT_SCALE, dummy_tensor
from samesum.core.model.family import read_spec
from samesum.core.model.generation import GenerationDefaults
from samesum.core.model.names import under_our_names
from samesum.core.model.presets import CONFIGS, PRESETS, preset
from samesum.core.model.source import ADAPTER_CONFIG, CONFIG, Source, on_hub
from samesum.core.model.spec import ModelSpec, require_layer_count
from samesum.core.model.storage import FLOATS, STORED_E4M3, Stored, require_tensor, same_values, stored_tensors
from samesum.core.model.tensors import (
    ABSORBED,
    EMBEDDING,
    HEAD,
    PROJECTION,
    joined_under,
    layer_prefix,
    projections,
    tensor_shape,
    tensor_shapes,
)
from samesum.core.numerics import fp8
from samesum.core.numerics.formats import DTYPES

LOAD_FORMATS = ("auto", "safetensors", "dummy")
FINGERPRINTED = 16  # tensors
ANY_FP8 = "fp8"  # vLLM's name: the checkpoint's own scheme, or else the one that needs no calibration


@dataclass(frozen=True)
class Checkpoint:
    """A checked model. It holds no weights, so it is cheap to send to a rank."""

    name: str
    spec: ModelSpec
    source: Source | None = None  # None for a preset
    files: dict[str, Stored] = field(default_factory=dict, repr=False)  # by tensor; empty for dummy weights
    seed: int = 0
    fields: dict[str, Any] = field(default_factory=dict, repr=False)  # of config.json
    generation: GenerationDefaults = field(default_factory=GenerationDefaults)
    weight_scales: dict[str, np.ndarray] = field(default_factory=dict, repr=False)  # by projection, if stored in FP8
    input_scales: dict[str, float] = field(default_factory=dict, repr=False)  # by `joined_under`
    updates: dict[str, Stored] = field(default_factory=dict, repr=False)  # tensors that replace the above

    @property
    def folder(self) -> Path | None:
        return self.source.folder if self.source else None

    def default_dtype(self, warn: Callable[[str], None] = warn) -> str:
        """It warns if the config names none of ours, and the weights are stored in another than we assume."""
        declared = str(self.fields.get("dtype") or self.fields.get("torch_dtype")) in DTYPES
        if self.files and not declared and (stored := FLOATS[self.files[EMBEDDING].dtype]) != self.spec.dtype:
            warn(
                f"{self.name} has weights in {stored} and no dtype that we can use in its config, "
                f"so it runs in {self.spec.dtype}; give --dtype to choose"
            )
        return self.spec.dtype

    def read(
        self, name: str, dtype: str, rows: slice = slice(None), columns: slice = slice(None), *, times: float = 1.0
    ) -> np.ndarray:
        """A slice of a tensor, rounded to `dtype` unless it is stored in FP8. The rest of the file is not read.

        `times` multiplies it in fp32 first.
        """
        shape = tensor_shape(self.spec, name)
        index = (rows, columns)[: len(shape)]
        if source := self.updates.get(name) or self.files.get(name):
            values = np.array(source.mapped()[index], order="C")
        else:
            values = dummy_tensor(self.seed, name, shape, DTYPES[dtype], index)
        if times != 1:
            values = values.astype(np.float32) * np.float32(times)
        return values if values.dtype.name in (dtype, fp8.E4M3) else values.astype(np.float32).astype(DTYPES[dtype])

    def fingerprint(self) -> object:
        """Tells most other models from this one, on any machine: it has the first values of some tensors."""
        stored = sorted(self.files | self.updates)
        names = stored[:: len(stored) // FINGERPRINTED + 1]
        starts = [self.read(name, "float32", slice(4), slice(64)).tobytes() for name in names]
        return self.spec, None if self.files else self.seed, sorted(self.input_scales.items()), starts

    def stored_scales(self, projection: str) -> np.ndarray | None:
        """None if `read` does not give its weight in FP8."""
        return None if f"{projection}.weight" in self.updates else self.weight_scales.get(projection)

    def scheme(self, projection: str) -> str | None:
        """An FP8 checkpoint may leave some projections as they were."""
        return self.spec.quantization if not self.weight_scales or projection in self.weight_scales else None

    @property
    def needs_calibration(self) -> bool:
        return self.spec.quantization == fp8.TENSOR and bool(self.files) and not self.input_scales

    def require_static_scales(self) -> None:
        if self.needs_calibration:
            raise InputError(f"{fp8.TENSOR} needs static scales, and {self.name} has none; give --calibration-prompts")

    def input_scale(self, projection: str) -> float | None:
        """The static scale, if the scheme has one."""
        if self.scheme(projection) != fp8.TENSOR:
            return None
        self.require_static_scales()
        return self.input_scales.get(joined_under(projection), DUMMY_INPUT_SCALE)

    def unquantized(self) -> "Checkpoint":
        if self.weight_scales or self.spec.quantization != fp8.TENSOR:
            raise InputError(f"calibration is for --quantization {fp8.TENSOR} on a checkpoint that is not yet in FP8")
        return replace(self, spec=replace(self.spec, quantization=None))

    def calibrated(self, largest: Mapping[str, float]) -> "Checkpoint":
        """With static scales from the largest magnitude that each projection read."""
        for projection, magnitude in largest.items():
            if not math.isfinite(magnitude):
                raise InputError(f"calibration: the input of {projection} reached {magnitude}; use another --dtype")
        magnitudes = np.maximum(np.array(list(largest.values()), np.float32), fp8.LEAST_MAGNITUDE)
        return replace(self, input_scales=_joined(zip(largest, (magnitudes / fp8.LARGEST).tolist(), strict=True)))


def _joined(input_scales: Iterable[tuple[str, float]]) -> dict[str, float]:
    """Projections that run as one matmul take the largest of their scales."""
    return {joined_under(name): scale for name, scale in sorted(input_scales, key=lambda item: item[1])}


def _with_head(name: str, spec: ModelSpec, found: dict[str, Stored]) -> ModelSpec:
    """As in transformers, either of two tied tensors serves as both, and two that differ are not tied."""
    if not (spec.tied_head and HEAD in found):
        return spec
    found.setdefault(EMBEDDING, found[HEAD])
    shape = tensor_shape(spec, EMBEDDING)
    embedding, head = (require_tensor(found, each, shape) for each in (EMBEDDING, HEAD))
    if head is embedding or same_values(embedding, head):
        del found[HEAD]
        return spec
    warn(f"{name} has tie_word_embeddings, but its {HEAD} differs from {EMBEDDING}; they are not tied")
    return replace(spec, tied_head=False)


def _with_tensors(checkpoint: Checkpoint, found: dict[str, Stored], stored: ModelSpec) -> Checkpoint:
    """`stored` is the config as it was saved, with all its layers."""
    found = under_our_names(found, replace(checkpoint.spec, quantization=stored.quantization))
    spec, in_fp8 = _with_head(checkpoint.name, checkpoint.spec, found), bool(stored.quantization)
    for name in [name for name, x in found.items() if name.endswith(f"{ABSORBED}.weight") and x.dtype == STORED_E4M3]:
        if in_fp8 and len(found[name].shape) == 2:
            found[name] = fp8_formats.take_dequantized(found, name.removesuffix(".weight"), str(spec.quantization))
    files = {
        name: require_tensor(found, name, shape, may_be_fp8=in_fp8 and bool(re.search(PROJECTION, name)))
        for name, shape in tensor_shapes(spec)
    }
    quantized = dict.fromkeys(name for name in projections(spec) if files[f"{name}.weight"].dtype == STORED_E4M3)
    if in_fp8 and not quantized:
        raise InputError(f"its config says {spec.quantization}, but no weight is stored as {STORED_E4M3}")
    firsts: dict[str, str] = {}
    for name in projections(spec):
        if (name in quantized) != ((first := firsts.setdefault(joined_under(name), name)) in quantized):
            raise InputError(f"tensors {name} and {first} run as one matmul, but only one is in FP8")
    static = quantized if spec.quantization == fp8.TENSOR else ()
    weight_scales = {name: fp8_formats.take_weight_scales(found, name, str(spec.quantization)) for name in quantized}
    input_scales = _joined((name, fp8_formats.take_input_scale(found, name)) for name in static)
    dropped = tuple(map(layer_prefix, range(spec.layers, stored.layers)))
    if unused := sorted(x.saved_as for name, x in found.items() if name not in files and not name.startswith(dropped)):
        warn(f"{checkpoint.name} has tensors that its config gives no use, and they are left out: {some_of(unused)}")
    return replace(checkpoint, spec=spec, files=files, weight_scales=weight_scales, input_scales=input_scales)


def _find(name: str, revision: str | None) -> tuple[Source, str]:
    """And the name of its config."""
    path = Path(name).expanduser().absolute()
    if name and path.is_dir():
        return Source(path), CONFIG
    if path.suffix == ".json" and path.is_file():
        return Source(path.parent), path.name
    if name.count("/") != 1 or name.startswith((".", "/", "~")) or path.exists() or path.suffix == ".json":
        raise InputError(
            f"no model {name!r}: give a folder, its {CONFIG}, a hub name like org/model, or {', '.join(PRESETS)}"
        )
    return on_hub(name, str(revision or "main")), CONFIG


def _refuse_adapter(name: str, source: Source) -> None:
    if source.find(ADAPTER_CONFIG):
        raise InputError(
            f"{name} has a PEFT adapter ({ADAPTER_CONFIG}), which is not supported; "
            "merge it with merge_and_unload(), and save the result to another folder"
        )


def _read_config(source: Source, file: str) -> tuple[dict[str, Any], ModelSpec]:
    fields = read_json(source.folder / file)
    quantization = fields.get("quantization_config") or fields.get("compression_config")
    with placed(f"the config in {source.folder}"):
        spec = read_spec(fields)
        quantization = quantization or source.json("hf_quant_config.json")
        method = quantization.get("quant_method") if isinstance(quantization, dict) else None
        is_expanded = spec.interleaved_experts and method == "mxfp4"
        scheme = fp8_formats.stored_scheme(quantization) if quantization and not is_expanded else None
    if fields.get("auto_map"):
        warn(f"the config in {source.folder} has an auto_map; that code is not run, and {fields['model_type']} is")
    return fields, replace(spec, quantization=scheme)


def _scheme(asked: str | None, stored: str | None) -> str | None:
    return (stored or fp8.TOKEN) if asked == ANY_FP8 else asked or stored


def _with_context(spec: ModelSpec, length: int | None) -> ModelSpec:
    if length is None:
        return spec
    if (context := require_positive("--max-model-len", length)) > spec.context:
        raise InputError(f"--max-model-len is {context}; use 1 to the model's {spec.context}")
    return replace(spec, context=context)


def open_checkpoint(
    model: str | Path,
    *,
    layers: int | None = None,
    load_format: str = "auto",
    seed: int = 0,
    quantization: str | None = None,
    max_model_len: int | None = None,
    revision: str | None = None,
) -> Checkpoint:
    """Opens a preset, a folder or a hub name. `layers` sets a preset's depth, or keeps a checkpoint's first layers."""
    require_choice("load format", load_format, LOAD_FORMATS)
    if quantization is not None:
        require_choice("quantization", quantization, (ANY_FP8, *fp8.SCHEMES))
    if layers is not None:
        layers = require_layer_count("the layer count", layers)
    if whole_number(seed) is None or seed < 0:
        raise InputError(f"the seed is {seed!r}; use a whole number of 0 or more")
    if not isinstance(model, str | os.PathLike):
        raise InputError(f"the model is a {type(model).__name__}; give a folder, a hub name or a preset")
    name, seed, dummy = str(model), int(seed), load_format == "dummy"
    if revision not in (None, "main") and (name.lower() in PRESETS or Path(name).expanduser().exists()):
        raise InputError(f"--revision is for a model on the hub, and {name} is not; drop it")
    if isinstance(model, str) and name.lower() in PRESETS:
        spec = preset(name.lower(), layers)
        spec = replace(spec, quantization=_scheme(quantization, spec.quantization))
        return Checkpoint(name, _with_context(spec, max_model_len), seed=seed, fields=CONFIGS.get(name.lower(), {}))
    source, file = _find(name, revision)
    if not (dummy and (source.folder / file).exists()):
        _refuse_adapter(name, source)
    fields, stored = _read_config(source, file)
    spec = replace(read_spec(fields, layers), ignored=stored.ignored) if layers else stored
    spec = _with_context(replace(spec, quantization=_scheme(quantization, stored.quantization)), max_model_len)
    generation = GenerationDefaults.read(source, fields)
    checkpoint = Checkpoint(name, spec, source, seed=seed, fields=fields, generation=generation)
    if dummy:
        return checkpoint
    if spec.layers > stored.layers:
        raise InputError(f"{name} has {stored.layers} layers, not {layers}; use fewer, or --load-format dummy")
    if stored.quantization not in (None, spec.quantization):
        raise InputError(f"{name} is stored in {stored.quantization}, not {quantization}; drop --quantization")
    # Only now, so that a model that we refuse costs no download. With its tokenizer, it then works offline.
    found = stored_tensors(source, fields.get("transformers_weights"))
    source.fetch_tokenizer()
    with placed(name):
        return _with_tensors(checkpoint, found, stored)
