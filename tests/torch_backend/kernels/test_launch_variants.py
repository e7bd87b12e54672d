"""A launch's `variant` stands in for Triton's description of its arguments, so it must settle that description."""

from itertools import product

import pytest
import torch

pytest.importorskip("triton")

import triton

from samesum.torch_backend.kernels import launcher
from samesum.torch_backend.kernels.hopper import matmul
from tests import sm90


def test_matmuls_of_one_variant_are_described_alike(monkeypatch):
    descriptions = {}
    launches = []

    def describe(kernel, grid, *arguments, variant, **options):
        values, *description = kernel.device_caches["sm90"][-1](*arguments, **options)
        assert all(value is argument for value, argument in zip(values.values(), arguments, strict=True))
        assert variant is not None and descriptions.setdefault(variant, description) == description
        launches.append(variant)

    monkeypatch.setattr(triton.runtime.driver, "_active", sm90.Driver(90))
    monkeypatch.setattr(launcher, "run", describe)
    shapes = product((100, 129, 500, 512, 2049, 8192), (2048, 4104), (512, 1024))
    dtypes = (torch.bfloat16, torch.float16)
    with sm90.choosing_for(90):
        for (m, n, k), leaves, dtype, n_major in product(shapes, (1, 2, 8), dtypes, (False, True)):
            x = torch.empty(m, k, dtype=dtype)
            weight = x.new_empty((k, n) if n_major else (n, k))
            matmul.multiply(x, weight, None, range(0, k + 1, k // leaves), None, [x.new_empty(m, n)], n_major=n_major)
    assert 20 < len(descriptions) < len(launches) / 2
