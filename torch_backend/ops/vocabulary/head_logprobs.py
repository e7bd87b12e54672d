"""The head and its log-softmax. The forward pass holds the logits of some tokens, and the backward of one leaf."""

from collections.abc import Sequence
from itertools import pairwise
from typing import Any

import torch
from torch import Tensor

from samesum.core.numerics import trees
from samesum.core.numerics.trees import Sum
from samesum.core.scheduling.sampling import logit_scales
from samesum.torch_backend.comm.channel import CHANNELS
from samesum.torch_backend.ops.functions import exp2
from samesum.torch_backend.ops.gradients import Rule
from samesum.torch_backend.ops.library import define, triton_form
from samesum.torch_backend.ops.matmuls.gradients import input_gradient, weight_gradient
from samesum.torch_backend.ops.matmuls.logits import WEIGHT_TILE, exact_product, library_logits, logits
from samesum.torch_backend.ops.matmuls.projection import summed
from samesum.torch_backend.ops.rows.times import times
from samesum.torch_backend.ops.vocabulary import soft_cap
from samesum.torch_backend.ops.vocabulary.best_logit import logit_of
from samesum.torch_backend.ops.vocabulary.logprobs import logprobs, total_of
from samesum.torch_backend.ops.vocabulary.split_softmax import SplitSoftmax, in_pieces


def finished(raw: Tensor, scale: float, cap: float | None) -> Tensor:
    """The logits, from the head's product."""
    scaled = raw if scale == 1 else times(raw, scale)
    return soft_cap.soft_cap(scaled, cap) if cap else scaled


def _forward(
    hidden: Tensor, head: Tensor, targets: Tensor, temperature: float, scale: float, cap: float | None,
    borders: Sequence[int], vocabulary: int, invariant: bool, group: str,
) -> tuple[Tensor, Tensor, Tensor]:  # fmt: skip
    softmax, head, pieces = (
        SplitSoftmax(borders[0], CHANNELS[group].size if group else 1, group),
        head.to(hidden.dtype),
        [],
    )
    for rows, wanted in in_pieces(vocabulary, hidden, targets):
        own = finished((logits if invariant else library_logits)(rows, head), scale, cap)
        pieces.append((best := softmax.best(own), softmax.tempered(own, best, wanted, temperature)))
        del own  # before the next piece's are made
    best, terms = map(torch.cat, zip(*pieces, strict=True))
    return logprobs(terms), best, terms


def _of_logits(
    hidden: Tensor, head: Tensor, targets: Tensor, rows: Tensor, first: int, exponent: float, scale: float,
    cap: float | None,
) -> Tensor:  # fmt: skip
    out, tokens = hidden.new_empty((len(hidden), len(head))), torch.arange(first, first + len(head))
    count = max(WEIGHT_TILE // max(len(head), 1), 64)
    for own, x, wanted, numbers in zip(*(x.split(count) for x in (out, hidden, targets, rows)), strict=True):
        (top, inverse, grad), values = numbers.split(1, dim=1), finished(exact_product(x, head), scale, cap)
        found = ((tokens == wanted[:, None]).float() - exp2((values - top) * exponent) * inverse) * grad
        own.copy_((soft_cap.backward_on_cpu(found, values, cap) if cap else found) * scale)
    return out


# -> [T n], the gradient of the product with n rows of the head, from token `first` on. `rows` is fp32 [T 3]: the best
# logit, the reciprocal of the softmax's sum, and the logprob's gradient over the temperature.
logits_gradient = define(
    "logits_gradient(Tensor hidden, Tensor head, Tensor targets, Tensor rows, int first, float exponent, float scale, "
    "float? cap) -> Tensor",
    cpu=_of_logits,
    cuda=triton_form("backward.logits", "logits_gradient"),
    fake=lambda hidden, head, *_: hidden.new_empty((hidden.shape[0], head.shape[0])),
)


def _backward(
    grad: Tensor, best: Tensor, terms: Tensor, hidden: Tensor, head: Tensor, targets: Tensor, temperature: float,
    scale: float, cap: float | None, borders: Sequence[int], dtype: torch.dtype | None,
) -> tuple[Tensor, Tensor]:  # fmt: skip
    (exponent, inverse), total = logit_scales(temperature), total_of(terms)
    rows = torch.stack([logit_of(best), torch.ones_like(total) / total, grad * inverse], dim=1)
    leaves, of_head = [], head.new_empty(head.shape if dtype else 0, dtype=dtype)
    for start, stop in pairwise(borders):
        own = head[part := slice(start - borders[0], stop - borders[0])].to(hidden.dtype)
        of_logits = logits_gradient(hidden, own, targets, rows, start, exponent, scale, cap)
        leaves.append(input_gradient(of_logits, [own], [0, len(own)], 1))
        if dtype:
            of_head[part] = weight_gradient(of_logits, hidden, None, dtype)
        del of_logits
    return Sum(trees.pairwise(len(leaves)), narrow=True).evaluate(leaves, torch.add, lambda x: x), of_head


_ARGUMENTS = "Tensor hidden, Tensor head, Tensor targets, float temperature, float scale, float? cap, int[] borders"
# -> this rank's part of the gradient of `hidden`, and if a `dtype` is given, that of the head
head_logprobs_backward = define(
    f"head_logprobs_backward(Tensor grad, Tensor best, Tensor terms, {_ARGUMENTS}, ScalarType? dtype) "
    "-> (Tensor, Tensor)",
    cpu=_backward,
    fake=lambda _, __, ___, x, head, *rest: (
        x.new_empty(x.shape),
        head.new_empty(head.shape if rest[-1] else 0, dtype=rest[-1]),
    ),
)


def _over_ranks(needed: Sequence[bool], grads: Sequence[Tensor], *kept: Any) -> tuple[Tensor | None, Tensor]:
    *given, _, _, group = kept
    partial, of_head = head_logprobs_backward(grads[0], *given, given[3].dtype if needed[1] else None)
    return summed(partial, group) if needed[0] else None, of_head


def _results_like(hidden: Tensor, _: Tensor, targets: Tensor, *__: object) -> tuple[Tensor, ...]:
    rows = hidden.shape[0]
    return hidden.new_empty(rows, dtype=torch.float32), targets.new_empty(rows), targets.new_empty((rows, 2))


# [T D], [V/r D], [T] -> fp32 [T], and what the backward pass reads. `borders` are those of this rank's leaves, in
# tokens. The head may be held in a wider dtype.
head_logprobs = define(
    f"head_logprobs({_ARGUMENTS}, int vocabulary, bool invariant, str group) -> (Tensor, Tensor, Tensor)",
    cpu=_forward,
    fake=_results_like,
    backward=Rule(lambda results, *given: (*results[1:], *given), _over_ranks),
    collective=True,
)
