"""The adapters of a layer, and a copy of a model whose layers have theirs. `torch_backend.lora` has the shapes."""

import copy
from collections.abc import Mapping, Sequence
from typing import Any, TypeVar

from torch import Tensor, nn

from samesum.torch_backend import ops

Module = TypeVar("Module", bound=nn.Module)


class Lora(nn.Module):
    """Holds A, B and the scales of a layer's projections, for each slot.

    With `by_row`, each row names its slot. Otherwise every row takes the only one, and the matmul has a backward pass.
    """

    scales: Tensor

    def __init__(self, a: Tensor, b: Tensor, scales: Tensor, *, by_row: bool) -> None:
        super().__init__()
        self.a = a
        self.b = b
        self.register_buffer("scales", scales)
        self.by_row = by_row

    def keywords(
        self,
        x: Tensor,
        slots: Tensor | None,
        *,
        borders: Sequence[int],
        cuts: Sequence[int],
        group: str = "",
        bounds: Tensor | None = None,
        repeats: Sequence[int] = (),
    ) -> dict[str, Any]:
        """Compute h, and return the keywords with which a matmul of x goes on over it.

        Args:
            x: The matmul's rows, from before any quantising.
            slots: Each row's slot.
            borders: Those of the matmul's leaves in K.
            cuts: The borders of its projections among its outputs, or among one expert's.
            group: Names the ranks that have the other leaves of K, if there are any.
            bounds: Each expert's first row, and the end, if the rows are sorted by expert.
            repeats: How many of the projections in `cuts` each A serves, if that is not one.
        """
        slots = slots if self.by_row else None
        a = self.a
        scales = self.scales
        if repeats:
            repeated = ops.repeat_projections(a, scales, repeats)
            a, scales = repeated[0], repeated[1]  # a traced value cannot be unpacked
        return {
            "lora_h": ops.lora_shrink(x, a, scales, slots, borders, bounds),
            "lora_b": self.b,
            "lora_slots": slots,
            "lora_cuts": cuts,
            "lora_a": a,
            "lora_scales": scales,
            "lora_group": group,
        }


def forward_keywords(keywords: Mapping[str, Any]) -> dict[str, Any]:
    """Return those of `Lora.keywords` that a matmul without a backward pass takes."""
    return {name: keywords[name] for name in ("lora_h", "lora_b", "lora_slots", "lora_cuts") if keywords}


def with_adapters(module: Module, loras: Mapping[Any, Lora]) -> Module:
    """Return a copy of a module that shares its tensors, and in which each layer in `loras` has that as its `lora`.

    The module itself stays as it is, so a step without adapters runs no more than it did.
    """
    adapted = copy.copy(module)
    vars(adapted)["_modules"] = {}  # a shallow copy shares the table of its children
    for name, child in module.named_children():
        adapted.add_module(name, with_adapters(child, loras))
    if module in loras:
        adapted.lora = loras[module]
    return adapted
