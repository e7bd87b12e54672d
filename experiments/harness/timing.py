"""The one timer. Candidates take turns, there and back, which spreads any drift of the clocks over all of them."""

import math
import statistics
import time
from collections.abc import Callable, Iterable, Mapping
from functools import partial
from typing import Any

import torch
import torch.distributed as dist

from samesum.torch_backend import Group

SAMPLES = 21
QUICK_SAMPLES = 3  # on a CPU, whose times say nothing of a GPU's

Candidates = Mapping[str, Callable[[int], Any]]
Samples = dict[str, list[float]]


def kind_of(group: Group) -> str:
    """Whether timings on these ranks are "measured" or "shared"."""
    sharing = group.size if group.device.type == "cpu" else group.channel.placement.sharing
    return "shared" if sharing > 1 else "measured"


def _in_turns(group: Group, timers: Mapping[str, Callable[[], float]], turns: int) -> Samples:
    samples: Samples = {name: [] for name in timers}
    for turn in range(turns):
        for name, timer in list(timers.items())[:: -1 if turn % 2 else 1]:
            if group.size > 1:
                dist.all_reduce(torch.zeros(1), group=group.process_group)  # lines the ranks up
            samples[name].append(round(timer(), 2))
    group.synchronize()
    return samples


def time_on_host(group: Group, candidates: Candidates, turns: int = SAMPLES) -> Samples:
    """Microseconds for `candidate(1)`, `candidate(2)` and so on, launches included. `candidate(0)` warms up."""
    calls = dict.fromkeys(candidates, 0)

    def timer(name: str) -> float:
        started = time.perf_counter()
        candidates[name](calls[name])
        if group.device.type == "cuda":
            torch.cuda.synchronize()
        calls[name] += 1
        return (time.perf_counter() - started) * 1e6

    for name in candidates:
        timer(name)
    return _in_turns(group, {name: partial(timer, name) for name in candidates}, turns)


def _graph_timer(candidate: Callable[[int], Any], calls: int) -> Callable[[], float]:
    candidate(0)
    torch.cuda.synchronize()
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        for call in range(calls):
            candidate(call)

    def timer() -> float:
        start, stop = (torch.cuda.Event(enable_timing=True) for _ in range(2))
        graph.replay()  # keeps the launch's own delay, and the ranks' skew, out of the timed replay
        start.record()
        graph.replay()
        stop.record()
        stop.synchronize()
        return start.elapsed_time(stop) * 1000 / calls

    return timer


def time_in_graphs(group: Group, candidates: Candidates, calls: int, turns: int = SAMPLES) -> Samples:
    """Microseconds a call, from a CUDA graph of `candidate(0)` to `candidate(calls - 1)`; on a CPU, eagerly."""
    if group.device.type == "cpu":
        return time_on_host(group, candidates, QUICK_SAMPLES)
    return _in_turns(group, {name: _graph_timer(candidate, calls) for name, candidate in candidates.items()}, turns)


def medians(samples: Samples) -> dict[str, float]:
    return {name: round(statistics.median(times), 2) for name, times in samples.items()}


def comparison(group: Group, samples: Samples) -> dict[str, Any]:
    """Sets the candidate "ours" against the fastest of the others."""
    times = medians(samples)
    peer = min((name for name in times if name != "ours"), key=times.__getitem__)
    return {"kind": kind_of(group), "ours_us": times["ours"], "peer": peer, "peer_us": times[peer], "samples": samples}


def speed(rows: Iterable[Mapping[str, Any]]) -> float:
    """The geometric mean of the peer's time over ours."""
    return math.exp(statistics.fmean(math.log(row["peer_us"] / row["ours_us"]) for row in rows))
