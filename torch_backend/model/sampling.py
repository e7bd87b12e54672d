"""Sampling from integer weights, as `core.serving.sampling` describes it. Every rank finds the same token."""

from collections.abc import Sequence
from itertools import pairwise

import torch
from torch import Tensor
from torch.nn.functional import pad

from samesum.torch_backend import ops
from samesum.torch_backend.ranks.group import Group


def whole_rows(logits: Tensor, borders: Sequence[int], group: Group) -> Tensor:
    """[T V/r] -> [T V]"""
    if group.size == 1:
        return logits
    widths = [stop - start for start, stop in pairwise(borders)]
    parts = group.all_gather(pad(logits, (0, max(widths) - logits.shape[1]))).chunk(group.size)
    return torch.cat([part[:, :width] for part, width in zip(parts, widths, strict=True)], dim=1)


def _nucleus(weights: Tensor, top_p: Tensor) -> Tensor:
    ascending = weights.sort(dim=1).values
    running = ascending.cumsum(1)
    spare = running[:, -1:] - (top_p * running[:, -1:].double()).ceil().long()
    dropped = (running <= spare).sum(1, keepdim=True).clamp_(max=weights.shape[1] - 1)
    return weights * ((weights >= ascending.gather(1, dropped)) | (top_p == 1))


def sample(logits: Tensor, best: Tensor, draws: Tensor, *, nucleus: bool) -> Tensor:
    """[T V], `best_logit`'s keys [T], [T 3] -> tokens [T]. Without `nucleus`, every top-p is 1."""
    scale, top_p, uniform = draws.split(1, dim=1)
    weights = ops.sampling_weights(logits, best, scale[:, 0].float())
    running = (_nucleus(weights, top_p) if nucleus else weights).cumsum(1)
    point = torch.minimum((uniform * running[:, -1:].double()).long(), running[:, -1:] - 1)
    return torch.searchsorted(running, point, right=True)[:, 0].clamp_(max=logits.shape[1] - 1)
