"""A matmul whose K is cut into chains, which meet pairwise.

A weight or a bias may be held in a wider dtype than x. It is then rounded first, and its gradient is not.

With an adapter, each chain that is not empty goes on over its own h B^T, before the bias and the rounding.
"""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from samesum.torch_backend.lora import lora_term
from samesum.torch_backend.ops.gradients import Gradients, Wanted
from samesum.torch_backend.ops.library import define
from samesum.torch_backend.ops.matmuls.backward import LIBRARY_BACKWARD, MATMUL_BACKWARD, matmul_gradients
from samesum.torch_backend.ops.matmuls.lora_gradients import SavedLora
from samesum.torch_backend.ops.matmuls.products import LORA_ARGUMENTS, product_in_leaves, product_like, rounded_like


def _linear(x: Tensor, weight: Tensor, bias: Tensor | None, borders: Sequence[int], *lora: Any) -> Tensor:
    return product_in_leaves(x, rounded_like(x, weight), rounded_like(x, bias), borders, lora_term(*lora))


def _library_linear(x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    return torch.nn.functional.linear(x, rounded_like(x, weight), rounded_like(x, bias))


# Multiplies [... K] by a weight [N K], into [... N]. There is a chain between each two of 2, 3, 5 or 9 `borders`.
linear = define(
    f"linear(Tensor x, Tensor weight, Tensor? bias, int[] borders, {LORA_ARGUMENTS}) -> Tensor",
    cpu=_linear,
    fake=lambda x, weight, *_: product_like(x, weight),
    backward=MATMUL_BACKWARD,
)
# The same by PyTorch's matmul, which promises no order.
library_linear = define(
    "library_linear(Tensor x, Tensor weight, Tensor? bias) -> Tensor",
    cpu=_library_linear,
    fake=lambda x, weight, bias: product_like(x, weight),
    backward=LIBRARY_BACKWARD,
)


def _joined_linear(
    x: Tensor, weights: Sequence[Tensor], bias: Tensor | None, borders: Sequence[int], *lora: Any
) -> Tensor:
    return _linear(x, torch.cat([rounded_like(x, weight) for weight in weights]), bias, borders, *lora)


def _joined_product_like(x: Tensor, weights: Sequence[Tensor], *_: object) -> Tensor:
    return x.new_empty((*x.shape[:-1], sum(weight.shape[0] for weight in weights)))


def _joined_backward(
    grad: Tensor,
    wanted: Wanted,
    x: Tensor | None,
    weights: list[Tensor],
    output_cuts: Sequence[int] | None,
    output_leaves: int,
    output_group: str,
    lora: SavedLora,
) -> Gradients:
    if "weights" in wanted:
        wanted = {**wanted, "weight": max(wanted["weights"], key=lambda dtype: dtype.itemsize)}
    gradients = matmul_gradients(grad, wanted, x, weights, output_cuts, output_leaves, output_group, lora)
    if "weights" in wanted:
        by_weight = gradients["weight"].split_with_sizes([weight.shape[0] for weight in weights])
        gradients["weights"] = [rows.to(dtype) for rows, dtype in zip(by_weight, wanted["weights"], strict=True)]
    return gradients


# `linear` with weights that are held apart, as transformers holds Q, K and V. Joining them beforehand would make
# autograd keep the joined copy until the backward pass.
joined_linear = define(
    f"joined_linear(Tensor x, Tensor[] weights, Tensor? bias, int[] borders, {LORA_ARGUMENTS}) -> Tensor",
    cpu=_joined_linear,
    fake=_joined_product_like,
    backward=MATMUL_BACKWARD._replace(function=_joined_backward),
)
