"""Checks what a caller gives to a training step, and turns a loss function into a weight for each token."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import TYPE_CHECKING, Any

import numpy as np

from samesum.core.arrays import as_numpy
from samesum.core.errors import InputError, NotFiniteError
from samesum.core.model.spec import ModelSpec
from samesum.core.text.prompts import as_tokens, require_fit

if TYPE_CHECKING:
    from torch import Tensor

LossFunction = Callable[[int, Any], Any]


def _as_list(what: str, entries: Any) -> list[Any]:
    if isinstance(entries, str | Mapping) or not isinstance(entries, Iterable):
        raise InputError(f"{what} is a {type(entries).__name__}; give a list, with an entry for each sequence")
    return list(entries)


def checked_sequences(token_ids: Any, spec: ModelSpec) -> list[tuple[int, ...]]:
    """Return the sequences as tuples of tokens that fit the model."""
    sequences = []
    for index, tokens in enumerate(_as_list("token_ids", token_ids)):
        where = f"token_ids[{index}]"
        sequences.append(require_fit(where, as_tokens(where, tokens), spec))
    if all(len(tokens) == 1 for tokens in sequences):
        raise InputError("there is nothing to learn from; give a sequence of at least two tokens")
    return sequences


def _weights_of_sequence(where: str, numbers: Any, tokens: Sequence[int]) -> np.ndarray:
    try:
        with np.errstate(over="ignore"):
            weights = as_numpy(numbers).astype(np.float32, casting="same_kind")
    except (TypeError, ValueError):
        raise InputError(f"{where} must be a list of numbers") from None
    if weights.shape != (len(tokens) - 1,):
        raise InputError(
            f"{where} has shape {list(weights.shape)}; give one for each token after the first: {len(tokens) - 1}"
        )
    if not np.isfinite(weights).all():
        raise NotFiniteError(f"{where} has a number that is not finite, so the step changed nothing")
    return weights


def checked_weights(what: str, weights: Any, sequences: Sequence[Sequence[int]]) -> list[np.ndarray]:
    """Return each sequence's weights in float32. `what` names them in an error."""
    rows = _as_list(what, weights)
    if len(rows) != len(sequences):
        raise InputError(f"there are {len(sequences)} sequences, and weights for {len(rows)}")
    return [_weights_of_sequence(f"{what}[{index}]", row, sequences[index]) for index, row in enumerate(rows)]


def _wants_other_gradients(loss: "Tensor", logprobs: "Tensor") -> bool:
    """Say whether the loss's graph leads to any tensor but `logprobs` that requires a gradient."""
    if loss.grad_fn is None:
        return loss is not logprobs
    waiting: list[Any] = [loss.grad_fn]
    seen = set(waiting)
    while waiting:
        node = waiting.pop()
        if getattr(node, "variable", logprobs) is not logprobs:
            return True
        sources = {source for source, _ in node.next_functions if source is not None} - seen
        seen |= sources
        waiting += sources
    return False


def loss_and_weights(function: LossFunction, index: int, logprobs: Sequence[float]) -> tuple[float, "Tensor"]:
    """Return one sequence's loss, and the weights that give its gradient."""
    import torch

    with torch.inference_mode(False), torch.enable_grad():
        inputs = torch.tensor(logprobs, dtype=torch.float32, device="cpu", requires_grad=True)
        loss = function(index, inputs)
        if not (isinstance(loss, torch.Tensor) and loss.numel() == 1 and loss.requires_grad):
            raise InputError(
                f"the loss of sequence {index} is {loss!r:.60}; compute one number from the logprobs, "
                "such as 0 * logprobs.sum() to leave a sequence out"
            )
        if _wants_other_gradients(loss, inputs):
            raise InputError(
                f"the loss of sequence {index} uses another tensor that requires grad, such as an earlier sequence's "
                "logprobs, and that would get no gradient. Detach it, or for a loss across sequences, call score and "
                "give step the weights"
            )
        [grad] = torch.autograd.grad(loss, inputs, materialize_grads=True)
    return loss.item(), -grad
