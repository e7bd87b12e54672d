"""A matmul of one chain whose result stays in fp32: the head's, and a router's."""

from typing import Any

import torch
from torch import Tensor

from samesum.torch_backend.lora import lora_term
from samesum.torch_backend.ops.library import define, triton_form
from samesum.torch_backend.ops.matmuls.backward import LIBRARY_BACKWARD, MATMUL_BACKWARD
from samesum.torch_backend.ops.matmuls.products import (
    LORA_ARGUMENTS,
    continued,
    exact_product,
    product_like,
    rounded_like,
)

_logits_kernel = triton_form("matmul", "logits")
_wide_logits_kernel = triton_form("wide_logits", "wide_logits")


def _logits(x: Tensor, weight: Tensor, bias: Tensor | None = None, *lora: Any) -> Tensor:
    term = lora_term(*lora)
    weight = rounded_like(x, weight)
    bias = rounded_like(x, bias)
    if x.is_cuda:
        return _logits_kernel(x, weight, bias, term)
    product = continued(exact_product(x, weight), term)
    return product if bias is None else product + bias.float()


def _library_logits(x: Tensor, weight: Tensor) -> Tensor:
    if x.is_cuda and x.dtype != torch.float32 and len(weight):
        return torch.mm(x, weight.T, out_dtype=torch.float32)
    return x.float() @ weight.float().T


def _wide_logits(x: Tensor, weight: Tensor, *lora: Any) -> Tensor:
    if x.is_cuda:
        return _wide_logits_kernel(x, weight, lora_term(*lora))
    chains = []
    for _ in range(3):
        term = weight.to(x.dtype)
        chains.append(exact_product(x, term))
        weight = weight - term.float()
    return continued(chains[2] + chains[1] + chains[0], lora_term(*lora))


def _logits_like(x: Tensor, weight: Tensor, *_: object) -> Tensor:
    return product_like(x, weight, torch.float32)


# Multiplies [T D] by a weight [N D], into fp32 [T N]. A wider weight is first rounded to the dtype of x.
logits = define(
    f"logits(Tensor x, Tensor weight, Tensor? bias=None, {LORA_ARGUMENTS}) -> Tensor",
    cpu=_logits,
    fake=_logits_like,
    backward=MATMUL_BACKWARD,
)
# The same by PyTorch's matmul, which promises no order.
library_logits = define(
    "library_logits(Tensor x, Tensor weight) -> Tensor",
    cpu=_library_logits,
    fake=_logits_like,
    backward=LIBRARY_BACKWARD,
)
# The same for a 16-bit x and a float32 weight that is not rounded. The weight is cut into three terms of x's dtype,
# whose chains are added from the least up. An adapter's chain goes on from their sum.
wide_logits = define(
    f"wide_logits(Tensor x, Tensor weight, {LORA_ARGUMENTS}) -> Tensor",
    cpu=_wide_logits,
    fake=_logits_like,
    backward=MATMUL_BACKWARD,
)
