"""Computes transformers' loss, without the labels that nothing predicts."""

from typing import Any

import numpy as np
from torch import Tensor

from samesum.integrations.transformers.padding import Sequences
from samesum.torch_backend.arrays import to_torch

LOSS_OPTIONS = ("num_items_in_batch", "shift_labels", "ignore_index")
IGNORED = -100  # transformers' default


def predicting_places(sequences: Sequences, shape: tuple[int, ...]) -> Tensor:
    """Return bool [B T]: whether the logits at a place predict the label after it.

    Those at padding predict nothing, and neither do those before the first token of a packed sequence.
    """
    predicts = np.zeros(shape, bool)
    predicts.flat[sequences.places] = True
    starts = np.zeros(shape, bool)
    starts.flat[sequences.places[sequences.positions == 0]] = True
    predicts[:, :-1] &= ~starts[:, 1:]
    return to_torch(predicts)


def causal_loss(model: Any, logits: Tensor, labels: Tensor, predicts: Tensor, options: dict[str, Any]) -> Tensor:
    """Return the model's own loss over the labels that `predicts` [B T] keeps. `options` has keys of `LOSS_OPTIONS`."""
    options = dict(options)
    ignored = options.get("ignore_index", IGNORED)
    unpredicted = ~predicts.to(labels.device)
    if (targets := options.get("shift_labels")) is not None:
        unpredicted = unpredicted.to(targets.device).reshape(targets.shape)
        options["shift_labels"] = targets.masked_fill(unpredicted, ignored)
    else:
        targets = labels
        unpredicted = unpredicted.roll(1, dims=1)
        unpredicted[:, 0] = False  # transformers drops a row's first label by itself
        labels = labels.masked_fill(unpredicted, ignored)
    left_out = int((unpredicted & (targets != ignored)).sum())
    if left_out and (counted := options.get("num_items_in_batch")) is not None:
        # The Trainer has counted those labels too. If no other is left, the sum is 0 and any divisor will do.
        options["num_items_in_batch"] = max(float(counted) - left_out, 1)
    return model.loss_function(logits, labels, logits.shape[-1], **options)
