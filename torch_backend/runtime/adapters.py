"""A rank's slots for adapters."""

from collections.abc import Iterable
from functools import cached_property
from itertools import islice

import torch

from samesum.core.adapters.adapter import Adapter, padded_rank
from samesum.core.errors import InputError, some_of
from samesum.core.model.tensors import joined_under
from samesum.core.settings.settings import Settings
from samesum.torch_backend.nn import CausalLM
from samesum.torch_backend.nn.lora import Lora, with_adapters
from samesum.torch_backend.nn.weights.adapters import Adaptable, adaptable_layers


class Adapters:
    """Holds `max_loras` slots in each layer that some adapter has applied to.

    A layer's slots are allocated when they are first needed, and never move. So replacing an adapter leaves every CUDA
    graph valid, unless the new one applies to a layer that no earlier one did.

    Attributes:
        model: The base model's copy in which those layers have their slots, or None if there are none yet.
            It is a new object whenever more layers have got slots.
    """

    def __init__(self, base: CausalLM, settings: Settings) -> None:
        self._base = base
        self._slot_count = settings.max_loras
        self._rank = padded_rank(settings.max_lora_rank)
        self._loras: dict[str, Lora] = {}  # by the layer's name in `_layers`
        self.model: CausalLM | None = None

    @cached_property
    def _layers(self) -> dict[str, Adaptable]:
        """The layers that can take adapters, by a name that is the same on all ranks, whichever experts they hold."""
        return {joined_under(layer.projections[0]): layer for layer in adaptable_layers(self._base)}

    @cached_property
    def _layer_names(self) -> dict[str, str]:
        """The name in `_layers` for each of a layer's projections. It differs where FP8 would not join them."""
        return {joined_under(part): name for name, layer in self._layers.items() for part in layer.projections}

    def _names_of(self, projections: Iterable[str]) -> list[str]:
        """Return the names of the layers that run these projections, each once."""
        return list(dict.fromkeys(self._layer_names.get(name, name) for name in map(joined_under, projections)))

    @property
    def layer_count(self) -> int:
        """The number of layers that have slots. It tells one `model` from another."""
        return len(self._loras)

    def layers_with(self, projections: Iterable[str]) -> list[tuple[Adaptable, Lora]]:
        """Return the layers that run these projections, with their slots, which must have been allocated."""
        return [(self._layers[name], self._loras[name]) for name in self._names_of(projections)]

    def _without_slots(self, projections: Iterable[str]) -> list[str]:
        """Return the names of the layers that run these projections, and have no slots yet."""
        names = [name for name in self._names_of(projections) if name not in self._loras]
        if unknown := [name for name in names if name not in self._layers]:
            raise InputError(f"the adapter applies to projections that the model lacks: {some_of(unknown)}")
        return names

    def lacks_slots(self, projections: Iterable[str]) -> bool:
        """Say whether `allocate` has anything to do. All ranks get the same answer."""
        return bool(self._without_slots(projections))

    def missing_bytes(self, projections: Iterable[str]) -> int:
        """Return the bytes that `allocate` would take."""
        layers = (self._layers[name] for name in self._without_slots(projections))
        return sum(layer.lora_bytes(self._slot_count, self._rank) for layer in layers)

    def allocate(self, projections: Iterable[str], rank: int) -> None:
        """Give the layers of these projections empty slots, if they have none. `rank` is the largest of theirs."""
        if rank > self._rank:
            raise InputError(f"an adapter has rank {rank}; raise max_lora_rank to that")
        with torch.inference_mode(False):  # autograd cannot save an inference tensor
            names = self._without_slots(projections)
            self._loras |= {name: self._layers[name].new_lora(self._slot_count, self._rank) for name in names}
        if names:
            self._renew_model()

    def keep_first(self, layer_count: int) -> None:
        """Drop the slots of all but so many layers, which are those that got theirs first."""
        self._loras = dict(islice(self._loras.items(), layer_count))
        self._renew_model()

    def _renew_model(self) -> None:
        loras = {self._layers[name].layer: lora for name, lora in self._loras.items()}
        self.model = with_adapters(self._base, loras) if loras else None

    @torch.no_grad()
    def put(self, slot: int, adapter: Adapter) -> None:
        """Overwrite a slot in all layers. An empty adapter empties it."""
        if not 1 <= slot <= self._slot_count:
            raise InputError(f"there is no slot {slot} for an adapter, as max_loras is {self._slot_count}")
        self.allocate(adapter, max((len(term.a) for term in adapter.values()), default=0))
        for name, lora in self._loras.items():
            self._layers[name].copy_adapter(lora, slot, adapter)
