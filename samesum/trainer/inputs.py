"""Checks what a caller gives to a training step."""

from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import numpy as np

from samesum.core.arrays import as_numpy
from samesum.core.errors import InputError, NotFiniteError
from samesum.core.model.spec import ModelSpec
from samesum.core.text.prompts import as_tokens, require_fit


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


def weights_of_sequence(where: str, numbers: Any, tokens: Sequence[int]) -> np.ndarray:
    """Return a finite float32 weight for each token after the first. `where` names them in an error."""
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
        raise NotFiniteError(f"{where} has a number that is not finite, so the call changed nothing")
    return weights


def checked_weights(what: str, weights: Any, sequences: Sequence[Sequence[int]]) -> list[np.ndarray]:
    """Return each sequence's weights in float32. `what` names them in an error."""
    rows = _as_list(what, weights)
    if len(rows) != len(sequences):
        raise InputError(f"there are {len(sequences)} sequences, and weights for {len(rows)}")
    return [weights_of_sequence(f"{what}[{index}]", row, sequences[index]) for index, row in enumerate(rows)]
