"""What all layers of a model share: the ranks, the formats and the order of their sums."""

from collections.abc import Callable
from typing import Any, Self

import torch
from torch import Tensor, nn

from samesum.core.cards import require_fp8, require_supported
from samesum.core.errors import InputError, require_choice
from samesum.core.model.shards import Shard
from samesum.core.numerics import fp8
from samesum.core.numerics.formats import dtype_name
from samesum.core.numerics.orders import Order, as_order
from samesum.core.numerics.versions import chosen_version
from samesum.core.settings.settings import DEVICES, Settings
from samesum.torch_backend import ops
from samesum.torch_backend.arrays import describe
from samesum.torch_backend.kernels.device import card_of
from samesum.torch_backend.ops.gradients import wants_gradient
from samesum.torch_backend.ranks.group import Group


def _device(group: Group | None, device: str | torch.device | None) -> torch.device:
    if device is None:
        return group.device if group else torch.device("cpu")
    require_choice("device", str(device).partition(":")[0], DEVICES)
    if str(device).startswith("cuda") and not torch.cuda.is_available():
        raise InputError("there is no GPU; use device cpu")
    resolved = torch.empty(0, device=device).device  # with its index
    if group and resolved != group.device:
        raise InputError(f"the device is {resolved}, but the group is on {group.device}; drop the device")
    return resolved


class Layout:
    """Layers are split over `group`; with none, this process holds them whole on `device`.

    The other keywords are the engine's options. With `checked=False` a layer trusts its inputs. A card that
    cannot run the layers is refused with `InputError`.
    """

    def __init__(
        self,
        group: Group | None = None,
        *,
        device: str | torch.device | None = None,
        dtype: str | torch.dtype = "bfloat16",
        invariance: str = "full",
        order: str | Order | None = None,
        quantization: str | None = None,
        enable_expert_parallel: bool = False,
        checked: bool = True,
        bits_version: int | None = None,
    ) -> None:
        if not isinstance(group, Group | None):
            raise InputError(f"the group is a {type(group).__name__}; give a Group, as from Group.from_process_group")
        if quantization is not None:
            require_choice("quantization", quantization, fp8.SCHEMES)
        replica = group.replica if group else None
        self.rank, self.size, self.channel = (
            (replica.rank, replica.size, replica.channel.name) if replica else (0, 1, "")
        )
        self.peers = self.channel if self.size > 1 else ""  # as the ops take a group that there may not be
        settings = Settings(
            dtype=dtype_name(dtype),
            tp=self.size,
            invariance=invariance,
            order=as_order(order) if order else None,
            enable_expert_parallel=enable_expert_parallel,
            bits_version=chosen_version(bits_version),
        )
        self.group, self.device, self.dtype = group, _device(group, device), getattr(torch, settings.dtype)
        self.card = card_of(self.device) if self.device.type == "cuda" else None
        if self.card:
            require_supported(self.card)
            if quantization:
                require_fp8(self.card)
        self.quantization, self.checked, self.invariant = quantization, checked, invariance != "off"
        self.bits_version = settings.bits_version
        self.dispatches = enable_expert_parallel and group is not None and group.size > 1
        self.shard = Shard(self.size, self.rank, settings.in_leaves, quantization)
        self._order, self._default_order = str(settings.order or ""), str(settings.reduction)

    def __deepcopy__(self, _: object) -> Self:
        """A copy of a model runs on the same ranks."""
        return self

    def parameter(self, *shape: int, dtype: torch.dtype | None = None) -> nn.Parameter:
        """NaN until it is loaded, so that a weight that was forgotten shows."""
        values = torch.full(shape, torch.nan, dtype=dtype or self.dtype, device=self.device)
        return nn.Parameter(values, requires_grad=values.itemsize > 1)

    def all_reduce(self, partial: Tensor, order: str | None = None) -> Tensor:
        """`order` replaces the mode's, but not one that the layout was given."""
        if self.size == 1:
            return partial
        if not (self.invariant or self._order):
            return ops.library_all_reduce(partial, self.channel)
        return ops.all_reduce(partial, self._order or order or self._default_order, self.channel)


def as_layout(given: Layout | None) -> Layout:
    if not isinstance(given, Layout | None):
        raise InputError(f"the layout is a {type(given).__name__}; give Layout(group)")
    return given or Layout()


class Layer(nn.Module):
    _is_split = False  # whether its own tensors are shards. Such a layer has no other modules in it.

    def __init__(self, layout: Layout | None) -> None:
        super().__init__()
        self.layout = as_layout(layout)

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Self:
        """`to`, `half` and `cuda` come here. They would round FP8 scales, and leave the ranks behind."""
        moved = fn(torch.empty(0, dtype=self.layout.dtype, device=self.layout.device))
        if (moved.dtype, moved.device) != (self.layout.dtype, self.layout.device):
            raise InputError(f"{type(self).__name__} cannot be moved or cast; give its Layout the device and dtype")
        return super()._apply(fn, recurse) if next(self.children(), None) is not None else self

    def _is_differentiated(self, x: Tensor) -> bool:
        """Never in the engine's own trace, where x is no tensor."""
        return torch.is_grad_enabled() and isinstance(x, Tensor) and wants_gradient(x, *self.parameters())

    def _shard(self) -> Tensor | None:
        """Tells this rank's saved tensors from those of another."""
        group = self.layout.group if self.layout.dispatches else None
        place = (self.layout.rank, self.layout.size, *((group.rank, group.size) if group else ()))
        return torch.tensor(place, device="cpu") if self._is_split and max(place) > 1 else None

    def _save_to_state_dict(self, destination: dict[str, Any], prefix: str, keep_vars: bool) -> None:
        super()._save_to_state_dict(destination, prefix, keep_vars)
        if (shard := self._shard()) is not None:
            destination[f"{prefix}shard"] = shard

    def _load_from_state_dict(self, state: dict[str, Any], prefix: str, metadata: dict[str, Any], *rest: Any) -> None:
        """PyTorch compares only the shapes."""
        own, given = self._shard(), state.pop(f"{prefix}shard", None)
        places = [None if x is None else x.tolist() for x in (own, given)]
        if f"{prefix}weight" in state and places[0] != places[1]:
            raise InputError(
                f"{prefix}weight is not this rank's shard; load what it saved, or give whole tensors to load_weights"
            )
        for name, x in (*self.named_parameters(recurse=False), *self.named_buffers(recurse=False)):
            dtype = getattr(state.get(prefix + name), "dtype", x.dtype)
            if dtype != x.dtype and (metadata.get("assign_to_params_buffers") or 1 in (dtype.itemsize, x.itemsize)):
                raise InputError(f"{prefix}{name} is {dtype_name(dtype)}, not {dtype_name(x.dtype)}; use load_weights")
        super()._load_from_state_dict(state, prefix, metadata, *rest)


def require_rows(layer: Layer, x: Tensor, width: int, *, flat: bool = False) -> None:
    """A kernel would read past the end of anything else."""
    if not (layout := layer.layout).checked:
        return
    if not isinstance(x, Tensor):
        raise InputError(f"{type(layer).__name__} got a {type(x).__name__}; give a tensor")
    shape_fits = (x.dim() == 2 if flat else x.dim() > 0) and x.shape[-1] == width
    if not shape_fits or x.dtype != layout.dtype or x.device != layout.device:
        raise InputError(
            f"{type(layer).__name__} got {describe(x)} on {x.device}; "
            f"give {dtype_name(layout.dtype)}[{'tokens' if flat else '...'}, {width}] on {layout.device}"
        )


def times(x: Tensor, factor: float) -> Tensor:
    return x if factor == 1 else ops.times(x, factor)
