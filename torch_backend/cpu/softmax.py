"""The three steps of log-softmax over a split vocabulary. `ops` has their shapes."""

import torch
from torch import Tensor

from samesum.core.numerics.constants import EXP_SUM_BITS, EXP_SUM_DROPPED_BITS, LOG2_E
from samesum.torch_backend.cpu.functions import exp2, log


def _ordered(bits: Tensor) -> Tensor:
    """Maps a float's bits to an integer with the same order, and back."""
    return bits ^ ((bits >> 31) & 0x7FFFFFFF)


def best_logit(logits: Tensor, first: int) -> Tensor:
    if not logits.shape[1]:
        return torch.full((len(logits),), torch.iinfo(torch.int64).min)
    top, column = logits.max(dim=1)
    top = torch.where(top.isnan(), torch.nan, top)  # a positive NaN, which beats every number
    return _ordered(top.view(torch.int32)).long() << 32 | (0x7FFFFFFF - first - column)


def _shifted(logits: Tensor, best: Tensor) -> Tensor:
    return logits - _ordered((best >> 32).int()).view(torch.float32)[:, None]


def _fixed_point_exp2(x: Tensor) -> Tensor:
    return (exp2(x) * 2.0**EXP_SUM_BITS).round().long()


def sampling_weights(logits: Tensor, best: Tensor, scales: Tensor) -> Tensor:
    return _fixed_point_exp2(_shifted(logits, best) * scales[:, None])


def softmax_terms(logits: Tensor, best: Tensor, tokens: Tensor, first: int) -> Tensor:
    shifted = _shifted(logits, best)
    out = torch.zeros((len(logits), 2), dtype=torch.int64)
    out[:, 0] = _fixed_point_exp2(shifted * LOG2_E).sum(dim=1)
    ours = (tokens >= first) & (tokens < first + logits.shape[1])
    out[ours, 1] = shifted[ours.nonzero()[:, 0], tokens[ours] - first].view(torch.int32).long()
    return out


def logprobs(terms: Tensor) -> Tensor:
    total = (terms[:, 0] >> EXP_SUM_DROPPED_BITS).double().float() * 2.0 ** (EXP_SUM_DROPPED_BITS - EXP_SUM_BITS)
    return terms[:, 1].int().view(torch.float32) - log(total)
