"""Copies this rank's blocks of whole tensors into a module's parameters.

All weights go in through `copy_weights`. A first load checks the source, sets the format of each FP8 layer, and then
copies every tensor. An update copies some of them.
"""

import os
from collections.abc import Container, Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any

import torch
from torch import nn

from samesum.core.errors import InputError, some_of, warn
from samesum.core.model.checkpoint import Checkpoint, open_checkpoint
from samesum.core.model.spec import ModelSpec
from samesum.core.model.tensors import joined_under
from samesum.core.model.tied_head import stored_name
from samesum.torch_backend.nn.linear import Linear
from samesum.torch_backend.nn.weights import fp8
from samesum.torch_backend.nn.weights.readers import CheckpointReader, Reader, TensorReader
from samesum.torch_backend.nn.weights.shards import ParameterShard, Span, shards_of

Weights = str | Path | Mapping[str, Any] | Iterable[tuple[str, Any]] | Checkpoint
_ONLY_IN_A_LAYERS_STATE = ("qkv_proj.weight", "gate_up_proj.weight", ".shard")  # the ends of such tensors' names


def _copy(reader: Reader, shard: ParameterShard, span: Span) -> None:
    """Copy one span into a parameter that is not in FP8."""
    values = reader.read(span.name, span.slices, shard.dtype, shard.parameter.device, scale=shard.scale)
    shard.view(span).copy_(values.float() + shard.offset if shard.offset else values)


@torch.no_grad()
def copy_weights(shards: Iterable[ParameterShard], reader: Reader, names: Container[str]) -> None:
    """Copy the named tensors into the shards that hold them. No parameter moves, so a CUDA graph stays valid.

    The caller has checked the tensors' shapes, and `load_weights` has set the format of each FP8 layer.
    """
    with torch._C._DisableAutocast():
        for shard in shards:
            copy = fp8.copy_quantized if fp8.is_quantized(shard) else _copy
            for span in shard.spans:
                if span.name in names:
                    copy(reader, shard, span)


def _open_reader(weights: Weights, module: nn.Module, prefix: str) -> Reader:
    """Return a reader of what the user gave. A state dict for a whole model may have its family's names."""
    if isinstance(weights, str | os.PathLike):
        weights = open_checkpoint(weights)
    if isinstance(weights, Checkpoint):
        return CheckpointReader(weights)
    spec = getattr(module, "spec", None)
    return TensorReader(weights, spec if isinstance(spec, ModelSpec) and not prefix else None)


def _under_stored_names(shard: ParameterShard, spec: ModelSpec) -> ParameterShard:
    """Return a shard whose spans have the names under which a checkpoint with this spec holds their tensors."""
    if all(stored_name(spec, span.name) == span.name for span in shard.spans):
        return shard
    return shard._replace(spans=[span._replace(name=stored_name(spec, span.name)) for span in shard.spans])


def _group_by_parameter(shards: Iterable[ParameterShard], reader: Reader) -> list[list[ParameterShard]]:
    """Return a group of shards for each parameter, of which the first is to be loaded.

    A parameter that modules share has those of its shards whose tensor the reader has, or all if it has none. Raises
    `InputError` if those tensors differ. A linear layer always loads its own tensors, as it may have its own scales.
    """
    groups = []
    shards_by_parameter: dict[int, list[ParameterShard]] = {}
    for shard in shards:
        if isinstance(shard.layer, Linear):
            groups.append([shard])
        else:
            shards_by_parameter.setdefault(id(shard.parameter), []).append(shard)
    for sharing in shards_by_parameter.values():
        readable = [shard for shard in sharing if shard.spans[0].name in reader.shapes]
        names = list(dict.fromkeys(shard.spans[0].name for shard in readable))
        for name in names[1:]:
            if not reader.are_equal(names[0], name):
                raise InputError(f"tensor {name} differs from {names[0]}, but the module ties them")
        groups.append(readable or sharing)
    return groups


def _require_tensors(spans: Sequence[Span], reader: Reader) -> None:
    """Raise `InputError` if the reader lacks a span's tensor, or else if it has one in another shape."""
    for span in spans:
        if span.name not in reader.shapes:
            is_layers_state = any(name.endswith(_ONLY_IN_A_LAYERS_STATE) for name in reader.shapes)
            remedy = "; a layer's own state goes to load_state_dict" if is_layers_state else ""
            raise InputError(f"tensor {span.name} is missing{remedy}")
    for span in spans:
        shape = reader.shapes[span.name]
        if shape != span.whole_shape:
            raise InputError(
                f"tensor {span.name} has shape {list(shape)}, but the module takes {list(span.whole_shape)}"
            )


def _warn_of_unused(spans: Iterable[Span], reader: Reader, prefix: str) -> None:
    """Warn of the reader's tensors under `prefix` that no span takes."""
    used = {joined_under(span.name) for span in spans}  # which covers the experts that other ranks hold
    under_prefix = (name for name in reader.shapes if not prefix or name.startswith(f"{prefix}."))
    if unused := [name for name in under_prefix if joined_under(name) not in used]:
        warn(f"the module has no use for these tensors, and they are left out: {some_of(unused)}")


@torch.no_grad()
def load_weights(module: nn.Module, weights: Weights, *, prefix: str = "") -> None:
    """Fill a module's parameters with this rank's shards of whole tensors.

    It checks all names and shapes first, and warns of tensors under `prefix` that no parameter takes.

    Args:
        module: Any module. One that is not a samesum layer gets its tensors whole.
        weights: A hub name, a folder, a preset, or a state dict of whole tensors.
        prefix: The module's path among those tensors, such as "model.layers.0".

    Raises:
        InputError: A tensor is missing, has the wrong shape or dtype, or does not fit the layout's FP8 scheme. Or two
            tensors differ whose parameter the module shares.
    """
    prefix = prefix.rstrip(".")
    reader = _open_reader(weights, module, prefix)
    shards = shards_of(module, prefix)
    if reader.checkpoint:
        shards = [_under_stored_names(shard, reader.checkpoint.spec) for shard in shards]
    formats = [fp8.format_for(shard, reader) for shard in shards if fp8.is_linear_weight(shard)]
    groups = _group_by_parameter(shards, reader)
    spans = [span for group in groups for shard in group for span in shard.spans]
    _require_tensors(spans, reader)

    for weight_format in formats:
        fp8.set_format(weight_format)
    copy_weights([group[0] for group in groups], reader, reader.shapes)
    _warn_of_unused(spans, reader, prefix)
