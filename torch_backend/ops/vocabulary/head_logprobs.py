"""The head and its log-softmax, as one op that never holds all logits.

The forward pass holds the logits of some tokens at a time, and the backward pass those of one leaf of the vocabulary.
"""

from collections.abc import Callable, Sequence
from itertools import pairwise

import torch
from torch import Tensor

from samesum.core.numerics import trees
from samesum.core.numerics.trees import Sum
from samesum.core.scheduling.sampling import logit_scales
from samesum.torch_backend.comm.channel import CHANNELS
from samesum.torch_backend.ops.collectives.all_reduce import finish_leaf_sum
from samesum.torch_backend.ops.gradients import Backward, Gradients, Wanted
from samesum.torch_backend.ops.library import define
from samesum.torch_backend.ops.matmuls.gradients import input_gradient, weight_gradient
from samesum.torch_backend.ops.matmuls.logits import library_logits, logits
from samesum.torch_backend.ops.vocabulary.best_logit import logit_of
from samesum.torch_backend.ops.vocabulary.logits_gradient import logits_gradient
from samesum.torch_backend.ops.vocabulary.logprobs import logprobs, total_of
from samesum.torch_backend.ops.vocabulary.soft_cap import scaled_and_capped
from samesum.torch_backend.ops.vocabulary.split_softmax import SplitSoftmax, in_pieces


def _head_logprobs(
    hidden: Tensor,
    head: Tensor,
    targets: Tensor,
    temperature: float,
    scale: float,
    cap: float | None,
    borders: Sequence[int],
    vocabulary: int,
    invariant: bool,
    group: str,
) -> tuple[Tensor, Tensor, Tensor]:
    softmax = SplitSoftmax(borders[0], CHANNELS[group].size if group else 1, group)
    multiply = logits if invariant else library_logits
    head = head.to(hidden.dtype)
    best_by_piece = []
    terms_by_piece = []
    for piece, piece_targets in in_pieces(vocabulary, hidden, targets):
        piece_logits = scaled_and_capped(multiply(piece, head), scale, cap)
        best_by_piece.append(softmax.best(piece_logits))
        terms_by_piece.append(softmax.tempered(piece_logits, best_by_piece[-1], piece_targets, temperature))
        del piece_logits  # before the next piece's are made
    terms = torch.cat(terms_by_piece)
    return logprobs(terms), torch.cat(best_by_piece), terms


def _results_like(hidden: Tensor, head: Tensor, targets: Tensor, *_: object) -> tuple[Tensor, Tensor, Tensor]:
    rows = hidden.shape[0]
    return hidden.new_empty(rows, dtype=torch.float32), targets.new_empty(rows), targets.new_empty((rows, 2))


def gradients_by_leaf(
    leaf_gradient: Callable[[Tensor, int], Tensor],
    hidden: Tensor,
    head: Tensor,
    head_dtype: torch.dtype | None,
    borders: Sequence[int],
) -> tuple[Tensor, Tensor]:
    """Return this rank's partial gradient of `hidden`, and the head's, with one leaf's logits at a time.

    `leaf_gradient` gets a leaf's rows of the head and its first token, and returns the gradient of their product.
    """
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
    return Sum(trees.pairwise(len(leaves)), narrow=True).evaluate(leaves, torch.add, lambda x: x), grad_head


def _head_logprobs_backward(
    grad: Tensor,
    hidden: Tensor,
    head: Tensor,
    head_dtype: torch.dtype | None,
    best: Tensor,
    terms: Tensor,
    targets: Tensor,
    temperature: float,
    scale: float,
    cap: float | None,
    borders: Sequence[int],
) -> tuple[Tensor, Tensor]:
    exponent, inverse_temperature = logit_scales(temperature)
    total = total_of(terms)
    row_numbers = torch.stack([logit_of(best), torch.ones_like(total) / total, grad * inverse_temperature], dim=1)

    def leaf_gradient(leaf_head: Tensor, first: int) -> Tensor:
        return logits_gradient(
            hidden, leaf_head, targets, row_numbers, first=first, exponent=exponent, scale=scale, cap=cap
        )

    return gradients_by_leaf(leaf_gradient, hidden, head, head_dtype, borders)


def gradients_like(
    grad: Tensor, hidden: Tensor, head: Tensor, head_dtype: torch.dtype | None, *_: object
) -> tuple[Tensor, Tensor]:
    """Return empty gradients of `hidden` and the head, for tracing."""
    return hidden.new_empty(hidden.shape), head.new_empty(head.shape if head_dtype else 0, dtype=head_dtype)


# Gives this rank's partial gradient of `hidden`, and the head's gradient in `head_dtype`, which is empty without one.
head_logprobs_backward = define(
    "head_logprobs_backward(Tensor grad, Tensor hidden, Tensor head, ScalarType? head_dtype, Tensor best, "
    "Tensor terms, Tensor targets, float temperature, float scale, float? cap, int[] borders) "
    "-> (Tensor grad_hidden, Tensor grad_head)",
    cpu=_head_logprobs_backward,
    fake=gradients_like,
)


def _backward(
    grad_logprobs: Tensor,
    wanted: Wanted,
    best: Tensor,
    terms: Tensor,
    hidden: Tensor,
    head: Tensor,
    targets: Tensor,
    temperature: float,
    scale: float,
    cap: float | None,
    borders: Sequence[int],
    group: str,
) -> Gradients:
    partial, grad_head = head_logprobs_backward(
        grad_logprobs,
        hidden,
        head,
        head_dtype=wanted.get("head"),
        best=best,
        terms=terms,
        targets=targets,
        temperature=temperature,
        scale=scale,
        cap=cap,
        borders=borders,
    )
    return {"hidden": finish_leaf_sum(partial, group) if "hidden" in wanted else None, "head": grad_head}


# Gives the fp32 logprobs [T] of `targets`, from `hidden` [T D] and this rank's rows of the head [V/r D]. The other two
# results are for the backward pass. `borders` are those of this rank's leaves, in tokens. A head of a wider dtype is
# rounded first. Without `invariant`, PyTorch's matmul makes the logits.
head_logprobs = define(
    "head_logprobs(Tensor hidden, Tensor head, Tensor targets, float temperature, float scale, float? cap, "
    "int[] borders, int vocabulary, bool invariant, str group) -> (Tensor logprobs, Tensor best, Tensor terms)",
    cpu=_head_logprobs,
    fake=_results_like,
    backward=Backward(_backward),
    collective=True,
)
