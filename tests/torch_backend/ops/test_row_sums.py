"""Sums over many rows keep their order, and a frozen norm's input has the gradient that a trained one's has."""

import pytest
import torch

from samesum.testing import assert_same_bits
from samesum.torch_backend import add_norm
from samesum.torch_backend.arrays import to_torch
from samesum.torch_backend.ops.rows import sum_rows
from tests.values import gaussian


@pytest.mark.gpu
@pytest.mark.parametrize(("block", "dtype"), [(16, "float32"), (128, "bfloat16")])
def test_many_rows_have_the_cpus_sum(block, dtype):
    x = to_torch(gaussian((2100, 200), dtype))
    x[:, 0] = -0.0
    expected = sum_rows.on_cpu(x, None, block, torch.float32)
    assert_same_bits(sum_rows.sum_rows(x.cuda(), None, block, torch.float32), expected)


def test_freezing_a_norm_changes_no_bit_of_its_inputs_gradient(device):
    x, residual, *grads = (to_torch(gaussian((37, 200), "bfloat16", seed), device) for seed in range(4))
    weight = to_torch(gaussian((200,), "bfloat16", 4), device)
    x.requires_grad_()
    [frozen] = torch.autograd.grad(add_norm(x, residual, weight), [x], grads)
    [trained] = torch.autograd.grad(add_norm(x, residual, weight.requires_grad_()), [x], grads)
    assert_same_bits(frozen, trained)
