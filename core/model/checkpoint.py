"""Finds a model by name, checks it, and reads slices of its tensors."""

import math
import os
import re
from collections.abc import Callable, Container, Iterable, Mapping
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

import numpy as np

from samesum.core.errors import InputError, placed, require_choice, some_of, warn, whole_number
from samesum.core.files import read_json
from samesum.core.model import fp8_formats
from samesum.core.model.context import with_context
from samesum.core.model.dummy import DUMMY_INPUT_SCALE, dummy_tensor
from samesum.core.model.family import read_spec
from samesum.core.model.generation import GenerationDefaults
from samesum.core.model.names import under_our_names
from samesum.core.model.presets import CONFIGS, PRESETS, preset
from samesum.core.model.source import ADAPTER_CONFIG, CONFIG, Source, is_hub_name, on_hub
from samesum.core.model.spec import ModelSpec, require_layer_count
from samesum.core.model.spec.token_mixers.gated_delta import NEVER_QUANTIZED
from samesum.core.model.spec.token_mixers.latent import ABSORBED
from samesum.core.model.storage import FLOATS, STORED_E4M3, Stored, require_tensor, stored_tensors
from samesum.core.model.tensors import (
    EMBEDDING,
    HEAD,
    PROJECTION,
    joined_under,
    layer_prefix,
    projections,
    tensor_shape,
    tensor_shapes,
)
from samesum.core.model.tied_head import merge_head
from samesum.core.numerics import fp8
from samesum.core.numerics.formats import DTYPES

LOAD_FORMATS = ("auto", "safetensors", "dummy")
FINGERPRINTED = 16  # the most tensors that a fingerprint samples
ANY_FP8 = "fp8"  # vLLM's name: the checkpoint's own scheme, or else the one that needs no calibration


class IsAdapterError(InputError):
    """What was to be opened as a model is a PEFT adapter, whose files are in `source`."""

    def __init__(self, message: str, source: Source) -> None:
        super().__init__(message)
        self.source = source

    def __reduce__(self) -> tuple[type, tuple[str, Source]]:
        return type(self), (str(self), self.source)


@dataclass(frozen=True)
class Checkpoint:
    """A checked model, and where its tensors are. It holds no weights, so it is cheap to send to a rank."""

    name: str
    spec: ModelSpec
    source: Source | None = None  # None for a preset
    files: dict[str, Stored] = field(default_factory=dict, repr=False)  # by tensor name; empty for dummy weights
    seed: int = 0  # the seed of dummy weights
    fields: dict[str, Any] = field(default_factory=dict, repr=False)  # the contents of config.json
    generation: GenerationDefaults = field(default_factory=GenerationDefaults)
    weight_scales: dict[str, np.ndarray] = field(default_factory=dict, repr=False)  # by projection, if stored in FP8
    input_scales: dict[str, float] = field(default_factory=dict, repr=False)  # by `joined_under`
    updates: dict[str, Stored] = field(default_factory=dict, repr=False)  # new tensors that replace those in `files`

    @property
    def folder(self) -> Path | None:
        return self.source.folder if self.source else None

    def default_dtype(self, warn: Callable[[str], None] = warn) -> str:
        """Return the dtype to run in when the user names none.

        It warns if the config names no dtype that we support, and the weights are not stored in the one we assume.
        """
        is_declared = str(self.fields.get("dtype") or self.fields.get("torch_dtype")) in DTYPES
        if self.files and not is_declared:
            stored_dtype = FLOATS[self.files[EMBEDDING].dtype]
            if stored_dtype != self.spec.dtype:
                warn(
                    f"{self.name} has weights in {stored_dtype} and no dtype that we can use in its config, "
                    f"so it runs in {self.spec.dtype}; give --dtype to choose"
                )
        return self.spec.dtype

    def read(
        self, name: str, dtype: str, rows: slice = slice(None), columns: slice = slice(None), *, times: float = 1.0
    ) -> np.ndarray:
        """Read a slice of a tensor, without reading the rest of its file.

        The slice is multiplied by `times` in fp32, and then rounded to `dtype`. Values that are stored in FP8 stay in
        FP8 if `times` is 1. For a vector, `columns` is ignored.
        """
        stored = self.updates.get(name) or self.files.get(name)
        shape = stored.shape if stored else tensor_shape(self.spec, name)  # the spec has no adapter's matrices
        index = (rows, columns)[: len(shape)]
        if stored:
            values = np.array(stored.mapped()[index], order="C")
        else:
            values = dummy_tensor(self.seed, name, shape, DTYPES[dtype], index)
        if times != 1:
            values = values.astype(np.float32) * np.float32(times)
        if values.dtype.name in (dtype, fp8.E4M3):
            return values
        return values.astype(np.float32).astype(DTYPES[dtype])

    def fingerprint(self) -> object:
        """Return a value that tells this model from most others, and is the same on every machine.

        It holds the first values of some tensors.
        """
        names = sorted(self.files | self.updates)
        sampled_names = names[:: len(names) // FINGERPRINTED + 1]
        first_values = [self.read(name, "float32", slice(4), slice(64)).tobytes() for name in sampled_names]
        dummy_seed = None if self.files else self.seed
        return self.spec, dummy_seed, sorted(self.input_scales.items()), first_values

    def stored_scales(self, projection: str) -> np.ndarray | None:
        """Return a projection's stored weight scales, or None if `read` does not return its weight in FP8."""
        return None if f"{projection}.weight" in self.updates else self.weight_scales.get(projection)

    def scheme(self, projection: str) -> str | None:
        """Return a projection's FP8 scheme, or None. An FP8 checkpoint may leave some projections unquantised."""
        if projection.endswith(NEVER_QUANTIZED):
            return None
        return self.spec.quantization if not self.weight_scales or projection in self.weight_scales else None

    @property
    def needs_calibration(self) -> bool:
        """Say whether the FP8 scheme needs static input scales that the checkpoint lacks."""
        return self.spec.quantization == fp8.TENSOR and bool(self.files) and not self.input_scales

    def require_static_scales(self) -> None:
        """Refuse a checkpoint that still needs calibration."""
        if self.needs_calibration:
            raise InputError(f"{fp8.TENSOR} needs static scales, and {self.name} has none; give --calibration-prompts")

    def input_scale(self, projection: str) -> float | None:
        """Return the static scale of a projection's input, or None if its scheme has none."""
        if self.scheme(projection) != fp8.TENSOR:
            return None
        self.require_static_scales()
        return self.input_scales.get(joined_under(projection), DUMMY_INPUT_SCALE)

    def unquantized(self) -> "Checkpoint":
        """Return this checkpoint without its FP8 scheme, for calibration to run on."""
        if self.weight_scales or self.spec.quantization != fp8.TENSOR:
            raise InputError(f"calibration is for --quantization {fp8.TENSOR} on a checkpoint that is not yet in FP8")
        return replace(self, spec=replace(self.spec, quantization=None))

    def calibrated(self, largest: Mapping[str, float]) -> "Checkpoint":
        """Return this checkpoint with static scales, given the `largest` magnitude in each projection's input."""
        for projection, magnitude in largest.items():
            if not math.isfinite(magnitude):
                raise InputError(f"calibration: the input of {projection} reached {magnitude}; use another --dtype")
        magnitudes = np.maximum(np.array(list(largest.values()), np.float32), fp8.LEAST_MAGNITUDE)
        scales = (magnitudes / fp8.LARGEST).tolist()
        return replace(self, input_scales=_joined(zip(largest, scales, strict=True)))


def _joined(input_scales: Iterable[tuple[str, float]]) -> dict[str, float]:
    """Return one input scale for each group of projections that run as one matmul: the largest of theirs."""
    return {joined_under(name): scale for name, scale in sorted(input_scales, key=lambda item: item[1])}


def _dequantize_absorbed(tensors: dict[str, Stored], scheme: str) -> None:
    """Replace the FP8 weights of latent attention's absorbed projection, which never runs in FP8, with fp32 views."""
    names = [name for name in tensors if name.endswith(f"{ABSORBED}.weight")]
    for name in names:
        if tensors[name].dtype == STORED_E4M3 and len(tensors[name].shape) == 2:
            tensors[name] = fp8_formats.take_dequantized(tensors, name.removesuffix(".weight"), scheme)


def _require_joined_alike(spec: ModelSpec, quantized: Container[str]) -> None:
    """Refuse projections that run as one matmul, if only some of them are among the `quantized`."""
    first_by_matmul: dict[str, str] = {}
    for name in projections(spec):
        first = first_by_matmul.setdefault(joined_under(name), name)
        if (name in quantized) != (first in quantized):
            raise InputError(f"tensors {name} and {first} run as one matmul, but only one is in FP8")


def _with_tensors(checkpoint: Checkpoint, tensors: dict[str, Stored], saved_spec: ModelSpec) -> Checkpoint:
    """Check the saved tensors against the spec, and return the checkpoint with them and their FP8 scales.

    `saved_spec` is the model as it was saved: with all its layers, and with the FP8 scheme of its files.
    """
    tensors = under_our_names(tensors, replace(checkpoint.spec, quantization=saved_spec.quantization))
    spec = checkpoint.spec
    if not merge_head(tensors, spec):
        warn(f"{checkpoint.name} has tie_word_embeddings, but its {HEAD} differs from {EMBEDDING}; they are not tied")
        spec = replace(spec, tied_head=False)
    is_fp8 = bool(saved_spec.quantization)
    scheme = str(spec.quantization)
    if is_fp8:
        _dequantize_absorbed(tensors, scheme)
    files = {
        name: require_tensor(tensors, name, shape, may_be_fp8=is_fp8 and bool(re.search(PROJECTION, name)))
        for name, shape in tensor_shapes(spec)
    }

    quantized = dict.fromkeys(name for name in projections(spec) if files[f"{name}.weight"].dtype == STORED_E4M3)
    if is_fp8 and not quantized:
        raise InputError(f"its config says {spec.quantization}, but no weight is stored as {STORED_E4M3}")
    _require_joined_alike(spec, quantized)
    weight_scales = {name: fp8_formats.take_weight_scales(tensors, name, scheme) for name in quantized}
    statically_scaled = quantized if spec.quantization == fp8.TENSOR else ()
    input_scales = _joined((name, fp8_formats.take_input_scale(tensors, name)) for name in statically_scaled)

    dropped_layers = tuple(map(layer_prefix, range(spec.layers, saved_spec.layers)))
    unused = sorted(
        tensor.saved_as for name, tensor in tensors.items() if name not in files and not name.startswith(dropped_layers)
    )
    if unused:
        warn(f"{checkpoint.name} has tensors that its config gives no use, and they are left out: {some_of(unused)}")
    return replace(checkpoint, spec=spec, files=files, weight_scales=weight_scales, input_scales=input_scales)


def _find(name: str, revision: str | None) -> tuple[Source, str]:
    """Return the source and the file name of its config."""
    path = Path(name).expanduser().absolute()
    if name and path.is_dir():
        return Source(path), CONFIG
    if path.suffix == ".json" and path.is_file():
        return Source(path.parent), path.name
    if not is_hub_name(name):
        raise InputError(
            f"no model {name!r}: give a folder, its {CONFIG}, a hub name like org/model, or {', '.join(PRESETS)}"
        )
    return on_hub(name, str(revision or "main")), CONFIG


def _refuse_adapter(name: str, source: Source) -> None:
    """Refuse a folder with a PEFT adapter in it, so that no caller runs a model and silently leaves its adapter out."""
    if not source.find(ADAPTER_CONFIG):
        return
    if any(source.folder.glob("model*.safetensors")):
        raise InputError(f"{name} has both a model and a PEFT adapter ({ADAPTER_CONFIG}); put them in two folders")
    raise IsAdapterError(f"{name} is a PEFT adapter ({ADAPTER_CONFIG}); give its base model here", source)


def _read_config(source: Source, file: str) -> tuple[dict[str, Any], ModelSpec]:
    """Return the fields of a config file, and the spec of the model as it was saved."""
    fields = read_json(source.folder / file)
    quantization = fields.get("quantization_config") or fields.get("compression_config")
    with placed(f"the config in {source.folder}"):
        spec = read_spec(fields)
        quantization = quantization or source.json("hf_quant_config.json")
        method = quantization.get("quant_method") if isinstance(quantization, dict) else None
        is_expanded = spec.interleaved_experts and method == "mxfp4"  # such experts become floats as they load
        scheme = fp8_formats.stored_scheme(quantization) if quantization and not is_expanded else None
    if fields.get("auto_map"):
        warn(f"the config in {source.folder} has an auto_map; that code is not run, and {fields['model_type']} is")
    return fields, replace(spec, quantization=scheme)


def _scheme(requested: str | None, stored: str | None) -> str | None:
    """Return the FP8 scheme to run in, given the user's choice and the checkpoint's own scheme."""
    if requested == ANY_FP8:
        return stored or fp8.TOKEN
    return requested or stored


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
    """Find a model, and check its config and the shapes of its tensors.

    Args:
        model: A preset, a folder, a folder's config.json, or a name on the hub.
        layers: The depth of a preset, or how many of a checkpoint's first layers to keep.
        load_format: "dummy" makes the weights up, so that only a config is needed.
        seed: The seed of dummy weights.
        quantization: An FP8 scheme. "fp8" stands for the checkpoint's own, or else "fp8-token".
        max_model_len: A context that is no longer than the model's. For LongRoPE it also chooses the angles.
        revision: A branch, tag or commit on the hub.

    Raises:
        InputError: An argument is wrong, or the model is missing, damaged or not supported.
    """
    require_choice("load format", load_format, LOAD_FORMATS)
    if quantization is not None:
        require_choice("quantization", quantization, (ANY_FP8, *fp8.SCHEMES))
    if layers is not None:
        layers = require_layer_count("the layer count", layers)
    if whole_number(seed) is None or seed < 0:
        raise InputError(f"the seed is {seed!r}; use a whole number of 0 or more")
    if not isinstance(model, str | os.PathLike):
        raise InputError(f"the model is a {type(model).__name__}; give a folder, a hub name or a preset")

    name = str(model)
    seed = int(seed)
    is_dummy = load_format == "dummy"
    if revision not in (None, "main") and (name.lower() in PRESETS or Path(name).expanduser().exists()):
        raise InputError(f"--revision is for a model on the hub, and {name} is not; drop it")
    if isinstance(model, str) and name.lower() in PRESETS:
        spec = preset(name.lower(), layers)
        spec = replace(spec, quantization=_scheme(quantization, spec.quantization))
        return Checkpoint(name, with_context(spec, max_model_len), seed=seed, fields=CONFIGS.get(name.lower(), {}))

    source, config_file = _find(name, revision)
    if not (is_dummy and (source.folder / config_file).exists()):
        _refuse_adapter(name, source)
    fields, saved_spec = _read_config(source, config_file)
    spec = replace(read_spec(fields, layers), ignored=saved_spec.ignored) if layers else saved_spec
    spec = replace(spec, quantization=_scheme(quantization, saved_spec.quantization))
    spec = with_context(spec, max_model_len)
    generation = GenerationDefaults.read(source, fields)
    checkpoint = Checkpoint(name, spec, source, seed=seed, fields=fields, generation=generation)
    if is_dummy:
        return checkpoint
    if spec.layers > saved_spec.layers:
        raise InputError(f"{name} has {saved_spec.layers} layers, not {layers}; use fewer, or --load-format dummy")
    if saved_spec.quantization not in (None, spec.quantization):
        raise InputError(f"{name} is stored in {saved_spec.quantization}, not {quantization}; drop --quantization")

    # The weights are fetched last, so that a model that we refuse costs no download. The tokenizer is fetched with
    # them, so that the model then works offline.
    tensors = stored_tensors(source, fields.get("transformers_weights"))
    source.fetch_tokenizer()
    with placed(name):
        return _with_tensors(checkpoint, tensors, saved_spec)
