"""Checks on lists of tokens, whether a user gave them or a tokenizer made them."""

from collections.abc import Iterable, Mapping, Sequence, Set
from typing import Any

from samesum.core.errors import InputError, whole_number
from samesum.core.model.context import longer_context_advice
from samesum.core.model.spec import ModelSpec


def as_tokens(what: str, value: Any) -> list[int]:
    """Convert a list or an array of whole numbers to a list of ints. `what` names the value in the refusal."""
    value = value.tolist() if hasattr(value, "tolist") else value
    if isinstance(value, list | tuple) and set(map(type, value)) == {int}:  # far quicker
        return list(value)
    is_sequence = isinstance(value, Iterable) and not isinstance(value, str | Mapping | Set)
    tokens = list(map(whole_number, value)) if is_sequence else [None]
    if None in tokens:
        raise InputError(f"{what} must be a list of whole numbers")
    return [token for token in tokens if token is not None]


def require_in_vocabulary(where: str, tokens: Sequence[int], spec: ModelSpec) -> None:
    """Refuse a token that the model does not have."""
    if outside := [token for token in tokens if not 0 <= token < spec.vocabulary]:
        raise InputError(f"{where}: token {outside[0]} is out of range; the vocabulary is 0 to {spec.vocabulary - 1}")


def require_fit(where: str, tokens: Sequence[int], spec: ModelSpec, new_tokens: int = 0) -> tuple[int, ...]:
    """Check tokens against the model's vocabulary and context length, and return them as a tuple."""
    if not tokens:
        raise InputError(f"{where}: the prompt is empty")
    if len(tokens) + new_tokens > spec.context:
        more = f" and {new_tokens} new ones" if new_tokens > 0 else ""
        advice = longer_context_advice(spec)
        raise InputError(f"{where}: {len(tokens)} tokens{more} exceed the context length of {spec.context}{advice}")
    require_in_vocabulary(where, tokens, spec)
    return tuple(tokens)


def shared_length(first: Sequence[int], second: Sequence[int]) -> int:
    """Count the tokens at the start of two sequences that are the same in both."""
    shorter = min(len(first), len(second))
    if first[:shorter] == second[:shorter]:
        return shorter
    return next((index for index in range(shorter) if first[index] != second[index]), shorter)
