"""NumPy's steps for small tensors give the bits of PyTorch's."""

import numpy as np
import pytest
import torch

from samesum.testing import assert_same_bits
from samesum.torch_backend.ops import functions, small_functions


def awkward(seed):
    """Return fp32 [64 100]: rows of any bits, of special and whole numbers, and of Gaussians at many scales."""
    rng = np.random.default_rng(seed)
    x = (rng.standard_normal((64, 100)) * 2.0 ** rng.integers(-12, 8, (64, 1))).astype(np.float32)
    x[:8] = rng.integers(0, 1 << 32, (8, 100), np.uint32).view(np.float32)
    x[8] = rng.choice([np.inf, -np.inf, np.nan, 0.0, -0.0, 1e-45, -126, -126.5, -127, 127.5, 128], 100)
    x[9] = rng.integers(-260, 260, 100) / 2
    x[10] *= 2.0**-70
    x[11] = -0.0
    return torch.from_numpy(x)


@pytest.mark.parametrize(
    ("function", "tensors", "others"),
    [
        (functions.exp2, 1, ()),
        (functions.instruction_exp2, 1, ()),
        (functions.fma, 3, ()),
        (functions.inverse_rms, 1, (1e-5,)),
        (functions.inverse_rms, 1, (0.0,)),
    ],
)
def test_a_small_tensor_gets_the_bits_of_a_large_one(function, tensors, others, monkeypatch):
    arguments = [*map(awkward, range(tensors)), *others]
    assert small_functions.is_small(arguments[0])
    in_numpy = function(*arguments)
    monkeypatch.setattr(small_functions, "MOST_ELEMENTS", 0)
    assert_same_bits(in_numpy, function(*arguments))


def test_a_small_fma_rounds_once():
    """The product is 2^-24 - 2^-70. In float64 the sum would become a tie, and then round up to even."""
    a, b, c = torch.tensor([[1 + 2**-23], [2**-24 - 2**-47], [1 + 2**-23]])
    assert functions.fma(a, b, c).item() == 1 + 2**-23
