"""The backward pass of `head_logprobs`, which holds the logits of one leaf of the vocabulary at a time.

Each target of a fork has the fp32 gradient that it would have on a row of its own. These are added in the targets'
order, and then rounded.
"""

from collections.abc import Callable, Sequence
from functools import partial
from itertools import pairwise
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from samesum.core.numerics import trees
from samesum.core.numerics.trees import Sum
from samesum.core.scheduling.sampling import scoring_draw
from samesum.core.settings.filters import Filters
from samesum.core.training.prefix_tree import PrefixTree
from samesum.torch_backend.arrays import to_numpy, upload
from samesum.torch_backend.ops.library import define
from samesum.torch_backend.ops.matmuls.gradients import input_gradient, weight_gradient
from samesum.torch_backend.ops.rows.sum_rows import sum_rows
from samesum.torch_backend.ops.vocabulary.logits_gradient import logits_gradient
from samesum.torch_backend.ops.vocabulary.seen_tokens import SeenTokens

_SKIPPED_ROWS = 16  # The head's gradient takes rows in groups of at most so many, so skipping them moves no other row.

# Gets a leaf's rows of the head and its first token, and returns the gradient of their product.
_LeafGradient = Callable[[Tensor, int], Tensor]


class Saved(NamedTuple):
    """What the backward pass needs of each target. Each field is fp32, and a column of the op's `saved`."""

    best: Tensor  # the largest logit after the penalty
    total: Tensor  # the softmax's sum over the kept tokens and the target
    lightest: Tensor  # the threshold, rounded up
    raw_best: Tensor  # these three belong to the entropy, and are 0 without it
    raw_total: Tensor
    mean_gap: Tensor


def tree_of(lengths: Sequence[int], starts: Sequence[int]) -> PrefixTree:
    """Return the tree that the op's arguments describe. With no `starts` the rows are whole sequences."""
    return PrefixTree(tuple(lengths), tuple(starts)) if starts else PrefixTree.unshared(lengths)


class _Terms(NamedTuple):
    """Holds the arguments of `logits_gradient` that have an entry for each target. That op defines them."""

    hidden: Tensor
    targets: Tensor
    row_numbers: Tensor
    lightest: Tensor | None
    entropy_numbers: Tensor | None
    seen: SeenTokens | None

    def among(self, indices: Tensor, rows: Tensor) -> "_Terms":
        """Keep only the targets with these indices, which lie on these ascending rows."""
        return _Terms(
            hidden=self.hidden[rows],
            targets=self.targets[indices],
            row_numbers=self.row_numbers[indices],
            lightest=None if self.lightest is None else self.lightest[indices],
            entropy_numbers=None if self.entropy_numbers is None else self.entropy_numbers[indices],
            seen=None if self.seen is None else self.seen.among(rows),
        )


def sum_of_leaves(leaves: list[Tensor]) -> Tensor:
    """Add the leaves' terms of the gradient of `hidden` pairwise, and round each sum to their dtype."""
    return Sum(trees.pairwise(len(leaves)), narrow=True).evaluate(leaves, torch.add, lambda x: x)


def _gradients_by_leaf(
    leaf_gradient: _LeafGradient, hidden: Tensor, head: Tensor, head_dtype: torch.dtype | None, borders: Sequence[int]
) -> tuple[Tensor, Tensor]:
    """Return this rank's partial gradient of `hidden`, and the head's, with one leaf's logits at a time."""
    grad_head = head.new_empty(head.shape if head_dtype else 0, dtype=head_dtype)
    leaves = []
    for start, stop in pairwise(borders):
        rows = slice(start - borders[0], stop - borders[0])
        leaf_head = head[rows].to(hidden.dtype)
        grad_logits = leaf_gradient(leaf_head, start)
        leaves.append(input_gradient(grad_logits, [leaf_head], cuts=[0, len(leaf_head)], leaves=1))
        if head_dtype:
            grad_head[rows] = weight_gradient(grad_logits, hidden, bounds=None, dtype=head_dtype)
        del grad_logits  # before the next leaf's are made
    return sum_of_leaves(leaves), grad_head


def rows_to_compute(has_gradient: np.ndarray, fork_rows: Sequence[int]) -> np.ndarray:
    """Return the rows in those groups of 16 that have a gradient or a fork, and at least the first group.

    `has_gradient` is bool [T], for each row's first target. The other rows, as a prompt's, would add only zeros.
    """
    groups = np.arange(len(has_gradient)) // _SKIPPED_ROWS
    is_needed = np.zeros(groups[-1] + 1, bool)
    is_needed[groups[has_gradient]] = True
    is_needed[groups[[0, *fork_rows]]] = True
    return np.flatnonzero(is_needed[groups])


class Forks(NamedTuple):
    """Lists all targets of the forks, by row and then in their order."""

    indices: Tensor  # among all targets
    rows: Tensor  # the row of each
    bounds: Tensor  # int32 [forks + 1]: where each fork's targets start in this list
    places: Tensor  # [forks]: the index of each fork among the rows that are computed

    @classmethod
    def of(cls, fork_rows: Sequence[int], row_count: int, computed_rows: np.ndarray, device: torch.device) -> "Forks":
        """List the targets of a tree of so many rows, whose further targets lie on `fork_rows`."""
        forks = np.unique(fork_rows)
        rows = np.append(forks, fork_rows)
        indices = np.append(forks, row_count + np.arange(len(fork_rows)))
        by_row = np.argsort(rows, kind="stable")
        bounds = np.searchsorted(rows[by_row], [*forks, row_count])
        return cls(
            indices=upload(indices[by_row], device),
            rows=upload(rows[by_row], device),
            bounds=upload(bounds.astype(np.int32), device),
            places=upload(np.searchsorted(computed_rows, forks), device),
        )


def _head_logprobs_backward(
    grad: Tensor,
    hidden: Tensor,
    head: Tensor,
    head_dtype: torch.dtype | None,
    grad_entropies: Tensor | None,
    saved: Tensor,
    targets: Tensor,
    inputs: Tensor | None,
    lengths: Sequence[int],
    starts: Sequence[int],
    fork_rows: Sequence[int],
    temperature: float,
    repetition_penalty: float,
    drops_tokens: bool,
    scale: float,
    cap: float | None,
    borders: Sequence[int],
) -> tuple[Tensor, Tensor]:
    draw = scoring_draw(temperature, Filters(repetition_penalty=repetition_penalty))
    columns = Saved(*saved.unbind(1))
    ones = torch.ones_like(columns.total)
    entropy_numbers = None
    if grad_entropies is not None:
        entropy_columns = [columns.raw_best, ones / columns.raw_total, columns.mean_gap, grad_entropies * draw.inverse]
        entropy_numbers = torch.stack(entropy_columns, dim=1)
    all_terms = _Terms(
        hidden=hidden,
        targets=targets,
        row_numbers=torch.stack([columns.best, ones / columns.total, grad * draw.inverse], dim=1),
        lightest=columns.lightest.contiguous() if drops_tokens else None,
        entropy_numbers=entropy_numbers,
        seen=None if inputs is None else SeenTokens.of(inputs, tree_of(lengths, starts)),
    )

    def gradient_of(terms: _Terms, leaf_head: Tensor, first: int, dtype: torch.dtype | None = None) -> Tensor:
        seen = terms.seen
        return logits_gradient(
            terms.hidden,
            leaf_head,
            terms.targets,
            terms.row_numbers,
            first=first,
            exponent=draw.scale,
            scale=scale,
            cap=cap,
            lightest=terms.lightest,
            penalty=None if seen is None else draw.penalty,
            first_seen=None if seen is None else seen.first_seen(range(first, first + len(leaf_head))),
            sequences=None if seen is None else seen.row_branches,
            entropy_numbers=terms.entropy_numbers,
            inverse_temperature=None if terms.entropy_numbers is None else draw.inverse,
            dtype=dtype,
        )

    if not starts:
        return _gradients_by_leaf(partial(gradient_of, all_terms), hidden, head, head_dtype, borders)

    # Finding the rows with a gradient waits for the GPU, so only a tree does it.
    has_gradient = grad != 0 if grad_entropies is None else (grad != 0) | (grad_entropies != 0)
    host_rows = rows_to_compute(to_numpy(has_gradient[: len(hidden)]), fork_rows)
    rows = upload(host_rows, hidden.device)
    first_terms = all_terms.among(rows, rows)
    leaf_gradient: _LeafGradient = partial(gradient_of, first_terms)
    if fork_rows:
        forks = Forks.of(fork_rows, len(hidden), host_rows, hidden.device)
        fork_terms = all_terms.among(forks.indices, forks.rows)

        def with_forks(leaf_head: Tensor, first: int) -> Tensor:
            by_target = gradient_of(fork_terms, leaf_head, first, torch.float32)
            by_fork = sum_rows(by_target, bounds=forks.bounds, block=1, dtype=hidden.dtype)
            return gradient_of(first_terms, leaf_head, first).index_copy_(0, forks.places, by_fork)

        leaf_gradient = with_forks
    grad_rows, grad_head = _gradients_by_leaf(leaf_gradient, first_terms.hidden, head, head_dtype, borders)
    return hidden.new_zeros(hidden.shape).index_copy_(0, rows, grad_rows), grad_head


def _gradients_like(
    grad: Tensor, hidden: Tensor, head: Tensor, head_dtype: torch.dtype | None, *_: object
) -> tuple[Tensor, Tensor]:
    return hidden.new_empty(hidden.shape), head.new_empty(head.shape if head_dtype else 0, dtype=head_dtype)


# Gives this rank's partial gradient of `hidden`, and the head's gradient in `head_dtype`, which is empty without one.
head_logprobs_backward = define(
    "head_logprobs_backward(Tensor grad, Tensor hidden, Tensor head, ScalarType? head_dtype, Tensor? grad_entropies, "
    "Tensor saved, Tensor targets, Tensor? inputs, int[] lengths, int[] starts, int[] fork_rows, float temperature, "
    "float repetition_penalty, bool drops_tokens, float scale, float? cap, int[] borders) "
    "-> (Tensor grad_hidden, Tensor grad_head)",
    cpu=_head_logprobs_backward,
    fake=_gradients_like,
)
