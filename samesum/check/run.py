"""Runs the schedules on both backends and fills in the rows."""

import time
from collections import Counter
from collections.abc import Sequence
from dataclasses import replace
from itertools import filterfalse

import numpy as np

from samesum.check.adapters import load_adapters
from samesum.check.dots import arithmetic_of, describe_device
from samesum.check.forks import run_forked
from samesum.check.handover import handover_ranks, try_handover, why_no_handover
from samesum.check.jobs import HYBRID_STAND_IN, MAIN_RANKS, Job, by_size_job, feature_jobs, tp_jobs
from samesum.check.outcomes import worst_difference
from samesum.check.references import References, affordable_prompts
from samesum.check.rows import HANDOVER, Report, Row
from samesum.check.schedules import (
    ALONE,
    FORKED,
    SHARED,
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
from samesum.check.sharing import run_shared
from samesum.check.training import Layout
from samesum.check.training_rows import TrainingRows
from samesum.core.cards import Card
from samesum.core.errors import InputError
from samesum.core.launchers import existing_ranks, require_ranks
from samesum.core.model.checkpoint import Checkpoint
from samesum.core.numerics.compare import compare_bits
from samesum.core.numerics.constants import LEAVES
from samesum.core.numerics.tolerances import relative_errors
from samesum.core.progress import progress
from samesum.core.settings.settings import Settings
from samesum.torch_backend import Group, Ranks
from samesum.torch_backend.runtime.runner import TorchRunner
from samesum.torch_backend.runtime.shared_reads import can_share_reads

TP_SIZES = (1, 2, 3, 4, 8)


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
    """One run of `samesum check`: it runs jobs on the ranks, predicts them in JAX, and fills in `report`."""

    def __init__(self, checkpoint: Checkpoint, settings: Settings, ranks: Ranks, sampled: int | None) -> None:
        self.checkpoint = checkpoint
        self.ranks = ranks
        self.prompts = random_prompts(checkpoint.spec, checkpoint.seed)
        self.report = Report("", "", settings.arithmetic)
        self.card: Card | None = None  # the ranks' GPU
        self.unpredictable = ""  # why JAX cannot predict the device's bits, if it cannot
        self.first_outcomes: dict[object, Outcome] = {}  # which later schedules must equal

        affordable = affordable_prompts(checkpoint.spec, self.prompts, settings.arithmetic)
        self.sampled = min(sampled or max(affordable, 2), len(self.prompts))  # how many prompts JAX computes
        self.references = References(checkpoint, self.prompts[: self.sampled])
        if self.sampled < len(self.prompts):
            self.report.notes.append(
                f"JAX computed the first {self.sampled} of {len(self.prompts)} prompts (--reference-prompts). "
                "Where the bits are promised, the others are compared between schedules."
            )

    def describe_device(self, settings: Settings) -> None:
        """Ask a rank for its device, and record that and the arithmetic that predicts it in the report."""
        device = self.ranks.run(describe_device, world_size=1)[0]
        self.device = device
        self.card = device.card
        self.report.device_name = device.name
        self.report.timing = "measured" if device.number >= self.ranks.world_size else "shared"
        in_fp8 = bool(self.checkpoint.spec.quantization)
        self.report.arithmetic, self.unpredictable = arithmetic_of(device, self.ranks, settings, in_fp8=in_fp8)
        if reason := self.why_bounded(settings):
            self.report.notes.append(
                f"{reason}, so a row is 'within bound' if its error against float64 is close to JAX's own."
            )

    def why_bounded(self, settings: Settings) -> str:
        """Return why rows are held to an error bound and not to JAX's bits, or "" if the bits are compared."""
        if settings.invariance == "off":
            return "--invariance off promises no bits"
        if self.unpredictable:
            return self.unpredictable
        if (settings.device, settings.dtype) == ("cpu", "float32"):
            return "float64 does not sum fp32 products exactly"
        return ""

    def row_for(self, job: Job, schedule: Schedule) -> Row:
        """Return the row that describes this schedule of the job, with no results yet."""
        settings = job.settings
        return Row(
            tp=settings.tp,
            batch=schedule.batch,
            phase=schedule.phase,
            transport="",
            order="any" if settings.invariance == "off" and not settings.order else str(settings.reduction.name),
            comparison="bound" if self.why_bounded(settings) else "bits",
            dp=settings.dp,
            model="" if job.checkpoint is self.checkpoint else job.checkpoint.name,
        )

    def on_ranks(self, job: Job) -> list[tuple[Row, list[Outcome]]]:
        """Run a job. For each schedule, return its row and, by TP rank, the joined outcome of all replicas."""
        settings = job.settings
        threshold = threshold_for(job.prompts)

        def work(group: Group) -> tuple[str, list[Outcome]]:
            runner = TorchRunner(job.checkpoint, settings, group, cache_for(job.prompts))
            if job.mixes_adapters:
                load_adapters(runner, job.checkpoint)
            outcomes = []
            for schedule in job.schedules:
                runner.counts.clear()
                prompts = job.prompts_for(schedule)
                if schedule == SHARED:
                    outcome = run_shared(runner, prompts, settings, adapters=job.mixes_adapters)
                elif schedule == FORKED:
                    outcome = run_forked(runner, prompts)
                else:
                    share = share_of(prompts, runner.replica, settings.dp)
                    outcome = run_schedule(runner, share, schedule, threshold, adapters=job.mixes_adapters)
                outcomes.append(outcome._replace(sites=dict(runner.counts + Counter(outcome.sites))))
            return group.transport, outcomes

        results = self.ranks.run(work, world_size=settings.ranks, transport=settings.transport, replicas=settings.dp)
        transport, _ = results[0]
        by_schedule = zip(*(outcomes for _, outcomes in results), strict=True)
        rows = []
        for schedule, by_rank in zip(job.schedules, by_schedule, strict=True):
            outcomes = [joined(by_rank[rank :: settings.tp]) for rank in range(settings.tp)]
            row = replace(self.row_for(job, schedule), transport=transport, seconds=outcomes[0].seconds)
            rows.append((row, outcomes))
        return rows

    def against_jax(self, row: Row, job: Job, schedule: Schedule, by_rank: list[Outcome]) -> int:
        """Compare the ranks' outcomes with JAX's, record that in `row`, and return how many tokens were compared."""
        expected = self.references.predict(job, schedule, self.report.arithmetic).result()
        tokens = min(len(expected.logprobs), len(by_rank[0].logprobs))
        shared = slice(tokens)
        truth = self.references.truth(job).rows(shared) if row.comparison == "bound" else None
        row.count(worst_difference(by_rank, shared, expected.rows(shared), truth))
        if truth:
            row.error = float(np.median(relative_errors(by_rank[0].hidden[shared], truth.hidden)))
            row.reference_error = float(np.median(relative_errors(expected.hidden[shared], truth.hidden)))
        return tokens

    def add_rows(self, job: Job, results: list[tuple[Row, list[Outcome]]]) -> None:
        """Add a job's rows. Tokens whose bits JAX did not predict are compared with the first schedule's."""
        settings = job.settings
        for schedule, (row, by_rank) in zip(job.schedules, results, strict=True):
            checked = self.against_jax(row, job, schedule, by_rank)
            row.note_what_ran(by_rank[0].sites, job.required)
            key = (row.model, None if settings.in_leaves else settings.tp, job.mixes_adapters)
            first = self.first_outcomes.setdefault(key, by_rank[0])
            if settings.keeps_bits_in_any_batch and first is not by_rank[0]:
                start = checked if row.comparison == "bits" else 0
                unchecked = slice(start, min(len(first.logprobs), len(by_rank[0].logprobs)))
                row.count_cross(worst_difference(by_rank, unchecked, first.rows(unchecked), None))
            self.report.rows.append(row)

    def add_by_size_row(self, job: Job, results: list[tuple[Row, list[Outcome]]]) -> None:
        """Add the row of the by-size order, which must match JAX and must change with the batch."""
        (row, together), (_, alone) = results
        self.against_jax(row, job, TOGETHER, together)
        self.against_jax(row, job, ALONE, alone)
        row.batch = "both"
        row.seconds = row.seconds + alone[0].seconds
        row.expected_to_differ = True
        row.changed_with_batch = compare_bits(together[0].logprobs, alone[0].logprobs).differing
        self.report.notes.append(
            f"by-size, with a limit of {job.settings.reduction.size_limit} bytes: {row.changed_with_batch} of "
            f"{input_tokens(job.prompts)} logprobs change when {len(job.prompts)} prompts are batched."
        )
        if not row.changed_with_batch:
            row.fail("the logprobs were expected to change with the batch, and did not")
        self.report.rows.append(row)

    def why_skipped(self, job: Job) -> str:
        """Return why the job cannot run here, or "" if it can."""
        settings = job.settings
        spec = job.checkpoint.spec
        if settings.ranks > self.ranks.world_size:
            return f"needs {settings.ranks} ranks"
        if spec.has_experts and self.why_bounded(settings) and (settings.dtype != "float32" or spec.quantization):
            return "a rounding can change a token's experts, so no bound holds; use --dtype float32 without FP8"
        if FORKED in job.schedules and not can_share_reads(spec, settings, self.card):
            return "each sequence reads its own pages with this model, dtype and device"
        return job.skipped

    def without_skipped(self, jobs: Sequence[Job]) -> list[Job]:
        """Add a row for each job that is skipped, and return the others, those with the most ranks first.

        Symmetric memory can shrink to fewer of the ranks, but not grow.
        """
        for job in filter(self.why_skipped, jobs):
            row = self.row_for(job, job.schedules[0])
            row.status = "skipped"
            row.reason = self.why_skipped(job)
            row.features = "+".join(job.required)
            row.expected_to_differ = job.expected_to_differ
            self.report.rows.append(row)
        return sorted(filterfalse(self.why_skipped, jobs), key=lambda job: -job.settings.ranks)

    def run(self, settings: Settings, jobs: Sequence[Job], trained_at: Sequence[int]) -> None:
        """Run the jobs, train at the TP sizes `trained_at`, and fill in the report.

        JAX loads and computes in a thread, while the ranks start and work.
        """
        try:
            with progress("check", 2 * len(jobs), "runs and comparisons") as advance:
                if settings.device == "cuda":  # only the card can say which arithmetic JAX needs
                    self.describe_device(settings)
                for job in filterfalse(self.why_skipped, jobs):
                    for schedule in job.schedules:
                        self.references.predict(job, schedule, self.report.arithmetic)
                if settings.device == "cpu":
                    self.describe_device(settings)
                kept = self.without_skipped(jobs)
                results = []
                if all(job.expected_to_differ for job in kept):
                    raise InputError(f"no row can be checked: {self.report.rows[0].reason}")
                advance(2 * (len(jobs) - len(kept)))
                training = TrainingRows(self.checkpoint, self.ranks, self.references, self.report)
                layouts = training.plan(settings, trained_at, self.device, self.unpredictable) if trained_at else []
                runs: list[Job | Layout] = [*kept, *layouts]
                for run in sorted(runs, key=lambda run: -run.settings.ranks):
                    if isinstance(run, Job):
                        results.append(self.on_ranks(run))
                        advance(1)
                    else:
                        training.run(run)
                training.add_rows()
                for job, result in zip(kept, results, strict=True):
                    if job.expected_to_differ:
                        self.add_by_size_row(job, result)
                    else:
                        self.add_rows(job, result)
                    advance(1)
        finally:
            self.references.stop()


def run_check(
    checkpoint: Checkpoint,
    settings: Settings,
    tp_sizes: Sequence[int] = (),
    reference_prompts: int | None = None,
    *,
    trains: bool = True,
) -> Report:
    """Check that the torch backend gives JAX's bits, and return the report.

    `tp_sizes` defaults to 1, 2, 3, 4 and 8, as far as the ranks go. JAX computes the first `reference_prompts` prompts,
    by default as many as its budget allows. `trains` adds the rows that train.
    """
    available = existing_ranks(settings.launcher)
    sizes = tp_sizes or [tp for tp in TP_SIZES if tp * settings.dp <= (available or LEAVES)] or [1]
    world_size = available or max(max(sizes) * settings.dp, MAIN_RANKS)
    require_ranks(max(sizes) * settings.dp, available)
    with Ranks(world_size, device=settings.device, timeout=settings.timeout, launcher=settings.launcher) as ranks:
        check = _Check(checkpoint, settings, ranks, reference_prompts)
        prompts = check.prompts if settings.ignores_the_batch else check.prompts[: check.sampled]
        by_size = by_size_job(checkpoint, settings, check.prompts[: max(check.sampled, 3)])
        jobs = [*tp_jobs(checkpoint, settings, prompts, sizes), *feature_jobs(checkpoint, settings, prompts), by_size]
        check.run(settings, jobs, trained_at=sizes if trains else ())
    other_models = dict.fromkeys(row.model for row in check.report.rows if row.model and row.phase != "train")
    if HYBRID_STAND_IN in other_models:
        del other_models[HYBRID_STAND_IN]
        check.report.notes.append(f"{checkpoint.name} has no gated delta layer, so two rows ran {HYBRID_STAND_IN}.")
    if stand_ins := " and ".join(other_models):
        check.report.notes.append(f"{checkpoint.name} has no experts, so the rows with experts ran {stand_ins}.")
    check.report.rows.append(_handover_row(settings, max(sizes)))
    check.report.rows.sort(key=_place)
    return check.report
