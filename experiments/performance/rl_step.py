"""Times a whole GRPO step on one GPU, beside TRL's trainer with vLLM: rollouts, loss, update and new weights.

The part `fp8` times our step with LoRA in FP8 and in bf16.
"""

import os
import statistics
import tempfile
from collections.abc import Mapping
from importlib.util import find_spec
from pathlib import Path
from typing import Any

from samesum.core.numerics.fp8 import BLOCKWISE, TOKEN
from samesum.experiments import Context, Experiment, Plot, main
from samesum.experiments.benchmarks import whole_jobs
from samesum.experiments.benchmarks.whole_jobs import grpo, models
from samesum.experiments.benchmarks.whole_jobs.catalog import RL_JOBS
from samesum.experiments.benchmarks.whole_jobs.columns import (
    BASELINE,
    OURS,
    SMALL_NOTE,
    is_small,
    rates_of_card,
    share_columns,
    time_columns,
)
from samesum.experiments.benchmarks.whole_jobs.least_work import rl_step_work
from samesum.experiments.harness.runner import Case
from samesum.experiments.harness.shared_values import Producer
from samesum.experiments.harness.workers import results_of

MODEL = "qwen3-1.7b"
ALONE = "alone"  # the part without the baseline
FP8 = "fp8"  # the part that compares our FP8 with our bf16
FP8_MODEL = "llama8b"
BF16 = "bf16"

Report = Mapping[str, Any]  # as `StepClock.report` gives it


def _trl_environment() -> dict[str, str]:
    """Return the variables that keep TRL and vLLM off the network, and on one GPU, as they would take all they see."""
    first_gpu = os.environ.get("CUDA_VISIBLE_DEVICES", "0").split(",")[0]
    return {
        "CUDA_VISIBLE_DEVICES": first_gpu,
        "HF_HUB_OFFLINE": "1",
        "HF_HUB_DISABLE_TELEMETRY": "1",
        "VLLM_NO_USAGE_STATS": "1",
        "VLLM_BATCH_INVARIANT": "0",
    }


def _report(context: Context, case: Case, trainer: str, **options: Any) -> Report:
    """Return the report of one trainer's steps, "samesum" or "trl". It runs once for each job and `options`."""

    def run_worker(_: object) -> Producer:
        with tempfile.TemporaryDirectory(prefix="samesum-rl-step-") as parent:
            folder = models.write_config(Path(parent), case["kernel"])
            if options.get("load_format") != "dummy":
                models.write_weights(folder, context.seed)
            models.write_tokenizer(folder)
            task = {"folder": str(folder), "job": case["case"], **options}
            task |= {"device": context.device, "seed": context.seed, "small": is_small(context)}
            yield from results_of(
                f"{trainer} on {case['case']}",
                f"{whole_jobs.__name__}.grpo_{trainer}",
                task,
                count=1,
                environment=_trl_environment() if trainer == "trl" else None,
            )

    return context.streamed(f"{case['case']} {trainer} {options}", grpo.STEPS, run_worker)


def _missing_package(context: Context) -> str | None:
    """Return a package that the baseline needs on this device, and that is not installed."""
    needed = ("trl", "vllm") if context.device == "cuda" else ("trl",)
    return next((package for package in needed if not find_spec(package)), None)


def _describe_trl(settings: Mapping[str, Any]) -> str:
    """Name the baseline, with the package that sampled for it."""
    versions = settings["versions"]
    sampler = f"vLLM {versions['vllm']}" if "vllm" in versions else "transformers' generate"
    return f"TRL {versions['trl']} with {sampler}"


def _report_columns(reports: Mapping[str, Report]) -> dict[str, Any]:
    """Return the times, settings and gradient norms of the reports, which are given by their columns' names."""
    results = time_columns({column: report["seconds"] for column, report in reports.items()})
    for column, report in reports.items():
        results[f"{column}_rollouts_us"] = 1e6 * statistics.median(report["rollout_seconds"][1:])
        results[f"{column}_settings"] = report["settings"]
    results["grad_norms"] = {column: report["grad_norms"] for column, report in reports.items()}
    return results


def _fp8_row(context: Context, case: Case) -> dict[str, Any]:
    """Return the time of a step with LoRA in the case's scheme, and in bf16."""
    options = {"share_prefixes": True, "lora_rank": models.LORA.r, "load_format": "dummy"}
    reports = {
        FP8: _report(context, case, "samesum", **options, quantization=case["scheme"]),
        BF16: _report(context, case, "samesum", **options),
    }
    return _report_columns(reports) | ({"note": SMALL_NOTE} if is_small(context) else {})


def row(context: Context, case: Case) -> dict[str, Any]:
    """Return a step's time on each trainer, the part of it that the rollouts take, and our shares of the card."""
    if context.part == FP8:
        return _fp8_row(context, case)
    rates = rates_of_card(context)
    reports = {OURS: _report(context, case, "samesum", share_prefixes=case["share_prefixes"])}
    descriptions = {"note": SMALL_NOTE} if is_small(context) else {}
    if context.part != ALONE:
        if package := _missing_package(context):
            descriptions[BASELINE] = f"skipped: {package} is not installed"
        else:
            reports[BASELINE] = _report(context, case, "trl")
            descriptions[BASELINE] = _describe_trl(reports[BASELINE]["settings"])

    results = _report_columns(reports)
    results |= descriptions
    job = RL_JOBS[case["case"]].shrunk() if is_small(context) else RL_JOBS[case["case"]]
    return results | share_columns(rl_step_work(models.spec_of(case["kernel"]), job), results["ours_us"], rates)


def cases(context: Context) -> list[Case]:
    """List each job with shared prompts and without, or in each FP8 scheme. Its rows have one run of the baseline."""
    if context.part == FP8:
        model = models.TINY if is_small(context) else FP8_MODEL
        jobs = context.chosen_jobs(["rollouts"])
        return [{"kernel": model, "case": job, "scheme": scheme} for job in jobs for scheme in (TOKEN, BLOCKWISE)]
    model = models.TINY if is_small(context) else MODEL
    usual_jobs = ["rollouts"] if is_small(context) else list(RL_JOBS)  # When shrunk, all have the same sizes.
    return [
        {"kernel": model, "case": job, "share_prefixes": share_prefixes}
        for job in context.chosen_jobs(usual_jobs)
        for share_prefixes in (True, False)
    ]


def plot_of(context: Context) -> Plot:
    """Show each trainer's time for each job."""
    if context.part == FP8:
        return Plot(x="scheme", y=[f"{FP8}_us", f"{BF16}_us"], y_label="µs", panels="case", bars=True)
    columns = (OURS,) if context.part == ALONE else (OURS, BASELINE)
    return Plot(x="case", y=[f"{column}_us" for column in columns], y_label="µs", panels="share_prefixes", bars=True)


EXPERIMENT = Experiment(
    name="rl_step",
    question="How long does a whole GRPO step take, with shared prompts and without, beside TRL with vLLM?",
    cases=cases,
    row=row,
    plot=plot_of,
    parts=(ALONE, FP8),
    jobs=tuple(RL_JOBS),
)

if __name__ == "__main__":
    main(EXPERIMENT)
