"""How much of a transfer overlap hides, on a link that is imitated by holding the senders back.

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

RANKS, SMS, RATES = 2, (2, 4, 10), (100, 70, 50, 35, 25)  # of half a GPU, so they stand for twice as many
GATHER, SCATTER, DBO = "all-gather + matmul", "matmul + reduce-scatter", "dual-batch overlap"
SHAPE, SMALL_SHAPE = (4096, 8192, 7168), (4, 32, 16)  # tokens, the width, and one of 4 ranks' part of the 70B's MLP
Calls = tuple[Callable[[], Tensor], ...]  # with no transfer, with it apart, and overlapped


def _async_tp(group: Group, context: Context, case: Case) -> Calls:
    tokens, width, hidden = SMALL_SHAPE if is_small(context) else SHAPE
    random = partial(gaussian, seed=context.seed + group.rank, device=group.device)
    if case["schedule"] == GATHER:
        x, weight = random(tokens // RANKS, width), random(hidden, width)
        alone = partial(linear, group.all_gather(x), weight)
        return alone, lambda: linear(group.all_gather(x), weight), partial(group.all_gather_matmul, x, weight.T)
    alone = partial(linear, x := random(tokens, hidden), weight := random(width, hidden))
    return alone, lambda: group.reduce_scatter(alone()), partial(group.matmul_reduce_scatter, x, weight.T)


def _dual_batch(group: Group, context: Context, case: Case) -> Calls:
    """With no link, a step still has its collectives, at the speed of memory."""
    checkpoint, tokens = timed_model(context, layers=8), (SMALL_SHAPE if is_small(context) else SHAPE)[0]
    whole = Settings(device=context.device, tp=RANKS, passes=NO_PASSES)
    split = replace(whole, enable_dbo=True, dbo_prefill_token_threshold=2)
    runner, chunks = load(group, checkpoint, whole, cache_for(16)), prefill_step(checkpoint, tokens)
    plain, halves = (each.device_step(chunks) for each in (runner, runner.under(split)))
    return lambda: plain()[-1], lambda: plain()[-1], lambda: halves()[-1]


def timed(group: Group, context: Context, case: Case) -> dict[str, Any]:
    """`price_us` is what the overlapped schedule costs with no slow link. It counts as not hidden."""
    alone, in_turn, at_once = (_dual_batch if case["schedule"] == DBO else _async_tp)(group, context, case)

    def slowly(call: Callable[[], Tensor], _: int) -> Tensor:
        with group.channel.imitating(case["gb_per_s"], 0):
            return call()

    candidates: dict[str, Callable[[int], Tensor]] = {"compute": lambda _: alone(), "fast link": lambda _: at_once()}
    candidates |= {"apart": partial(slowly, in_turn), "overlapped": partial(slowly, at_once)}
    with group.channel.patiently(), in_parts(RANKS), group.channel.tuned(Tuning(comm_sms=case["comm_sms"])):
        assert_same_bits(candidates["overlapped"](0), candidates["apart"](0))
        samples = time_in_graphs(group, candidates, calls=1 if case["schedule"] == DBO else 4, turns=5)
    compute, fast, apart, overlapped = medians(samples).values()
    times = {"compute_us": compute, "transfer_us": round(apart - compute, 2), "overlapped_us": overlapped}
    hidden = round(100 * (apart - overlapped) / (apart - compute)) if apart > compute else None
    kind = "imitated" if group.transport == "symmetric" else "shared"
    return {"kind": kind, **times, "price_us": round(fast - compute, 2), "percent_hidden": hidden, "samples": samples}


def cases(context: Context) -> list[Case]:
    counts, rates = (SMS[:1], RATES[:1]) if is_small(context) else (SMS, RATES)
    return [
        {"schedule": schedule, "comm_sms": sms, "gb_per_s": rate}
        for schedule in (GATHER, SCATTER, DBO)
        for sms in {GATHER: counts, SCATTER: counts[-1:], DBO: counts[-2:]}[schedule]  # the second has no senders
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
