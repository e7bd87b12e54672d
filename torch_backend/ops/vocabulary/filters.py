"""The repetition penalty, and the threshold of min-p, top-k and top-p. Sampling, scoring and training share them."""

from collections.abc import Callable

import torch
from torch import Tensor
from torch.nn.functional import pad

from samesum.core.numerics.formats import next_power_of_two
from samesum.core.scheduling.sampling import Draw, Needs
from samesum.torch_backend.ops.vocabulary.kept_sums import TILE, kept_sums
from samesum.torch_backend.ops.vocabulary.sampling_weights import sampling_weights
from samesum.torch_backend.ops.vocabulary.threshold import threshold


def penalised(values: Tensor, logits: Tensor, penalty: Tensor) -> Tensor:
    """Divide `values` by the penalty where `logits` are positive, and multiply the others by it."""
    return torch.where(logits > 0, values / penalty, values * penalty)


def local_columns(columns: Tensor, width: int) -> Tensor:
    """Replace the columns that other ranks hold by a spare one, which comes after this rank's `width`."""
    return torch.where(columns < 0, width, columns.clamp(max=width))


def change_columns(logits: Tensor, columns: Tensor, change: Callable[[Tensor], Tensor]) -> Tensor:
    """Return a copy of the logits [T V/r] with `change` applied to the logits [T n] of each row's `columns`.

    Columns that this rank does not hold are ignored. A column that a row repeats must get the same value each time.
    """
    width = logits.shape[1]
    padded = pad(logits, (0, 1))
    columns = local_columns(columns, width)
    padded.scatter_(1, columns, change(padded.gather(1, columns)))
    return padded[:, :width].contiguous()


def apply_penalty(logits: Tensor, columns: Tensor, penalty: Tensor) -> Tensor:
    """Return the logits [T V/r] with the repetition penalty [T 1] applied to each row's `columns` [T n]."""
    return change_columns(logits, columns, lambda seen: penalised(seen, seen, penalty))


def tokens_in_spans(tokens: Tensor, spans: Tensor, width: int) -> Tensor:
    """Return the tokens [T width] that each row's penalty applies to. A shorter span repeats its last token.

    `spans` [T 2] has the first and the last index of each row's part of `tokens` [N].
    """
    first, last = spans.split(1, dim=1)
    return tokens[torch.minimum(first + torch.arange(width, device=spans.device), last)]


def tile_for(vocabulary: int) -> int:
    """Return the columns in a tile of `kept_sums`, for whole rows of logits."""
    return min(next_power_of_two(vocabulary), TILE)


def lightest_kept(logits: Tensor, best: Tensor, scales: Tensor, draw: Draw, needs: Needs) -> Tensor:
    """Return each row's threshold as int64 [T]: sampling weights below it are dropped.

    `logits` [T V] are whole rows, with their `best` keys [T]. `scales` is `draw.scale` in fp32, and each field of
    `draw` is float64 [T].
    """
    # Min-p gives the first threshold. Top-k and then top-p may raise it.
    lightest = draw.lightest.long()
    weights = sampling_weights(logits, best, scales, torch.float32) if needs.top_k or needs.top_p else None
    if needs.top_k:
        top_k_threshold = threshold(weights, draw.top_k.long().clamp_(min=1), False).long()
        lightest = torch.where(draw.top_k > 0, torch.maximum(lightest, top_k_threshold), lightest)
    if needs.top_p:
        kept_weight = kept_sums(logits, best, scales, lightest, tile_for(logits.shape[1])).sum(1)
        needed_weight = (draw.top_p * kept_weight).ceil_().long()
        top_p_threshold = threshold(weights, needed_weight.clamp_(min=1), True).long()
        lightest = torch.where(draw.top_p < 1, torch.maximum(lightest, top_p_threshold), lightest)
    return lightest


def total_with_target(kept_total: Tensor, shifted_logit: Tensor, scales: Tensor, lightest: Tensor) -> Tensor:
    """Add the target's weight to the sum of the kept weights where the threshold drops it. All tensors are [T].

    `shifted_logit` is the target's logit - best in fp32.
    """
    key_of_zero = torch.zeros_like(kept_total)
    weight = sampling_weights(shifted_logit[:, None], key_of_zero, scales)[:, 0]
    return torch.where(weight < lightest, kept_total + weight, kept_total)
