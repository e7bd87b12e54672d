"""The entropy of a softmax, from two sums of integers, so that no order matters.

A token's gap is (best - logit) / temperature. The entropy is the mean gap plus the logarithm of the softmax's sum.
"""

import torch
from torch import Tensor

from samesum.torch_backend.ops.library import define, triton_form
from samesum.torch_backend.ops.vocabulary import sampling_weights
from samesum.torch_backend.ops.vocabulary.best_logit import below_best, logit_of
from samesum.torch_backend.ops.vocabulary.logprobs import logprobs_from, total_of
from samesum.torch_backend.ops.vocabulary.softmax_terms import in_few_rows


def _terms_of_rows(logits: Tensor, best: Tensor, scales: Tensor, inverse_temperatures: Tensor) -> Tensor:
    weights = sampling_weights.on_cpu(logits, best, scales)
    gaps = below_best(logits, best) * -inverse_temperatures[:, None]
    weighted_gaps = torch.where(weights > 0, weights.float() * gaps, 0).round().long()
    return torch.stack([weights.sum(1), weighted_gaps.sum(1)], dim=1)


def on_cpu(logits: Tensor, best: Tensor, scales: Tensor, inverse_temperatures: Tensor) -> Tensor:
    """Compute `entropy_terms`, a few rows at a time."""
    return in_few_rows(_terms_of_rows, logits, best, scales, inverse_temperatures)


def _fake(logits: Tensor, best: Tensor, *_: object) -> Tensor:
    return best.new_empty((best.shape[0], 2))


# Returns two integers for each row, which the caller sums over the ranks: fp32 [T V/r] -> int64 [T 2]. One is the sum
# of the row's `sampling_weights`. The other is the sum of each weight times its gap, which is rounded to fp32 and then
# to an integer. A weight of 0 adds nothing, even if its gap is infinite. The two factors are fp32 [T].
entropy_terms = define(
    "entropy_terms(Tensor logits, Tensor best, Tensor scales, Tensor inverse_temperatures) -> Tensor",
    cpu=on_cpu,
    cuda=triton_form("softmax", "entropy_terms"),
    fake=_fake,
)


def mean_gap(terms: Tensor) -> Tensor:
    """Return each row's mean gap under its softmax as fp32 [T], from all ranks' sum of `entropy_terms`."""
    return total_of(terms[:, 1:]) / total_of(terms)


def entropies_from(terms: Tensor, best: Tensor) -> Tensor:
    """Return each row's entropy as fp32 [T], from all ranks' sum of `entropy_terms` and their `best` keys."""
    entropies = -logprobs_from(terms[:, 0], -mean_gap(terms))  # it is minus the logprob of a token at the mean gap
    return torch.where(logit_of(best).isfinite(), entropies, torch.nan)  # the integers cannot show a NaN
