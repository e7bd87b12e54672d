"""Sampling from integer weights, as `core.scheduling.sampling` describes it. Every rank finds the same token."""

from itertools import pairwise
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import pad

from samesum.core.model.shards import vocabulary_borders
from samesum.core.numerics.constants import BEST_TOKEN
from samesum.core.numerics.formats import next_power_of_two
from samesum.core.scheduling.sampling import Draw, Needs
from samesum.torch_backend import ops
from samesum.torch_backend.nn.vocabulary import Head, softmax_of
from samesum.torch_backend.ops.vocabulary.best_logit import logit_of, ranking_keys, token_of
from samesum.torch_backend.ops.vocabulary.kept_sums import TILE, total_weight


class Sample(NamedTuple):
    tokens: Tensor
    total: Tensor  # of the kept weights
    lightest: Tensor  # weight that is kept


def _whole_rows(logits: Tensor, head: Head) -> Tensor:
    """[T V/r] -> [T V]"""
    if (ranks := head.layout.size) == 1:
        return logits
    widths = [stop - start for start, stop in pairwise(vocabulary_borders(head.vocabulary, ranks))]
    parts = softmax_of(head).gathered(pad(logits, (0, max(widths) - logits.shape[1])))
    return torch.cat([part[:, :width] for part, width in zip(parts, widths, strict=True)], dim=1)


def _penalised(logits: Tensor, columns: Tensor, penalty: Tensor) -> Tensor:
    """Other ranks' columns go to a spare one."""
    padded, width = pad(logits, (0, 1)), logits.shape[1]
    columns = torch.where(columns < 0, width, columns.clamp(max=width))
    seen = padded.gather(1, columns)
    return padded.scatter_(1, columns, torch.where(seen > 0, seen / penalty, seen * penalty))[:, :width].contiguous()


def sample(logits: Tensor, best: Tensor, draw: Draw, needs: Needs) -> Sample:
    """From [T V], `best_logit`'s keys [T], and a draw whose fields are [T]."""
    scales, lightest, last = draw.scale.float(), draw.lightest.long(), logits.shape[1] - 1
    tile = min(next_power_of_two(logits.shape[1]), TILE)
    weights = ops.sampling_weights(logits, best, scales, torch.float32) if needs.top_k or needs.top_p else None
    if needs.top_k:
        of_k = ops.threshold(weights, draw.top_k.long().clamp_(min=1), False).long()
        lightest = torch.where(draw.top_k > 0, torch.maximum(lightest, of_k), lightest)
    if needs.top_p:
        needed = (draw.top_p * ops.kept_sums(logits, best, scales, lightest, tile).sum(1)).ceil_().long()
        of_p = ops.threshold(weights, needed.clamp_(min=1), True).long()
        lightest = torch.where(draw.top_p < 1, torch.maximum(lightest, of_p), lightest)

    sums = ops.kept_sums(logits, best, scales, lightest, tile)
    total = (running := sums.cumsum(1))[:, -1]
    point = torch.minimum((draw.uniform * total).long(), total - 1)[:, None]
    first = (earlier := running <= point).sum(1, keepdim=True) * tile
    columns = (first + torch.arange(tile, device=first.device)).clamp_(max=last)  # the point lies before the repeats
    own = ops.sampling_weights(logits.gather(1, columns), best, scales)
    within = own.masked_fill_(own < lightest[:, None], 0).cumsum(1) <= point - (sums * earlier).sum(1, keepdim=True)
    return Sample((first[:, 0] + within.sum(1)).clamp_(max=last), total, lightest)


def _logprobs(total: Tensor, exponents: Tensor) -> Tensor:
    """The weights' sum [T], and fp32 [T n] -> [T n]"""
    terms = torch.stack([total[:, None].expand_as(exponents), exponents.view(torch.int32).long()], dim=2)
    return ops.logprobs(terms.flatten(0, 1)).view_as(exponents)


def _likeliest(logits: Tensor, head: Head, count: int) -> Tensor:
    """[T V/r] -> the largest ranking keys of all ranks, [T count]"""
    keys = ranking_keys(logits, torch.arange(head.rows.start, head.rows.stop, device=logits.device))
    own = pad(keys.topk(min(count, keys.shape[1])).values, (0, max(count - keys.shape[1], 0)), value=-(1 << 63))
    return softmax_of(head).gathered(own).transpose(0, 1).flatten(1).topk(count).values


def next_tokens(
    head: Head, hidden: Tensor, targets: Tensor, draws: Tensor, seen: Tensor, *, needs: Needs
) -> tuple[Tensor, ...]:
    """[T D], and the parts of `Targets` -> the fields of a `StepOutput`"""
    softmax, draw = softmax_of(head), Draw(*draws.unbind(1))
    raw = logits = head(hidden)
    raw_best = best = softmax.best(raw)
    chosen = best_tokens = token_of(raw_best)
    if needs.penalty:
        logits = _penalised(raw, seen - head.first, draw.penalty.float()[:, None])
        chosen = token_of(best := softmax.best(logits))
    drawn = sample(_whole_rows(logits, head), best, draw, needs) if needs.sampling else None
    if drawn:
        chosen = torch.where(draw.uniform >= 0, drawn.tokens, chosen)
    terms = softmax.terms(raw, raw_best, tokens := torch.where(targets == BEST_TOKEN, chosen, targets))
    no_top = tokens.new_empty((len(tokens), 0)), raw.new_empty((len(tokens), 0))
    if not needs.processed and not needs.top:
        return tokens, ops.logprobs(terms), best_tokens, *no_top

    processed, (total, shifted) = draw.processed > 0, terms.unbind(1)
    if needs.processed:
        kept = drawn.total if drawn else softmax.summed(total_weight(logits, best, draw.scale.float()))
        total = torch.where(processed, kept, total)
        if needs.penalty:
            shifted = torch.where(processed, softmax.terms(logits, best, tokens)[:, 1], shifted)
            raw = torch.where(processed[:, None], logits, raw)
    inverse = torch.where(processed, draw.inverse, 1.0).float()[:, None]
    logprobs = _logprobs(total, shifted.int().view(torch.float32)[:, None] * inverse)[:, 0]
    if not needs.top:
        return tokens, logprobs, best_tokens, *no_top

    top = logit_of(keys := _likeliest(raw, head, min(needs.top, head.vocabulary)))
    of_top = _logprobs(total, (top - top[:, :1]) * inverse)
    if drawn and needs.processed:
        dropped = ops.sampling_weights(top, best, draw.scale.float()) < drawn.lightest[:, None]
        of_top = of_top.masked_fill(dropped & processed[:, None], -torch.inf)
    return tokens, logprobs, best_tokens, token_of(keys), of_top
