"""Computes `softmax_terms` at a temperature, from the very weights that the engine samples by."""

import torch
from torch import Tensor

from samesum.core.scheduling.sampling import logit_scales
from samesum.torch_backend.ops.library import define
from samesum.torch_backend.ops.vocabulary.kept_sums import total_weight
from samesum.torch_backend.ops.vocabulary.softmax_terms import softmax_terms


def _tempered_terms(logits: Tensor, best: Tensor, tokens: Tensor, first: int, temperature: float) -> Tensor:
    """Compute `tempered_terms` from other ops, on any device."""
    exp2_scale, inverse_temperature = logit_scales(temperature)
    untempered = softmax_terms(logits, best=best, tokens=tokens, first=first)
    token_logit = untempered[:, 1].int().view(torch.float32) * inverse_temperature
    total = total_weight(logits, best, logits.new_full((len(logits),), exp2_scale))
    return torch.stack([total, token_logit.view(torch.int32).long()], dim=1)


def _fake(logits: Tensor, best: Tensor, *_: object) -> Tensor:
    return best.new_empty((best.shape[0], 2))


# Returns the two integers of `softmax_terms` at a temperature: fp32 [T V/r] -> int64 [T 2]. One is the sum of the row's
# `sampling_weights`, and the other has the fp32 bits of the token's (logit - best) * (1 / temperature).
tempered_terms = define(
    "tempered_terms(Tensor logits, Tensor best, Tensor tokens, int first, float temperature) -> Tensor",
    cpu=_tempered_terms,
    fake=_fake,
)
