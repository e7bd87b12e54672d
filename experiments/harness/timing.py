"""The timer that the experiments share.

The things to compare are called candidates. Each is a function of the call's number, which it may use to rotate through
copies of its inputs. Candidates take turns, forwards and then backwards, which spreads any drift of the clocks over all
of them.
"""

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
QUICK_SAMPLES = 3  # A CPU takes fewer, because its times say nothing of a GPU's.
HEAD_START_CYCLES = 2_000_000  # The GPU idles for about 1 ms, so that even a slow host has launched a whole sample.

Candidates = Mapping[str, Callable[[int], Any]]
Samples = dict[str, list[float]]  # microseconds, by candidate


def kind_of(group: Group) -> str:
    """Return "measured" if each rank has a device to itself, and "shared" if not."""
    sharing = group.size if group.device.type == "cpu" else group.channel.placement.sharing
    return "shared" if sharing > 1 else "measured"


def _in_turns(group: Group, timers: Mapping[str, Callable[[], float]], turns: int) -> Samples:
    """Take one sample from each timer in each turn. Odd turns go through the timers backwards."""
    samples: Samples = {name: [] for name in timers}
    forwards = list(timers.items())
    for turn in range(turns):
        for name, timer in reversed(forwards) if turn % 2 else forwards:
            if group.size > 1:
                dist.all_reduce(torch.zeros(1), group=group.process_group)  # The ranks must start together.
            samples[name].append(round(timer(), 2))
    group.synchronize()
    return samples


def time_on_host(group: Group, candidates: Candidates, turns: int = SAMPLES) -> Samples:
    """Time each candidate `turns` times on the host's clock, and return the samples in microseconds.

    `candidate(0)` warms up, and the samples are of `candidate(1)`, `candidate(2)` and so on. They include the time that
    the host takes to launch kernels.
    """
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
    """Capture `calls` calls in a CUDA graph, and return a function that measures the microseconds for one."""
    candidate(0)
    torch.cuda.synchronize()
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        for call in range(calls):
            candidate(call)

    def timer() -> float:
        start = torch.cuda.Event(enable_timing=True)
        stop = torch.cuda.Event(enable_timing=True)
        torch.cuda._sleep(HEAD_START_CYCLES)
        graph.replay()  # An untimed replay keeps the ranks' skew out of the timed one.
        start.record()
        graph.replay()
        stop.record()
        stop.synchronize()
        return start.elapsed_time(stop) * 1000 / calls

    return timer


def time_in_graphs(group: Group, candidates: Candidates, calls: int, turns: int = SAMPLES) -> Samples:
    """Time each candidate `turns` times on the GPU's clock, and return the samples in microseconds a call.

    A sample is one replay of a CUDA graph of `candidate(0)` to `candidate(calls - 1)`. A CPU has no graphs, and takes a
    few samples with `time_on_host`.
    """
    if group.device.type == "cpu":
        return time_on_host(group, candidates, QUICK_SAMPLES)
    timers = {name: _graph_timer(candidate, calls) for name, candidate in candidates.items()}
    return _in_turns(group, timers, turns)


def medians(samples: Samples) -> dict[str, float]:
    """Return each candidate's median, rounded to two decimals."""
    return {name: round(statistics.median(times), 2) for name, times in samples.items()}


def comparison(group: Group, samples: Samples) -> dict[str, Any]:
    """Return a row that compares the candidate "ours" with the baseline, which is the fastest of the others.

    Records call the baseline `peer`.
    """
    times = medians(samples)
    baseline = min((name for name in times if name != "ours"), key=times.__getitem__)
    return {
        "kind": kind_of(group),
        "ours_us": times["ours"],
        "peer": baseline,
        "peer_us": times[baseline],
        "samples": samples,
    }


def speed(rows: Iterable[Mapping[str, Any]]) -> float:
    """Return the geometric mean of the baseline's time over ours. Above 1, we are faster."""
    return math.exp(statistics.fmean(math.log(row["peer_us"] / row["ours_us"]) for row in rows))
