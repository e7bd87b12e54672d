"""The gradient of the head's product with some of its rows, from logits that are at hand or are computed again."""

import torch
from torch import Tensor

from samesum.core.numerics.constants import EXP_SUM_BITS
from samesum.torch_backend.ops.functions import exp2
from samesum.torch_backend.ops.library import define, triton_form
from samesum.torch_backend.ops.matmuls.products import WEIGHT_TILE, exact_product
from samesum.torch_backend.ops.vocabulary.best_logit import below_best
from samesum.torch_backend.ops.vocabulary.filters import penalised
from samesum.torch_backend.ops.vocabulary.logprobs import total_of
from samesum.torch_backend.ops.vocabulary.soft_cap import scaled_and_capped, soft_cap_backward

_store_on_gpu = triton_form("backward.logits", "store_gradient_of_logits")


def _entropy_gradient(logits: Tensor, numbers: Tensor, exponent: float, inverse_temperature: float) -> Tensor:
    """Return softmax * (gap - mean gap) * grad, the gradient that the entropy gives the logits."""
    best, inverse_total, mean_gap, grad = numbers.split(1, dim=1)
    shifted = logits - best
    probabilities = exp2(shifted * exponent) * inverse_total
    return probabilities * (shifted * -inverse_temperature - mean_gap) * grad


def on_cpu(
    hidden: Tensor,
    head: Tensor,
    targets: Tensor,
    row_numbers: Tensor,
    first: int,
    exponent: float,
    scale: float,
    cap: float | None,
    lightest: Tensor | None = None,
    penalty: float | None = None,
    first_seen: Tensor | None = None,
    sequences: Tensor | None = None,
    entropy_numbers: Tensor | None = None,
    inverse_temperature: float | None = None,
    dtype: torch.dtype | None = None,
) -> Tensor:
    """Compute `logits_gradient`, a few rows at a time."""
    out = hidden.new_empty((len(hidden), len(head)), dtype=dtype)
    tokens = torch.arange(first, first + len(head))
    row_indices = torch.arange(len(hidden))[:, None]
    rows_at_once = max(WEIGHT_TILE // max(len(head), 1), 64)
    for first_row in range(0, len(hidden), rows_at_once):
        rows = slice(first_row, first_row + rows_at_once)
        best, inverse_total, grad = row_numbers[rows].split(1, dim=1)
        is_target = tokens == targets[rows, None]
        raw_logits = scaled_and_capped(exact_product(hidden[rows], head), scale, cap)
        logits = raw_logits
        if penalty is not None:
            assert first_seen is not None and sequences is not None
            is_seen = first_seen[sequences[rows]] <= row_indices[rows]
            penalties = torch.ones_like(raw_logits).masked_fill_(is_seen, penalty)
            logits = penalised(raw_logits, raw_logits, penalties)

        powers = exp2((logits - best) * exponent)
        if lightest is not None:
            is_dropped = (powers * 2.0**EXP_SUM_BITS).round() < lightest[rows, None]
            powers.masked_fill_(is_dropped & ~is_target, 0)
        grad_logits = (is_target.float() - powers * inverse_total) * grad
        if penalty is not None:
            grad_logits = penalised(grad_logits, raw_logits, penalties)
        if entropy_numbers is not None:
            assert inverse_temperature is not None
            grad_logits += _entropy_gradient(raw_logits, entropy_numbers[rows], exponent, inverse_temperature)
        out[rows] = (soft_cap_backward(grad_logits, raw_logits, cap) if cap else grad_logits) * scale
    return out


def store_gradient_of_logits(
    logits: Tensor,
    out: Tensor,
    *,
    targets: Tensor,
    best: Tensor,
    terms: Tensor,
    grad: Tensor,
    first: int,
    exponent: float,
    scale: float,
    cap: float | None,
) -> None:
    """Store in `out` the bits of `logits_gradient` with no threshold, penalty or entropy, from the fp32 logits [T n].

    The logits already have their scale and their cap. `best` and `terms` are those of a `SplitSoftmax`, and `grad` [T]
    has each logprob's gradient over the temperature.
    """
    if logits.is_cuda:
        _store_on_gpu(logits, out, targets, best, terms, grad, first, exponent, scale, cap)
        return
    total = total_of(terms)[:, None]
    probabilities = exp2(below_best(logits, best) * exponent) * (torch.ones_like(total) / total)
    is_target = torch.arange(first, first + logits.shape[1]) == targets[:, None]
    grad_logits = (is_target.float() - probabilities) * grad[:, None]
    out.copy_((soft_cap_backward(grad_logits, logits, cap) if cap else grad_logits) * scale)


def _gradient_like(hidden: Tensor, head: Tensor, *arguments: object) -> Tensor:
    dtype = arguments[-1] if isinstance(arguments[-1], torch.dtype) else None
    return hidden.new_empty((hidden.shape[0], head.shape[0]), dtype=dtype)


# Gives [T n], the gradient of the product with n rows of the head, which start at token `first`. `row_numbers` is fp32
# [T 3]: a row's best logit, the reciprocal of its softmax's sum, and its logprob's gradient over the temperature.
#
# With `lightest`, fp32 [T], a token whose sampling weight is below it has the probability 0, unless it is the target.
# A `penalty` applies to row t and column c if `first_seen[sequences[t], c]` is at most t. Those are int32 [S n] and
# int64 [T]. With `entropy_numbers`, the entropy's gradient is added. They are fp32 [T 4]: the best logit and the
# reciprocal of the sum with no penalty or threshold, the mean gap, and the entropy's gradient over the temperature.
# The result is rounded to `dtype`, which defaults to that of `hidden`.
logits_gradient = define(
    "logits_gradient(Tensor hidden, Tensor head, Tensor targets, Tensor row_numbers, int first, float exponent, "
    "float scale, float? cap, Tensor? lightest=None, float? penalty=None, Tensor? first_seen=None, "
    "Tensor? sequences=None, Tensor? entropy_numbers=None, float? inverse_temperature=None, "
    "ScalarType? dtype=None) -> Tensor",
    cpu=on_cpu,
    cuda=triton_form("backward.logits", "logits_gradient"),
    fake=_gradient_like,
)
