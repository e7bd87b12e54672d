"""Reads blocks of whole tensors onto a device, from a checkpoint's files or from tensors in memory."""

from collections.abc import Mapping
from typing import Any, Protocol

import numpy as np
import torch
from torch import Tensor

from samesum.core.errors import require_choice
from samesum.core.model.checkpoint import Checkpoint
from samesum.core.model.dummy import dummy_pool
from samesum.core.model.names import ALL_EXPERTS, under_our_names
from samesum.core.model.spec import ModelSpec
from samesum.core.model.storage import FLOATS, Stored, same_values
from samesum.core.model.tensors import Shape, tensor_shapes
from samesum.core.model.updates import gathered, named_tensors, note_tensor
from samesum.core.numerics.formats import DTYPES, dtype_name
from samesum.torch_backend.arrays import to_torch

Index = tuple[slice, ...]  # one slice for each dimension of a whole tensor


class Reader(Protocol):
    """A source of whole tensors, by our names."""

    shapes: dict[str, Shape]
    checkpoint: Checkpoint | None  # None for tensors in memory, which have no FP8 scales and no tie

    def read(self, name: str, index: Index, dtype: torch.dtype, device: torch.device, *, scale: float = 1.0) -> Tensor:
        """Read a block, multiply it by `scale` in fp32, and round it to `dtype`. A block in FP8 stays in FP8."""

    def are_equal(self, first: str, second: str) -> bool:
        """Say whether two whole tensors have the same shape and values."""


class CheckpointReader(Reader):
    """Reads a checkpoint, and touches no more of its files than the blocks that are asked for."""

    checkpoint: Checkpoint

    def __init__(self, checkpoint: Checkpoint) -> None:
        self.checkpoint = checkpoint
        self.shapes = dict(tensor_shapes(checkpoint.spec))

    def read(self, name: str, index: Index, dtype: torch.dtype, device: torch.device, *, scale: float = 1.0) -> Tensor:
        checkpoint = self.checkpoint
        shape = self.shapes[name]
        if checkpoint.files or name in checkpoint.updates or len(shape) != 2:
            rows_and_columns = index[:2]  # no rank cuts a later dimension
            return to_torch(checkpoint.read(name, dtype_name(dtype), *rows_and_columns, times=scale), device)

        # A dummy matrix is built on the device, so that only its small pool of numbers has to go there.
        rows, columns = index
        pool, row_starts = dummy_pool(checkpoint.seed, name, shape, DTYPES[dtype_name(dtype)])
        windows = to_torch(pool, device).unfold(0, shape[1], 1)[:, columns]
        return windows.index_select(0, to_torch(row_starts[rows], device))

    def are_equal(self, first: str, second: str) -> bool:
        files = self.checkpoint.files
        return bool(files) and self.shapes[first] == self.shapes[second] and same_values(files[first], files[second])


class TensorReader(Reader):
    """Reads a state dict of whole tensors that are not in FP8. Its experts may be apart, or all in one tensor.

    With a `spec`, the tensors may have the names and layouts of that spec's family.
    """

    checkpoint = None

    def __init__(self, weights: Any, spec: ModelSpec | None = None) -> None:
        tensors = {name: _as_tensor(name, gathered(values)) for name, values in named_tensors(weights)}
        if spec and (spec.renamings or spec.ignored or spec.interleaved_experts or spec.joined_projections):
            tensors = _under_our_names(tensors, spec)
        self._tensors: dict[str, Tensor] = {}
        for name, tensor in tensors.items():
            self._tensors |= _split_experts(name, tensor)
        self.shapes = {name: tuple(tensor.shape) for name, tensor in self._tensors.items()}

    def read(self, name: str, index: Index, dtype: torch.dtype, device: torch.device, *, scale: float = 1.0) -> Tensor:
        values = self._tensors[name][index].to(device)
        if not dtype.is_floating_point:  # as a counter in a user's own module
            return values.to(dtype)
        require_choice(f"tensor {name}: dtype", dtype_name(values.dtype), FLOATS.values())
        if values.dtype == dtype and scale == 1:
            return values
        return (values.float() * scale).to(dtype)

    def are_equal(self, first: str, second: str) -> bool:
        return torch.equal(self._tensors[first], self._tensors[second])


def _as_tensor(name: str, values: Any) -> Tensor:
    """Return a tensor detached, and convert an array of floats from another library."""
    if isinstance(values, Tensor):
        return values.detach()
    array = np.asarray(values)
    require_choice(f"tensor {name}: dtype", array.dtype.name, FLOATS.values())
    return to_torch(array)


def _split_experts(name: str, tensor: Tensor) -> dict[str, Tensor]:
    """Split a tensor that holds all experts into a view for each projection of each. Any other stays as it is."""
    parent, _, last = name.rpartition(".")
    if tensor.dim() != 3 or not parent.endswith("experts") or last not in ALL_EXPERTS:
        return {name: tensor}
    projections = ALL_EXPERTS[last]
    return {
        f"{parent}.{expert}.{projection}.weight": rows
        for expert, joined in enumerate(tensor)
        for projection, rows in zip(projections, joined.tensor_split(len(projections)), strict=True)
    }


def _under_our_names(tensors: Mapping[str, Tensor], spec: ModelSpec) -> dict[str, Tensor]:
    """Rename and split a family's tensors, as those of its checkpoints are."""
    descriptions: dict[str, Stored] = {}
    for name, tensor in tensors.items():
        note_tensor(descriptions, name, tensor)
    data = {name: tensor.contiguous().view(-1).view(torch.uint8) for name, tensor in tensors.items()}
    return {name: view_of(data[piece.saved_as], piece) for name, piece in under_our_names(descriptions, spec).items()}


def _dtype(piece: Stored) -> torch.dtype:
    return getattr(torch, FLOATS[piece.dtype])


def bytes_of(piece: Stored) -> int:
    """Return the number of bytes from a tensor's first element to the end of its last."""
    return piece.span * _dtype(piece).itemsize


def view_of(data: Tensor, piece: Stored) -> Tensor:
    """Return the tensor that `piece` describes, as a view of `data`, which is a flat tensor of bytes."""
    flat = data[piece.offset : piece.offset + bytes_of(piece)].view(_dtype(piece))
    return flat.as_strided(piece.shape, piece.strides) if piece.strides else flat.view(piece.shape)
