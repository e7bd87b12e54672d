"""A projection, in the model's dtype or in FP8."""

from collections.abc import Sequence

import torch
from torch import Tensor, nn

from samesum.core.serving.settings import Settings
from samesum.torch_backend import ops
from samesum.torch_backend.model.weights import Projection
from samesum.torch_backend.ops.matmuls import library_scaled_linear


class Linear(nn.Module):
    def __init__(self, projection: Projection, settings: Settings, borders: Sequence[int] = ()) -> None:
        super().__init__()
        self.name, self.scheme, self.dtype = projection.name, projection.scheme, getattr(torch, settings.dtype)
        for name in ("weight", "bias", "scales", "input_scale"):
            self.register_buffer(name, getattr(projection, name))
        self.borders, self.invariant = list(borders) or [0, projection.weight.shape[1]], settings.invariance != "off"
        fits_library = projection.scales is not None and library_scaled_linear.takes(
            projection.weight, projection.scales
        )
        self.scaled_linear = ops.library_scaled_linear if fits_library and not self.invariant else ops.scaled_linear

    def quantized(self, x: Tensor) -> Tensor:
        return ops.quantize(x, self.scheme, self.borders, self.input_scale) if self.scheme else x

    def rows_read(self, x: Tensor, *_: Tensor) -> Tensor:
        """Of `forward`'s arguments."""
        return x

    def forward(self, x: Tensor) -> Tensor:
        if self.scheme:
            return self.scaled_linear(self.quantized(x), self.weight, self.bias, self.borders, self.scales, self.dtype)
        if self.invariant:
            return ops.linear(x, self.weight, self.bias, self.borders)
        return ops.library_linear(x, self.weight, self.bias)
