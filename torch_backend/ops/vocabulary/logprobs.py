"""The last step of a softmax turns its summed terms into each token's logprob."""

import torch
from torch import Tensor

from samesum.core.numerics.constants import EXP_SUM_BITS, EXP_SUM_DROPPED_BITS
from samesum.torch_backend.ops.functions import log
from samesum.torch_backend.ops.library import define, triton_form


def total_of(terms: Tensor) -> Tensor:
    """Return the softmax's denominator as fp32 [T], from its fixed-point sum in the first column of `terms`."""
    shortened = terms[:, 0] >> EXP_SUM_DROPPED_BITS  # float64 holds this exactly, so there is one rounding to fp32
    return shortened.double().float() * 2.0 ** (EXP_SUM_DROPPED_BITS - EXP_SUM_BITS)


def on_cpu(terms: Tensor) -> Tensor:
    """Compute `logprobs`."""
    shifted_logit = terms[:, 1].int().view(torch.float32)
    return shifted_logit - log(total_of(terms))


def _fake(terms: Tensor) -> Tensor:
    return terms.new_empty(terms.shape[0], dtype=torch.float32)


# Returns (logit - best) - log(denominator) for each row's token: int64 [T 2] -> fp32 [T].
# `terms` is the sum of `softmax_terms` over the ranks.
logprobs = define(
    "logprobs(Tensor terms) -> Tensor",
    cpu=on_cpu,
    cuda=triton_form("softmax", "logprobs"),
    fake=_fake,
)


def logprobs_from(total: Tensor, exponents: Tensor) -> Tensor:
    """Return `logprobs` from the int64 sums of weights, and the fp32 (logit - best) / temperature of the same shape."""
    terms = torch.stack([total, exponents.view(torch.int32).long()], dim=-1)
    return logprobs(terms.flatten(0, -2)).view_as(exponents)
