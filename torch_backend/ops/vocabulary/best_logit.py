"""The first step of a softmax finds each row's largest logit and its token, as one ranking key."""

import torch
from torch import Tensor

from samesum.torch_backend.ops.library import define, triton_form

_INT32_MAX = 0x7FFFFFFF


def _ordered(bits: Tensor) -> Tensor:
    """Map a float's bits to an int32 that sorts as the float does. The map is its own inverse."""
    return bits ^ ((bits >> 31) & _INT32_MAX)


def ranking_keys(logits: Tensor, tokens: Tensor) -> Tensor:
    """Return int64 keys that sort as the fp32 logits do. Among equal logits, the lowest token has the largest key."""
    logits = torch.where(logits.isnan(), torch.nan, logits)  # a positive NaN, which beats every number
    return (_ordered(logits.view(torch.int32)).long() << 32) | (_INT32_MAX - tokens)


def token_of(keys: Tensor) -> Tensor:
    """Return the token that each ranking key holds."""
    return _INT32_MAX - (keys & _INT32_MAX)


def logit_of(keys: Tensor) -> Tensor:
    """Return the fp32 logit that each ranking key holds."""
    return _ordered((keys >> 32).int()).view(torch.float32)


def below_best(logits: Tensor, best: Tensor) -> Tensor:
    """Subtract from each row of `logits` [T V/r] the logit in its ranking key, `best` [T]."""
    return logits - logit_of(best)[:, None]


def on_cpu(logits: Tensor, first: int) -> Tensor:
    """Return each row's largest ranking key, or the least int64 if this rank holds none of the vocabulary."""
    if not logits.shape[1]:
        return torch.full((len(logits),), torch.iinfo(torch.int64).min)
    largest, column = logits.max(dim=1)
    return ranking_keys(largest, first + column)


def _fake(logits: Tensor, *_: object) -> Tensor:
    return logits.new_empty(logits.shape[0], dtype=torch.int64)


# Returns the ranking key of each row's largest logit: fp32 [T V/r] -> int64 [T]. Column 0 is the token `first`.
# The caller takes the maximum over the ranks.
best_logit = define(
    "best_logit(Tensor logits, int first) -> Tensor",
    cpu=on_cpu,
    cuda=triton_form("softmax", "best_logit"),
    fake=_fake,
)
