"""Fills a module's parameters with this rank's parts of whole tensors. A module's path gives its tensors' names."""

import os
from collections.abc import Callable, Container, Iterable, Iterator, Mapping
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from samesum.core.errors import InputError, some_of, warn
from samesum.core.model.checkpoint import Checkpoint, open_checkpoint
from samesum.core.model.spec import ModelSpec
from samesum.core.model.tensors import EMBEDDING, HEAD, Shape, joined_under
from samesum.core.numerics.fp8 import BLOCK, BLOCKWISE, TENSOR
from samesum.torch_backend.nn.linear import Linear
from samesum.torch_backend.nn.norm import RMSNorm
from samesum.torch_backend.nn.quantizing import read_in_fp8
from samesum.torch_backend.nn.readers import WHOLE, CheckpointReader, Reader, TensorReader
from samesum.torch_backend.nn.vocabulary import Table
from samesum.torch_backend.ops.matmuls import library_scaled_linear


class _Load(NamedTuple):
    shapes: dict[str, Shape]  # of the tensors that it reads
    run: Callable[[], None]


def _slice(part: range) -> slice:
    return slice(part.start, part.stop)


def _path(*names: str) -> str:
    return ".".join(filter(None, names))


def saved_name(layer: nn.Module, path: str, own: str) -> str:
    return _path(path, "weight" if isinstance(layer, RMSNorm) else own)


def saved_names(layer: Linear, path: str) -> list[str]:
    """Of the projections that it holds."""
    return [_path(path.rpartition(".")[0], part.name) if part.name else path for part in layer.parts]


def _put(target: Tensor, values: Tensor) -> None:
    """In place if it can be, so that a CUDA graph stays valid."""
    if (target.shape, target.dtype) == (values.shape, values.dtype):
        target.copy_(values)
    else:
        target.data = values.contiguous()


def _load_fp8(reader: Reader, layer: Linear, names: list[str], like: Tensor) -> None:
    assert layer.scheme and layer.scales is not None
    rows = [part.rows for part in layer.parts]
    pairs = [
        read_in_fp8(reader, name, layer.scheme, like, _slice(own), _slice(layer.columns))
        for name, own in zip(names, rows, strict=True)
    ]
    weight, scales = (torch.cat(side) for side in zip(*pairs, strict=True))
    by_block = layer.scheme == BLOCKWISE and layer.has_whole_blocks and not any(map(reader.has_scales_by_row, names))
    _put(layer.weight, weight)
    _put(layer.scales, scales[::BLOCK] if by_block else scales)
    layer.in_library = not layer.layout.invariant and library_scaled_linear.takes(layer.weight, layer.scales)
    if layer.input_scale is not None and (static := reader.input_scale(names[0])) is not None:
        layer.input_scale.fill_(static)


def _load_linear(reader: Reader, layer: Linear, names: list[str], scheme: str | None) -> None:
    like = layer.weight.new_empty(0, dtype=layer.layout.dtype)
    pieces = [(name, _slice(part.rows)) for name, part in zip(names, layer.parts, strict=True)]
    if scheme:
        _load_fp8(reader, layer, names, like)
    else:
        weights = [reader.read(_path(name, "weight"), like, rows, _slice(layer.columns)) for name, rows in pieces]
        _put(layer.weight, weights[0] if len(weights) == 1 else torch.cat(weights))
        layer.scheme = layer.scales = layer.input_scale = None
    if layer.bias is not None:
        biases = [reader.read(_path(name, "bias"), like, rows, WHOLE, layer.bias_scale) for name, rows in pieces]
        layer.bias.copy_(torch.cat(biases))


def _linear(reader: Reader, layer: Linear, path: str) -> _Load:
    names, shapes = saved_names(layer, path), dict[str, Shape]()
    for name, part in zip(names, layer.parts, strict=True):
        shapes[_path(name, "weight")] = (part.outputs, layer.inputs)
        if layer.has_bias:
            shapes[_path(name, "bias")] = (part.outputs,)
    scheme = reader.scheme(names[0], layer.layout.quantization)
    if scheme and not layer.scheme:  # an FP8 checkpoint has left this projection as it was
        if reader.stored_scales(names[0]) is not None:
            raise InputError(
                f"tensor {names[0]}.weight is in FP8, but was not in the last checkpoint; make a new module"
            )
        scheme = None
    unscaled = scheme == TENSOR and layer.input_scale is not None and layer.input_scale.isnan().any()
    if unscaled and reader.input_scale(names[0]) is None:
        raise InputError(
            f"{TENSOR} needs static scales, and {names[0]} has none; load a checkpoint that is stored in it"
        )
    return _Load(shapes, partial(_load_linear, reader, layer, names, scheme))


def _copy(reader: Reader, name: str, target: Tensor, layer: nn.Module) -> None:
    if isinstance(layer, RMSNorm) and layer.offset:
        target.copy_(reader.read(name, target.new_empty(0, dtype=layer.layout.dtype)).float() + layer.offset)
    else:
        target.copy_(reader.read(name, target, _slice(layer.rows) if isinstance(layer, Table) else WHOLE))


def _loads(reader: Reader, module: nn.Module, prefix: str) -> Iterator[_Load]:
    """A parameter that two modules share is read under the first of its names that the weights have."""
    by_tensor: dict[int, list[_Load]] = {}
    for path, layer in module.named_modules(prefix=prefix):
        if isinstance(layer, Linear):
            yield _linear(reader, layer, path)
            continue
        kept = layer.state_dict(keep_vars=True).keys() if next(layer.buffers(recurse=False), None) is not None else ()
        buffers = [(name, x) for name, x in layer.named_buffers(recurse=False) if name in kept]
        for own, target in (*layer.named_parameters(recurse=False), *buffers):
            name, shape = saved_name(layer, path, own), tuple(target.shape)
            if isinstance(layer, Table):
                shape = (layer.vocabulary, layer.width)
                name = EMBEDDING if name == HEAD and reader.has_tied_head else name
            by_tensor.setdefault(id(target), []).append(
                _Load({name: shape}, partial(_copy, reader, name, target, layer))
            )
    for loads in by_tensor.values():
        given = [load for load in loads if load.shapes.keys() <= reader.shapes.keys()] or loads
        first, *others = dict.fromkeys(name for load in given for name in load.shapes)
        if differing := [name for name in others if name in reader.shapes and not reader.same(first, name)]:
            raise InputError(f"tensor {differing[0]} differs from {first}, but the module ties them")
        yield _Load({name: shape for load in given for name, shape in load.shapes.items()}, given[0].run)


def _checked(reader: Reader, module: nn.Module, prefix: str) -> list[_Load]:
    loads = list(_loads(reader, module, prefix))
    wanted = [item for load in loads for item in load.shapes.items()]
    for name, shape in sorted(wanted, key=lambda item: item[0] in reader.shapes):  # a missing one says the most
        if name not in reader.shapes:
            own = any(key.endswith(("qkv_proj.weight", "gate_up_proj.weight", ".shard")) for key in reader.shapes)
            raise InputError(
                f"tensor {name} is missing" + ("; a layer's own state goes to load_state_dict" if own else "")
            )
        if reader.shapes[name] != shape:
            raise InputError(f"tensor {name} has shape {list(reader.shapes[name])}, but the module takes {list(shape)}")
    return loads


@torch.no_grad()
def load_weights(
    module: nn.Module,
    weights: str | Path | Mapping[str, Any] | Iterable[tuple[str, Any]] | Checkpoint,
    *,
    prefix: str = "",
) -> None:
    """From a hub name, a folder, a preset or a state dict of whole tensors. `prefix` is the module's path in them.

    It checks all names and shapes first, and warns of tensors under `prefix` that no parameter takes.
    """
    if isinstance(weights, str | os.PathLike):
        weights = open_checkpoint(weights)
    spec = given if not prefix and isinstance(given := getattr(module, "spec", None), ModelSpec) else None
    reader: Reader = CheckpointReader(weights) if isinstance(weights, Checkpoint) else TensorReader(weights, spec)
    loads = _checked(reader, module, prefix := prefix.rstrip("."))
    with torch._C._DisableAutocast():
        for load in loads:
            load.run()
    used = {joined_under(name) for load in loads for name in load.shapes}  # other ranks hold the other experts
    if unused := [
        x for x in reader.shapes if joined_under(x) not in used and (not prefix or x.startswith(f"{prefix}."))
    ]:
        warn(f"the module has no use for these tensors, and they are left out: {some_of(unused)}")


def _update_linear(reader: Reader, layer: Linear, path: str, names: Container[str]) -> None:
    like, columns, stop = layer.weight.new_empty(0, dtype=layer.layout.dtype), _slice(layer.columns), 0
    for name, part in zip(saved_names(layer, path), layer.parts, strict=True):
        rows, first, stop = _slice(part.rows), stop, stop + len(part.rows)
        if f"{name}.bias" in names and layer.bias is not None:
            layer.bias[first:stop] = reader.read(f"{name}.bias", like, rows, WHOLE, layer.bias_scale)
        if f"{name}.weight" not in names:
            continue
        if layer.scheme and layer.scales is not None:
            layer.weight[first:stop], scales = read_in_fp8(reader, name, layer.scheme, like, rows, columns)
            each = 1 if len(layer.scales) == len(layer.weight) else BLOCK
            layer.scales[first // each : stop // each] = scales[::each]
        else:
            layer.weight[first:stop] = reader.read(f"{name}.weight", like, rows, columns)


@torch.no_grad()
def load_updates(module: nn.Module, reader: Reader, names: Container[str]) -> None:
    """Reads only these tensors, into a module that has been loaded. No parameter moves, so a CUDA graph stays valid."""
    for path, layer in module.named_modules():
        if isinstance(layer, Linear):
            _update_linear(reader, layer, path, names)
            continue
        for own, target in layer.named_parameters(recurse=False):
            if (name := saved_name(layer, path, own)) in names:
                _copy(reader, name, target, layer)
