"""The part of `speed` that measures a training step with experts."""

import pytest

from samesum.experiments import Context
from samesum.experiments.performance import speed
from samesum.torch_backend import launch


@pytest.mark.large
@pytest.mark.parametrize("model", ["tiny-moe", "tiny-latent"])
def test_a_step_is_timed_against_transformers_whose_gradient_has_the_same_norm(model):
    benchmarks = speed.benchmarks(Context(part="experts", device="cpu"))
    [benchmark] = (benchmark for benchmark in benchmarks if benchmark.case.startswith(model))
    [row] = launch(benchmark.row, world_size=1)
    assert row["peer"] == "compiled transformers" and row["ours_us"] > 0
