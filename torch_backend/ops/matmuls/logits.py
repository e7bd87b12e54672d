"""A matmul that is left in fp32: the head's, and a router's."""

import torch
from torch import Tensor

from samesum.torch_backend.ops.library import define, triton_form

WEIGHT_TILE = 1 << 18  # elements of a weight that are widened at a time, to stay in the cache


def exact_product(x: Tensor, head: Tensor) -> Tensor:
    wide, rows = x.double(), max(WEIGHT_TILE // max(head.shape[1], 1), 64)
    return torch.cat([(wide @ part.double().T).float() for part in head.split(rows)], dim=-1) + 0.0


def _on_cpu(x: Tensor, head: Tensor, bias: Tensor | None = None) -> Tensor:
    return exact_product(x, head) if bias is None else exact_product(x, head) + bias.float()


def _with_wide_weight(x: Tensor, weight: Tensor) -> Tensor:
    chains = []
    for _ in range(3):
        chains.append(exact_product(x, term := weight.to(x.dtype)))
        weight = weight - term.float()
    return chains[2] + chains[1] + chains[0]


def _library(x: Tensor, head: Tensor) -> Tensor:
    if x.is_cuda and x.dtype != torch.float32 and len(head):
        return torch.mm(x, head.T, out_dtype=torch.float32)
    return x.float() @ head.float().T


def _fp32_product(x: Tensor, weight: Tensor, *_: object) -> Tensor:
    return x.new_empty((*x.shape[:-1], weight.shape[0]), dtype=torch.float32)


# [T D], [V/r D] -> fp32 [T V/r]
logits = define(
    "logits(Tensor x, Tensor head, Tensor? bias=None) -> Tensor",
    cpu=_on_cpu,
    cuda=triton_form("matmul", "logits"),
    fake=_fp32_product,
)
library_logits = define("library_logits(Tensor x, Tensor head) -> Tensor", cpu=_library, fake=_fp32_product)
# For 16-bit x. The float32 weight is cut into three terms of that dtype, whose chains are added from the least up.
wide_logits = define(
    "wide_logits(Tensor x, Tensor weight) -> Tensor",
    cpu=_with_wide_weight,
    cuda=triton_form("wide_logits", "wide_logits"),
    fake=_fp32_product,
)
