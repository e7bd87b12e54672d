"""Finds from how many tokens SP and async TP pay, and up to how many the fusion does, for the thresholds file.

A site is a place in a model where the ranks' partials are summed and normed. Most cases time one site alone.
"""

from collections.abc import Callable, Iterable
from dataclasses import asdict, replace
from functools import partial
from typing import Any

import numpy as np
import torch

from samesum.core.cost.work import projections
from samesum.core.model.checkpoint import open_checkpoint
from samesum.core.model.presets import PRESETS
from samesum.core.model.shards import Shard
from samesum.core.scheduling.demand import cache_size
from samesum.core.scheduling.requests import Request
from samesum.core.scheduling.scheduler import serve
from samesum.core.settings.pass_ranges import SP, Passes
from samesum.core.settings.settings import Settings
from samesum.core.settings.thresholds import RECORD, SCHEDULES, best_thresholds, schedule_of
from samesum.experiments import Context, Experiment, Plot, main
from samesum.experiments.benchmarks.suite import gaussian
from samesum.experiments.harness.model_steps import is_small, load, timed_columns
from samesum.experiments.harness.ranks import NO_SYMMETRIC_MEMORY, kept
from samesum.experiments.harness.runner import Case
from samesum.experiments.harness.tables import Rows
from samesum.experiments.harness.timing import kind_of, medians, time_in_graphs, time_on_host
from samesum.torch_backend import Group, add_norm, linear
from samesum.torch_backend.kernels import launcher

SITE, END_TO_END = "one site", "end to end"
MODELS = ("llama-3.3-70b", "llama-3.1-8b")
TOKENS = (8, 32, 128, 256, 512, 1024, 2048, 4096)
ORDER = "pairwise-narrow"  # the order of `full` mode
DTYPE = "bfloat16"
LAYERS = 2
MOST_VOCABULARY = 4096  # A whole vocabulary would outweigh so few layers.
SPEEDS = {name: f"{name}_speed" for name in SCHEDULES if name != "plain"}


def _site(group: Group, model: str, tokens: int, seed: int) -> dict[str, Callable[[int], torch.Tensor]]:
    """Return each schedule's way to run the down projection, the sum, the norm and the next layer's qkv."""
    spec = PRESETS[model]
    random = partial(gaussian, device=group.device)
    shapes = projections(spec.blocks[0], spec.width, Shard(group.size, group.rank))
    width, hidden, leaves = shapes["down"]
    residual = random(tokens, width, seed=seed)
    weight = random(width, seed=seed + 1)
    rank_seed = seed + 3 * group.rank
    x = random(tokens, hidden, seed=rank_seed + 2)
    down = random(width, hidden, seed=rank_seed + 3)
    qkv = random(*shapes["qkv"][:2], seed=rank_seed + 4)
    residual_shard = residual.chunk(group.size)[group.rank]
    partial_sum = partial(linear, x, down, leaves=leaves)

    def plain(_: int) -> torch.Tensor:
        return linear(add_norm(group.all_reduce(partial_sum(), order=ORDER), residual, weight)[0], qkv)

    def fusion(_: int) -> torch.Tensor:
        return linear(group.all_reduce_norm(partial_sum(), residual, weight, order=ORDER)[0], qkv)

    def sp(_: int) -> torch.Tensor:
        return linear(
            group.all_gather(add_norm(group.reduce_scatter(partial_sum(), order=ORDER), residual_shard, weight)[0]), qkv
        )

    def sp_fusion(_: int) -> torch.Tensor:
        return linear(
            group.reduce_scatter_norm(partial_sum(), residual_shard, weight, order=ORDER, gather=True)[0], qkv
        )

    def async_tp(_: int) -> torch.Tensor:
        total = group.matmul_reduce_scatter(x, down.T, order=ORDER, leaves=leaves)
        return group.all_gather_matmul(add_norm(total, residual_shard, weight)[0], qkv.T)

    return {schedule.__name__: schedule for schedule in (plain, fusion, sp, sp_fusion, async_tp)}


def _load_kernels(group: Group, schedules: Iterable[Callable[[int], torch.Tensor]]) -> None:
    """Compile and load the schedules' kernels, and wait until every rank has."""
    with group.channel.patiently(), launcher.loading_only():
        for schedule in schedules:
            schedule(0)
        group.channel.peers.agree("the end of compiling")


def _compile_in_shares(group: Group, context: Context) -> None:
    """Compile this rank's share of all sites' kernels. It finds the rest in Triton's cache on disk."""
    sites = [case for case in cases(context) if (case["part"], case["ranks"]) == (SITE, group.size)]
    share = (_site(group, case["model"], case["tokens"], context.seed) for case in sites[group.rank :: group.size])
    _load_kernels(group, (schedule for schedules in share for schedule in schedules.values()))


def _time_site(group: Group, context: Context, case: Case) -> dict[str, Any]:
    """Time one site under each schedule, after checking that all give the same bits."""
    kept(SITE, partial(_compile_in_shares, group, context))
    schedules = _site(group, case["model"], case["tokens"], context.seed)
    _load_kernels(group, schedules.values())
    plain, *others = (schedule(0) for schedule in schedules.values())
    group.synchronize()
    assert plain.isfinite().all() and all(torch.equal(plain, other) for other in others), f"the bits differ in {case}"
    calls = max(min(512 // case["tokens"], 8), 1)
    samples = time_in_graphs(group, schedules, calls=calls, turns=11)
    times = medians(samples)
    default_ranges = Settings(tp=group.size).token_ranges(case["width"])
    default = next(token_range for token_range in default_ranges if case["tokens"] <= token_range.last)
    return (
        {"kind": kind_of(group), "plain_us": times["plain"]}
        | {column: round(times["plain"] / times[name], 3) for name, column in SPEEDS.items()}
        | {"fastest": min(times, key=times.__getitem__), "default": schedule_of(default.passes), "samples": samples}
    )


def _time_requests(group: Group, context: Context, case: Case) -> dict[str, Any]:
    """Time one prefill of `tokens`, and as many tokens again in decode, with SP off, thresholded and always on.

    Thresholded, SP takes the prefill alone.
    """
    checkpoint = open_checkpoint(case["model"], layers=LAYERS)
    batch, tokens = case["batch"], case["tokens"]
    spec = replace(checkpoint.spec, vocabulary=min(checkpoint.spec.vocabulary, MOST_VOCABULARY))
    prompts = np.random.default_rng(context.seed).integers(spec.vocabulary, size=(batch, tokens // batch))
    requests = [Request(tuple(prompt), len(prompt)) for prompt in prompts.tolist()]
    base = Settings(device=context.device, dtype=DTYPE, tp=group.size, max_num_batched_tokens=tokens)
    loaded = load(group, replace(checkpoint, spec=spec), base, cache_size(requests, base))
    runs: dict[str, Any] = {}
    results, sp_counts = [], []
    for name, passes in {
        "sp_off": Passes(enable_sp=False),
        "sp_thresholded": Passes(sp_min_token_num=tokens),
        "sp_always": Passes(sp_min_token_num=1),
    }.items():
        settings = replace(base, passes=passes)
        runner = loaded.under(settings)
        runs[name] = lambda _, runner=runner, settings=settings: serve(runner, requests, settings)
        with runner.warming():
            results.append(runs[name](0))
        sp_counts.append(runner.counts[SP])
    assert results[0] == results[1] == results[2], f"the bits differ in {case}"
    assert 0 == sp_counts[0] < sp_counts[1] < sp_counts[2], sp_counts
    return timed_columns(group, time_on_host(group, runs, turns=1 if is_small(context) else 5))


def cases(context: Context) -> list[Case]:
    def case(part: str, ranks: int, model: str, tokens: int) -> dict[str, Any]:
        return {"part": part, "ranks": ranks, "model": model, "width": PRESETS[model].width, "tokens": tokens}

    def sites(*counts: int) -> list[Case]:
        return [case(SITE, ranks, model, tokens) for ranks in counts for model in MODELS for tokens in TOKENS]

    dummy = {"weights": f"dummy, {LAYERS} layers"}
    if is_small(context):
        return [*(case(SITE, 2, "tiny", n) for n in (2, 16)), case(END_TO_END, 2, "tiny", 4) | {"batch": 2} | dummy]
    return [*sites(8, 4), case(END_TO_END, 4, MODELS[0], 2048) | {"batch": 64} | dummy, *sites(2)]


def timed(group: Group, context: Context, case: Case) -> dict[str, Any]:
    """Check and time one case on this rank, and return its row."""
    if group.transport == "nccl":
        return {"skipped": NO_SYMMETRIC_MEMORY}
    if case["part"] == SITE:
        return _time_site(group, context, case)
    return _time_requests(group, context, case)


def row(context: Context, case: Case) -> dict[str, Any]:
    return context.on_ranks(partial(timed, context=context, case=case), case["ranks"])[0]


def tuned(rows: Rows) -> Rows:
    """Return the rows of the thresholds file: the best thresholds for each rank count and width."""
    times: dict[tuple[int, int, str], dict[int, dict[str, float]]] = {}
    for timing in rows:
        if timing["part"] == SITE and "skipped" not in timing:
            by_tokens = times.setdefault((timing["ranks"], timing["width"], timing["kind"]), {})
            by_tokens[timing["tokens"]] = medians(timing["samples"])
    return [
        {"ranks": ranks, "width": width, "dtype": DTYPE, "kind": kind} | asdict(best_thresholds(by_tokens))
        for (ranks, width, kind), by_tokens in times.items()
    ]


EXPERIMENT = Experiment(
    name="thresholds",
    question="At which token counts do the fusion, SP and async TP beat a plain all-reduce, and each other?",
    cases=cases,
    row=row,
    plot=Plot(x="tokens", y=list(SPEEDS.values()), y_label="speed over plain", panels=["width", "ranks"], log_x=True),
    derived={RECORD: tuned},
)

if __name__ == "__main__":
    main(EXPERIMENT)
