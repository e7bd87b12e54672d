"""Measures how much of a transfer overlap hides, on a link that is imitated by holding the senders back.

Each of the two ranks keeps its matmuls to half of the SMs. Otherwise the tiles of one, waiting for the link, would take
the whole GPU from the other, as they never could with a GPU each.
"""

from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import Any

from torch import Tensor

from samesum.core.settings.pass_ranges import NO_PASSES
from samesum.core.settings.protocols import Tuning
from samesum.core.settings.settings import Settings
from samesum.experiments import Context, Experiment, Plot, main
from samesum.experiments.benchmarks.suite import gaussian
from samesum.experiments.harness.model_steps import cache_for, is_small, load, prefill_step, timed_model
from samesum.experiments.harness.runner import Case
from samesum.experiments.harness.timing import medians, time_in_graphs
from samesum.testing import assert_same_bits
from samesum.torch_backend import Group, linear
from samesum.torch_backend.kernels.tiles import in_parts

RANKS = 2
# The SMs for communication, and the link's GB/s. Both are for half a GPU, so they stand for twice as many.
SMS = (2, 4, 10)
RATES = (100, 70, 50, 35, 25)
GATHER = "all-gather + matmul"
SCATTER = "matmul + reduce-scatter"
DBO = "dual-batch overlap"
SHAPE = (4096, 8192, 7168)  # tokens, the width, and one of 4 ranks' part of the 70B's MLP
SMALL_SHAPE = (4, 32, 16)

# The same work in three ways: with no transfer, with the transfer apart, and with it overlapped.
Calls = tuple[Callable[[], Tensor], ...]


def _async_tp(group: Group, context: Context, case: Case) -> Calls:
    """Return the three calls for a matmul that follows an all-gather, or that precedes a reduce-scatter."""
    tokens, width, hidden = SMALL_SHAPE if is_small(context) else SHAPE
    random = partial(gaussian, seed=context.seed + group.rank, device=group.device)
    if case["schedule"] == GATHER:
        x = random(tokens // RANKS, width)
        weight = random(hidden, width)
        alone = partial(linear, group.all_gather(x), weight)
        return alone, lambda: linear(group.all_gather(x), weight), partial(group.all_gather_matmul, x, weight.T)
    x = random(tokens, hidden)
    weight = random(width, hidden)
    alone = partial(linear, x, weight)
    return alone, lambda: group.reduce_scatter(alone()), partial(group.matmul_reduce_scatter, x, weight.T)


def _dual_batch(group: Group, context: Context, case: Case) -> Calls:
    """Return the three calls for a prefill. With no link, it still has its collectives, at the speed of memory."""
    checkpoint = timed_model(context, layers=8)
    tokens, _, _ = SMALL_SHAPE if is_small(context) else SHAPE
    settings = Settings(device=context.device, tp=RANKS, passes=NO_PASSES)
    runner = load(group, checkpoint, settings, cache_for(16))
    dbo_runner = runner.under(replace(settings, enable_dbo=True, dbo_prefill_token_threshold=2))
    chunks = prefill_step(checkpoint, tokens)
    plain = runner.device_step(chunks)
    in_halves = dbo_runner.device_step(chunks)
    return lambda: plain()[-1], lambda: plain()[-1], lambda: in_halves()[-1]


def timed(group: Group, context: Context, case: Case) -> dict[str, Any]:
    """Time one case on this rank, and return its row.

    `price_us` is what the overlapped schedule costs with no slow link. It counts as not hidden.
    """
    make_calls = _dual_batch if case["schedule"] == DBO else _async_tp
    alone, in_turn, at_once = make_calls(group, context, case)

    def on_slow_link(call: Callable[[], Tensor], _: int) -> Tensor:
        with group.channel.imitating(case["gb_per_s"], 0):
            return call()

    candidates: dict[str, Callable[[int], Tensor]] = {"compute": lambda _: alone(), "fast link": lambda _: at_once()}
    candidates |= {"apart": partial(on_slow_link, in_turn), "overlapped": partial(on_slow_link, at_once)}
    with group.channel.patiently(), in_parts(RANKS), group.channel.tuned(Tuning(comm_sms=case["comm_sms"])):
        assert_same_bits(candidates["overlapped"](0), candidates["apart"](0))
        samples = time_in_graphs(group, candidates, calls=1 if case["schedule"] == DBO else 4, turns=5)
    compute, fast, apart, overlapped = medians(samples).values()
    times = {"compute_us": compute, "transfer_us": round(apart - compute, 2), "overlapped_us": overlapped}
    percent_hidden = round(100 * (apart - overlapped) / (apart - compute)) if apart > compute else None
    kind = "imitated" if group.transport == "symmetric" else "shared"
    return {
        "kind": kind,
        **times,
        "price_us": round(fast - compute, 2),
        "percent_hidden": percent_hidden,
        "samples": samples,
    }


def cases(context: Context) -> list[Case]:
    counts, rates = (SMS[:1], RATES[:1]) if is_small(context) else (SMS, RATES)
    sms_by_schedule = {GATHER: counts, SCATTER: counts[-1:], DBO: counts[-2:]}  # The reduce-scatter has no senders.
    return [
        {"schedule": schedule, "comm_sms": sms, "gb_per_s": rate}
        for schedule, sm_counts in sms_by_schedule.items()
        for sms in sm_counts
        for rate in rates
    ]


EXPERIMENT = Experiment(
    name="slow_link",
    question="How much of a transfer over an imitated link do async TP and dual-batch overlap hide?",
    cases=cases,
    row=lambda context, case: context.on_ranks(partial(timed, context=context, case=case), RANKS)[0],
    plot=Plot(x="gb_per_s", y="percent_hidden", lines="comm_sms", panels="schedule", log_x=True),
)

if __name__ == "__main__":
    main(EXPERIMENT)
