"""`head_logprobs` under the sampler's filters, with each row's entropy. It never holds all logits either.

The threshold comes from the sampler's own code, and is kept for the backward pass. It has no gradient, and the target
always stays in. The entropy is that of the model's own logits at the temperature, with no penalty or threshold.
"""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from samesum.core.scheduling.sampling import Draw, Needs, scoring_draw
from samesum.core.settings.filters import Filters
from samesum.torch_backend.comm.channel import CHANNELS
from samesum.torch_backend.ops.collectives.all_reduce import finish_leaf_sum
from samesum.torch_backend.ops.gradients import Backward, Gradients, Wanted
from samesum.torch_backend.ops.library import define
from samesum.torch_backend.ops.matmuls.logits import library_logits, logits
from samesum.torch_backend.ops.vocabulary.best_logit import logit_of
from samesum.torch_backend.ops.vocabulary.entropy_terms import entropies_from, mean_gap
from samesum.torch_backend.ops.vocabulary.filters import (
    apply_penalty,
    lightest_kept,
    tokens_in_spans,
    total_with_target,
)
from samesum.torch_backend.ops.vocabulary.head_logprobs import gradients_by_leaf, gradients_like
from samesum.torch_backend.ops.vocabulary.kept_sums import TILE, kept_sums
from samesum.torch_backend.ops.vocabulary.logits_gradient import logits_gradient
from samesum.torch_backend.ops.vocabulary.logprobs import logprobs_from, total_of
from samesum.torch_backend.ops.vocabulary.soft_cap import scaled_and_capped
from samesum.torch_backend.ops.vocabulary.split_softmax import SplitSoftmax, in_pieces

_NEVER_SEEN = torch.iinfo(torch.int32).max


class _Saved(NamedTuple):
    """What the backward pass needs of each row. Each field is fp32 [T], and a column of the op's `saved`."""

    best: Tensor  # the largest logit after the penalty
    total: Tensor  # the softmax's sum over the kept tokens and the target
    lightest: Tensor  # the threshold, rounded up
    raw_best: Tensor  # these three belong to the entropy, and are 0 without it
    raw_total: Tensor
    mean_gap: Tensor


def _rounded_up(lightest: Tensor) -> Tensor:
    """Round an int64 threshold up to fp32. It then drops the same weights, as those are fp32 numbers."""
    nearest = lightest.float()
    next_up = (nearest.view(torch.int32) + 1).view(torch.float32)
    return torch.where(nearest.long() < lightest, next_up, nearest)


def _sequence_of_rows(lengths: Sequence[int], like: Tensor) -> Tensor:
    """Return the index of each row's sequence, as int64 [T] on the device of `like` [T]."""
    ends = torch.tensor(np.cumsum(lengths, dtype=np.int64), device=like.device)
    return torch.searchsorted(ends, torch.arange(len(like), device=like.device), right=True)


def _spans(lengths: Sequence[int], like: Tensor) -> Tensor:
    """Return int64 [T 2]: the first row of each row's sequence, and the row itself."""
    sequences = _sequence_of_rows(lengths, like)
    return torch.stack([torch.searchsorted(sequences, sequences), torch.arange(len(like), device=like.device)], dim=1)


def _score_rows(
    raw_logits: Tensor,
    targets: Tensor,
    seen: Tensor | None,
    *,
    shared_draw: Draw,
    softmax: SplitSoftmax,
    vocabulary: int,
) -> tuple[Tensor, Tensor, Tensor]:
    """Return the op's results for some rows' logits [T V/r]. `seen` [T n] has the tokens that a penalty applies to."""
    needs = Needs.of(np.array([shared_draw], np.float64))
    draw = Draw(*(raw_logits.new_full(targets.shape, value, dtype=torch.float64) for value in shared_draw))
    scales = draw.scale.float()
    inverse_temperatures = draw.inverse.float()
    raw_best = softmax.best(raw_logits)
    row_logits = raw_logits
    best = raw_best
    if seen is not None:
        row_logits = apply_penalty(raw_logits, seen - softmax.first, draw.penalty.float()[:, None])
        best = softmax.best(row_logits)

    lightest = draw.lightest.long()
    if needs.top_k or needs.top_p:
        lightest = lightest_kept(softmax.whole(row_logits, vocabulary), best, scales, draw, needs)
    total, shifted_logit_bits = softmax.terms(row_logits, best, targets).unbind(1)
    shifted_logit = shifted_logit_bits.int().view(torch.float32)
    if needs.processed:
        total = softmax.summed(kept_sums(row_logits, best, scales, lightest, TILE).sum(1))
    if needs.keeps_targets:
        total = total_with_target(total, shifted_logit, scales, lightest)
    logprobs = logprobs_from(total, shifted_logit * inverse_temperatures)

    zeros = torch.zeros_like(logprobs)
    entropies = zeros
    saved = _Saved(logit_of(best), total_of(total[:, None]), _rounded_up(lightest), zeros, zeros, zeros)
    if needs.entropy:
        terms = softmax.entropy_terms(raw_logits, raw_best, scales, inverse_temperatures)
        entropies = entropies_from(terms, raw_best)
        saved = saved._replace(raw_best=logit_of(raw_best), raw_total=total_of(terms), mean_gap=mean_gap(terms))
    return logprobs, entropies, torch.stack(saved, dim=1)


def _head_scores(
    hidden: Tensor,
    head: Tensor,
    targets: Tensor,
    inputs: Tensor | None,
    lengths: Sequence[int],
    temperature: float,
    top_k: int,
    top_p: float,
    min_p: float,
    repetition_penalty: float,
    entropy: bool,
    scale: float,
    cap: float | None,
    borders: Sequence[int],
    vocabulary: int,
    invariant: bool,
    group: str,
) -> tuple[Tensor, Tensor, Tensor]:
    filters = Filters(top_k, top_p, min_p, repetition_penalty)
    shared_draw = scoring_draw(temperature, filters, entropy=entropy)
    softmax = SplitSoftmax(borders[0], CHANNELS[group].size if group else 1, group)
    # The backward pass must find the very same logits, or it would drop other tokens.
    multiply = logits if invariant or filters.drops_tokens else library_logits
    head = head.to(hidden.dtype)
    longest = max(lengths, default=0)
    spans = targets.new_empty((len(targets), 0)) if inputs is None else _spans(lengths, inputs)
    results_by_piece = [
        _score_rows(
            scaled_and_capped(multiply(piece, head), scale, cap),
            piece_targets,
            None if inputs is None else tokens_in_spans(inputs, piece_spans, longest),
            shared_draw=shared_draw,
            softmax=softmax,
            vocabulary=vocabulary,
        )
        for piece, piece_targets, piece_spans in in_pieces(max(vocabulary, longest), hidden, targets, spans)
    ]
    logprobs, entropies, saved = map(torch.cat, zip(*results_by_piece, strict=True))
    return logprobs, entropies, saved


def _results_like(hidden: Tensor, *_: object) -> tuple[Tensor, Tensor, Tensor]:
    logprobs = hidden.new_empty(hidden.shape[0], dtype=torch.float32)
    return logprobs, torch.empty_like(logprobs), logprobs.new_empty((hidden.shape[0], len(_Saved._fields)))


def _first_seen(inputs: Tensor, sequences: Tensor, sequence_count: int, tokens: range) -> Tensor:
    """Return int32 [S n]: the first row of each sequence whose input is each of these `tokens`."""
    width = len(tokens)
    is_outside = (inputs < tokens.start) | (inputs >= tokens.stop)
    places = torch.where(is_outside, sequence_count * width, sequences * width + inputs - tokens.start)
    table = inputs.new_full((sequence_count * width + 1,), _NEVER_SEEN, dtype=torch.int32)  # the last place is spare
    table.scatter_reduce_(0, places, torch.arange(len(inputs), dtype=torch.int32, device=inputs.device), "amin")
    return table[:-1].view(sequence_count, width)


def _head_scores_backward(
    grad: Tensor,
    hidden: Tensor,
    head: Tensor,
    head_dtype: torch.dtype | None,
    grad_entropies: Tensor | None,
    saved: Tensor,
    targets: Tensor,
    inputs: Tensor | None,
    lengths: Sequence[int],
    temperature: float,
    repetition_penalty: float,
    drops_tokens: bool,
    scale: float,
    cap: float | None,
    borders: Sequence[int],
) -> tuple[Tensor, Tensor]:
    draw = scoring_draw(temperature, Filters(repetition_penalty=repetition_penalty))
    rows = _Saved(*saved.unbind(1))
    ones = torch.ones_like(rows.total)
    row_numbers = torch.stack([rows.best, ones / rows.total, grad * draw.inverse], dim=1)
    options: dict[str, object] = {"lightest": rows.lightest.contiguous()} if drops_tokens else {}
    if grad_entropies is not None:
        entropy_numbers = [rows.raw_best, ones / rows.raw_total, rows.mean_gap, grad_entropies * draw.inverse]
        options |= {"entropy_numbers": torch.stack(entropy_numbers, dim=1), "inverse_temperature": draw.inverse}
    if inputs is not None:
        sequences = _sequence_of_rows(lengths, inputs)
        options |= {"penalty": draw.penalty, "sequences": sequences}

    def leaf_gradient(leaf_head: Tensor, first: int) -> Tensor:
        tokens = range(first, first + len(leaf_head))
        first_seen = None if inputs is None else _first_seen(inputs, sequences, len(lengths), tokens)
        return logits_gradient(
            hidden, leaf_head, targets, row_numbers, first, draw.scale, scale, cap, first_seen=first_seen, **options
        )

    return gradients_by_leaf(leaf_gradient, hidden, head, head_dtype, borders)


# Gives this rank's partial gradient of `hidden`, and the head's gradient in `head_dtype`, which is empty without one.
head_scores_backward = define(
    "head_scores_backward(Tensor grad, Tensor hidden, Tensor head, ScalarType? head_dtype, Tensor? grad_entropies, "
    "Tensor saved, Tensor targets, Tensor? inputs, int[] lengths, float temperature, float repetition_penalty, "
    "bool drops_tokens, float scale, float? cap, int[] borders) -> (Tensor grad_hidden, Tensor grad_head)",
    cpu=_head_scores_backward,
    fake=gradients_like,
)


def _backward(
    grad_logprobs: Tensor | None,
    grad_entropies: Tensor | None,
    wanted: Wanted,
    saved: Tensor,
    hidden: Tensor,
    head: Tensor,
    targets: Tensor,
    inputs: Tensor | None,
    lengths: Sequence[int],
    temperature: float,
    top_k: int,
    top_p: float,
    min_p: float,
    repetition_penalty: float,
    entropy: bool,
    scale: float,
    cap: float | None,
    borders: Sequence[int],
    group: str,
) -> Gradients:
    partial, grad_head = head_scores_backward(
        saved.new_zeros(saved.shape[0]) if grad_logprobs is None else grad_logprobs,
        hidden,
        head,
        head_dtype=wanted.get("head"),
        grad_entropies=grad_entropies if entropy else None,
        saved=saved,
        targets=targets,
        inputs=inputs,
        lengths=lengths,
        temperature=temperature,
        repetition_penalty=repetition_penalty,
        drops_tokens=Filters(top_k, top_p, min_p).drops_tokens,
        scale=scale,
        cap=cap,
        borders=borders,
    )
    return {"hidden": finish_leaf_sum(partial, group) if "hidden" in wanted else None, "head": grad_head}


# Gives the fp32 logprobs [T] of `targets` under the filters, and the entropies [T], which are 0 without `entropy`.
# `saved` is for the backward pass. With a penalty, `inputs` [T] has the token that each row reads, and the rows are
# sequences of these `lengths`. Without one, `inputs` is None. The other arguments are those of `head_logprobs`.
head_scores = define(
    "head_scores(Tensor hidden, Tensor head, Tensor targets, Tensor? inputs, int[] lengths, float temperature, "
    "int top_k, float top_p, float min_p, float repetition_penalty, bool entropy, float scale, float? cap, "
    "int[] borders, int vocabulary, bool invariant, str group) -> (Tensor logprobs, Tensor entropies, Tensor saved)",
    cpu=_head_scores,
    fake=_results_like,
    backward=Backward(_backward),
    collective=True,
)
