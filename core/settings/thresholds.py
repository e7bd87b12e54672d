"""Thresholds of the graph passes that come from timings, in place of the defaults."""

import logging
import math
from collections.abc import Mapping
from dataclasses import dataclass, fields, replace
from itertools import product
from typing import Any, NamedTuple

from samesum.core.errors import InputError, require_choice, require_positive
from samesum.core.model.spec import ModelSpec
from samesum.core.numerics.formats import DTYPES
from samesum.core.settings.pass_ranges import ASYNC_TP, FUSION, SP, Passes, token_ranges
from samesum.core.settings.protocols import Tuning
from samesum.core.settings.settings import Settings

RECORD = "tuned_thresholds"
# What can run between two matmuls. Async TP leaves the fusion nothing there.
SCHEDULES = {"plain": (), "fusion": (FUSION,), "sp": (SP,), "sp_fusion": (SP, FUSION), "async_tp": (SP, ASYNC_TP)}


def schedule_of(passes: tuple[str, ...]) -> str:
    """Return the name in `SCHEDULES` of what these passes run between two matmuls."""
    if ASYNC_TP in passes:
        return "async_tp"
    return next(name for name, schedule in SCHEDULES.items() if schedule == passes)


@dataclass(frozen=True)
class Thresholds:
    """The token counts at which the graph passes start or stop. None turns a pass off."""

    sp_min_token_num: int | None
    fuse_gemm_comms: bool
    fusion_max_token_num: int | None

    def __post_init__(self) -> None:
        for name in ("sp_min_token_num", "fusion_max_token_num"):
            if getattr(self, name) is not None:
                require_positive(name, getattr(self, name))
        if not isinstance(self.fuse_gemm_comms, bool):
            raise InputError(f"fuse_gemm_comms is {self.fuse_gemm_comms!r}; use true or false")

    def under(self, passes: Passes, max_tokens: int) -> Passes:
        """Return `passes` with what it leaves open filled in from these thresholds, so that a flag wins over a file."""
        if passes.enable_sp is not False and not passes.sp_min_token_num:
            if self.sp_min_token_num and self.sp_min_token_num <= max_tokens:
                passes = replace(passes, sp_min_token_num=self.sp_min_token_num)
                if passes.fuse_gemm_comms is None and passes.fused_ops == Passes.fused_ops:
                    passes = replace(passes, fuse_gemm_comms=self.fuse_gemm_comms)
            elif not passes.asks_for_sp:
                passes = replace(passes, enable_sp=False)
        if passes.fuse_allreduce_rms is not False and not passes.fusion_max_token_num:
            fuses = bool(self.fusion_max_token_num or passes.asks_for_fusion)
            passes = replace(passes, fuse_allreduce_rms=fuses, fusion_max_token_num=self.fusion_max_token_num)
        return passes


def best_thresholds(times: Mapping[int, Mapping[str, float]]) -> Thresholds:
    """Return the thresholds with the least geometric mean of `times`, which are by token count and schedule.

    Of equally fast thresholds, those that run the fewest passes win.
    """
    counts = sorted(times)

    def cost(thresholds: Thresholds) -> float:
        passes = thresholds.under(Passes(), counts[-1])
        ranges = token_ranges(passes, width=1, itemsize=1, ranks=2, max_tokens=counts[-1])  # no default is left
        passes_by_count = {
            tokens: next(token_range.passes for token_range in ranges if tokens <= token_range.last)
            for tokens in counts
        }
        return math.fsum(math.log(times[tokens][schedule_of(names)]) for tokens, names in passes_by_count.items())

    choices = product([None, *reversed(counts)], [False, True], [None, *counts])
    return min((Thresholds(*choice) for choice in choices), key=cost)


class _TunedRow(NamedTuple):
    """What was tuned for one TP size and width."""

    thresholds: Thresholds
    tuning: Tuning
    kind: str  # "measured", or "shared" if the ranks shared a GPU
    dtype: str


def _read_rows(record: Mapping[str, Any], where: str) -> dict[tuple[int, int], _TunedRow]:
    """Check a record of tuned thresholds, and return its rows by TP size and width."""
    if record.get("name") != RECORD:
        raise InputError(f"{where} holds no thresholds; give the {RECORD}.json that `samesum run thresholds` writes")
    rows = {}
    try:
        for row in record["rows"]:
            require_choice("kind", row["kind"], ("measured", "shared"))
            thresholds = Thresholds(*(row[field.name] for field in fields(Thresholds)))
            require_choice("dtype", row["dtype"], DTYPES)
            tuning = Tuning(one_round_bytes=row.get("one_round_bytes"), two_round_bytes=row.get("two_round_bytes"))
            rows[row["ranks"], row["width"]] = _TunedRow(thresholds, tuning, row["kind"], row["dtype"])
    except InputError as error:
        raise InputError(f"{where} is damaged: {error}") from None
    except (KeyError, TypeError) as error:
        raise InputError(f"{where} is damaged: a row has a missing or wrong field ({error})") from None
    return rows


def with_thresholds(settings: Settings, spec: ModelSpec, record: Mapping[str, Any], where: str) -> Settings:
    """Return the settings with a record's thresholds for their TP size and this model. `where` names the record."""
    rows = _read_rows(record, where)
    if (settings.tp, spec.width) not in rows:
        available = ", ".join(f"TP {ranks} x {width}" for ranks, width in rows) or "none"
        raise InputError(f"{where} has no thresholds for TP {settings.tp} x width {spec.width}; it has {available}")
    row = rows[settings.tp, spec.width]
    dtype = DTYPES[row.dtype]
    if spec.quantization or DTYPES[settings.dtype].itemsize != dtype.itemsize:
        raise InputError(f"{where} was timed in {dtype}, not {spec.quantization or settings.dtype}; drop --thresholds")
    settings.require_uniform_order("--thresholds")
    if row.kind == "shared":
        logging.getLogger("samesum").warning(f"warning: {where} has shared timings, which say nothing of NVLink")
    passes = row.thresholds.under(settings.passes, settings.max_num_batched_tokens)
    return replace(settings, passes=passes, tuning=settings.tuning.over(row.tuning))
