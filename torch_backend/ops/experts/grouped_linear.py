"""A matmul for each expert, on its own rows."""

from itertools import pairwise

import torch
from torch import Tensor

from samesum.torch_backend.ops.library import define, triton_form
from samesum.torch_backend.ops.matmuls import linear, scaled_linear


def on_cpu(
    x: Tensor, bounds: Tensor, weight: Tensor, scales: Tensor | None, dtype: torch.dtype, bias: Tensor | None = None
) -> Tensor:
    experts = len(bounds) - 1
    out, borders = x.new_zeros((len(x), len(weight) // experts), dtype=dtype), [0, weight.shape[1]]
    for expert, (start, stop) in enumerate(pairwise(bounds.tolist())):
        if stop > start:
            own = None if bias is None else bias.chunk(experts)[expert]
            factors = (x[start:stop], weight.chunk(experts)[expert], own, borders)
            out[start:stop] = (
                linear.on_cpu(*factors)
                if scales is None
                else scaled_linear.on_cpu(*factors, scales.chunk(experts)[expert], dtype)
            )
    return out


def _products_like(x: Tensor, bounds: Tensor, weight: Tensor, _: object, dtype: torch.dtype, *__: object) -> Tensor:
    return x.new_empty((x.shape[0], len(weight) // (len(bounds) - 1)), dtype=dtype)


# Sorted rows [P K], the experts' weights one below the other [E*N K] -> [P N]. With `scales`, as `scaled_linear`.
grouped_linear = define(
    "grouped_linear(Tensor x, Tensor bounds, Tensor weight, Tensor? scales, ScalarType dtype, "
    "Tensor? bias=None) -> Tensor",
    cpu=on_cpu,
    cuda=triton_form("grouped_matmul", "grouped_linear"),
    fake=_products_like,
)
