"""Checks that the specs share for their fields."""

from typing import TypeVar

from samesum.core.errors import InputError, require_positive, require_positive_number
from samesum.core.numerics.constants import fp32

MAX_WIDTH = 32768  # of a row that is normed

Part = TypeVar("Part")


def require_counts(part: object, *names: str) -> None:
    """Check that the named fields of a frozen spec are positive whole numbers, and store them as Python's ints."""
    for name in names:
        object.__setattr__(part, name, require_positive(name, getattr(part, name)))


def require_part(name: str, part: Part, *kinds: type) -> Part:
    """Return a part of a spec, or refuse it if it is of none of these classes."""
    if not isinstance(part, kinds):
        class_names = " or ".join(kind.__name__ for kind in kinds)
        raise InputError(f"{name} is {part!r:.40}; give a samesum.families.{class_names}")
    return part


def round_scales(part: object, *names: str) -> None:
    """Check that the named fields are positive or None, and round them to fp32, in which both backends multiply."""
    for name in names:
        if (scale := getattr(part, name)) is not None:
            object.__setattr__(part, name, fp32(require_positive_number(name, scale)))
