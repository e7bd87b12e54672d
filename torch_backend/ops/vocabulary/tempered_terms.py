"""`softmax_terms` at a temperature. Their sum is that of the weights which the engine samples from."""

import torch
from torch import Tensor

from samesum.core.scheduling.sampling import logit_scales
from samesum.torch_backend.ops.library import define
from samesum.torch_backend.ops.vocabulary.kept_sums import total_weight
from samesum.torch_backend.ops.vocabulary.softmax_terms import softmax_terms


def _terms(logits: Tensor, best: Tensor, tokens: Tensor, first: int, temperature: float) -> Tensor:
    exponent, inverse = logit_scales(temperature)
    chosen = softmax_terms(logits, best, tokens, first)[:, 1].int().view(torch.float32) * inverse
    total = total_weight(logits, best, logits.new_full((len(logits),), exponent))
    return torch.stack([total, chosen.view(torch.int32).long()], dim=1)


tempered_terms = define(
    "tempered_terms(Tensor logits, Tensor best, Tensor tokens, int first, float temperature) -> Tensor",
    cpu=_terms,
    fake=lambda _, best, *__: best.new_empty((best.shape[0], 2)),
)
