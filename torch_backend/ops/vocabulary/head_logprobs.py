"""The head and its log-softmax under the sampler's filters, with each row's entropy, as one op.

It never holds all logits: the forward pass holds those of some rows at a time, and `head_gradients` has the backward.

The threshold comes from the sampler's own code, and is kept for the backward pass. It has no gradient, and the target
always stays in. The entropy is that of the model's own logits at the temperature, with no penalty or threshold.
"""

from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

from samesum.core.scheduling.sampling import Draw, Needs, scoring_draw
from samesum.core.settings.filters import NO_FILTERS, Filters
from samesum.torch_backend.arrays import upload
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
from samesum.torch_backend.ops.vocabulary.head_gradients import Saved, head_logprobs_backward, tree_of
from samesum.torch_backend.ops.vocabulary.kept_sums import TILE, kept_sums
from samesum.torch_backend.ops.vocabulary.logprobs import logprobs, logprobs_from, total_of
from samesum.torch_backend.ops.vocabulary.seen_tokens import SeenTokens
from samesum.torch_backend.ops.vocabulary.soft_cap import scaled_and_capped
from samesum.torch_backend.ops.vocabulary.split_softmax import SplitSoftmax, in_pieces


def _rounded_up(lightest: Tensor) -> Tensor:
    """Round an int64 threshold up to fp32. It then drops the same weights, as those are fp32 numbers."""
    nearest = lightest.float()
    next_up = (nearest.view(torch.int32) + 1).view(torch.float32)
    return torch.where(nearest.long() < lightest, next_up, nearest)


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
    target_logprobs = logprobs_from(total, shifted_logit * inverse_temperatures)

    zeros = torch.zeros_like(target_logprobs)
    entropies = zeros
    saved = Saved(logit_of(best), total_of(total[:, None]), _rounded_up(lightest), zeros, zeros, zeros)
    if needs.entropy:
        terms = softmax.entropy_terms(raw_logits, raw_best, scales, inverse_temperatures)
        entropies = entropies_from(terms, raw_best)
        saved = saved._replace(raw_best=logit_of(raw_best), raw_total=total_of(terms), mean_gap=mean_gap(terms))
    return target_logprobs, entropies, torch.stack(saved, dim=1)


def _plain_results(best: Tensor, terms: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """Return the op's results with no filter and no entropy, from a `SplitSoftmax`'s `best` and `tempered`."""
    target_logprobs = logprobs(terms)
    zeros = torch.zeros_like(target_logprobs)
    saved = Saved(logit_of(best), total_of(terms), zeros, zeros, zeros, zeros)
    return target_logprobs, zeros, torch.stack(saved, dim=1)


def _head_logprobs(
    hidden: Tensor,
    head: Tensor,
    targets: Tensor,
    inputs: Tensor | None,
    lengths: Sequence[int],
    starts: Sequence[int],
    fork_rows: Sequence[int],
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
    softmax = SplitSoftmax(borders[0], CHANNELS[group].size if group else 1, group)
    # The backward pass must find the very same logits, or it would drop other tokens.
    multiply = logits if invariant or filters.drops_tokens else library_logits
    head = head.to(hidden.dtype)
    target_rows = None
    if fork_rows:  # A fork's logits are computed again for each further target, with the same bits.
        target_rows = upload(np.append(np.arange(len(hidden)), fork_rows), hidden.device)
        hidden = hidden[target_rows]

    if filters == NO_FILTERS and not entropy:  # This takes fewer launches for the same bits.
        best_by_piece = []
        terms_by_piece = []
        for piece, piece_targets in in_pieces(vocabulary, hidden, targets):
            piece_logits = scaled_and_capped(multiply(piece, head), scale, cap)
            best_by_piece.append(softmax.best(piece_logits))
            terms_by_piece.append(softmax.tempered(piece_logits, best_by_piece[-1], piece_targets, temperature))
            del piece_logits  # before the next piece's are made
        return _plain_results(torch.cat(best_by_piece), torch.cat(terms_by_piece))

    tree = tree_of(lengths, starts)
    seen = None if inputs is None else SeenTokens.of(inputs, tree)
    longest = 0
    spans = targets.new_empty((len(targets), 0))
    if seen is not None:
        longest = max(tree.stops, default=0)
        spans = seen.spans if target_rows is None else seen.spans[target_rows]
    shared_draw = scoring_draw(temperature, filters, entropy=entropy)
    results_by_piece = [
        _score_rows(
            scaled_and_capped(multiply(piece, head), scale, cap),
            piece_targets,
            None if seen is None else tokens_in_spans(seen.tokens, piece_spans, longest),
            shared_draw=shared_draw,
            softmax=softmax,
            vocabulary=vocabulary,
        )
        for piece, piece_targets, piece_spans in in_pieces(max(vocabulary, longest), hidden, targets, spans)
    ]
    target_logprobs, entropies, saved = map(torch.cat, zip(*results_by_piece, strict=True))
    return target_logprobs, entropies, saved


def _results_like(hidden: Tensor, head: Tensor, targets: Tensor, *_: object) -> tuple[Tensor, Tensor, Tensor]:
    by_target = hidden.new_empty(targets.shape[0], dtype=torch.float32)
    return by_target, torch.empty_like(by_target), by_target.new_empty((targets.shape[0], len(Saved._fields)))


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
    starts: Sequence[int],
    fork_rows: Sequence[int],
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
    partial, grad_head = head_logprobs_backward(
        saved.new_zeros(saved.shape[0]) if grad_logprobs is None else grad_logprobs,
        hidden,
        head,
        head_dtype=wanted.get("head"),
        grad_entropies=grad_entropies if entropy else None,
        saved=saved,
        targets=targets,
        inputs=inputs,
        lengths=lengths,
        starts=starts,
        fork_rows=fork_rows,
        temperature=temperature,
        repetition_penalty=repetition_penalty,
        drops_tokens=Filters(top_k, top_p, min_p).drops_tokens,
        scale=scale,
        cap=cap,
        borders=borders,
    )
    return {"hidden": finish_leaf_sum(partial, group) if "hidden" in wanted else None, "head": grad_head}


# Gives the fp32 logprobs of `targets` under the filters, from `hidden` [T D] and this rank's rows of the head [V/r D].
# It also gives the entropies in their places, which are 0 without `entropy`, and `saved` for the backward pass.
#
# The rows are sequences of these `lengths`, or with `starts` the branches of a `PrefixTree`. Row t has target t, and a
# tree has a further target for each of `fork_rows`. With a penalty, `inputs` [T] has the token that each row reads.
# Without one, `inputs` is None, and `lengths` may be empty.
#
# `borders` are those of this rank's leaves, in tokens. A head of a wider dtype is rounded first. Without `invariant`,
# PyTorch's matmul makes the logits, unless a filter drops tokens.
head_logprobs = define(
    "head_logprobs(Tensor hidden, Tensor head, Tensor targets, Tensor? inputs, int[] lengths, int[] starts, "
    "int[] fork_rows, float temperature, int top_k, float top_p, float min_p, float repetition_penalty, bool entropy, "
    "float scale, float? cap, int[] borders, int vocabulary, bool invariant, str group) "
    "-> (Tensor logprobs, Tensor entropies, Tensor saved)",
    cpu=_head_logprobs,
    fake=_results_like,
    backward=Backward(_backward),
    collective=True,
)
