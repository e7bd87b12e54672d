import numpy as np
import pytest

from samesum.core.serving.sampling import SamplingParams, samplings
from samesum.jax_reference import ieee
from samesum.jax_reference.model import layers
from samesum.torch_backend import ops
from samesum.torch_backend.arrays import to_torch
from samesum.torch_backend.runtime.sampling import sample


@pytest.mark.parametrize(
    ("temperature", "top_p", "expected"),
    [
        (1, 1, [0.1, 0.4, 0.2, 0.2, 0.1]),
        (0.5, 1, [1, 16, 4, 4, 1]),
        (1, 0.5, [0, 2, 1, 1, 0]),
        (1, 0.3, [0, 1, 0, 0, 0]),
    ],
)
def test_samples_follow_the_distribution_and_ties_stay_in_the_nucleus(device, temperature, top_p, expected):
    count, expected = 4000, np.array(expected) / sum(expected)
    logits = np.tile(np.log(np.array([0.1, 0.4, 0.2, 0.2, 0.1], np.float32)), (count, 1))
    draws = np.array(
        [
            each.draw(3)
            for each in samplings([(1, 2)] * count, [SamplingParams(temperature=temperature, top_p=top_p)] * count)
        ]
    )
    on_device = to_torch(logits, device)
    tokens = sample(on_device, ops.best_logit(on_device, 0), to_torch(draws, device), nucleus=top_p < 1).tolist()
    with ieee.float64_on_cpu():
        assert tokens == layers.sample(logits.astype(np.float64), np.zeros(count, int), draws).tolist()
    assert (abs(np.bincount(tokens, minlength=5) / count - expected) <= 4 * np.sqrt(expected / count)).all()
