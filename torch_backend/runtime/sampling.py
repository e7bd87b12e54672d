"""Sampling from integer weights, as `core.serving.sampling` describes it. Every rank finds the same token."""

from itertools import pairwise

import torch
from torch import Tensor
from torch.nn.functional import pad

from samesum.core.model.shards import vocabulary_borders
from samesum.core.numerics.constants import BEST_TOKEN
from samesum.torch_backend import ops
from samesum.torch_backend.nn.vocabulary import Head, softmax_of


def _whole_rows(logits: Tensor, head: Head) -> Tensor:
    """[T V/r] -> [T V]"""
    if (ranks := head.layout.size) == 1:
        return logits
    widths = [stop - start for start, stop in pairwise(vocabulary_borders(head.vocabulary, ranks))]
    padded = pad(logits, (0, max(widths) - logits.shape[1]))
    parts = ops.all_gather(padded, None, head.layout.channel, 0).chunk(ranks)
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


def next_tokens(
    head: Head, hidden: Tensor, targets: Tensor, draws: Tensor | None, *, nucleus: bool
) -> tuple[Tensor, Tensor, Tensor]:
    """[T D], [T] -> the targets with BEST_TOKEN resolved or sampled, their logprobs, and the best tokens"""
    best = softmax_of(head).best(logits := head(hidden))
    tokens = torch.where(targets == BEST_TOKEN, best_tokens := 0x7FFFFFFF - (best & 0x7FFFFFFF), targets)
    if draws is not None:
        sampled = sample(_whole_rows(logits, head), best, draws, nucleus=nucleus)
        tokens = torch.where(draws[:, 0] > 0, sampled, tokens)
    return tokens, softmax_of(head).logprobs(logits, best, tokens), best_tokens
