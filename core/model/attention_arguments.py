"""Checks the arguments of `attention` and `rope`, alike for both backends."""

from collections.abc import Sequence
from typing import Any

from samesum.core.errors import InputError, require_positive, require_positive_number, whole_number
from samesum.core.model.spec import require_head_groups, require_head_size


def require_heads(name: str, shape: Sequence[int]) -> None:
    """Refuse a shape that is not [tokens, heads, head size] with a supported head size."""
    if len(shape) != 3 or not shape[1]:
        raise InputError(f"{name} has shape {list(shape)}; give [tokens, heads, head size]")
    require_head_size(shape[2])


def checked_lengths(lengths: Any, rows: int | None = None) -> list[int]:
    """Return the sequences' lengths as a list of ints, without the zeros.

    They must add up to `rows`, if that is given. If `lengths` is None, all rows are one sequence.
    """
    entries = [rows] if lengths is None else lengths
    if hasattr(entries, "tolist"):
        entries = entries.tolist()
    counts = list(map(whole_number, entries)) if isinstance(entries, list | tuple) else [None]
    if any(count is None or count < 0 for count in counts):
        raise InputError(f"lengths is {lengths!r:.80}; give a list of whole numbers")
    kept = [count for count in counts if count]
    if rows is not None and sum(kept) != rows:
        raise InputError(f"the lengths add up to {sum(kept)}, but there are {rows} rows")
    return kept


def checked_attention(
    q: Sequence[int], k: Sequence[int], lengths: Any, scale: float | None, window: int | None
) -> list[int]:
    """Check attention's arguments, and return the sequences' lengths. `q` and `k` are shapes."""
    require_heads("q", q)
    require_heads("k", k)
    if (q[0], q[2]) != (k[0], k[2]):
        raise InputError(f"q has shape {list(q)} and k {list(k)}; give the same tokens and head size")
    lengths = checked_lengths(lengths, q[0])
    if window is not None:
        require_positive("the window", window)
    require_head_groups(q[1], k[1])
    if scale is not None:
        require_positive_number("the scale", scale)
    return lengths
