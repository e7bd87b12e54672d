"""The second step of a softmax sums its terms as integers, so that the order of the sum does not matter."""

from collections.abc import Callable
from functools import partial

import torch
from torch import Tensor

from samesum.core.numerics.constants import EXP_SUM_BITS, LOG2_E
from samesum.torch_backend.ops.functions import exp2
from samesum.torch_backend.ops.library import define, triton_form
from samesum.torch_backend.ops.vocabulary.best_logit import below_best

_LOGITS_AT_ONCE = 1 << 18


def fixed_point_exp2(x: Tensor) -> Tensor:
    """Return 2^x, rounded to an int64 with `EXP_SUM_BITS` fraction bits."""
    return (exp2(x) * 2.0**EXP_SUM_BITS).round().long()


def in_few_rows(function: Callable[..., Tensor], *by_row: Tensor) -> Tensor:
    """Call `function` on a few rows of the tensors at a time, and join its results. The first tensor is the logits.

    On all rows at once, the temporaries of 2^x would take many times the logits' memory.
    """
    columns = max(by_row[0].shape[1], 1)
    rows_at_once = max(_LOGITS_AT_ONCE // columns, 1)
    pieces = zip(*(x.split(rows_at_once) for x in by_row), strict=True)
    return torch.cat([function(*piece) for piece in pieces])


def _terms_of_rows(logits: Tensor, best: Tensor, tokens: Tensor, first: int) -> Tensor:
    shifted = below_best(logits, best)
    terms = torch.zeros((len(logits), 2), dtype=torch.int64)
    terms[:, 0] = fixed_point_exp2(shifted * LOG2_E).sum(dim=1)
    is_local = (tokens >= first) & (tokens < first + logits.shape[1])
    token_logits = shifted[is_local.nonzero()[:, 0], tokens[is_local] - first]
    terms[is_local, 1] = token_logits.view(torch.int32).long()
    return terms


def on_cpu(logits: Tensor, best: Tensor, tokens: Tensor, first: int) -> Tensor:
    """Compute `softmax_terms`, a few rows at a time."""
    return in_few_rows(partial(_terms_of_rows, first=first), logits, best, tokens)


def _fake(logits: Tensor, best: Tensor, *_: object) -> Tensor:
    return best.new_empty((best.shape[0], 2))


# Returns two integers for each row, which the caller sums over the ranks: fp32 [T V/r] -> int64 [T 2].
# One is the sum of e^(logit - best) in fixed point. The other has the fp32 bits of logit - best for the row's entry in
# `tokens` [T], or is 0 if this rank does not hold that token. Column 0 of the logits is the token `first`.
softmax_terms = define(
    "softmax_terms(Tensor logits, Tensor best, Tensor tokens, int first) -> Tensor",
    cpu=on_cpu,
    cuda=triton_form("softmax", "softmax_terms"),
    fake=_fake,
)
