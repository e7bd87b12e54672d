"""The part of `speed` that measures a training step with experts."""

import pytest

from samesum.experiments import Context
from samesum.experiments.performance import speed
from samesum.torch_backend import launch


@pytest.mark.large
def test_a_step_is_timed_against_transformers_whose_gradient_has_the_same_norm():
    [benchmark] = speed.benchmarks(Context(part="experts", device="cpu"))
    [row] = launch(benchmark.row, world_size=1)
    assert row["peer"] == "compiled transformers" and row["ours_us"] > 0
