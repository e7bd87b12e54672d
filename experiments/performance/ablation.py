"""Times one batch end to end, with each optimisation added to the baseline and removed from the full set."""

from collections.abc import Collection
from functools import cache
from typing import Any, NamedTuple
from unittest import SkipTest

import numpy as np
import torch

from samesum.core.numerics.compare import differing_bits
from samesum.core.numerics.fp8 import BLOCKWISE
from samesum.core.numerics.orders import MIB
from samesum.core.scheduling.demand import cache_size
from samesum.core.scheduling.requests import Request, Result
from samesum.core.scheduling.scheduler import serve
from samesum.core.settings.pass_ranges import ASYNC_TP, FUSION, SP, Passes
from samesum.core.settings.settings import Settings
from samesum.experiments import Context, Experiment, Plot, main
from samesum.experiments.harness.model_steps import (
    FEATURES,
    is_small,
    load,
    prefill_step,
    timed_columns,
    timed_model,
    turns_on,
    weight_bytes,
)
from samesum.experiments.harness.runner import Case
from samesum.experiments.harness.timing import kind_of, time_on_host
from samesum.torch_backend import Group


class Workload(NamedTuple):
    """The batch that is timed, and the TP size that serves it."""

    tp: int
    batch: int
    prompt_tokens: int
    new_tokens: int


class Configuration(NamedTuple):
    """The features that one row turns on, and how else it differs from the baseline."""

    features: Collection[str]
    quantization: str | None = None
    invariance: str = "full"
    transport: str | None = None


WORKLOAD = Workload(tp=4, batch=32, prompt_tokens=64, new_tokens=8)
SMALL = Workload(tp=2, batch=2, prompt_tokens=4, new_tokens=2)
TURNS = 11
ALL = frozenset({FUSION, SP, ASYNC_TP, "graphs", "overlap"})
# Rows that share their weights are neighbours. From the first with FP8 on, the bits are not promised.
CONFIGURATIONS = {
    "baseline": Configuration(()),
    "baseline + CUDA graphs": Configuration({"graphs"}),
    "baseline + fused norm": Configuration({FUSION}),
    "baseline + SP": Configuration({SP}),
    "baseline + SP + async TP": Configuration({SP, ASYNC_TP}),
    "baseline + overlap": Configuration({"overlap"}),
    "all": Configuration(ALL),
    "all - CUDA graphs": Configuration(ALL - {"graphs"}),
    "all - fused norm": Configuration(ALL - {FUSION}),
    "all - async TP": Configuration(ALL - {ASYNC_TP}),
    "all - SP - async TP": Configuration(ALL - {SP, ASYNC_TP}),
    "all - overlap": Configuration(ALL - {"overlap"}),
    "baseline + FP8": Configuration((), BLOCKWISE),
    "all + FP8": Configuration(ALL, BLOCKWISE),
    "baseline + CUDA graphs, batch mode": Configuration({"graphs"}, invariance="batch"),
    "baseline + CUDA graphs, off mode": Configuration({"graphs"}, invariance="off"),
    "baseline over NCCL": Configuration((), transport="nccl"),
}


def _workload(context: Context) -> Workload:
    return SMALL if is_small(context) else WORKLOAD


def _settings(context: Context, configuration: Configuration) -> Settings:
    """Return settings under which each of the configuration's features runs.

    SP takes the prefill and the fusion takes the decode steps, whole or in halves. Overlap splits both.
    """
    features = configuration.features
    tp, batch, prompt_tokens, _ = _workload(context)
    passes = Passes(
        enable_sp=SP in features,
        sp_min_token_num=batch * prompt_tokens // 2 if SP in features else None,
        fuse_gemm_comms=ASYNC_TP in features,
        fuse_allreduce_rms=FUSION in features,
        fusion_max_token_num=batch if FUSION in features else None,
    )
    return Settings(
        device=context.device,
        tp=tp,
        invariance=configuration.invariance,
        transport=configuration.transport,
        passes=passes,
        enforce_eager="graphs" not in features,
        enable_dbo="overlap" in features,
        dbo_decode_token_threshold=batch,
        dbo_prefill_token_threshold=batch,
    )


def _logprobs(results: list[Result]) -> np.ndarray:
    return np.array([result.logprobs for result in results], np.float32)


def _measure(context: Context, configuration: Configuration) -> tuple[np.ndarray, dict[str, Any]]:
    """Serve the batch under one configuration, and return the new tokens' logprobs and rank 0's figures."""
    checkpoint = timed_model(context, quantization=configuration.quantization)
    settings = _settings(context, configuration)
    tp, batch, prompt_tokens, new_tokens = _workload(context)
    prompts = prefill_step(checkpoint, batch * prompt_tokens, prompt_tokens)
    requests = [Request(chunk.tokens, new_tokens) for chunk in prompts]

    def on_rank(group: Group) -> tuple[np.ndarray, dict[str, Any]]:
        runner = load(group, checkpoint, settings, cache_size(requests, settings))
        on_gpu = group.device.type == "cuda"
        runs: list[list[Result]] = []

        def serve_batch(_: int) -> None:
            runs.append(serve(runner, requests, settings))

        if on_gpu:
            torch.cuda.reset_peak_memory_stats()
        with runner.warming():
            serve_batch(0)
        runner.require(used=configuration.features, unused=set(FEATURES) - set(configuration.features))
        logprobs = _logprobs(runs[0])
        assert np.isfinite(logprobs).all(), "the logprobs are not finite"
        turns = turns_on(group, TURNS)
        total = time_on_host(group, {"total": serve_batch}, turns)
        # Each clock has the seconds at which the first request got each of its tokens.
        clocks = [results[0].seconds for results in runs[-turns:]]
        samples = {
            "prefill": [round(1e6 * clock[0], 2) for clock in clocks],
            "decode": [round(1e6 * (clock[-1] - clock[0]) / (new_tokens - 1), 2) for clock in clocks],
        }
        return logprobs, timed_columns(group, samples | total) | {
            "weights_mib": round(weight_bytes(runner.model) / MIB, 1),
            "peak_mib": round(torch.cuda.max_memory_allocated() / MIB) if on_gpu else None,
            "ran": runner.ran(),
        }

    return context.on_ranks(on_rank, tp, transport=configuration.transport)[0]


@cache
def _baseline(context: Context) -> tuple[np.ndarray, dict[str, Any]]:
    return _measure(context, CONFIGURATIONS["baseline"])


def cases(context: Context) -> list[Case]:
    _baseline.cache_clear()  # A second run in this process must time its own baseline.
    about = {"model": timed_model(context).name, **_workload(context)._asdict()}
    return [{"configuration": name, **about} for name in CONFIGURATIONS]


def row(context: Context, case: Case) -> dict[str, Any]:
    """Measure one configuration, and compare its logprobs with the baseline's."""
    configuration = CONFIGURATIONS[case["configuration"]]
    if configuration.transport == "nccl" and context.on_ranks(kind_of, case["tp"])[0] != "measured":
        raise SkipTest("NCCL is timed only with a GPU for each rank")
    expected, baseline_figures = _baseline(context)
    if configuration == CONFIGURATIONS["baseline"]:
        logprobs, figures = expected, baseline_figures
    else:
        logprobs, figures = _measure(context, configuration)
    changed = int(differing_bits(logprobs, expected).sum())
    return figures | {"bits": "changed" if changed else "same", "logprobs": expected.size, "logprobs_changed": changed}


EXPERIMENT = Experiment(
    name="ablation",
    question="What does each optimisation do to a batch's time, to a rank's memory and to the bits?",
    cases=cases,
    row=row,
    plot=Plot(x="configuration", y="total_ms", y_label="ms a batch", lines=["bits"], panels=["model", "tp"], bars=True),
    takes_model=True,
)

if __name__ == "__main__":
    main(EXPERIMENT)
