"""Finds a model by name, checks it, and reads slices of its tensors."""

import math
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

import numpy as np

from samesum.core.errors import InputError, require_choice, require_positive
from samesum.core.model import fp8_formats
from samesum.core.model.config import PRESETS, ModelConfig, config_from_hugging_face
from samesum.core.model.dummy import DUMMY_INPUT_SCALE, dummy_tensor
from samesum.core.model.storage import (
    STORED_E4M3,
    Stored,
    read_json,
    require_tensor,
    stored_tensors,
    with_experts_apart,
)
from samesum.core.model.tensors import joined_under, projections, tensor_shape, tensor_shapes
from samesum.core.numerics import fp8
from samesum.core.numerics.formats import DTYPES

LOAD_FORMATS = ("auto", "safetensors", "dummy")


@dataclass(frozen=True)
class Checkpoint:
    """A checked model. It holds no weights, so it is cheap to send to a rank."""

    name: str
    config: ModelConfig
    folder: Path | None = None  # None for a preset
    files: dict[str, Stored] = field(default_factory=dict, repr=False)  # by tensor; empty for dummy weights
    seed: int = 0
    end_tokens: tuple[int, ...] = ()
    weight_scales: dict[str, np.ndarray] = field(default_factory=dict, repr=False)  # by projection, if stored in FP8
    input_scales: dict[str, float] = field(default_factory=dict, repr=False)  # by `joined_under`
    updates: dict[str, Stored] = field(default_factory=dict, repr=False)  # tensors that replace the above

    def read(self, name: str, dtype: str, rows: slice = slice(None), columns: slice = slice(None)) -> np.ndarray:
        """A slice of a tensor, rounded to `dtype` unless it is stored in FP8. The rest of the file is not read."""
        shape = tensor_shape(self.config, name)
        index = (rows, columns)[: len(shape)]
        if source := self.updates.get(name) or self.files.get(name):
            values = np.array(source.mapped()[index])
        else:
            values = dummy_tensor(self.seed, name, shape, DTYPES[dtype], index)
        if name.endswith("o_proj.bias"):  # the models apply the residual's scale before this projection
            values = values.astype(np.float32) * self.config.residual_scale
        return values if values.dtype.name in (dtype, fp8.E4M3) else values.astype(np.float32).astype(DTYPES[dtype])

    def stored_scales(self, projection: str) -> np.ndarray | None:
        """None if `read` does not give its weight in FP8."""
        return None if f"{projection}.weight" in self.updates else self.weight_scales.get(projection)

    def scheme(self, projection: str) -> str | None:
        """An FP8 checkpoint may leave some projections as they were."""
        return self.config.quantization if not self.weight_scales or projection in self.weight_scales else None

    @property
    def needs_calibration(self) -> bool:
        return self.config.quantization == fp8.TENSOR and bool(self.files) and not self.input_scales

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
        if self.weight_scales or self.config.quantization != fp8.TENSOR:
            raise InputError(f"calibration is for --quantization {fp8.TENSOR} on a checkpoint that is not yet in FP8")
        return replace(self, config=replace(self.config, quantization=None))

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


def _download(name: str, patterns: list[str]) -> Path:
    from huggingface_hub import snapshot_download

    try:
        return Path(snapshot_download(name, allow_patterns=patterns, ignore_patterns=["*/*"]))
    except Exception as error:  # the hub client raises its HTTP library's errors as well as its own
        reason = str(error).strip().partition("\n")[0]
        raise InputError(f"no model {name!r}: it is no folder, and the Hugging Face hub said: {reason}") from None


def _with_tensors(checkpoint: Checkpoint, found: dict[str, Stored], *, stored_in_fp8: bool) -> Checkpoint:
    config, found = checkpoint.config, with_experts_apart(found, checkpoint.config)
    files = {
        name: require_tensor(found, name, shape, may_be_fp8=stored_in_fp8 and name.endswith("_proj.weight"))
        for name, shape in tensor_shapes(config)
    }
    quantized = dict.fromkeys(name for name in projections(config) if files[f"{name}.weight"].dtype == STORED_E4M3)
    if stored_in_fp8 and not quantized:
        raise InputError(f"its config says {config.quantization}, but no weight is stored as {STORED_E4M3}")
    for name in projections(config):
        if (name in quantized) != (joined_under(name) in quantized):
            raise InputError(f"tensors {name} and {joined_under(name)} run as one matmul, but only one is in FP8")
    static = quantized if config.quantization == fp8.TENSOR else ()
    return replace(
        checkpoint,
        files=files,
        weight_scales={
            name: fp8_formats.read_weight_scales(found, name, str(config.quantization)) for name in quantized
        },
        input_scales=_joined((name, fp8_formats.read_input_scale(found, name)) for name in static),
    )


def _end_tokens(folder: Path, fields: dict[str, Any]) -> tuple[int, ...]:
    generation = folder / "generation_config.json"
    given = (read_json(generation) if generation.exists() else {}).get("eos_token_id", fields.get("eos_token_id"))
    return tuple(token for token in (given if isinstance(given, list) else [given]) if isinstance(token, int))


def _read_config(folder: Path) -> tuple[ModelConfig, tuple[int, ...]]:
    fields, modelopt = read_json(folder / "config.json"), folder / "hf_quant_config.json"
    quantization = fields.get("quantization_config") or fields.get("compression_config")
    quantization = quantization or (read_json(modelopt) if modelopt.exists() else None)
    try:
        config = config_from_hugging_face(fields)
        scheme = fp8_formats.stored_scheme(quantization) if quantization else None
    except InputError as error:
        raise InputError(f"the config in {folder}: {error}") from None
    return replace(config, quantization=scheme), _end_tokens(folder, fields)


def open_checkpoint(
    model: str | Path,
    *,
    layers: int | None = None,
    load_format: str = "auto",
    seed: int = 0,
    quantization: str | None = None,
) -> Checkpoint:
    """Opens a preset, a folder or a hub name. `layers` sets a preset's depth, or keeps a checkpoint's first layers."""
    require_choice("load format", load_format, LOAD_FORMATS)
    if quantization is not None:
        require_choice("quantization", quantization, fp8.SCHEMES)
    if layers is not None:
        require_positive("the layer count", layers)
    if seed < 0:
        raise InputError(f"the seed is {seed}; use 0 or more")
    name, folder = str(model), Path(model).expanduser().absolute()
    if isinstance(model, str) and (preset := PRESETS.get(name.lower())):
        return Checkpoint(name, replace(preset, layers=layers or preset.layers, quantization=quantization), seed=seed)
    on_hub = not folder.is_dir()
    if on_hub:
        if name.count("/") != 1 or name.startswith((".", "/", "~")) or folder.exists():
            raise InputError(f"no model {name!r}: give a folder, a hub name like org/model, or {', '.join(PRESETS)}")
        folder = _download(name, ["*.json"])
    config, end_tokens = _read_config(folder)
    stored, dummy = config.quantization, load_format == "dummy"
    if layers and layers > config.layers and not dummy:
        raise InputError(f"{name} has {config.layers} layers, not {layers}; use fewer, or --load-format dummy")
    if stored and quantization not in (None, stored) and not dummy:
        raise InputError(f"{name} is stored in {stored}, not {quantization}; drop --quantization")
    config = replace(config, layers=layers or config.layers, quantization=quantization or stored)
    if dummy:
        return Checkpoint(name, config, folder, seed=seed, end_tokens=end_tokens)
    if on_hub:  # only now, so that a model that we refuse costs no download
        folder = _download(name, ["*.json", "model*.safetensors"])
    checkpoint, found = Checkpoint(name, config, folder, seed=seed, end_tokens=end_tokens), stored_tensors(folder)
    try:
        return _with_tensors(checkpoint, found, stored_in_fp8=bool(stored))
    except InputError as error:
        raise InputError(f"{name}: {error}") from None
