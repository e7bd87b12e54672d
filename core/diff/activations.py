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

Key = tuple[int | None, str]

JUMP = 6  # times the largest gap before it. Rounding errors grow more slowly from one op to the next.
# Independent roundings add up as the root of their number. A gap may be this many times such a sum: on SmolLM2 in
# bf16, transformers stays within half of it, and FP8 exceeds it in the first projections.
GROWTH = 3
FP8_ROUNDING = 2.0**-4
LEAST_ROUNDING = 1e-5  # what long sums and library functions in float32 may differ by


@dataclass(frozen=True)
class Place:
    """`token` counts within `prompt`, or without prompts, the rows of the op's result. Pairs are (left, right)."""

    layer: int | None
    op: str
    prompt: int | None
    token: int
    column: int
    ranks: tuple[int | None, int | None]
    values: tuple[float, float]
    ulps: int | None  # None between dtypes

    def __str__(self) -> str:
        ranks = " and ".join(
            f"rank {rank} on the {side}"
            for rank, side in zip(self.ranks, ("left", "right"), strict=True)
            if rank is not None
        )
        layer, prompt = (
            f"{name} {n}" * (n is not None) for name, n in (("layer", self.layer), ("prompt", self.prompt))
        )
        where = ", ".join(
            filter(None, (layer, f"op {self.op}", prompt, f"token {self.token}", f"column {self.column}", ranks))
        )
        return f"{where}: {self.values[0]!r} against {self.values[1]!r}" + f" ({self.ulps} ULPs)" * (
            self.ulps is not None
        )


class Gap(NamedTuple):
    layer: int | None
    op: str
    compared: int
    differing: int
    largest: float
    relative: float  # the norm of the differences over that of the left's values


@dataclass(frozen=True)
class Divergence:
    """`first` is None if all bits are the same. `gaps` has an entry for each op that both runs have.

    `jump` is the first whose gap rounding does not explain: it is far above every gap before it, or above what
    the roundings of all ops so far add up to.
    """

    first: Place | None
    gaps: list[Gap]
    jump: Gap | None = None

    def __str__(self) -> str:
        return f"The runs first part at {self.first}" if self.first else f"All {len(self.gaps)} ops have the same bits"


def _by_op(recording: Recording) -> dict[Key, list[Activation]]:
    grouped = defaultdict(list)
    for each in recording.activations:
        grouped[each.layer, each.op].append(each)
    return grouped


def _require_same_shape(op: str, *sides: list[Activation], by_prompt: bool) -> None:
    """With prompts, a pass may leave an op out of some steps, so the tokens need not be the same."""
    rows = [len(np.unique(np.concatenate([x.tokens for x in side]))) for side in sides]
    columns = [max(x.first_column + x.values.shape[1] for x in side) for side in sides]
    if (columns[0] != columns[1] or (rows[0] != rows[1] and not by_prompt)) and not any(
        side[0].share for side in sides
    ):
        left, right = map(list, zip(rows, columns, strict=True))
        raise InputError(f"the runs cannot be compared: op {op} gave {left} and {right}")


def _overlaps(lefts: list[Activation], rights: list[Activation]) -> Iterator[tuple[Activation, Activation]]:
    """The parts that both hold. A rank meets its twin if that holds the same part, and otherwise all who overlap."""

    def part(x: Activation) -> object:
        return x.rank, x.first_column, x.values.shape, x.tokens.tobytes(), x.share

    twinned = sorted(map(repr, map(part, lefts))) == sorted(map(repr, map(part, rights)))
    for pair in product(lefts, rights):
        start, stop = max(x.first_column for x in pair), min(x.first_column + x.values.shape[1] for x in pair)
        if start < stop and pair[0].share == pair[1].share and (not twinned or pair[0].rank == pair[1].rank):
            tokens, *rows = np.intersect1d(pair[0].tokens, pair[1].tokens, assume_unique=True, return_indices=True)
            left, right = (
                x._replace(
                    tokens=tokens,
                    first_column=start,
                    values=x.values[own, start - x.first_column : stop - x.first_column],
                )
                for x, own in zip(pair, rows, strict=True)
            )
            if len(tokens):
                yield left, right


def _place(left: Activation, right: Activation, differs: np.ndarray, prompts: list[list[int]] | None) -> Place:
    row, column = map(int, np.unravel_index(differs.argmax(), differs.shape))
    a, b = (np.asarray(x.values[row, column]) for x in (left, right))
    prompt, token = None, int(left.tokens[row])
    if prompts:
        prompt, start = max(
            (i, start) for i, start in enumerate(accumulate(map(len, prompts), initial=0)) if start <= token
        )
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


def diff(left: Recording | str | Path, right: Recording | str | Path) -> Divergence:
    """Where two recordings, or their files, first part. Raises `InputError` if they cannot be compared."""
    left, right = (x if isinstance(x, Recording) else Recording.load(x) for x in (left, right))
    if left.prompts != right.prompts:
        raise InputError("the runs cannot be compared: they had different prompts")
    narrow = all(any(x.values.itemsize == 2 for x in run.activations) for run in (left, right))
    if narrow and left.bits_version and right.bits_version and left.bits_version != right.bits_version:
        warn(
            f"the runs have bits versions {left.bits_version} and {right.bits_version}, which differ in 16-bit "
            "attention; give both the same --bits-version"
        )
    first, gaps, rights = None, [], _by_op(right)
    for key, lefts in _by_op(left).items():
        if key not in rights:
            continue
        _require_same_shape(key[1], lefts, rights[key], by_prompt=bool(left.prompts))
        places, totals, largest = [], np.zeros(4), 0.0
        for a, b in _overlaps(lefts, rights[key]):
            with np.errstate(invalid="ignore", over="ignore"):
                wide = [x.values.astype(np.float64) for x in (a, b)]
                differs = differing_bits(*((a.values, b.values) if a.values.dtype == b.values.dtype else wide))
                errors = np.where(differs, np.nan_to_num(np.abs(wide[0] - wide[1]), nan=np.inf, posinf=np.inf), 0)
                totals += (
                    differs.size,
                    differs.sum(),
                    np.square(errors).sum(),
                    np.square(wide[0][np.isfinite(wide[0])]).sum(),
                )
            largest = max(largest, float(errors.max()))
            if differs.any() and not first:
                places.append(_place(a, b, differs, left.prompts))
        first = first or min(places, key=lambda place: (place.prompt, place.token, place.column), default=None)
        if totals[0]:
            gaps.append(
                Gap(*key, int(totals[0]), int(totals[1]), largest, float(np.sqrt(totals[2] / (totals[3] or 1))))
            )
    if not gaps:
        raise InputError("the runs cannot be compared: they have no op in common")
    return Divergence(first, gaps, _jump(gaps, left, right))
