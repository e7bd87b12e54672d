"""The first step of a softmax: each row's maximum."""

import torch
from torch import Tensor

from samesum.torch_backend.ops.library import define, triton_form


def _ordered(bits: Tensor) -> Tensor:
    """Maps a float's bits to an integer with the same order, and back."""
    return bits ^ ((bits >> 31) & 0x7FFFFFFF)


def ranking_keys(logits: Tensor, tokens: Tensor) -> Tensor:
    """int64, in the order of the logits, and among equals with the lowest token on top."""
    logits = torch.where(logits.isnan(), torch.nan, logits)  # a positive NaN, which beats every number
    return _ordered(logits.view(torch.int32)).long() << 32 | (0x7FFFFFFF - tokens)


def token_of(keys: Tensor) -> Tensor:
    return 0x7FFFFFFF - (keys & 0x7FFFFFFF)


def logit_of(keys: Tensor) -> Tensor:
    return _ordered((keys >> 32).int()).view(torch.float32)


def on_cpu(logits: Tensor, first: int) -> Tensor:
    if not logits.shape[1]:
        return torch.full((len(logits),), torch.iinfo(torch.int64).min)
    top, column = logits.max(dim=1)
    return ranking_keys(top, first + column)


def below_best(logits: Tensor, best: Tensor) -> Tensor:
    return logits - logit_of(best)[:, None]


# [T V/r] -> int64 [T], to be maximised over the ranks: the logit's ordered bits, above 2^31 - 1 - token.
best_logit = define(
    "best_logit(Tensor logits, int first) -> Tensor",
    cpu=on_cpu,
    cuda=triton_form("softmax", "best_logit"),
    fake=lambda logits, _: logits.new_empty(logits.shape[0], dtype=torch.int64),
)
