"""The head's forward and backward pass in one, for logprobs whose gradients are known beforehand.

A piece of rows' logits gives its logprobs and at once the logits' gradient, so the logits are not computed again. The
bits are those of `head_logprobs` and its backward pass, with no filter and no entropy.
"""

from collections.abc import Sequence
from itertools import pairwise
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from samesum.core.numerics.formats import ceil_div
from samesum.core.scheduling.sampling import scoring_draw
from samesum.core.training.memory import FROZEN_HEAD_ROWS
from samesum.core.training.packs import Pack
from samesum.torch_backend.arrays import upload
from samesum.torch_backend.nn.vocabulary import Head, softmax_of
from samesum.torch_backend.ops.collectives.all_reduce import finish_leaf_sum
from samesum.torch_backend.ops.matmuls.gradients import input_gradient, weight_gradient
from samesum.torch_backend.ops.rows.sum_rows import sum_rows
from samesum.torch_backend.ops.vocabulary.best_logit import logit_of
from samesum.torch_backend.ops.vocabulary.head_gradients import Forks, rows_to_compute, sum_of_leaves
from samesum.torch_backend.ops.vocabulary.logits_gradient import logits_gradient, store_gradient_of_logits
from samesum.torch_backend.ops.vocabulary.logprobs import logprobs, total_of
from samesum.torch_backend.ops.vocabulary.split_softmax import in_pieces

_SPAN_UNIT = 16  # Spans start at multiples of this, as a kernel is compiled again for a pointer that is not aligned.


class HeadResults(NamedTuple):
    """What the head's two passes give."""

    logprobs: Tensor  # fp32, one for each target
    grad_hidden: Tensor  # [T D], summed over the ranks
    grad_weight: Tensor | None  # fp32 [V/r D], or None if the head is frozen


class _Targets(NamedTuple):
    """Some targets of a pack."""

    hidden: Tensor  # [n D]: the row of each
    tokens: Tensor
    grad: Tensor  # of each logprob, over the temperature


class _Leaf(NamedTuple):
    """One of this rank's leaves of the vocabulary."""

    first_token: int
    columns: slice  # of this rank's logits
    weight: Tensor


class _Scorer:
    """Computes a head's logprobs and gradients at one temperature, for hidden states of `dtype`."""

    def __init__(self, head: Head, temperature: float, dtype: torch.dtype) -> None:
        self._head = head
        self._temperature = temperature
        self._exponent = scoring_draw(temperature).scale
        self._softmax = softmax_of(head)
        self._leaves = []
        for start, stop in pairwise(head.layout.shard.vocabulary_cuts(head.vocabulary).borders):
            columns = slice(start - head.first, stop - head.first)
            self._leaves.append(_Leaf(start, columns, head.weight[columns].to(dtype)))

    def empty_gradients(self, hidden: Tensor) -> list[Tensor]:
        """Allocate each leaf's gradient of the logits of these rows."""
        return [hidden.new_empty((len(hidden), len(leaf.weight))) for leaf in self._leaves]

    def score(self, targets: _Targets, grad_logits: Sequence[Tensor] = ()) -> tuple[Tensor, Tensor]:
        """Return the `best` and the `tempered` terms of the targets' softmax, and fill any `grad_logits`."""
        head = self._head
        best_by_piece = []
        terms_by_piece = []
        for hidden, tokens, grad, *outs in in_pieces(head.vocabulary, *targets, *grad_logits):
            logits = head.forward(hidden)
            best = self._softmax.best(logits)
            terms = self._softmax.tempered(logits, best, tokens, self._temperature)
            for leaf, out in zip(self._leaves, outs, strict=False):
                store_gradient_of_logits(
                    logits[:, leaf.columns],
                    out,
                    targets=tokens,
                    best=best,
                    terms=terms,
                    grad=grad,
                    first=leaf.first_token,
                    exponent=self._exponent,
                    scale=head.scale,
                    cap=head.cap,
                )
            best_by_piece.append(best)
            terms_by_piece.append(terms)
            del logits  # before the next piece's are made
        return torch.cat(best_by_piece), torch.cat(terms_by_piece)

    def fork_gradients(self, targets: _Targets, best: Tensor, terms: Tensor, bounds: Tensor) -> list[Tensor]:
        """Return each leaf's gradient of the forks' logits. A fork has the targets between two `bounds`."""
        total = total_of(terms)
        row_numbers = torch.stack([logit_of(best), torch.ones_like(total) / total, targets.grad], dim=1)
        by_leaf = []
        for leaf in self._leaves:
            by_target = logits_gradient(
                targets.hidden,
                leaf.weight,
                targets.tokens,
                row_numbers,
                first=leaf.first_token,
                exponent=self._exponent,
                scale=self._head.scale,
                cap=self._head.cap,
                dtype=torch.float32,
            )
            by_leaf.append(sum_rows(by_target, bounds=bounds, block=1, dtype=targets.hidden.dtype))
        return by_leaf

    def backward(self, hidden: Tensor, grad_logits: list[Tensor]) -> tuple[Tensor, Tensor | None]:
        """Return this rank's partial gradient of `hidden`, and the head's gradient if it is trained.

        This empties `grad_logits`, so that each leaf's memory is free for the head's gradient.
        """
        hidden_terms = []
        weight_parts = []
        for leaf in self._leaves:
            grad = grad_logits.pop(0)
            hidden_terms.append(input_gradient(grad, [leaf.weight], cuts=[0, len(leaf.weight)], leaves=1))
            if self._head.weight.requires_grad:
                weight_parts.append(weight_gradient(grad, hidden, bounds=None, dtype=torch.float32))
            del grad
        grad_hidden = sum_of_leaves(hidden_terms)
        hidden_terms.clear()
        return grad_hidden, torch.cat(weight_parts) if weight_parts else None


def _spans(row_count: int, *, is_trained: bool) -> list[slice]:
    """Cut the rows into spans of about one size, whose gradient of the logits is held at once.

    The head's own gradient is one chain over all rows, so a trained head has one span.
    """
    count = 1 if is_trained else ceil_div(row_count, FROZEN_HEAD_ROWS)
    size = ceil_div(row_count, count * _SPAN_UNIT) * _SPAN_UNIT
    return [slice(start, min(start + size, row_count)) for start in range(0, row_count, size)]


def head_pass(head: Head, hidden: Tensor, pack: Pack, temperature: float) -> HeadResults:
    """Return the logprobs of a pack's targets from `hidden` [T D], and the gradients that `pack.grad` gives.

    The head's layout must be invariant, as PyTorch's matmul would give other logits than a backward pass computes.
    """
    device = hidden.device
    scorer = _Scorer(head, temperature, hidden.dtype)
    tokens = upload(pack.targets, device)
    grad = upload(pack.grad, device) * scoring_draw(temperature).inverse
    all_logprobs = torch.empty_like(grad)

    # A tree's rows that would add only zeros get their logprobs, and no gradient.
    row_count = len(hidden)
    host_rows = np.arange(row_count)
    fork_rows = [] if pack.sharing is None else pack.sharing.fork_rows.tolist()
    if pack.sharing is not None:
        host_rows = rows_to_compute(pack.grad[:row_count] != 0, fork_rows)
    if len(host_rows) < row_count:
        skipped = upload(np.setdiff1d(np.arange(row_count), host_rows), device)
        _, terms = scorer.score(_Targets(hidden[skipped], tokens[skipped], grad[skipped]))
        all_logprobs[skipped] = logprobs(terms)

    # A fork's gradient is a sum over its targets, which takes the place of its first target's.
    fork_places = np.searchsorted(host_rows, np.unique(fork_rows))
    fork_gradients = []
    if fork_rows:
        forks = Forks.of(fork_rows, row_count, host_rows, device)
        fork_targets = _Targets(hidden[forks.rows], tokens[forks.indices], grad[forks.indices])
        best, terms = scorer.score(fork_targets)
        all_logprobs[forks.indices] = logprobs(terms)
        fork_gradients = scorer.fork_gradients(fork_targets, best, terms, forks.bounds)

    partial = torch.zeros_like(hidden)
    grad_weight = None
    for span in _spans(len(host_rows), is_trained=head.weight.requires_grad):
        rows = span if len(host_rows) == row_count else upload(host_rows[span], device)
        targets = _Targets(hidden[rows], tokens[rows], grad[rows])
        grad_logits = scorer.empty_gradients(targets.hidden)
        _, terms = scorer.score(targets, grad_logits)
        all_logprobs[rows] = logprobs(terms)
        span_forks = slice(*np.searchsorted(fork_places, [span.start, span.stop]))
        if len(fork_places[span_forks]):
            places = upload(fork_places[span_forks] - span.start, device)
            for leaf, by_fork in enumerate(fork_gradients):
                grad_logits[leaf].index_copy_(0, places, by_fork[span_forks])
        partial[rows], grad_weight = scorer.backward(targets.hidden, grad_logits)
    return HeadResults(all_logprobs, finish_leaf_sum(partial, head.layout.peers), grad_weight)
