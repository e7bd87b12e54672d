"""The part of `speed` that measures the gated delta layer."""

from unittest import SkipTest

import pytest

from samesum.experiments import Context
from samesum.experiments.benchmarks import delta
from samesum.experiments.performance import speed
from samesum.torch_backend import launch


@pytest.mark.large
def test_the_kernels_are_timed_and_a_missing_baseline_is_named(monkeypatch):
    benchmarks = list(speed.benchmarks(Context(part="delta", device="cpu")))
    ours = [
        benchmark.row for benchmark in benchmarks if benchmark.kernel in ("delta-kernels", "delta-forward-backward")
    ]
    [rows] = launch(lambda group: [row(group) for row in ours], world_size=1)
    assert len(rows) == 3 and all(row["value"] > 0 for row in rows)

    monkeypatch.setattr(delta, "find_spec", lambda name: None)
    for benchmark in benchmarks[len(ours) :]:
        with pytest.raises(SkipTest, match="flash-linear-attention"):
            benchmark.row(None)
