"""The two errors that users see."""

from collections.abc import Collection


class InputError(ValueError):
    """Bad input. The command line prints the message and exits with status 2."""


class RankError(RuntimeError):
    """A rank died, raised, stalled or made another call than its peers."""


def require_choice(what: str, value: object, choices: Collection[str]) -> None:
    if value not in choices:
        raise InputError(f"{what} {value!r} is not supported; use one of {', '.join(choices)}")


def require_positive(what: str, value: object) -> None:
    if isinstance(value, bool) or not isinstance(value, int) or value < 1:
        raise InputError(f"{what} is {value!r}; use a whole number of at least 1")
