"""The last step of a softmax."""

import torch
from torch import Tensor

from samesum.core.numerics.constants import EXP_SUM_BITS, EXP_SUM_DROPPED_BITS
from samesum.torch_backend.ops.functions import log
from samesum.torch_backend.ops.library import define, triton_form


def total_of(terms: Tensor) -> Tensor:
    return (terms[:, 0] >> EXP_SUM_DROPPED_BITS).double().float() * 2.0 ** (EXP_SUM_DROPPED_BITS - EXP_SUM_BITS)


def on_cpu(terms: Tensor) -> Tensor:
    return terms[:, 1].int().view(torch.float32) - log(total_of(terms))


# The sum of `softmax_terms` over the ranks -> fp32 [T]
logprobs = define(
    "logprobs(Tensor terms) -> Tensor",
    cpu=on_cpu,
    cuda=triton_form("softmax", "logprobs"),
    fake=lambda terms: terms.new_empty(terms.shape[0], dtype=torch.float32),
)
