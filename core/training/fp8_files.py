"""Training a whole model in FP8: the masters that an FP8 checkpoint gives, and the FP8 checkpoint that a save is."""

from collections.abc import Container, Iterator, Mapping, Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from samesum.core.errors import InputError, warn
from samesum.core.model import multimodal
from samesum.core.model.checkpoint import Checkpoint
from samesum.core.model.family import peft_names_of
from samesum.core.model.fp8_formats import dequantized_view
from samesum.core.model.names import apply_renamings, joined_name
from samesum.core.model.shapes import Shape
from samesum.core.model.spec import ModelSpec
from samesum.core.model.tensors import EMBEDDING, HEAD, projections, tensor_shape, tensor_shapes
from samesum.core.numerics.formats import DTYPES, ceil_div
from samesum.core.numerics.fp8 import BLOCK, BLOCKWISE, E4M3, LARGEST, LEAST_MAGNITUDE

FP8_SUBFOLDER = "fp8/"

Layouts = dict[str, tuple[np.dtype, Shape]]  # the dtype and shape of each tensor in a file


def with_dequantized_weights(checkpoint: Checkpoint) -> Checkpoint:
    """Return a checkpoint that reads its FP8 weights dequantised, so that a model quantises them as it does masters."""
    scheme = str(checkpoint.spec.quantization)
    views = {
        f"{projection}.weight": dequantized_view(checkpoint.files[f"{projection}.weight"], scales, scheme)
        for projection, scales in checkpoint.weight_scales.items()
        if f"{projection}.weight" in checkpoint.files
    }
    return replace(checkpoint, updates=checkpoint.updates | views)


def _has_misread_blocks(checkpoint: Checkpoint) -> bool:
    """Say whether transformers, without a GPU, would give weights the wrong blocks' scales and raise no error.

    It cuts a side into as many equal parts as there are scales, and raises an error if any side has no such cut.
    """
    spec = checkpoint.spec
    sides = set()
    for name in quantized_names(checkpoint):
        outputs, inputs = tensor_shape(spec, name)
        is_joined = joined_name(spec, name) != name  # its rows then fill their blocks, or have a scale each
        sides |= {inputs} if is_joined else {outputs, inputs}
    ragged = [side for side in sides if side > BLOCK and side % BLOCK]
    return bool(ragged) and not any(side % ceil_div(side, BLOCK) for side in ragged)


def _misread_part(checkpoint: Checkpoint) -> str | None:
    """Name the part of a model that transformers may silently misread in FP8, if there is one."""
    spec = checkpoint.spec
    model_type = checkpoint.fields.get("model_type")
    if spec.interleaved_experts or (model_type and peft_names_of(model_type).stacks_experts):
        return "stacked experts"  # it reads these families' only so, and then drops their scales
    if spec.quantization == BLOCKWISE and _has_misread_blocks(checkpoint):
        return "weights that end inside a block"
    return None


def fp8_folder(checkpoint: Checkpoint) -> str | None:
    """Return the prefix of the FP8 checkpoint's files in a save of the whole model, or None if it has none.

    If transformers may misread it, and the model did not come in FP8, it has a subfolder in an unquantised save.
    """
    if not checkpoint.spec.quantization:
        return None
    return FP8_SUBFOLDER if not checkpoint.weight_scales and _misread_part(checkpoint) else ""


def check_savable(checkpoint: Checkpoint) -> None:
    """Refuse a model in FP8 whose save could not be written, and warn if its FP8 checkpoint will be in a subfolder."""
    if checkpoint.weight_scales and checkpoint.spec.interleaved_experts:
        raise InputError("training all of an FP8 checkpoint with interleaved experts is not supported; give it a LoRA")
    if fp8_folder(checkpoint) == FP8_SUBFOLDER:
        warn(
            f"{checkpoint.name} has {_misread_part(checkpoint)}, which transformers may misread in FP8, so a save is "
            f"not quantised, and its subfolder {FP8_SUBFOLDER} has the FP8 checkpoint"
        )


def quantize_weight(weight: np.ndarray, scheme: str) -> tuple[np.ndarray, np.ndarray]:
    """Return the e4m3 values of a weight [N K] and its fp32 scales, by block or by row, as both backends do."""
    outputs, inputs = weight.shape
    block_rows, block_columns = (BLOCK, BLOCK) if scheme == BLOCKWISE else (1, inputs)
    padded = np.pad(weight.astype(np.float32), ((0, -outputs % block_rows), (0, -inputs % block_columns)))
    blocks = padded.reshape(len(padded) // block_rows, block_rows, -1, block_columns)
    scales = np.abs(blocks).max(axis=(1, 3), keepdims=True, initial=LEAST_MAGNITUDE) / np.float32(LARGEST)
    values = np.clip(blocks / scales, -LARGEST, LARGEST).reshape(padded.shape)
    return values[:outputs, :inputs].astype(E4M3), scales[:, 0, :, 0]


def quantized_names(checkpoint: Checkpoint) -> set[str]:
    """Return the names of the weights that a save's FP8 checkpoint holds in FP8."""
    return {f"{name}.weight" for name in projections(checkpoint.spec) if checkpoint.scheme(name)}


def quantization_config(checkpoint: Checkpoint) -> dict[str, Any]:
    """Return the field of config.json for a save in FP8: DeepSeek's format by block, and compressed-tensors by row."""
    spec = checkpoint.spec
    not_listed = {*quantized_names(checkpoint), EMBEDDING}
    matrices = [name for name, shape in tensor_shapes(spec) if len(shape) == 2 and name not in not_listed]
    modules = {joined_name(spec, name).removesuffix(".weight") for name in (*matrices, HEAD)}
    if checkpoint.fields.get("text_config"):
        modules = {apply_renamings(name, multimodal.IN_MODEL) for name in modules}
    left_out = sorted(modules)
    copied = [rf"(?:model\.)?(?:{spec.ignored}).*"] if spec.ignored else []  # such as a vision tower's modules
    if spec.quantization == BLOCKWISE:
        return {
            "quant_method": "fp8",
            "fmt": "e4m3",
            "activation_scheme": "dynamic",
            "weight_block_size": [BLOCK, BLOCK],
            "modules_to_not_convert": [*left_out, *copied],
        }
    e4m3 = {"type": "float", "num_bits": 8, "symmetric": True}
    group = {
        "targets": ["Linear"],
        "weights": e4m3 | {"strategy": "channel", "dynamic": False},
        "input_activations": e4m3 | {"strategy": "token", "dynamic": True},
    }
    return {
        "quant_method": "compressed-tensors",
        "format": "float-quantized",
        "quantization_status": "compressed",
        "config_groups": {"group_0": group},
        "ignore": [*left_out, *(f"re:{pattern}" for pattern in copied)],
    }


class Fp8Weights:
    """Quantises the weights of one save as they are written, and keeps their scales for the end of the file.

    With no `names` it changes nothing.

    Args:
        spec: The model's spec.
        names: The weights that are saved in FP8.
        parts_by_entry: For each tensor of the file, the names of ours that it holds, one after the other.
    """

    def __init__(self, spec: ModelSpec, names: Container[str], parts_by_entry: Mapping[str, Sequence[str]]) -> None:
        self._spec = spec
        self._scheme = str(spec.quantization)
        self._names = names
        self._parts_by_entry = {entry: parts for entry, parts in parts_by_entry.items() if parts[0] in self._names}
        self._scales: dict[str, np.ndarray] = {}

    def _rows_per_scale(self, parts: Sequence[str]) -> int:
        """Return how many rows share a saved scale. Joined weights that end inside a block get scales for each row."""
        ends_inside_a_block = any(tensor_shape(self._spec, part)[0] % BLOCK for part in parts)
        return 1 if self._scheme != BLOCKWISE or (len(parts) > 1 and ends_inside_a_block) else BLOCK

    def layouts(self, unquantized: Layouts) -> Layouts:
        """Return the layouts of a file's tensors in FP8, followed by those of their scales."""
        layouts = dict(unquantized)
        for entry, parts in self._parts_by_entry.items():
            _, shape = unquantized[entry]
            *experts, outputs, inputs = shape
            suffix, columns = ("_scale_inv", ceil_div(inputs, BLOCK)) if self._scheme == BLOCKWISE else ("_scale", 1)
            rows = ceil_div(outputs, self._rows_per_scale(parts))
            layouts[entry] = (np.dtype(E4M3), shape)
            layouts[entry + suffix] = (DTYPES["float32"], (*experts, rows, columns))
        return layouts

    def stored(self, name: str, weight: np.ndarray) -> np.ndarray:
        """Return what the file holds of a tensor, which has been rounded to the model's dtype."""
        if name not in self._names:
            return weight
        values, self._scales[name] = quantize_weight(weight, self._scheme)
        return values

    def scales(self) -> Iterator[np.ndarray]:
        """Yield the scales of the weights that were `stored`, in the file's order."""
        for parts in self._parts_by_entry.values():
            repeats = BLOCK // self._rows_per_scale(parts) if self._scheme == BLOCKWISE else 1
            for part in filter(self._scales.__contains__, parts):  # a process that writes no save has none
                outputs, _ = tensor_shape(self._spec, part)
                yield self._scales.pop(part).repeat(repeats, axis=0)[:outputs]
