"""Calls a user's loss function on logprobs and entropies, and turns its gradient into weights for each token."""

import math
from collections.abc import Callable, Mapping, Sequence
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

from samesum.core.errors import InputError

if TYPE_CHECKING:
    from torch import Tensor

LossFunction = Callable[..., Any]  # takes a sequence's index, its logprobs, and if they were asked for, its entropies
BatchLossFunction = Callable[..., Any]  # takes a list of all sequences' logprobs, and likewise of their entropies


class Loss(NamedTuple):
    """The result of a loss function, or the sum of several."""

    value: float
    metrics: dict[str, float]
    weights: list[np.ndarray]  # for each sequence, minus the gradient of the loss with respect to its logprobs
    entropy_weights: list[np.ndarray]  # the same for its entropies. It is empty if the loss has no access to them


def total_loss(losses: Sequence[Loss]) -> Loss:
    """Add up the losses of consecutive sequences, and their metrics by name."""
    names = dict.fromkeys(name for loss in losses for name in loss.metrics)
    return Loss(
        value=exact_sum([loss.value for loss in losses]),
        metrics={name: exact_sum([loss.metrics.get(name, 0.0) for loss in losses]) for name in names},
        weights=[weights for loss in losses for weights in loss.weights],
        entropy_weights=[weights for loss in losses for weights in loss.entropy_weights],
    )


def exact_sum(terms: Sequence[float]) -> float:
    """Sum with one rounding. `math.fsum` alone would raise for infinities of both signs."""
    return math.fsum(terms) if all(map(math.isfinite, terms)) else sum(terms)


def _wants_other_gradients(loss: "Tensor", inputs: Sequence["Tensor"]) -> bool:
    """Say whether the loss's graph leads to any tensor that requires a gradient, and is not among the `inputs`."""
    input_ids = set(map(id, inputs))
    if loss.grad_fn is None:
        return id(loss) not in input_ids
    waiting: list[Any] = [loss.grad_fn]
    seen = set(waiting)
    while waiting:
        node = waiting.pop()
        if hasattr(node, "variable") and id(node.variable) not in input_ids:
            return True
        sources = {source for source, _ in node.next_functions if source is not None} - seen
        seen |= sources
        waiting += sources
    return False


def _checked_metrics(what: str, metrics: Mapping[Any, Any]) -> dict[str, float]:
    """Return each metric as a float. `what` names the loss in an error."""
    numbers = {}
    for name, metric in metrics.items():
        try:
            numbers[str(name)] = float(metric.item() if hasattr(metric, "item") else metric)
        except (TypeError, ValueError, RuntimeError):
            raise InputError(f"the metric {name!r} of {what} is {metric!r:.60}; give one number") from None
    return numbers


def _differentiate(
    what: str, function: BatchLossFunction, logprobs: Sequence[np.ndarray], entropies: Sequence[np.ndarray]
) -> Loss:
    """Call a function on the logprobs, and any entropies, as lists of torch tensors, and take its gradient.

    `what` names the loss in an error.
    """
    import torch

    count = len(logprobs)
    with torch.inference_mode(False), torch.enable_grad():
        inputs = [
            torch.tensor(row, dtype=torch.float32, device="cpu", requires_grad=True) for row in (*logprobs, *entropies)
        ]
        result = function(inputs[:count], inputs[count:]) if entropies else function(inputs[:count])
        has_metrics = isinstance(result, tuple) and len(result) == 2 and isinstance(result[1], Mapping)
        loss, metrics = result if has_metrics else (result, {})
        if not (isinstance(loss, torch.Tensor) and loss.numel() == 1 and loss.requires_grad):
            raise InputError(
                f"{what} is {loss!r:.60}; compute one number from the logprobs, such as 0 * logprobs.sum() to leave "
                "a sequence out, and return it alone or with a dictionary of metrics"
            )
        if _wants_other_gradients(loss, inputs):
            raise InputError(
                f"{what} uses another tensor that requires grad, such as a parameter or an earlier sequence's "
                "logprobs, and that would get no gradient. Detach it, or for a loss across sequences, give batch_loss"
            )
        grads = torch.autograd.grad(loss, inputs, materialize_grads=True)
    weights = [-grad.detach().numpy() for grad in grads]
    return Loss(loss.item(), _checked_metrics(what, metrics), weights[:count], weights[count:])


def loss_of_sequence(function: LossFunction, index: int, logprobs: np.ndarray, entropies: np.ndarray | None) -> Loss:
    """Return `function(index, logprobs)`, or `function(index, logprobs, entropies)`, with its gradient."""

    def on_lists(*lists: list["Tensor"]) -> Any:
        return function(index, *(tensor for [tensor] in lists))

    what = f"the loss of sequence {index}"
    return _differentiate(what, on_lists, [logprobs], [] if entropies is None else [entropies])


def loss_of_batch(function: BatchLossFunction, logprobs: Sequence[np.ndarray], entropies: Sequence[np.ndarray]) -> Loss:
    """Return `function(logprobs)`, or with any entropies `function(logprobs, entropies)`, with its gradient."""
    return _differentiate("the batch's loss", function, logprobs, entropies)
