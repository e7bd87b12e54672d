"""The errors and warnings that users see."""

import math
import numbers
import operator
import warnings
from collections.abc import Collection, Iterator, Sequence
from contextlib import contextmanager, suppress
from typing import Any


class InputError(ValueError):
    """Bad input. The command line prints the message and exits with status 2."""


class NotFiniteError(InputError):
    """A gradient, or the logprobs of some prompts, are not finite.

    `results` has each prompt's result, with None for the prompts that failed.
    """

    def __init__(self, message: str, results: Sequence[Any] = ()) -> None:
        super().__init__(message)
        self.results = list(results)


class RankError(RuntimeError):
    """A rank died, raised, stalled or made another call than its peers."""


class ReplayError(RuntimeError):
    """A replay differs from the saved run that it checks. `step` is the first step that does not hold."""

    def __init__(self, message: str, step: int = 0) -> None:
        super().__init__(message)
        self.step = step


@contextmanager
def placed(where: str) -> Iterator[None]:
    """Put `where` before the message of any `InputError` that the block raises."""
    try:
        yield
    except InputError as error:
        raise InputError(f"{where}: {error}") from None


def warn(message: str) -> None:
    """Warn of input that is accepted, though a part of it has no effect. The command line prints one line."""
    warnings.warn(message, stacklevel=2)


def some_of(names: Sequence[str], most: int = 3) -> str:
    """Join the first `most` names for a message, and say how many more there are."""
    return ", ".join(names[:most]) + (f" and {len(names) - most} more" if len(names) > most else "")


def require_choice(what: str, value: object, choices: Collection[str]) -> None:
    """Refuse a value that is not among the `choices`. `what` names it in the error."""
    if value not in tuple(choices):
        raise InputError(f"{what} {value!r} is not supported; use one of {', '.join(choices)}")


def whole_number(value: Any) -> int | None:
    """Return a Python, NumPy, JAX or torch integer as an int, and None for anything else, such as a bool."""
    with suppress(TypeError):
        return None if isinstance(value, bool) else operator.index(value)
    return None


def require_positive(what: str, value: object) -> int:
    """Return a whole number of at least 1 as an int, and refuse anything else."""
    if (number := whole_number(value)) is None or number < 1:
        raise InputError(f"{what} is {value!r}; use a whole number of at least 1")
    return number


def require_positive_number(what: str, value: object) -> float:
    """Return a finite number above 0 as a float, and refuse anything else."""
    if isinstance(value, bool) or not isinstance(value, numbers.Real) or not 0 < float(value) < math.inf:
        raise InputError(f"{what} is {value!r:.80}; use a positive number")
    return float(value)
