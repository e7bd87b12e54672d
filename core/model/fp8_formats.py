"""FP8 checkpoints as they are published: `quant_method: fp8`, compressed-tensors and ModelOpt."""

from functools import partial
from typing import Any

import numpy as np

from samesum.core.errors import InputError, require_choice, warn
from samesum.core.model.storage import Stored, require_tensor
from samesum.core.numerics.fp8 import BLOCK, BLOCKWISE, TENSOR, TOKEN, check_weight_scales

_MODELOPT = {"FP8": TENSOR, "FP8_PER_CHANNEL_PER_TOKEN": TOKEN, "FP8_PB_WO": BLOCKWISE}
WEIGHT_SCALES = ("weight_scale", "weight_scale_inv")  # both multiply, whatever the second's name says
INPUT_SCALES = ("input_scale", "activation_scale")


def _require(fields: Any, name: str, *allowed: object) -> Any:
    """Return a field of a quantisation config, or refuse it if its value is not among those `allowed`."""
    value = fields.get(name) if isinstance(fields, dict) else None
    if value not in allowed:
        raise InputError(f"{name} = {value!r:.80} is not supported; only {' or '.join(map(repr, allowed))} is")
    return value


def _plain_fp8(fields: dict[str, Any]) -> str:
    """Return the scheme of a config with `quant_method: fp8`."""
    _require(fields, "fmt", "e4m3", None)
    _require(fields, "scale_fmt", "float", None)
    if _require(fields, "weight_block_size", [BLOCK, BLOCK], None):
        _require(fields, "activation_scheme", "dynamic", None)
        return BLOCKWISE
    return TENSOR if _require(fields, "activation_scheme", "static", "dynamic") == "static" else TOKEN


def _compressed_group(group: Any) -> str:
    """Return the scheme of one of the `config_groups` of compressed-tensors."""
    if not isinstance(group, dict) or not all(group.get(side) for side in ("weights", "input_activations")):
        raise InputError("config_groups must quantise weights and input_activations; weight-only is not supported")
    weights, inputs = group["weights"], group["input_activations"]
    _require(group, "output_activations", None)
    for side in (weights, inputs):
        _require(side, "type", "float")
        _require(side, "num_bits", 8)
        _require(side, "symmetric", True, None)
    if _require(weights, "strategy", "tensor", "channel", "block") == "block":
        _require(weights, "block_structure", [BLOCK, BLOCK], f"{BLOCK}x{BLOCK}")
        _require(inputs, "strategy", "group")
        _require(inputs, "group_size", BLOCK)
        _require(inputs, "dynamic", True)
        return BLOCKWISE
    dynamic = _require(inputs, "dynamic", True, False, None)
    strategies = ("tensor", "token") if dynamic else ("tensor",)
    _require(inputs, "strategy", *strategies)
    return TOKEN if dynamic else TENSOR


def _compressed_tensors(fields: dict[str, Any]) -> str:
    """Return the scheme of a compressed-tensors config. All its groups must have the same one."""
    _require(fields, "format", "float-quantized", "naive-quantized")
    _require(fields, "transform_config", {}, None)
    _require(fields.get("sparsity_config"), "format", "dense", None)
    groups = fields.get("config_groups")
    schemes = {_compressed_group(group) for group in groups.values()} if isinstance(groups, dict) else set()
    if len(schemes) != 1:
        raise InputError(f"config_groups has {len(schemes)} FP8 schemes; exactly one is supported")
    return schemes.pop()


def stored_scheme(fields: Any) -> str:
    """Return the FP8 scheme that config.json's `quantization_config` or ModelOpt's hf_quant_config.json describes."""
    if not isinstance(fields, dict):
        raise InputError(f"quantization_config = {fields!r:.80} is not supported")
    if isinstance(fields.get("quantization"), dict):
        fields = fields["quantization"] | {"quant_method": "modelopt"}
    method = fields.get("quant_method", "modelopt" if "quant_algo" in fields else None)
    require_choice("quant_method", method, ("fp8", "compressed-tensors", "modelopt"))
    if fields.get("kv_cache_scheme") or fields.get("kv_cache_quant_algo"):
        warn("the checkpoint has scales for a quantised KV cache; ours keeps the model's dtype")
    if method == "modelopt":
        return _MODELOPT[_require(fields, "quant_algo", *_MODELOPT)]
    return _plain_fp8(fields) if method == "fp8" else _compressed_tensors(fields)


def _scales(tensors: dict[str, Stored], projection: str, kinds: tuple[str, ...]) -> tuple[str, np.ndarray]:
    """Return the name and values of a projection's scales, which are saved under one of the names in `kinds`.

    They are removed from `tensors`, so that in the end it holds no scale that is in use.
    """
    candidates = [f"{projection}.{kind}" for kind in kinds]
    name = next((candidate for candidate in candidates if candidate in tensors), None)
    if name is None:
        raise InputError(f"tensor {projection}.{kinds[0]} (or {kinds[1]}) is missing")
    values = np.array(require_tensor(tensors, name).mapped(), np.float32)
    del tensors[name]
    if (invalid := values[~(np.isfinite(values) & (values > 0))]).size:
        raise InputError(f"tensor {name} holds {invalid[0]}; a scale must be finite and above zero")
    return name, values


def take_weight_scales(tensors: dict[str, Stored], projection: str, scheme: str) -> np.ndarray:
    """Remove a weight's scales from `tensors`, and return them as [1 1], as [N 1], or by block."""
    name, values = _scales(tensors, projection, WEIGHT_SCALES)
    if values.ndim < 2:
        values = values.reshape(-1, 1)
    elif values.ndim == 4 and values.shape[1::2] == (1, 1):  # ModelOpt keeps an axis for a block's rows and columns
        values = values[:, 0, :, 0]
    outputs, inputs = tensors[f"{projection}.weight"].shape
    check_weight_scales(scheme, values.shape, outputs, inputs, f"tensor {name}")
    return values


def dequantized(values: np.ndarray, scales: np.ndarray, scheme: str) -> np.ndarray:
    """Return each value of an FP8 weight times its scale, in fp32."""
    outputs, inputs = values.shape
    if scheme == BLOCKWISE:
        rows_per_scale = 1 if len(scales) == outputs else BLOCK
        scales = scales.repeat(BLOCK, axis=1)[:, :inputs].repeat(rows_per_scale, axis=0)
    return values.astype(np.float32) * scales[:outputs]


def _read_dequantized(values: Stored, scales: np.ndarray, scheme: str) -> np.ndarray:
    return dequantized(values.mapped(), scales, scheme)


def dequantized_view(values: Stored, scales: np.ndarray, scheme: str) -> Stored:
    """Return a view of an FP8 weight that reads it in fp32, times its scales."""
    return values._replace(dtype="F32", expanded=partial(_read_dequantized, values, scales, scheme))


def take_dequantized(tensors: dict[str, Stored], projection: str, scheme: str) -> Stored:
    """Return an fp32 view of a weight that is stored in FP8 but does not run in it, and remove its scales."""
    for kind in INPUT_SCALES:
        tensors.pop(f"{projection}.{kind}", None)
    values = tensors[f"{projection}.weight"]
    return dequantized_view(values, take_weight_scales(tensors, projection, scheme), scheme)


def take_input_scale(tensors: dict[str, Stored], projection: str) -> float:
    """Remove the static scale of a projection's input from `tensors`, and return it."""
    name, values = _scales(tensors, projection, INPUT_SCALES)
    if values.size != 1:
        raise InputError(f"tensor {name} has shape {list(values.shape)}; a static scale is one number")
    return values.item()
