"""Training a whole model in FP8: the masters that an FP8 checkpoint gives, and the FP8 checkpoint that a save is."""

from collections.abc import Container, Iterator, Mapping, Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from samesum.core.errors import InputError, warn
from samesum.core.model import multimodal
from samesum.core.model.checkpoint import Checkpoint
from samesum.core.model.fp8_formats import dequantized_view
from samesum.core.model.names import apply_renamings, joined_name
from samesum.core.model.shapes import Shape
from samesum.core.model.spec import ModelSpec
from samesum.core.model.tensors import EMBEDDING, HEAD, projections, tensor_shape, tensor_shapes
from samesum.core.numerics.formats import DTYPES, ceil_div
from samesum.core.numerics.fp8 import BLOCK, BLOCKWISE, E4M3, LARGEST, LEAST_MAGNITUDE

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


def is_saved_in_fp8(checkpoint: Checkpoint) -> bool:
    """Say whether a save of the whole model is an FP8 checkpoint.

    transformers may drop the scales of stacked experts. So a model with those is saved in FP8 only if it came so.
    """
    if checkpoint.weight_scales or not checkpoint.spec.quantization:
        return bool(checkpoint.weight_scales)
    experts = [stored.saved_as for name, stored in checkpoint.files.items() if ".experts." in name]
    return not checkpoint.spec.interleaved_experts and len(set(experts)) == len(experts)


def check_savable(checkpoint: Checkpoint) -> None:
    """Refuse a model in FP8 whose save could not be written, and warn if the save will be in 16 bits."""
    scheme = checkpoint.spec.quantization
    if checkpoint.weight_scales and checkpoint.spec.interleaved_experts:
        raise InputError("training all of an FP8 checkpoint with interleaved experts is not supported; give it a LoRA")
    if scheme and not is_saved_in_fp8(checkpoint):
        warn(
            f"{checkpoint.name} has stacked experts, which transformers may misread in FP8, so its saves are not "
            f"quantised; run them with --quantization {scheme}"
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
    """Return the names of the weights that a save holds in FP8."""
    if not is_saved_in_fp8(checkpoint):
        return set()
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
