"""Runs the schedules on both backends and fills in the rows."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import partial

import torch

from samesum.check.rows import Report, Row
from samesum.check.schedules import (
    ALONE,
    CUT,
    DECODE,
    TOGETHER,
    Outcome,
    Prompts,
    Schedule,
    cache_for,
    input_tokens,
    random_prompts,
    run_schedule,
    threshold_for,
)
from samesum.core.model.checkpoint import Checkpoint
from samesum.core.model.shards import shard_of
from samesum.core.model.tensors import parameter_count
from samesum.core.numerics.compare import Difference, compare_bits
from samesum.core.numerics.formats import DTYPES
from samesum.core.numerics.orders import Order
from samesum.core.numerics.tolerances import compare_within, model_bound
from samesum.core.progress import Progress
from samesum.core.serving.ranges import ASYNC_TP, FUSION, SP, Passes
from samesum.core.settings import Settings
from samesum.core.torchrun import is_first_process, torchrun_size
from samesum.jax_reference import Transformer
from samesum.jax_reference.model.runner import ReferenceRunner
from samesum.torch_backend import Group, Ranks
from samesum.torch_backend.model.runner import TorchRunner

TP_SIZES = (1, 2, 3, 4, 8)
BY_SIZE_RANKS = 4
BY_SIZE_PROMPTS = 4
# Multiply-adds that JAX spends on one reference: a few minutes on two cores.
REFERENCE_BUDGET = {"exact": 2e12, "hopper": 2e11}
HOPPER = (9, 0)
PLAIN = Passes().only_those_asked_for()
PASS_SETS = ((SP,), (SP, ASYNC_TP), (FUSION,), (SP, FUSION), (SP, ASYNC_TP, FUSION))


def _compare(actual: Outcome, expected: Outcome, bound: float | None) -> Difference:
    pairs = {"hidden states": (actual.hidden, expected.hidden), "logprobs": (actual.logprobs, expected.logprobs)}
    parts = {name: compare_within(*pair, bound) if bound else compare_bits(*pair) for name, pair in pairs.items()}
    return Difference(
        sum(part.compared for part in parts.values()),
        sum(part.differing for part in parts.values()),
        next((f"{name}, {part.first}" for name, part in parts.items() if part.differing), ""),
    )


def _worst(by_rank: Sequence[Outcome], part: slice, expected: Outcome, bound: float | None) -> Difference:
    return max((_compare(outcome.rows(part), expected, bound) for outcome in by_rank), key=lambda d: d.differing)


def _lowered(base: Passes, names: Sequence[str], threshold: int) -> Passes:
    return Passes(
        enable_sp=SP in names,
        sp_min_token_num=threshold if SP in names else None,
        fuse_gemm_comms=ASYNC_TP in names,
        fuse_allreduce_rms=FUSION in names,
        fusion_max_token_num=threshold if FUSION in names else None,
        fused_ops=base.fused_ops if ASYNC_TP in names else Passes.fused_ops,
    )


def _describe_device(group: Group) -> tuple[str, bool, int]:
    """Its name, whether JAX predicts its bits, and how many there are."""
    if group.device.type == "cpu":
        return "CPU", True, 1
    return torch.cuda.get_device_name(), torch.cuda.get_device_capability() == HOPPER, torch.cuda.device_count()


class _Check:
    def __init__(self, checkpoint: Checkpoint, settings: Settings, ranks: Ranks, sampled: int | None) -> None:
        self.checkpoint, self.ranks = checkpoint, ranks
        self.prompts = random_prompts(checkpoint.config, checkpoint.seed)
        name, self.predictable, devices = ranks.run(_describe_device, world_size=1)[0]
        self.report = Report(name, "measured" if devices >= ranks.world_size else "shared")
        self.model = Transformer(checkpoint, dtype=settings.dtype)
        self.references: dict[object, Outcome] = {}
        self.firsts: dict[object, Outcome] = {}

        affordable = REFERENCE_BUDGET[settings.arithmetic] / parameter_count(checkpoint.config)
        fitting = sum(input_tokens(self.prompts[: n + 1]) <= affordable for n in range(len(self.prompts)))
        self.sampled = min(sampled or max(fitting, 2), len(self.prompts))
        if self.sampled < len(self.prompts):
            self.report.notes.append(
                f"JAX computed the first {self.sampled} of {len(self.prompts)} prompts (--reference-prompts). "
                "Where the bits are promised, the others are compared between schedules."
            )
        if reason := self.why_bounded(settings):
            bound = model_bound(settings.dtype, checkpoint.config)
            self.report.notes.append(f"{reason}, so rows marked 'bound' may differ from JAX by {bound:.1e} (relative).")

    def why_bounded(self, settings: Settings) -> str:
        if settings.invariance == "off":
            return "--invariance off promises no bits"
        if not self.predictable:
            return f"{self.report.device_name} is not an sm_90 card"
        return (
            "float64 does not sum fp32 products exactly"
            if (settings.device, settings.dtype) == ("cpu", "float32")
            else ""
        )

    def on_ranks(
        self, settings: Settings, prompts: Prompts, schedules: Sequence[Schedule]
    ) -> list[tuple[Row, list[Outcome]]]:
        """For each schedule, an empty row and each rank's outcome."""
        checkpoint = self.checkpoint

        def job(group: Group) -> tuple[str, list[Outcome]]:
            runner = TorchRunner(checkpoint, settings, group, cache_for(prompts))
            labels = [None if group.rank else f"TP {group.size}, {', '.join(schedule)}" for schedule in schedules]
            outcomes = []
            for schedule, label in zip(schedules, labels, strict=True):
                runner.ranged.sites_run.clear()
                outcome = run_schedule(runner, prompts, schedule, Progress(label))
                outcomes.append(outcome._replace(sites=dict(runner.ranged.sites_run)))
            return group.transport, outcomes

        results = self.ranks.run(job, world_size=settings.tp, transport=settings.transport)
        order = "any" if settings.invariance == "off" and not settings.order else settings.reduction.name
        comparison = "bound" if self.why_bounded(settings) else "bits"
        by_schedule = [list(by_rank) for by_rank in zip(*(outcomes for _, outcomes in results), strict=True)]
        return [
            (Row(settings.tp, *schedule, results[0][0], order, comparison, seconds=by_rank[0].seconds), by_rank)
            for schedule, by_rank in zip(schedules, by_schedule, strict=True)
        ]

    def against_jax(
        self, row: Row, settings: Settings, prompts: Prompts, schedule: Schedule, by_rank: list[Outcome]
    ) -> None:
        """JAX follows the schedule only if the order looks at the message. Otherwise one run serves all."""
        key = (
            None if settings.in_leaves else (settings.tp, settings.reduction),
            None if settings.reduction.is_uniform else schedule,
            len(prompts),
        )
        if key not in self.references:
            progress = Progress(f"JAX {settings.arithmetic}" if is_first_process() else None)
            runner = ReferenceRunner(self.model, settings, progress)
            self.references[key] = run_schedule(runner, prompts, key[1] or TOGETHER, progress)
        bound = model_bound(settings.dtype, self.checkpoint.config) if row.comparison == "bound" else None
        row.count(_worst(by_rank, slice(input_tokens(prompts)), self.references[key], bound))

    def add_rows(self, settings: Settings, schedules: Sequence[Schedule], passes: Sequence[str] = ()) -> None:
        """`passes` are switched on, with their thresholds where the `CUT` schedule crosses them."""
        promised = settings.invariance != "off" and settings.reduction.is_uniform
        sample = self.prompts[: self.sampled]
        prompts = self.prompts if promised else sample
        if passes:
            settings = replace(settings, passes=_lowered(settings.passes, passes, threshold_for(prompts)))
        for schedule, (row, by_rank) in zip(schedules, self.on_ranks(settings, prompts, schedules), strict=True):
            self.against_jax(row, settings, sample, schedule, by_rank)
            row.sites = dict(by_rank[0].sites)
            row.passes = "+".join(passes or row.sites)
            for name in passes:
                if not row.sites.get(name):
                    row.fail(f"the pass {name} rewrote nothing that ran")
            first = self.firsts.setdefault(None if settings.in_leaves else settings.tp, by_rank[0])
            if promised and first is not by_rank[0] and (settings.device, settings.dtype) != ("cpu", "float32"):
                rest = slice(input_tokens(sample) if row.comparison == "bits" else 0, None)
                row.count_cross(_worst(by_rank, rest, first.rows(rest), None))
            self.report.rows.append(row)

    def add_by_size_row(self, base: Settings) -> None:
        """The limit lies above each prompt's message and below the batch's."""
        config, prompts = self.checkpoint.config, self.prompts[: min(BY_SIZE_PROMPTS, max(self.sampled, 3))]
        limit = max(map(len, prompts)) * config.width * DTYPES[base.dtype].itemsize
        order = Order("by-size", size_limit=limit)
        settings = replace(base, tp=BY_SIZE_RANKS, invariance="batch", order=order, passes=PLAIN)
        third = shard_of(config, BY_SIZE_RANKS, 2, in_leaves=False)
        if self.ranks.world_size < BY_SIZE_RANKS or not (third.heads or third.mlp.local[-1]):
            reason = f"needs {BY_SIZE_RANKS} ranks, and a model wide enough to give terms to 3 of them"
            row = Row(BY_SIZE_RANKS, "both", "prefill", "", "by-size", "", status="skipped", reason=reason)
        else:
            (row, together), (_, alone) = self.on_ranks(settings, prompts, (TOGETHER, ALONE))
            self.against_jax(row, settings, prompts, TOGETHER, together)
            self.against_jax(row, settings, prompts, ALONE, alone)
            row.batch, row.seconds = "both", row.seconds + alone[0].seconds
            row.changed_with_batch = compare_bits(together[0].logprobs, alone[0].logprobs).differing
            self.report.notes.append(
                f"by-size, with a limit of {limit} bytes: {row.changed_with_batch} of {input_tokens(prompts)} logprobs "
                f"change when {len(prompts)} prompts are batched."
            )
            if not row.changed_with_batch:
                row.fail("the logprobs were expected to change with the batch, and did not")
        row.expected_to_differ = True
        self.report.rows.append(row)


def _jobs(settings: Settings, sizes: Sequence[int]) -> Iterator[tuple[Settings, Sequence[Schedule], Sequence[str]]]:
    """Every size runs plain, or with the passes that were asked for, and with all passes. One size runs the rest."""
    main = BY_SIZE_RANKS if BY_SIZE_RANKS in sizes else max(sizes)
    for tp in sizes:
        at_size = replace(settings, tp=tp, passes=settings.passes.only_those_asked_for() if tp > 1 else PLAIN)
        yield at_size, (TOGETHER, ALONE, DECODE), ()
        if tp == main > 1 and settings.device == "cuda" and settings.transport is None:
            for transport in ("nccl", "gloo"):
                yield replace(at_size, transport=transport, passes=PLAIN), (TOGETHER,), ()
        if tp > 1 and settings.reduction.is_uniform:
            for passes in PASS_SETS if tp == main else PASS_SETS[-1:]:
                yield at_size, (CUT,), passes


def run_check(
    checkpoint: Checkpoint, settings: Settings, tp_sizes: Sequence[int] = (), reference_prompts: int | None = None
) -> Report:
    """Checks `settings` at each of `tp_sizes`: by default 1, 2, 3, 4 and 8, as far as torchrun's ranks go."""
    available = torchrun_size()
    sizes = tp_sizes or [tp for tp in TP_SIZES if tp <= (available or tp)]
    jobs = list(_jobs(settings, sizes))
    world_size = available or max(*sizes, BY_SIZE_RANKS)
    with Ranks(world_size, device=settings.device, timeout=settings.timeout) as ranks:
        check, progress = (
            _Check(checkpoint, settings, ranks, reference_prompts),
            Progress("check" if is_first_process() else None),
        )
        work = [(job[0].tp, partial(check.add_rows, *job)) for job in jobs]
        work.append((BY_SIZE_RANKS, partial(check.add_by_size_row, settings)))
        # The largest first: symmetric memory can shrink to fewer of the ranks, but not grow.
        for done, (_, add) in enumerate(sorted(work, key=lambda item: -item[0]), 1):
            add()
            progress.update(done, len(work), "configurations")
    check.report.rows.sort(key=lambda row: (row.expected_to_differ, row.tp))
    return check.report
