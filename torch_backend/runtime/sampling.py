"""Picks the next tokens from integer weights, as `core.scheduling.sampling` describes. All ranks find the same."""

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
    """The token drawn for each row, and what its logprob needs. Each field is [T]."""

    tokens: Tensor
    total: Tensor  # the sum of the weights that are kept
    lightest: Tensor  # the threshold below which weights are dropped


def _gather_logits(logits: Tensor, head: Head) -> Tensor:
    """Gather all ranks' logits, whose widths may differ: [T V/r] -> [T V]."""
    ranks = head.layout.size
    if ranks == 1:
        return logits
    widths = [stop - start for start, stop in pairwise(vocabulary_borders(head.vocabulary, ranks))]
    shards = softmax_of(head).gathered(pad(logits, (0, max(widths) - logits.shape[1])))
    return torch.cat([shard[:, :width] for shard, width in zip(shards, widths, strict=True)], dim=1)


def _apply_penalty(logits: Tensor, columns: Tensor, penalty: Tensor) -> Tensor:
    """Return the logits [T V/r] with the repetition penalty [T 1] applied to each row's `columns` [T n]."""
    width = logits.shape[1]
    padded = pad(logits, (0, 1))  # the columns that other ranks hold all go to this spare one
    columns = torch.where(columns < 0, width, columns.clamp(max=width))
    seen = padded.gather(1, columns)
    padded.scatter_(1, columns, torch.where(seen > 0, seen / penalty, seen * penalty))
    return padded[:, :width].contiguous()


def sample(logits: Tensor, best: Tensor, draw: Draw, needs: Needs) -> Sample:
    """Draw a token from each row of `logits` [T V].

    `best` [T] has the keys that `best_logit` gives, and each field of `draw` is [T].
    """
    scales = draw.scale.float()
    last_token = logits.shape[1] - 1
    tile = min(next_power_of_two(logits.shape[1]), TILE)

    # Min-p gives the first threshold. Top-k and then top-p may raise it.
    lightest = draw.lightest.long()
    weights = ops.sampling_weights(logits, best, scales, torch.float32) if needs.top_k or needs.top_p else None
    if needs.top_k:
        top_k_threshold = ops.threshold(weights, draw.top_k.long().clamp_(min=1), False).long()
        lightest = torch.where(draw.top_k > 0, torch.maximum(lightest, top_k_threshold), lightest)
    if needs.top_p:
        needed_weight = (draw.top_p * ops.kept_sums(logits, best, scales, lightest, tile).sum(1)).ceil_().long()
        top_p_threshold = ops.threshold(weights, needed_weight.clamp_(min=1), True).long()
        lightest = torch.where(draw.top_p < 1, torch.maximum(lightest, top_p_threshold), lightest)

    # Pick a point on the running sum of the kept weights, and find the tile of columns that holds it.
    tile_sums = ops.kept_sums(logits, best, scales, lightest, tile)
    running_sums = tile_sums.cumsum(1)
    total = running_sums[:, -1]
    point = torch.minimum((draw.uniform * total).long(), total - 1)[:, None]
    is_earlier_tile = running_sums <= point
    tile_start = is_earlier_tile.sum(1, keepdim=True) * tile

    # Find the token inside that tile. A short last tile repeats its last column, but the point lies before the repeats.
    columns = (tile_start + torch.arange(tile, device=tile_start.device)).clamp_(max=last_token)
    tile_weights = ops.sampling_weights(logits.gather(1, columns), best, scales)
    tile_weights.masked_fill_(tile_weights < lightest[:, None], 0)
    is_earlier_token = tile_weights.cumsum(1) <= point - (tile_sums * is_earlier_tile).sum(1, keepdim=True)
    tokens = (tile_start[:, 0] + is_earlier_token.sum(1)).clamp_(max=last_token)
    return Sample(tokens, total, lightest)


def _logprobs(total: Tensor, exponents: Tensor) -> Tensor:
    """Return logprobs [T n], from each row's sum of weights [T] and the fp32 (logit - best) / temperature [T n]."""
    terms = torch.stack([total[:, None].expand_as(exponents), exponents.view(torch.int32).long()], dim=2)
    return ops.logprobs(terms.flatten(0, 1)).view_as(exponents)


def _top_keys(logits: Tensor, head: Head, count: int) -> Tensor:
    """Return the ranking keys of the likeliest tokens over all ranks: [T V/r] -> [T count]."""
    keys = ranking_keys(logits, torch.arange(head.rows.start, head.rows.stop, device=logits.device))
    width = keys.shape[1]
    missing = max(count - width, 0)
    local_top = pad(keys.topk(min(count, width)).values, (0, missing), value=-(1 << 63))
    return softmax_of(head).gathered(local_top).transpose(0, 1).flatten(1).topk(count).values


def next_tokens(
    head: Head, hidden: Tensor, targets: Tensor, draws: Tensor, seen: Tensor, *, needs: Needs
) -> tuple[Tensor, ...]:
    """Choose or score a token for each row of `hidden` [T D], and return the first five fields of a `StepOutput`.

    `targets`, `draws` and `seen` come from the step's `Targets`. A row whose target is `BEST_TOKEN` gets the token that
    its draw chooses. `needs` says which work any row asks for, and the rest is skipped.
    """
    softmax = softmax_of(head)
    draw = Draw(*draws.unbind(1))
    raw_logits = head(hidden)
    raw_best = softmax.best(raw_logits)
    best_tokens = token_of(raw_best)

    # Choose the tokens. `logits` and `best` include the repetition penalty, and the raw ones do not.
    logits, best, chosen = raw_logits, raw_best, best_tokens
    if needs.penalty:
        logits = _apply_penalty(raw_logits, seen - head.first, draw.penalty.float()[:, None])
        best = softmax.best(logits)
        chosen = token_of(best)
    drawn = sample(_gather_logits(logits, head), best, draw, needs) if needs.sampling else None
    if drawn:
        chosen = torch.where(draw.uniform >= 0, drawn.tokens, chosen)
    tokens = torch.where(targets == BEST_TOKEN, chosen, targets)

    terms = softmax.terms(raw_logits, raw_best, tokens)
    empty_top = tokens.new_empty((len(tokens), 0)), raw_logits.new_empty((len(tokens), 0))
    if not needs.processed and not needs.top:
        return tokens, ops.logprobs(terms), best_tokens, *empty_top

    # A processed row reports the logprobs that its token was drawn with, and the others report the model's own.
    is_processed = draw.processed > 0
    total, shifted_logit_bits = terms.unbind(1)
    if needs.processed:
        kept_total = drawn.total if drawn else softmax.summed(total_weight(logits, best, draw.scale.float()))
        total = torch.where(is_processed, kept_total, total)
        if needs.penalty:
            shifted_logit_bits = torch.where(
                is_processed, softmax.terms(logits, best, tokens)[:, 1], shifted_logit_bits
            )
            raw_logits = torch.where(is_processed[:, None], logits, raw_logits)  # only the top tokens read these now
    inverse_temperature = torch.where(is_processed, draw.inverse, 1.0).float()[:, None]
    logprobs = _logprobs(total, shifted_logit_bits.int().view(torch.float32)[:, None] * inverse_temperature)[:, 0]
    if not needs.top:
        return tokens, logprobs, best_tokens, *empty_top

    top_keys = _top_keys(raw_logits, head, min(needs.top, head.vocabulary))
    top_logits = logit_of(top_keys)
    top_logprobs = _logprobs(total, (top_logits - top_logits[:, :1]) * inverse_temperature)
    if drawn and needs.processed:
        is_dropped = ops.sampling_weights(top_logits, best, draw.scale.float()) < drawn.lightest[:, None]
        top_logprobs = top_logprobs.masked_fill(is_dropped & is_processed[:, None], -torch.inf)
    return tokens, logprobs, best_tokens, token_of(top_keys), top_logprobs
