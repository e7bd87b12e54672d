"""The base class of all layers, which guards their shards and checks their inputs."""

from collections.abc import Callable
from typing import Any, Self

import torch
from torch import Tensor, fx, nn

from samesum.core.errors import InputError
from samesum.core.numerics.formats import dtype_name
from samesum.torch_backend.arrays import describe
from samesum.torch_backend.nn.layout import Layout, as_layout


class Layer(nn.Module):
    """A module whose dtype, device and shards are fixed by its layout.

    A layer has one forward pass, made of ops that bring their own gradients. The engine traces it, the trainer traces
    and differentiates it, and the patch for transformers runs it on another model's parameters.
    """

    _holds_shards = False  # whether its own tensors differ between the ranks. Such a layer has no other modules in it.

    def __init__(self, layout: Layout | None) -> None:
        super().__init__()
        self.layout = as_layout(layout)

    def _is_differentiated(self, x: Tensor) -> bool:
        """Say whether this call needs a backward pass. The trainer traces with gradients on, and the engine without."""
        if not torch.is_grad_enabled():
            return False
        return isinstance(x, fx.Proxy) or x.requires_grad or any(weight.requires_grad for weight in self.parameters())

    def _require_rows(self, x: Tensor, width: int, *, flat: bool = False) -> None:
        """Raise `InputError` unless x is [... width], or with `flat` [T width], in the layout's dtype and device."""
        layout = self.layout
        if not layout.checked:
            return
        if not isinstance(x, Tensor):
            raise InputError(f"{type(self).__name__} got a {type(x).__name__}; give a tensor")
        shape_fits = (x.dim() == 2 if flat else x.dim() > 0) and x.shape[-1] == width
        if not shape_fits or x.dtype != layout.dtype or x.device != layout.device:
            raise InputError(
                f"{type(self).__name__} got {describe(x)} on {x.device}; "
                f"give {dtype_name(layout.dtype)}[{'tokens' if flat else '...'}, {width}] on {layout.device}"
            )

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Self:
        """Refuse `to`, `half` and `cuda`, which come here. They would round FP8 scales, and leave the ranks behind."""
        moved = fn(torch.empty(0, dtype=self.layout.dtype, device=self.layout.device))
        if (moved.dtype, moved.device) != (self.layout.dtype, self.layout.device):
            raise InputError(f"{type(self).__name__} cannot be moved or cast; give its Layout the device and dtype")
        has_children = next(self.children(), None) is not None
        return super()._apply(fn, recurse) if has_children else self

    def _shard_label(self) -> list[int] | None:
        """Return numbers that tell this rank's saved tensors from those of another, or None if all ranks' are alike."""
        layout = self.layout
        label = [layout.rank, layout.size]
        if layout.dispatches and layout.group:
            label += [layout.group.rank, layout.group.size]
        return label if self._holds_shards and max(label) > 1 else None

    def _save_to_state_dict(self, destination: dict[str, Any], prefix: str, keep_vars: bool) -> None:
        super()._save_to_state_dict(destination, prefix, keep_vars)
        if label := self._shard_label():
            destination[f"{prefix}shard"] = torch.tensor(label, device="cpu")

    def _load_from_state_dict(self, state: dict[str, Any], prefix: str, metadata: dict[str, Any], *others: Any) -> None:
        """Refuse another rank's shard, and a dtype that would change the bits. PyTorch compares only the shapes."""
        saved_label = state.pop(f"{prefix}shard", None)
        saved_label = None if saved_label is None else saved_label.tolist()
        if f"{prefix}weight" in state and saved_label != self._shard_label():
            raise InputError(
                f"{prefix}weight is not this rank's shard; load what it saved, or give whole tensors to load_weights"
            )
        for name, tensor in (*self.named_parameters(recurse=False), *self.named_buffers(recurse=False)):
            saved_dtype = getattr(state.get(prefix + name), "dtype", tensor.dtype)
            involves_fp8 = 1 in (saved_dtype.itemsize, tensor.itemsize)
            if saved_dtype != tensor.dtype and (metadata.get("assign_to_params_buffers") or involves_fp8):
                raise InputError(
                    f"{prefix}{name} is {dtype_name(saved_dtype)}, not {dtype_name(tensor.dtype)}; use load_weights"
                )
        super()._load_from_state_dict(state, prefix, metadata, *others)
