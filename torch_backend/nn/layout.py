"""What all layers of a model share: the ranks, the formats and the order of their sums."""

from typing import Self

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
from samesum.torch_backend.kernels.device import card_of
from samesum.torch_backend.ranks.group import Group


def _device(group: Group | None, device: str | torch.device | None) -> torch.device:
    """Return the device that a user asked for, with its index, or else the group's."""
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
    """Says how layers are split over the ranks, and in which formats and orders they compute.

    Layers are split over `group`. With none, this process holds them whole on `device`. The other keywords are the
    engine's options, and with `checked=False` a layer trusts its inputs. A card that cannot run the layers is refused
    with `InputError`.

    Attributes:
        rank: This rank's place among the `size` TP ranks of its replica.
        channel: The name by which ops know those ranks.
        peers: The same, but empty if this rank is alone.
        shard: What this rank holds of any layer.
        dispatches: Whether tokens travel to experts that are spread over all replicas.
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
        self.rank = replica.rank if replica else 0
        self.size = replica.size if replica else 1
        self.channel = replica.channel.name if replica else ""
        self.peers = self.channel if self.size > 1 else ""
        settings = Settings(
            dtype=dtype_name(dtype),
            tp=self.size,
            invariance=invariance,
            order=as_order(order) if order else None,
            enable_expert_parallel=enable_expert_parallel,
            bits_version=chosen_version(bits_version),
        )
        self.group = group
        self.device = _device(group, device)
        self.dtype = getattr(torch, settings.dtype)
        self.card = card_of(self.device) if self.device.type == "cuda" else None
        if self.card:
            require_supported(self.card)
            if quantization:
                require_fp8(self.card)
        self.quantization = quantization
        self.checked = checked
        self.invariant = invariance != "off"
        self.bits_version = settings.bits_version
        self.dispatches = enable_expert_parallel and group is not None and group.size > 1
        self.shard = Shard(self.size, self.rank, settings.in_leaves, quantization)
        self._chosen_order = str(settings.order or "")
        self._order_of_mode = str(settings.reduction)

    def __deepcopy__(self, _: object) -> Self:
        """Return this very layout, so that a copy of a model runs on the same ranks."""
        return self

    def parameter(self, *shape: int, dtype: torch.dtype | None = None) -> nn.Parameter:
        """Make a parameter. It is NaN until it is loaded, so that a weight that was forgotten shows."""
        values = torch.full(shape, torch.nan, dtype=dtype or self.dtype, device=self.device)
        return nn.Parameter(values, requires_grad=values.itemsize > 1)

    def all_reduce(self, partial: Tensor, order: str | None = None) -> Tensor:
        """Sum over the TP ranks. `order` replaces the mode's order, but not one that the layout was given."""
        if self.size == 1:
            return partial
        if not (self.invariant or self._chosen_order):
            return ops.library_all_reduce(partial, self.channel)
        return ops.all_reduce(partial, order=self._chosen_order or order or self._order_of_mode, group=self.channel)


def as_layout(layout: Layout | None) -> Layout:
    """Check a user's layout. None stands for the default one."""
    if not isinstance(layout, Layout | None):
        raise InputError(f"the layout is a {type(layout).__name__}; give Layout(group)")
    return layout or Layout()
