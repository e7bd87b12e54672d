"""Times our kernels with other choices than their usual ones, such as other tiles, and profiles a call."""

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

# An attempt maps dotted names within `torch_backend` to the values that replace them while a candidate runs.
Attempt = Mapping[str, Any]


def _under(attempt: Attempt, candidate: Callable[[int], Any]) -> Callable[[int], Any]:
    """Wrap a candidate so that it runs with the attempt's replacements."""

    def call(number: int) -> Any:
        with ExitStack() as stack:
            for name, value in attempt.items():
                stack.enter_context(mock.patch(f"samesum.torch_backend.{name}", value))
            return candidate(number)

    return call


def _last_tensor(result: Any) -> torch.Tensor:
    return result[-1] if isinstance(result, tuple) else result


def compare_attempts(
    group: Group, candidates: Candidates, calls: int, attempts: Mapping[str, Attempt], turns: int
) -> dict[str, Row]:
    """Time the candidate "ours" as it is and under each attempt, and return a row for each by name.

    Every attempt must give the same bits. The baseline is the fastest of the other candidates.
    """
    baselines = {name: candidate for name, candidate in candidates.items() if name != "ours"}
    ours = {name: _under(attempt, candidates["ours"]) for name, attempt in {CHOSEN: {}, **attempts}.items()}
    with group.channel.patiently():
        expected, *others = (_last_tensor(candidate(0)) for candidate in ours.values())
    for name, actual in zip(attempts, others, strict=True):
        if not torch.equal(actual, expected):
            assert_same_bits(actual, expected, what=name)
    samples = time_in_graphs(group, ours | baselines, calls, turns)
    times = medians(samples)
    baseline = min(baselines, key=times.__getitem__)
    about = {"peer": baseline, "peer_us": times[baseline], "kind": kind_of(group)}
    return {
        name: {"ours_us": times[name], **about, "samples": {"ours": samples[name], baseline: samples[baseline]}}
        for name in ours
    }


def trace_of(work: Callable[[], object], path: Path | None = None) -> dict[str, Any]:
    """Run `work` under the CUDA profiler, and return its Chrome trace. With a `path`, the trace is also saved."""
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CUDA]) as profiler:
        work()
        torch.cuda.synchronize()
    with tempfile.TemporaryDirectory() as folder:
        path = path or Path(folder) / "trace.json"
        profiler.export_chrome_trace(str(path))
        return json.loads(path.read_text())


def _kernel_row(name: str, launches: list[tuple[float, dict[str, Any]]]) -> Row:
    """Summarise a kernel's launches, each given as its microseconds and its arguments in the trace."""
    _, first_launch = launches[0]
    return {
        "name": name,
        "launches": len(launches) // PROFILED_CALLS,
        "us": round(sum(time for time, _ in launches) / PROFILED_CALLS, 1),
        "blocks": torch.Size(first_launch["grid"]).numel(),
        "threads": torch.Size(first_launch["block"]).numel(),
        "registers": first_launch["registers per thread"],
        "shared_kib": first_launch["shared memory"] // 1024,
    }


def profile(group: Group, candidate: Callable[[int], Any]) -> list[Row]:
    """Return a row for each kernel of a call, the longest first.

    Time in which a kernel overlaps an earlier one is not counted again.
    """
    group.channel.set_timeout(PROFILE_TIMEOUT)
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        for call in range(PROFILED_CALLS):
            candidate(call)
    kernels = [event for event in trace_of(graph.replay)["traceEvents"] if event.get("cat") == "kernel"]
    launches_by_name = defaultdict(list)
    end = 0.0
    for event in sorted(kernels, key=lambda event: event["ts"]):
        start = max(event["ts"], end)
        end = max(event["ts"] + event["dur"], end)
        name = event["name"].removeprefix("void ")[:48]
        launches_by_name[name].append((end - start, event["args"]))
    rows = [_kernel_row(name, launches) for name, launches in launches_by_name.items()]
    return sorted(rows, key=lambda row: -row["us"])
