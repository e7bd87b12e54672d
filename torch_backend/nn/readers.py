"""Where a layer's weights come from: a checkpoint, of which only the slices asked for are read, or tensors."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any, Protocol

import numpy as np
import torch
from torch import Tensor

from samesum.core.errors import InputError, require_choice
from samesum.core.model import tensors
from samesum.core.model.checkpoint import Checkpoint
from samesum.core.model.dummy import dummy_pool
from samesum.core.model.names import ALL_EXPERTS, under_our_names
from samesum.core.model.spec import ModelSpec
from samesum.core.model.storage import FLOATS, Stored, same_values
from samesum.core.model.tensors import Shape
from samesum.core.model.updates import gathered, named_tensors, note_tensor
from samesum.core.numerics.formats import DTYPES, dtype_name
from samesum.core.numerics.fp8 import TENSOR
from samesum.torch_backend.arrays import to_torch

WHOLE = slice(None)


class Reader(Protocol):
    has_tied_head: bool  # then it has only the embedding

    @property
    def shapes(self) -> Mapping[str, Shape]: ...

    def same(self, first: str, second: str) -> bool: ...

    def read(self, name: str, like: Tensor, rows: slice = WHOLE, columns: slice = WHOLE, times: float = 1.0) -> Tensor:
        """On the device of `like`, and in its dtype unless it is stored in FP8."""

    def scheme(self, projection: str, wanted: str | None) -> str | None:
        """An FP8 checkpoint may leave some projections as they were."""

    def stored_scales(self, projection: str) -> np.ndarray | None:
        """None if `read` does not give its weight in FP8."""

    def has_scales_by_row(self, projection: str) -> bool: ...

    def input_scale(self, projection: str) -> float | None:
        """The static scale of `fp8-tensor`, if it has one."""


class CheckpointReader:
    def __init__(self, checkpoint: Checkpoint) -> None:
        self._checkpoint, self.shapes = checkpoint, dict(tensors.tensor_shapes(checkpoint.spec))
        self.has_tied_head = checkpoint.spec.tied_head

    def same(self, first: str, second: str) -> bool:
        files = self._checkpoint.files
        return bool(files) and self.shapes[first] == self.shapes[second] and same_values(files[first], files[second])

    def read(self, name: str, like: Tensor, rows: slice = WHOLE, columns: slice = WHOLE, times: float = 1.0) -> Tensor:
        checkpoint, shape, dtype = self._checkpoint, self.shapes[name], dtype_name(like.dtype)
        if checkpoint.files or name in checkpoint.updates or len(shape) == 1:
            return to_torch(checkpoint.read(name, dtype, rows, columns, times=times), like.device)
        pool, starts = dummy_pool(checkpoint.seed, name, shape, DTYPES[dtype])  # only these cross to the device
        windows = to_torch(pool, like.device).unfold(0, shape[1], 1)[:, columns]
        return windows.index_select(0, to_torch(starts[rows], like.device))

    def scheme(self, projection: str, wanted: str | None) -> str | None:
        checkpoint = self._checkpoint
        if checkpoint.weight_scales and wanted != (stored := checkpoint.spec.quantization):
            raise InputError(f"{checkpoint.name} is stored in {stored}; use Layout(quantization={stored!r})")
        return checkpoint.scheme(projection) if checkpoint.weight_scales else wanted

    def stored_scales(self, projection: str) -> np.ndarray | None:
        return self._checkpoint.stored_scales(projection)

    def has_scales_by_row(self, projection: str) -> bool:
        return len(self._checkpoint.weight_scales.get(projection, ())) == self.shapes[f"{projection}.weight"][0]

    def input_scale(self, projection: str) -> float | None:
        checkpoint = self._checkpoint
        static = replace(checkpoint, spec=replace(checkpoint.spec, quantization=TENSOR))
        return None if static.needs_calibration else static.input_scale(projection)


def _as_tensor(name: str, given: Any) -> Tensor:
    if isinstance(given, Tensor):
        return given.detach()
    require_choice(f"tensor {name}: dtype", (array := np.asarray(given)).dtype.name, FLOATS.values())
    return to_torch(array)


def _dtype(piece: Stored) -> torch.dtype:
    return getattr(torch, FLOATS[piece.dtype])


def bytes_of(piece: Stored) -> int:
    return piece.span * _dtype(piece).itemsize


def view_of(data: Tensor, piece: Stored) -> Tensor:
    """In a flat tensor of bytes."""
    flat = data[piece.offset : piece.offset + bytes_of(piece)].view(_dtype(piece))
    return flat.as_strided(piece.shape, piece.strides) if piece.strides else flat.view(piece.shape)


def _under_our_names(given: Mapping[str, Tensor], spec: ModelSpec) -> dict[str, Tensor]:
    found: dict[str, Stored] = {}
    for name, tensor in given.items():
        note_tensor(found, name, tensor)
    data = {name: tensor.contiguous().view(-1).view(torch.uint8) for name, tensor in given.items()}
    return {name: view_of(data[piece.saved_as], piece) for name, piece in under_our_names(found, spec).items()}


class TensorReader:
    """Whole tensors that are not in FP8. Experts may be apart, or in one tensor. A `spec` has its family's names."""

    has_tied_head = False

    def __init__(self, given: Any, spec: ModelSpec | None = None) -> None:
        whole = {name: _as_tensor(name, gathered(values)) for name, values in named_tensors(given)}
        if spec and (spec.renamings or spec.ignored or spec.interleaved_experts):
            whole = _under_our_names(whole, spec)
        self._tensors = {part: x for name, tensor in whole.items() for part, x in self._apart(name, tensor).items()}
        self.shapes = {name: tuple(tensor.shape) for name, tensor in self._tensors.items()}

    def same(self, first: str, second: str) -> bool:
        return torch.equal(self._tensors[first], self._tensors[second])

    @staticmethod
    def _apart(name: str, tensor: Tensor) -> dict[str, Tensor]:
        parent, _, last = name.rpartition(".")
        if tensor.dim() != 3 or not parent.endswith("experts") or not (parts := ALL_EXPERTS.get(last)):
            return {name: tensor}
        return {
            f"{parent}.{expert}.{part}.weight": rows
            for expert, joined in enumerate(tensor)
            for part, rows in zip(parts, joined.tensor_split(len(parts)), strict=True)
        }

    def read(self, name: str, like: Tensor, rows: slice = WHOLE, columns: slice = WHOLE, times: float = 1.0) -> Tensor:
        tensor = self._tensors[name]
        values = tensor[(rows, columns)[: tensor.dim()]].to(like.device)
        if like.is_floating_point():
            require_choice(f"tensor {name}: dtype", dtype_name(tensor.dtype), FLOATS.values())
        if values.dtype == like.dtype and times == 1:
            return values
        return (values.float() * times if like.is_floating_point() else values).to(like.dtype)

    def scheme(self, projection: str, wanted: str | None) -> str | None:
        return wanted

    def stored_scales(self, projection: str) -> None:
        return None

    def has_scales_by_row(self, projection: str) -> bool:
        return False

    def input_scale(self, projection: str) -> None:
        return None
