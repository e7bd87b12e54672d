"""Runs the schedules on both backends and fills in the rows."""

import time
from collections import Counter
from collections.abc import Callable, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from contextvars import copy_context
from dataclasses import replace
from itertools import filterfalse
from threading import Event
from typing import Any

import numpy as np

from samesum.check import training
from samesum.check.dots import arithmetic_of, describe_device
from samesum.check.handover import handover_ranks, try_handover, why_no_handover
from samesum.check.jobs import MAIN_RANKS, Job, by_size_job, feature_jobs, tp_jobs
from samesum.check.rows import HANDOVER, Report, Row
from samesum.check.schedules import (
    ALONE,
    EVEN,
    SHARED,
    TOGETHER,
    Outcome,
    Prompts,
    Schedule,
    cache_for,
    input_tokens,
    joined,
    random_prompts,
    run_schedule,
    share_of,
    threshold_for,
)
from samesum.check.sharing import run_shared
from samesum.core.errors import InputError
from samesum.core.launchers import existing_ranks, require_ranks
from samesum.core.model.checkpoint import Checkpoint
from samesum.core.model.spec import ModelSpec
from samesum.core.model.tensors import parameter_count
from samesum.core.numerics.arithmetics import EXACT
from samesum.core.numerics.compare import Difference, compare_bits
from samesum.core.numerics.constants import LEAVES
from samesum.core.numerics.tolerances import compare_errors, relative_errors
from samesum.core.progress import note, progress
from samesum.core.settings.settings import Settings
from samesum.torch_backend import Group, Ranks
from samesum.torch_backend.runtime.runner import TorchRunner

TP_SIZES = (1, 2, 3, 4, 8)
# Multiply-adds that JAX spends on one reference: a few minutes on two cores.
EXACT_BUDGET, TENSOR_CORE_BUDGET = 2e12, 2e11
# In one of its steps. With `exact`, compiling for another shape costs more than the padding.
EXACT_ROWS, TENSOR_CORE_ROWS = 64, 16


def _compare(actual: Outcome, expected: Outcome, truth: Outcome | None) -> Difference:
    """By bits, or with the `truth` in float64, by error."""
    outcomes = (actual, expected, truth) if truth else (actual, expected)
    compare: Callable[..., Difference] = compare_errors if truth else compare_bits
    parts = {
        "hidden states": compare(*(each.hidden for each in outcomes)),
        "logprobs": compare(*(each.logprobs for each in outcomes)),
    }
    return Difference(
        sum(part.compared for part in parts.values()),
        sum(part.differing for part in parts.values()),
        next((f"{name}, {part.first}" for name, part in parts.items() if part.differing), ""),
    )


def _worst(by_rank: Sequence[Outcome], part: slice, expected: Outcome, truth: Outcome | None) -> Difference:
    return max((_compare(outcome.rows(part), expected, truth) for outcome in by_rank), key=lambda d: d.differing)


def _place(row: Row) -> tuple[int, ...]:
    """Return a row's place in the report. Those that are expected to differ come last, and the handover before them."""
    trains = row.phase == "train"
    has_features = bool(row.features or row.dp > 1)
    is_handover = row.phase == HANDOVER
    return row.expected_to_differ, is_handover, trains != row.expected_to_differ, has_features, row.tp * row.dp


def _handover_row(settings: Settings, most_ranks: int) -> Row:
    """Hand weights from GPU tensors to an engine. It starts ranks of its own, so the check's should have ended."""
    row = Row(1, "alone", HANDOVER, "", "pairwise-narrow", "bits")
    if reason := why_no_handover(settings.device, settings.launcher):
        row.status = "skipped"
        row.reason = reason
        return row
    started = time.perf_counter()
    row.tp = handover_ranks(most_ranks)
    row.transport = "cuda-ipc"
    result = try_handover(
        row.tp,
        device=settings.device,
        timeout=settings.timeout,
        launcher=settings.launcher,
        transport=settings.transport,
    )
    row.seconds = time.perf_counter() - started
    row.compared = result.difference.compared
    row.differing = result.difference.differing
    if result.failure:
        row.fail(result.failure)
    return row


class _Check:
    def __init__(self, checkpoint: Checkpoint, settings: Settings, ranks: Ranks, sampled: int | None) -> None:
        self.checkpoint, self.ranks = checkpoint, ranks
        self.prompts = random_prompts(checkpoint.spec, checkpoint.seed)
        self.report, self.unpredictable = Report("", "", settings.arithmetic), ""
        self.models: dict[ModelSpec, Any] = {}
        self.references: dict[object, Future[Outcome]] = {}
        self.jax_thread, self.stopped = ThreadPoolExecutor(1), Event()
        self.truths: dict[object, Outcome] = {}
        self.firsts: dict[object, Outcome] = {}

        affordable = (EXACT_BUDGET if settings.arithmetic == EXACT else TENSOR_CORE_BUDGET) / parameter_count(
            checkpoint.spec
        )
        fitting = sum(input_tokens(self.prompts[: n + 1]) <= affordable for n in range(len(self.prompts)))
        self.sampled = min(sampled or max(fitting, 2), len(self.prompts))
        if self.sampled < len(self.prompts):
            self.report.notes.append(
                f"JAX computed the first {self.sampled} of {len(self.prompts)} prompts (--reference-prompts). "
                "Where the bits are promised, the others are compared between schedules."
            )

    def describe_device(self, settings: Settings) -> None:
        device = self.ranks.run(describe_device, world_size=1)[0]
        self.report.device_name = device.name
        self.report.timing = "measured" if device.number >= self.ranks.world_size else "shared"
        in_fp8 = bool(self.checkpoint.spec.quantization)
        self.report.arithmetic, self.unpredictable = arithmetic_of(device, self.ranks, settings, in_fp8=in_fp8)
        if reason := self.why_bounded(settings):
            self.report.notes.append(
                f"{reason}, so a row is 'within bound' if its error against float64 is close to JAX's own."
            )

    def why_bounded(self, settings: Settings) -> str:
        if settings.invariance == "off":
            return "--invariance off promises no bits"
        if self.unpredictable:
            return self.unpredictable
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
                if schedule == SHARED:
                    outcome = run_shared(runner, prompts, settings)
                else:
                    outcome = run_schedule(runner, share_of(prompts, runner.replica, settings.dp), schedule, threshold)
                outcomes.append(outcome._replace(sites=dict(runner.counts + Counter(outcome.sites))))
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

    def heartbeat(self, text: str) -> None:
        """Ends JAX's thread once nobody waits for it."""
        if self.stopped.is_set():
            raise InterruptedError
        note(text)

    def prompts_in_jax(self, job: Job) -> Prompts:
        sampled = job.settings.reduction.is_uniform and job.checkpoint is self.checkpoint
        return self.prompts[: self.sampled] if sampled else job.prompts

    def truth(self, job: Job) -> Outcome:
        """In float64. The job's reference must have run."""
        from samesum.jax_reference.model.float64 import float64_scores

        spec, prompts = job.checkpoint.spec, self.prompts_in_jax(job)
        if (key := (spec, len(prompts))) not in self.truths:
            self.truths[key] = Outcome(*float64_scores(self.models[spec], prompts))
        return self.truths[key]

    def reference(self, job: Job, schedule: Schedule) -> Future[Outcome]:
        """JAX follows the schedule only if the order looks at the message. Otherwise one run serves all."""
        settings = replace(job.settings, predicted=self.report.arithmetic)
        spec, prompts = job.checkpoint.spec, self.prompts_in_jax(job)
        schedule = EVEN if settings.reduction.is_uniform else schedule
        key = (spec, None if settings.in_leaves else (settings.tp, settings.reduction), schedule, len(prompts))

        rows = EXACT_ROWS if settings.arithmetic == EXACT else TENSOR_CORE_ROWS

        def compute() -> Outcome:
            from samesum.jax_reference import Transformer
            from samesum.jax_reference.model.runner import ReferenceRunner

            if spec not in self.models:
                self.models[spec] = Transformer(job.checkpoint, dtype=settings.dtype)
            return run_schedule(
                ReferenceRunner(self.models[spec], settings, self.heartbeat, rows), prompts, schedule, rows
            )

        if key not in self.references:
            self.references[key] = self.jax_thread.submit(copy_context().run, compute)
        return self.references[key]

    def against_jax(self, row: Row, job: Job, schedule: Schedule, by_rank: list[Outcome]) -> int:
        """Returns how many tokens both have."""
        expected = self.reference(job, schedule).result()
        shared = slice(tokens := min(len(expected.logprobs), len(by_rank[0].logprobs)))
        truth = self.truth(job).rows(shared) if row.comparison == "bound" else None
        row.count(_worst(by_rank, shared, expected.rows(shared), truth))
        if truth:
            row.error, row.reference_error = (
                float(np.median(relative_errors(each.hidden[shared], truth.hidden))) for each in (by_rank[0], expected)
            )
        return tokens

    def add_rows(self, job: Job, results: list[tuple[Row, list[Outcome]]]) -> None:
        settings = job.settings
        for schedule, (row, by_rank) in zip(job.schedules, results, strict=True):
            checked = self.against_jax(row, job, schedule, by_rank)
            row.note_what_ran(by_rank[0].sites, job.required)
            first = self.firsts.setdefault((row.model, None if settings.in_leaves else settings.tp), by_rank[0])
            if settings.keeps_bits_in_any_batch and first is not by_rank[0]:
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
        settings, spec = job.settings, job.checkpoint.spec
        if settings.ranks > self.ranks.world_size:
            return f"needs {settings.ranks} ranks"
        if spec.has_experts and self.why_bounded(settings) and (settings.dtype != "float32" or spec.quantization):
            return "a rounding can change a token's experts, so no bound holds; use --dtype float32 without FP8"
        return job.skipped

    def without_skipped(self, jobs: Sequence[Job]) -> list[Job]:
        """The largest first: symmetric memory can shrink to fewer of the ranks, but not grow."""
        for job in filter(self.why_skipped, jobs):
            self.report.rows.append(row := self.row_for(job, job.schedules[0]))
            row.status, row.reason = "skipped", self.why_skipped(job)
            row.features, row.expected_to_differ = "+".join(job.required), job.expected_to_differ
        return sorted((job for job in jobs if not self.why_skipped(job)), key=lambda job: -job.settings.ranks)

    def plan_training(self, settings: Settings, sizes: Sequence[int]) -> list[training.Layout]:
        """Starts JAX on it."""
        reason = self.unpredictable and "Training is not checked, as JAX cannot predict this card's bits."
        if reason := training.why_no_training(self.checkpoint, settings) or reason:
            self.report.notes.append(reason)
            return []
        self.trainee, settings = (
            training.model_to_train(self.checkpoint, settings),
            replace(settings, predicted=self.report.arithmetic),
        )
        self.masters = self.jax_thread.submit(copy_context().run, training.predicted_masters, self.trainee, settings)
        if self.trainee is not self.checkpoint:
            self.report.notes.append(f"The rows that train ran one layer of {self.trainee.name}.")
        return list(training.layouts(settings, sizes))

    def add_training_row(self, row: Row, masters: np.ndarray | None) -> None:
        row.model = "" if self.trainee is self.checkpoint else self.trainee.name
        if masters is not None:
            row.count(compare_bits(masters, self.masters.result()))
        elif row.changed_with_dp:
            self.report.notes.append(
                f"With an ordinary all-reduce of gradients, {row.changed_with_dp} of "
                f"{parameter_count(self.trainee.spec)} master weights differ between DP 1 and 2 after "
                f"{training.STEPS} steps."
            )
        self.report.rows.append(row)

    def run(self, settings: Settings, jobs: Sequence[Job], trained_at: Sequence[int]) -> None:
        """JAX loads and computes in a thread, while the ranks start and work."""
        try:
            with progress("check", 2 * len(jobs), "runs and comparisons") as advance:
                if settings.device == "cuda":  # only the card can say which arithmetic JAX needs
                    self.describe_device(settings)
                for job in filterfalse(self.why_skipped, jobs):
                    for schedule in job.schedules:
                        self.reference(job, schedule)
                if settings.device == "cpu":
                    self.describe_device(settings)
                kept, results = self.without_skipped(jobs), []
                if all(job.expected_to_differ for job in kept):
                    raise InputError(f"no row can be checked: {self.report.rows[0].reason}")
                advance(2 * (len(jobs) - len(kept)))
                layouts = self.plan_training(settings, trained_at) if trained_at else []
                trained: list[tuple[Row, np.ndarray | None]] = []
                runs: list[Job | training.Layout] = [*kept, *layouts]
                for each in sorted(runs, key=lambda each: -each.settings.ranks):
                    if isinstance(each, Job):
                        results.append(self.on_ranks(each))
                        advance(1)
                    else:
                        trained.append(training.trained_row(self.ranks, self.trainee, each))
                for row, masters in trained:
                    self.add_training_row(row, masters)
                for job, result in zip(kept, results, strict=True):
                    (self.add_by_size_row if job.expected_to_differ else self.add_rows)(job, result)
                    advance(1)
        finally:
            self.stopped.set()
            self.jax_thread.shutdown(wait=False, cancel_futures=True)


def run_check(
    checkpoint: Checkpoint,
    settings: Settings,
    tp_sizes: Sequence[int] = (),
    reference_prompts: int | None = None,
    *,
    trains: bool = True,
) -> Report:
    """Checks `settings` at each of `tp_sizes`: by default 1, 2, 3, 4 and 8, as far as the ranks go."""
    available = existing_ranks(settings.launcher)
    sizes = tp_sizes or [tp for tp in TP_SIZES if tp * settings.dp <= (available or LEAVES)] or [1]
    world_size = available or max(max(sizes) * settings.dp, MAIN_RANKS)
    require_ranks(max(sizes) * settings.dp, available)
    with Ranks(world_size, device=settings.device, timeout=settings.timeout, launcher=settings.launcher) as ranks:
        check = _Check(checkpoint, settings, ranks, reference_prompts)
        prompts = check.prompts if settings.ignores_the_batch else check.prompts[: check.sampled]
        by_size = by_size_job(checkpoint, settings, check.prompts[: max(check.sampled, 3)])
        check.run(
            settings,
            [*tp_jobs(checkpoint, settings, prompts, sizes), *feature_jobs(checkpoint, settings, prompts), by_size],
            sizes if trains else (),
        )
    if stand_ins := " and ".join(
        dict.fromkeys(row.model for row in check.report.rows if row.model and row.phase != "train")
    ):
        check.report.notes.append(f"{checkpoint.name} has no experts, so the rows with experts ran {stand_ins}.")
    check.report.rows.append(_handover_row(settings, max(sizes)))
    check.report.rows.sort(key=_place)
    return check.report
