"""Measures the magnitudes that give `fp8-tensor` its static scales."""

from functools import partial

import numpy as np
from torch import Tensor, nn

from samesum.core.model.tensors import joined_under
from samesum.torch_backend.nn.experts import GroupedLinear
from samesum.torch_backend.nn.linear import Linear
from samesum.torch_backend.nn.weights.shards import projection_names


def watch_inputs(model: nn.Module) -> dict[str, float]:
    """Hook every linear layer, and return a dict in which the hooks keep its input's largest magnitude."""
    largest: dict[str, float] = {}

    def watch(name: str, linear: Linear, inputs: tuple[Tensor, ...]) -> None:
        rows = inputs[0]
        if isinstance(linear, GroupedLinear):
            used_rows = inputs[1][-1]
            rows = rows[:used_rows]  # the rest are stale
        magnitude = rows.abs().max().item() if rows.numel() else 0
        largest[name] = np.maximum(largest.get(name, 0.0), magnitude)

    for path, module in model.named_modules():
        if isinstance(module, Linear):
            module.register_forward_pre_hook(partial(watch, joined_under(projection_names(module, path)[0])))
    return largest
