"""The one timer: CUDA graphs, replayed in turns."""

import math
import statistics
from collections.abc import Callable, Iterable, Mapping
from typing import Any

import torch

SAMPLES = 21


def time_in_turns(
    candidates: Mapping[str, Callable[[int], object]], calls: int, meet: Callable[[], object] = lambda: None
) -> dict[str, list[float]]:
    """Microseconds a call, for each candidate. A graph holds `candidate(0)` to `candidate(calls - 1)`.

    Taking turns, there and back, spreads any drift of the clocks over all candidates. `meet` lines the ranks up before
    each sample.
    """
    graphs = {}
    for name, candidate in candidates.items():
        candidate(0)
        torch.cuda.synchronize()
        graphs[name] = torch.cuda.CUDAGraph()
        with torch.cuda.graph(graphs[name]):
            for call in range(calls):
                candidate(call)
    samples: dict[str, list[float]] = {name: [] for name in candidates}
    for turn in range(SAMPLES):
        for name, graph in list(graphs.items())[:: -1 if turn % 2 else 1]:
            start, stop = (torch.cuda.Event(enable_timing=True) for _ in range(2))
            meet()
            graph.replay()  # keeps the launch's own delay, and the ranks' skew, out of the timed replay
            start.record()
            graph.replay()
            stop.record()
            stop.synchronize()
            samples[name].append(round(start.elapsed_time(stop) * 1000 / calls, 2))
    return samples


def comparison(kernel: str, case: str, kind: str, samples: Mapping[str, list[float]]) -> dict[str, Any]:
    """A row that sets the candidate "ours" against the fastest of the others."""
    medians = {name: statistics.median(times) for name, times in samples.items()}
    peer = min((name for name in medians if name != "ours"), key=medians.__getitem__)
    times = {"ours_us": medians["ours"], "peer": peer, "peer_us": medians[peer]}
    return {"kernel": kernel, "case": case, "kind": kind, **times, "samples": dict(samples)}


def speed(rows: Iterable[Mapping[str, Any]]) -> float:
    """The geometric mean of the peer's time over ours."""
    return math.exp(statistics.fmean(math.log(row["peer_us"] / row["ours_us"]) for row in rows))
