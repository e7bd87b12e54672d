"""Our kernels under other choices than their own, and the profile of a call."""

import json
import tempfile
from collections import defaultdict
from collections.abc import Callable, Mapping
from contextlib import ExitStack
from pathlib import Path
from typing import Any
from unittest import mock

import torch

from samesum.experiments.benchmarks.suite import Row
from samesum.experiments.harness.timing import Candidates, kind_of, medians, time_in_graphs
from samesum.testing import assert_same_bits
from samesum.torch_backend import Group

CHOSEN = "as chosen"
PROFILED_CALLS = 4
PROFILE_TIMEOUT = 60  # the profiler takes many seconds to start

Attempt = Mapping[str, Any]  # by name within `torch_backend`, what stands in its place


def _under(attempt: Attempt, candidate: Callable[[int], Any]) -> Callable[[int], Any]:
    def call(number: int) -> Any:
        with ExitStack() as stack:
            for name, value in attempt.items():
                stack.enter_context(mock.patch(f"samesum.torch_backend.{name}", value))
            return candidate(number)

    return call


def _last(result: Any) -> torch.Tensor:
    return result[-1] if isinstance(result, tuple) else result


def compare_attempts(
    group: Group, candidates: Candidates, calls: int, attempts: Mapping[str, Attempt], turns: int
) -> dict[str, Row]:
    """A timed row for each attempt. All must give the bits of the candidate "ours"."""
    peers = {name: candidate for name, candidate in candidates.items() if name != "ours"}
    ours = {name: _under(attempt, candidates["ours"]) for name, attempt in {CHOSEN: {}, **attempts}.items()}
    with group.channel.patiently():
        expected, *others = (_last(candidate(0)) for candidate in ours.values())
    for name, actual in zip(attempts, others, strict=True):
        if not torch.equal(actual, expected):
            assert_same_bits(actual, expected, what=name)
    times = medians(samples := time_in_graphs(group, ours | peers, calls, turns))
    peer = min(peers, key=times.__getitem__)
    about = {"peer": peer, "peer_us": times[peer], "kind": kind_of(group)}
    return {
        name: {"ours_us": times[name], **about, "samples": {"ours": samples[name], peer: samples[peer]}}
        for name in ours
    }


def trace_of(work: Callable[[], object], path: Path | None = None) -> dict[str, Any]:
    """A Chrome trace, which is kept if it has a `path`."""
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CUDA]) as profiler:
        work()
        torch.cuda.synchronize()
    with tempfile.TemporaryDirectory() as folder:
        profiler.export_chrome_trace(str(path := path or Path(folder) / "trace.json"))
        return json.loads(path.read_text())


def profile(group: Group, candidate: Callable[[int], Any]) -> list[Row]:
    """A row for each kernel of a call, the longest first. Time that it shares with the one before is not counted."""
    group.channel.set_timeout(PROFILE_TIMEOUT)
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        for call in range(PROFILED_CALLS):
            candidate(call)
    by_name, end = defaultdict(list), 0.0
    kernels = [event for event in trace_of(graph.replay)["traceEvents"] if event.get("cat") == "kernel"]
    for event in sorted(kernels, key=lambda event: event["ts"]):
        start, end = max(event["ts"], end), max(event["ts"] + event["dur"], end)
        by_name[event["name"].removeprefix("void ")[:48]].append((end - start, event["args"]))
    rows = [
        {
            "name": name,
            "launches": len(own) // PROFILED_CALLS,
            "us": round(sum(time for time, _ in own) / PROFILED_CALLS, 1),
            "blocks": torch.Size(own[0][1]["grid"]).numel(),
            "threads": torch.Size(own[0][1]["block"]).numel(),
            "registers": own[0][1]["registers per thread"],
            "shared_kib": own[0][1]["shared memory"] // 1024,
        }
        for name, own in by_name.items()
    ]
    return sorted(rows, key=lambda row: -row["us"])
