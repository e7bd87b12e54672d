"""Runs the schedules on both backends and fills in the rows."""

from collections.abc import Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import replace
from itertools import filterfalse
from threading import Event
from typing import Any

import torch

from samesum.check.jobs import MAIN_RANKS, Job, by_size_job, feature_jobs, tp_jobs
from samesum.check.rows import Report, Row
from samesum.check.schedules import (
    ALONE,
    EVEN,
    TOGETHER,
    Outcome,
    Schedule,
    cache_for,
    input_tokens,
    joined,
    random_prompts,
    run_schedule,
    share_of,
    threshold_for,
)
from samesum.core.errors import InputError
from samesum.core.model.checkpoint import Checkpoint
from samesum.core.model.config import ModelConfig
from samesum.core.model.tensors import parameter_count
from samesum.core.numerics.compare import Difference, compare_bits
from samesum.core.numerics.constants import LEAVES
from samesum.core.numerics.tolerances import compare_within, model_bound
from samesum.core.progress import Progress
from samesum.core.settings import Settings
from samesum.core.torchrun import is_first_process, torchrun_size
from samesum.torch_backend import Group, Ranks
from samesum.torch_backend.model.runner import TorchRunner

TP_SIZES = (1, 2, 3, 4, 8)
# Multiply-adds that JAX spends on one reference: a few minutes on two cores.
REFERENCE_BUDGET = {"exact": 2e12, "hopper": 2e11}
# In one of its steps. With `exact`, compiling for another shape costs more than the padding.
REFERENCE_ROWS = {"exact": 64, "hopper": 16}
HOPPER = (9, 0)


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


def _describe_device(group: Group) -> tuple[str, bool, int]:
    """Its name, whether JAX predicts its bits, and how many there are."""
    if group.device.type == "cpu":
        return "CPU", True, 1
    return torch.cuda.get_device_name(), torch.cuda.get_device_capability() == HOPPER, torch.cuda.device_count()


def _promised(settings: Settings) -> bool:
    return settings.invariance != "off" and settings.reduction.is_uniform


class _Check:
    def __init__(self, checkpoint: Checkpoint, settings: Settings, ranks: Ranks, sampled: int | None) -> None:
        self.checkpoint, self.ranks = checkpoint, ranks
        self.prompts = random_prompts(checkpoint.config, checkpoint.seed)
        self.report, self.predictable = Report("", ""), True
        self.models: dict[ModelConfig, Any] = {}
        self.references: dict[object, Future[Outcome]] = {}
        self.jax_thread, self.stopped = ThreadPoolExecutor(1), Event()
        self.firsts: dict[object, Outcome] = {}

        affordable = REFERENCE_BUDGET[settings.arithmetic] / parameter_count(checkpoint.config)
        fitting = sum(input_tokens(self.prompts[: n + 1]) <= affordable for n in range(len(self.prompts)))
        self.sampled = min(sampled or max(fitting, 2), len(self.prompts))
        if self.sampled < len(self.prompts):
            self.report.notes.append(
                f"JAX computed the first {self.sampled} of {len(self.prompts)} prompts (--reference-prompts). "
                "Where the bits are promised, the others are compared between schedules."
            )

    def describe_device(self, settings: Settings) -> None:
        self.report.device_name, self.predictable, devices = self.ranks.run(_describe_device, world_size=1)[0]
        self.report.timing = "measured" if devices >= self.ranks.world_size else "shared"
        if reason := self.why_bounded(settings):
            bound = model_bound(settings.dtype, self.checkpoint.config)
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

    def row_for(self, job: Job, schedule: Schedule) -> Row:
        settings, model = job.settings, "" if job.checkpoint is self.checkpoint else job.checkpoint.name
        order = "any" if settings.invariance == "off" and not settings.order else str(settings.reduction.name)
        return Row(
            settings.tp, *schedule, "", order, "bound" if self.why_bounded(settings) else "bits", settings.dp, model
        )

    def on_ranks(self, job: Job) -> list[tuple[Row, list[Outcome]]]:
        """For each schedule, an empty row, and for each TP rank the outcome of all replicas."""
        settings, threshold = job.settings, threshold_for(job.prompts)

        def work(group: Group) -> tuple[str, list[Outcome]]:
            runner, outcomes = TorchRunner(job.checkpoint, settings, group, cache_for(job.prompts)), []
            for schedule in job.schedules:
                runner.counts.clear()
                prompts = job.prompts_for(schedule)
                progress = Progress(None if group.rank else f"TP {settings.tp}, {', '.join(schedule)}")
                outcome = run_schedule(
                    runner, share_of(prompts, runner.replica, settings.dp), schedule, threshold, progress
                )
                outcomes.append(outcome._replace(sites=dict(+runner.counts)))
            return group.transport, outcomes

        results = self.ranks.run(work, world_size=settings.ranks, transport=settings.transport, replicas=settings.dp)
        rows = []
        for schedule, by_rank in zip(
            job.schedules, zip(*(outcomes for _, outcomes in results), strict=True), strict=True
        ):
            outcomes = [joined(by_rank[rank :: settings.tp]) for rank in range(settings.tp)]
            rows.append(
                (replace(self.row_for(job, schedule), transport=results[0][0], seconds=outcomes[0].seconds), outcomes)
            )
        return rows

    def reference(self, job: Job, schedule: Schedule) -> Future[Outcome]:
        """JAX follows the schedule only if the order looks at the message. Otherwise one run serves all."""
        settings, config, prompts = job.settings, job.checkpoint.config, job.prompts
        if settings.reduction.is_uniform:
            schedule, prompts = EVEN, self.prompts[: self.sampled] if job.checkpoint is self.checkpoint else prompts
        key = (config, None if settings.in_leaves else (settings.tp, settings.reduction), schedule, len(prompts))

        rows = REFERENCE_ROWS[settings.arithmetic]

        def compute() -> Outcome:
            from samesum.jax_reference import Transformer
            from samesum.jax_reference.model.runner import ReferenceRunner

            if config not in self.models:
                self.models[config] = Transformer(job.checkpoint, dtype=settings.dtype)
            progress = Progress(f"JAX {settings.arithmetic}" if is_first_process() else None, self.stopped)
            return run_schedule(
                ReferenceRunner(self.models[config], settings, progress, rows), prompts, schedule, rows, progress
            )

        if key not in self.references:
            self.references[key] = self.jax_thread.submit(compute)
        return self.references[key]

    def against_jax(self, row: Row, job: Job, schedule: Schedule, by_rank: list[Outcome]) -> int:
        """Returns how many tokens both have."""
        expected = self.reference(job, schedule).result()
        shared = slice(tokens := min(len(expected.logprobs), len(by_rank[0].logprobs)))
        bound = model_bound(job.settings.dtype, job.checkpoint.config) if row.comparison == "bound" else None
        row.count(_worst(by_rank, shared, expected.rows(shared), bound))
        return tokens

    def add_rows(self, job: Job, results: list[tuple[Row, list[Outcome]]]) -> None:
        settings = job.settings
        for schedule, (row, by_rank) in zip(job.schedules, results, strict=True):
            checked = self.against_jax(row, job, schedule, by_rank)
            row.note_what_ran(by_rank[0].sites, job.required)
            first = self.firsts.setdefault((row.model, None if settings.in_leaves else settings.tp), by_rank[0])
            if (
                _promised(settings)
                and first is not by_rank[0]
                and (settings.device, settings.dtype) != ("cpu", "float32")
            ):
                rest = slice(
                    checked if row.comparison == "bits" else 0, min(len(first.logprobs), len(by_rank[0].logprobs))
                )
                row.count_cross(_worst(by_rank, rest, first.rows(rest), None))
            self.report.rows.append(row)

    def add_by_size_row(self, job: Job, results: list[tuple[Row, list[Outcome]]]) -> None:
        (row, together), (_, alone) = results
        self.against_jax(row, job, TOGETHER, together)
        self.against_jax(row, job, ALONE, alone)
        row.batch, row.seconds, row.expected_to_differ = "both", row.seconds + alone[0].seconds, True
        row.changed_with_batch = compare_bits(together[0].logprobs, alone[0].logprobs).differing
        self.report.notes.append(
            f"by-size, with a limit of {job.settings.reduction.size_limit} bytes: {row.changed_with_batch} of "
            f"{input_tokens(job.prompts)} logprobs change when {len(job.prompts)} prompts are batched."
        )
        if not row.changed_with_batch:
            row.fail("the logprobs were expected to change with the batch, and did not")
        self.report.rows.append(row)

    def why_skipped(self, job: Job) -> str:
        settings, config = job.settings, job.checkpoint.config
        if settings.ranks > self.ranks.world_size:
            return f"needs {settings.ranks} ranks"
        if config.experts and self.why_bounded(settings) and (settings.dtype != "float32" or config.quantization):
            return "a rounding can change a token's experts, so no bound holds; use --dtype float32 without FP8"
        return job.skipped

    def without_skipped(self, jobs: Sequence[Job]) -> list[Job]:
        """The largest first: symmetric memory can shrink to fewer of the ranks, but not grow."""
        for job in filter(self.why_skipped, jobs):
            self.report.rows.append(row := self.row_for(job, job.schedules[0]))
            row.status, row.reason = "skipped", self.why_skipped(job)
            row.features, row.expected_to_differ = "+".join(job.required), job.expected_to_differ
        return sorted((job for job in jobs if not self.why_skipped(job)), key=lambda job: -job.settings.ranks)

    def run(self, settings: Settings, jobs: Sequence[Job]) -> None:
        """JAX loads and computes in a thread, while the ranks start and work."""
        progress, results = Progress("check" if is_first_process() else None), []
        try:
            for job in filterfalse(self.why_skipped, jobs):
                for schedule in job.schedules:
                    self.reference(job, schedule)
            self.describe_device(settings)
            jobs = self.without_skipped(jobs)
            if all(job.expected_to_differ for job in jobs):
                raise InputError(f"no row can be checked: {self.report.rows[0].reason}")
            for done, job in enumerate(jobs, 1):
                results.append(self.on_ranks(job))
                progress.update(done, len(jobs), "configurations")
            for job, result in zip(jobs, results, strict=True):
                (self.add_by_size_row if job.expected_to_differ else self.add_rows)(job, result)
        finally:
            self.stopped.set()
            self.jax_thread.shutdown(wait=False, cancel_futures=True)


def run_check(
    checkpoint: Checkpoint, settings: Settings, tp_sizes: Sequence[int] = (), reference_prompts: int | None = None
) -> Report:
    """Checks `settings` at each of `tp_sizes`: by default 1, 2, 3, 4 and 8, as far as the ranks go."""
    available = torchrun_size()
    sizes = tp_sizes or [tp for tp in TP_SIZES if tp * settings.dp <= (available or LEAVES)] or [1]
    world_size = available or max(max(sizes) * settings.dp, MAIN_RANKS)
    if max(sizes) * settings.dp > world_size:
        raise InputError(
            f"{max(sizes) * settings.dp} ranks are needed, but torchrun started {available}; raise --nproc-per-node"
        )
    with Ranks(world_size, device=settings.device, timeout=settings.timeout) as ranks:
        check = _Check(checkpoint, settings, ranks, reference_prompts)
        prompts = check.prompts if _promised(settings) else check.prompts[: check.sampled]
        by_size = by_size_job(checkpoint, settings, check.prompts[: max(check.sampled, 3)])
        check.run(
            settings,
            [*tp_jobs(checkpoint, settings, prompts, sizes), *feature_jobs(checkpoint, settings, prompts), by_size],
        )
    if stand_in := next((row.model for row in check.report.rows if row.model), None):
        check.report.notes.append(f"{checkpoint.name} has no experts, so the rows with experts ran {stand_in}.")
    check.report.rows.sort(key=lambda row: (row.expected_to_differ, bool(row.features or row.dp > 1), row.tp * row.dp))
    return check.report
