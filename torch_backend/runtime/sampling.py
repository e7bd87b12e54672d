"""Picks the next tokens from integer weights, as `core.scheduling.sampling` describes. All ranks find the same."""

from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import pad

from samesum.core.numerics.constants import BEST_TOKEN
from samesum.core.scheduling.adjustments import Adjustments
from samesum.core.scheduling.sampling import Draw, Needs
from samesum.torch_backend import ops
from samesum.torch_backend.nn.vocabulary import Head, softmax_of
from samesum.torch_backend.ops.vocabulary.best_logit import logit_of, ranking_keys, token_of
from samesum.torch_backend.ops.vocabulary.entropy_terms import entropies_from
from samesum.torch_backend.ops.vocabulary.filters import apply_penalty, lightest_kept, tile_for, total_with_target
from samesum.torch_backend.ops.vocabulary.kept_sums import total_weight
from samesum.torch_backend.ops.vocabulary.logprobs import logprobs_from
from samesum.torch_backend.runtime.adjustments import masked_and_biased, with_count_penalties


class Sample(NamedTuple):
    """The token drawn for each row, and what its logprob needs. Each field is [T]."""

    tokens: Tensor
    total: Tensor  # the sum of the weights that are kept
    lightest: Tensor  # the threshold below which weights are dropped


def sample(logits: Tensor, best: Tensor, draw: Draw, needs: Needs) -> Sample:
    """Draw a token from each row of `logits` [T V].

    `best` [T] has the keys that `best_logit` gives, and each field of `draw` is [T].
    """
    scales = draw.scale.float()
    last_token = logits.shape[1] - 1
    tile = tile_for(logits.shape[1])
    lightest = lightest_kept(logits, best, scales, draw, needs)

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


def _top_keys(logits: Tensor, head: Head, count: int) -> Tensor:
    """Return the ranking keys of the likeliest tokens over all ranks: [T V/r] -> [T count]."""
    keys = ranking_keys(logits, torch.arange(head.rows.start, head.rows.stop, device=logits.device))
    width = keys.shape[1]
    missing = max(count - width, 0)
    local_top = pad(keys.topk(min(count, width)).values, (0, missing), value=-(1 << 63))
    return softmax_of(head).gathered(local_top).transpose(0, 1).flatten(1).topk(count).values


def next_tokens(
    head: Head,
    hidden: Tensor,
    targets: Tensor,
    draws: Tensor,
    seen: Tensor,
    *,
    needs: Needs,
    adjustments: Adjustments | None = None,
) -> tuple[Tensor, ...]:
    """Choose or score a token for each row of `hidden` [T D], and return the first six fields of a `StepOutput`.

    `targets` and `draws` come from the step's `Targets`, and `seen` [T n] has the tokens that a row's penalty applies
    to. A row whose target is `BEST_TOKEN` gets the token that its draw chooses. `needs` says which work any row asks
    for, and the rest is skipped. `adjustments` has the rows' masks, biases and other penalties, if any row has some.
    """
    softmax = softmax_of(head)
    draw = Draw(*draws.unbind(1))
    raw_logits = head(hidden)
    raw_best = softmax.best(raw_logits)
    best_tokens = token_of(raw_best)
    no_floats = raw_logits.new_empty((len(targets), 0))
    entropies = no_floats
    if needs.entropy:
        entropy_terms = softmax.entropy_terms(raw_logits, raw_best, draw.scale.float(), draw.inverse.float())
        entropies = entropies_from(entropy_terms, raw_best)[:, None]

    # Choose the tokens. `logits` and `best` include the masks, biases and penalties, and the raw ones do not.
    logits, best, chosen = raw_logits, raw_best, best_tokens
    if adjustments:
        logits = masked_and_biased(logits, adjustments, head.first)
    if needs.penalty:
        logits = apply_penalty(logits, seen - head.first, draw.penalty.float()[:, None])
    if adjustments:
        logits = with_count_penalties(logits, adjustments, head.first)
    changes_logits = needs.penalty or adjustments is not None
    if changes_logits:
        best = softmax.best(logits)
        chosen = token_of(best)
    drawn = None
    if needs.sampling or needs.keeps_targets:
        drawn = sample(softmax.whole(logits, head.vocabulary), best, draw, needs)
        chosen = torch.where(draw.uniform >= 0, drawn.tokens, chosen)
    tokens = torch.where(targets == BEST_TOKEN, chosen, targets)

    terms = softmax.terms(raw_logits, raw_best, tokens)
    empty_top = tokens.new_empty((len(tokens), 0)), no_floats
    if not needs.processed and not needs.top:
        return tokens, ops.logprobs(terms), best_tokens, *empty_top, entropies

    # A processed row reports the logprobs that its token was drawn with, and the others report the model's own.
    is_processed = draw.processed > 0
    total, shifted_logit_bits = terms.unbind(1)
    if needs.processed:
        kept_total = drawn.total if drawn else softmax.summed(total_weight(logits, best, draw.scale.float()))
        total = torch.where(is_processed, kept_total, total)
        if changes_logits:
            shifted_logit_bits = torch.where(
                is_processed, softmax.terms(logits, best, tokens)[:, 1], shifted_logit_bits
            )
            raw_logits = torch.where(is_processed[:, None], logits, raw_logits)  # only the top tokens read these now
    shifted_logit = shifted_logit_bits.int().view(torch.float32)
    if drawn and needs.keeps_targets:
        with_target = total_with_target(total, shifted_logit, draw.scale.float(), drawn.lightest)
        total = torch.where(is_processed, with_target, total)
    inverse_temperature = torch.where(is_processed, draw.inverse, 1.0).float()
    logprobs = logprobs_from(total, shifted_logit * inverse_temperature)
    if not needs.top:
        return tokens, logprobs, best_tokens, *empty_top, entropies

    top_keys = _top_keys(raw_logits, head, min(needs.top, head.vocabulary))
    top_logits = logit_of(top_keys)
    top_exponents = (top_logits - top_logits[:, :1]) * inverse_temperature[:, None]
    top_logprobs = logprobs_from(total[:, None].expand_as(top_exponents), top_exponents)
    if drawn and needs.processed:
        is_dropped = ops.sampling_weights(top_logits, best, draw.scale.float()) < drawn.lightest[:, None]
        if needs.keeps_targets:
            is_dropped &= token_of(top_keys) != tokens[:, None]
        top_logprobs = top_logprobs.masked_fill(is_dropped & is_processed[:, None], -torch.inf)
    return tokens, logprobs, best_tokens, token_of(top_keys), top_logprobs, entropies
