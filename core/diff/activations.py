"""Compares two recordings op by op. Their ranks may hold different rows and columns."""

import math
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass
from itertools import accumulate, product
from pathlib import Path
from typing import NamedTuple

import numpy as np

from samesum.core.diff.recordings import Activation, Recording
from samesum.core.errors import InputError, warn
from samesum.core.numerics.compare import differing_bits, ulps
from samesum.core.numerics.formats import DTYPES, finfo

Key = tuple[int | None, str]  # a layer and an op

# A gap is a jump if it is this many times the largest before it. Rounding errors grow more slowly from op to op.
JUMP = 6
# Independent roundings add up as the root of their number. A gap may be this many times such a sum: on SmolLM2 in
# bf16, transformers stays within half of it, and FP8 exceeds it in the first projections.
GROWTH = 3
FP8_ROUNDING = 2.0**-4
LEAST_ROUNDING = 1e-5  # what long sums and library functions in float32 may differ by


@dataclass(frozen=True)
class Place:
    """One element in which two runs differ. Pairs are (left, right).

    `token` counts within `prompt`. If the recordings have no prompts, it is a row of the op's result.
    """

    layer: int | None
    op: str
    prompt: int | None
    token: int
    column: int
    ranks: tuple[int | None, int | None]
    values: tuple[float, float]
    ulps: int | None  # None between dtypes

    def __str__(self) -> str:
        parts = []
        if self.layer is not None:
            parts.append(f"layer {self.layer}")
        parts.append(f"op {self.op}")
        if self.prompt is not None:
            parts.append(f"prompt {self.prompt}")
        parts += [f"token {self.token}", f"column {self.column}"]
        sides = zip(self.ranks, ("left", "right"), strict=True)
        ranks = [f"rank {rank} on the {side}" for rank, side in sides if rank is not None]
        if ranks:
            parts.append(" and ".join(ranks))
        distance = "" if self.ulps is None else f" ({self.ulps} ULPs)"
        return f"{', '.join(parts)}: {self.values[0]!r} against {self.values[1]!r}{distance}"


class Gap(NamedTuple):
    """How far two runs are apart in one op: the elements compared and differing, and the largest difference."""

    layer: int | None
    op: str
    compared: int
    differing: int
    largest: float
    relative: float  # the norm of the differences over that of the left's values


@dataclass(frozen=True)
class Divergence:
    """Where and by how much two recorded runs differ.

    Attributes:
        first: The first element that differs, or None if all bits are the same.
        gaps: An entry for each op that both runs have, in the order in which they ran.
        jump: The first gap that rounding does not explain, if any: it is far above every gap before it, or above what
            the roundings of all ops so far add up to.
    """

    first: Place | None
    gaps: list[Gap]
    jump: Gap | None = None

    def __str__(self) -> str:
        if self.first:
            return f"The runs first diverge at {self.first}"
        return f"All {len(self.gaps)} ops have the same bits"


def _by_op(recording: Recording) -> dict[Key, list[Activation]]:
    grouped = defaultdict(list)
    for activation in recording.activations:
        grouped[activation.layer, activation.op].append(activation)
    return grouped


def _stop_column(activation: Activation) -> int:
    return activation.first_column + activation.values.shape[1]


def _require_same_shape(op: str, *sides: list[Activation], by_prompt: bool) -> None:
    """Raise `InputError` if an op's whole result has different shapes in the two runs. Partial sums are exempt.

    With prompts, a pass may leave an op out of some steps, so the tokens need not be the same.
    """
    rows = [len(np.unique(np.concatenate([x.tokens for x in side]))) for side in sides]
    columns = [max(map(_stop_column, side)) for side in sides]
    shapes_differ = columns[0] != columns[1] or (rows[0] != rows[1] and not by_prompt)
    is_partial_sum = any(side[0].share for side in sides)
    if shapes_differ and not is_partial_sum:
        left, right = map(list, zip(rows, columns, strict=True))
        raise InputError(f"the runs cannot be compared: op {op} gave {left} and {right}")


def _overlaps(lefts: list[Activation], rights: list[Activation]) -> Iterator[tuple[Activation, Activation]]:
    """Yield the blocks of one op's result that both runs hold, as (left, right).

    If both runs are sharded alike, a rank is paired only with the same rank. Otherwise all that overlap are paired.
    """

    def sharding(activations: list[Activation]) -> list[str]:
        return sorted(repr((x.rank, x.first_column, x.values.shape, x.tokens.tobytes(), x.share)) for x in activations)

    def cropped(x: Activation, rows: np.ndarray, start: int, stop: int) -> Activation:
        values = x.values[rows, start - x.first_column : stop - x.first_column]
        return x._replace(tokens=x.tokens[rows], first_column=start, values=values)

    sharded_alike = sharding(lefts) == sharding(rights)
    for left, right in product(lefts, rights):
        start = max(left.first_column, right.first_column)
        stop = min(_stop_column(left), _stop_column(right))
        if start >= stop or left.share != right.share or (sharded_alike and left.rank != right.rank):
            continue
        tokens, left_rows, right_rows = np.intersect1d(
            left.tokens, right.tokens, assume_unique=True, return_indices=True
        )
        if len(tokens):
            yield cropped(left, left_rows, start, stop), cropped(right, right_rows, start, stop)


def _place(left: Activation, right: Activation, differs: np.ndarray, prompts: list[list[int]] | None) -> Place:
    """Describe the first element that `differs` marks in two matching blocks."""
    row, column = map(int, np.unravel_index(differs.argmax(), differs.shape))
    a, b = (np.asarray(x.values[row, column]) for x in (left, right))
    prompt = None
    token = int(left.tokens[row])
    if prompts:
        starts = accumulate(map(len, prompts), initial=0)
        prompt, start = max((index, start) for index, start in enumerate(starts) if start <= token)
        token -= start
    distance = ulps(a, b) if a.dtype == b.dtype and a.dtype.kind not in "iub" else None
    return Place(
        left.layer,
        left.op,
        prompt,
        token,
        left.first_column + column,
        (left.rank, right.rank),
        (a.item(), b.item()),
        distance,
    )


def _rounding(*runs: Recording) -> float:
    """Return the relative error of one rounding to the narrowest dtype in these runs, apart from FP8."""
    dtypes = {x.values.dtype.name for run in runs for x in run.activations}
    return max([LEAST_ROUNDING, *(float(finfo(name).eps) / 2 for name in dtypes & DTYPES.keys())])


def _is_in_fp8(run: Recording) -> bool:
    return any(x.op.endswith("_quantized") for x in run.activations)


def _jump(gaps: list[Gap], *runs: Recording) -> Gap | None:
    """Return the first gap that rounding does not explain, whether it came at once or grew in small steps.

    FP8 counts as rounding only if both runs use it.
    """
    largest_so_far = _rounding(*runs)
    error_per_op = FP8_ROUNDING if all(map(_is_in_fp8, runs)) else largest_so_far
    # FP8 codes, their scales and the numbers of experts have no relative gap.
    differing = [gap for gap in gaps if gap.differing and not gap.op.endswith(("_quantized", "_scales", "routes"))]
    for count, gap in enumerate(differing, 1):
        if gap.relative > min(JUMP * largest_so_far, GROWTH * error_per_op * math.sqrt(count)):
            return gap
        largest_so_far = max(largest_so_far, gap.relative)
    return None


def _compare_op(
    key: Key, lefts: list[Activation], rights: list[Activation], prompts: list[list[int]] | None, *, locate: bool
) -> tuple[Gap | None, Place | None]:
    """Return one op's gap, or None if nothing overlaps, and with `locate` its first element that differs."""
    compared = differing = 0
    squared_errors = squared_values = np.float64(0)
    largest = 0.0
    places = []
    for left, right in _overlaps(lefts, rights):
        with np.errstate(invalid="ignore", over="ignore"):
            left_wide = left.values.astype(np.float64)
            right_wide = right.values.astype(np.float64)
            if left.values.dtype == right.values.dtype:
                differs = differing_bits(left.values, right.values)
            else:
                differs = differing_bits(left_wide, right_wide)
            distances = np.nan_to_num(np.abs(left_wide - right_wide), nan=np.inf, posinf=np.inf)
            errors = np.where(differs, distances, 0)
            squared_errors += np.square(errors).sum()
            squared_values += np.square(left_wide[np.isfinite(left_wide)]).sum()
        compared += differs.size
        differing += int(differs.sum())
        largest = max(largest, float(errors.max()))
        if locate and differs.any():
            places.append(_place(left, right, differs, prompts))
    if not compared:
        return None, None
    relative = float(np.sqrt(squared_errors / (squared_values or 1)))
    first = min(places, key=lambda place: (place.prompt, place.token, place.column), default=None)
    return Gap(*key, compared, differing, largest, relative), first


def _warn_of_bits_versions(left: Recording, right: Recording) -> None:
    both_in_16_bits = all(any(x.values.itemsize == 2 for x in run.activations) for run in (left, right))
    if both_in_16_bits and left.bits_version and right.bits_version and left.bits_version != right.bits_version:
        warn(
            f"the runs have bits versions {left.bits_version} and {right.bits_version}, which differ in 16-bit "
            "attention; give both the same --bits-version"
        )


def diff(left: Recording | str | Path, right: Recording | str | Path) -> Divergence:
    """Find where two recorded runs first diverge, and how far apart they are in each op.

    Args:
        left: A `Recording`, or the path of a saved one.
        right: Another, which may be sharded differently or have other dtypes.

    Raises:
        InputError: A file is no recording, or the runs have different prompts or shapes, or no op in common.
    """
    left, right = (run if isinstance(run, Recording) else Recording.load(run) for run in (left, right))
    if left.prompts != right.prompts:
        raise InputError("the runs cannot be compared: they had different prompts")
    _warn_of_bits_versions(left, right)
    first = None
    gaps = []
    rights = _by_op(right)
    for key, lefts in _by_op(left).items():
        if key not in rights:
            continue
        _, op = key
        _require_same_shape(op, lefts, rights[key], by_prompt=bool(left.prompts))
        gap, place = _compare_op(key, lefts, rights[key], left.prompts, locate=first is None)
        first = first or place
        if gap is not None:
            gaps.append(gap)
    if not gaps:
        raise InputError("the runs cannot be compared: they have no op in common")
    return Divergence(first, gaps, _jump(gaps, left, right))
