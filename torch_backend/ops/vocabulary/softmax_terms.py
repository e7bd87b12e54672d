"""The second step of a softmax: its terms as integers, whose sum has no order."""

from collections.abc import Callable
from functools import partial

import torch
from torch import Tensor

from samesum.core.numerics.constants import EXP_SUM_BITS, LOG2_E
from samesum.torch_backend.ops.functions import exp2
from samesum.torch_backend.ops.library import define, triton_form
from samesum.torch_backend.ops.vocabulary.best_logit import below_best

_AT_ONCE = 1 << 18


def fixed_point_exp2(x: Tensor) -> Tensor:
    return (exp2(x) * 2.0**EXP_SUM_BITS).round().long()


def in_few_rows(form: Callable[..., Tensor], *by_row: Tensor) -> Tensor:
    """The steps of 2^x take many times the logits' memory."""
    rows = max(_AT_ONCE // max(by_row[0].shape[1], 1), 1)
    return torch.cat([form(*own) for own in zip(*(x.split(rows) for x in by_row), strict=True)])


def _of_rows(logits: Tensor, best: Tensor, tokens: Tensor, first: int) -> Tensor:
    shifted = below_best(logits, best)
    out = torch.zeros((len(logits), 2), dtype=torch.int64)
    out[:, 0] = fixed_point_exp2(shifted * LOG2_E).sum(dim=1)
    ours = (tokens >= first) & (tokens < first + logits.shape[1])
    out[ours, 1] = shifted[ours.nonzero()[:, 0], tokens[ours] - first].view(torch.int32).long()
    return out


def on_cpu(logits: Tensor, best: Tensor, tokens: Tensor, first: int) -> Tensor:
    return in_few_rows(partial(_of_rows, first=first), logits, best, tokens)


# -> int64 [T 2], to be summed over the ranks: e^(logit - best) in fixed point, and the token's logit - best as bits.
softmax_terms = define(
    "softmax_terms(Tensor logits, Tensor best, Tensor tokens, int first) -> Tensor",
    cpu=on_cpu,
    cuda=triton_form("softmax", "softmax_terms"),
    fake=lambda _, best, *__: best.new_empty((best.shape[0], 2)),
)
