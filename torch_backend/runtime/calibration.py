"""The magnitudes that give `fp8-tensor` its static scales."""

from functools import partial

import numpy as np
from torch import Tensor, nn

from samesum.core.model.tensors import joined_under
from samesum.torch_backend.nn.experts import GroupedLinear
from samesum.torch_backend.nn.linear import Linear
from samesum.torch_backend.nn.loading import saved_names


def watch_inputs(model: nn.Module) -> dict[str, float]:
    largest: dict[str, float] = {}

    def watch(name: str, linear: Linear, inputs: tuple[Tensor, ...]) -> None:
        rows = inputs[0][: inputs[1][-1]] if isinstance(linear, GroupedLinear) else inputs[0]  # the rest are stale
        largest[name] = np.maximum(largest.get(name, 0.0), rows.abs().max().item() if rows.numel() else 0)

    for path, module in model.named_modules():
        if isinstance(module, Linear):
            module.register_forward_pre_hook(partial(watch, joined_under(saved_names(module, path)[0])))
    return largest
