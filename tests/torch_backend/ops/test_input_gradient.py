"""An input's gradient has the same bits whether Hopper's kernel reads the weight as it is stored, or its transpose."""

from itertools import accumulate

import pytest
import torch

from samesum.testing import assert_same_bits
from samesum.torch_backend.ops.matmuls.gradients import input_gradient

pytestmark = pytest.mark.gpu

# Each case has the rows, the input's width, each projection's outputs, the leaves, and the adapter's columns in a leaf.
CASES = {
    "ragged-leaf-of-a-head": (2100, 2056, [2000], 1, 0),
    "eight-leaves": (2100, 2048, [1024], 8, 0),
    "qkv": (2100, 2048, [2048, 512, 512], 8, 0),
    "adapted": (2100, 2056, [2048], 1, 16),
    "adapted-gate-and-up": (2100, 2048, [1024, 1024], 8, 32),
    "square-tiles": (500, 4096, [512], 2, 0),
    "narrow-tiles": (500, 2048, [512], 2, 0),
    "deep-tiles": (100, 4096, [512], 2, 0),
}


@pytest.mark.parametrize(("rows", "width", "outputs", "leaves", "rank"), CASES.values(), ids=CASES)
def test_the_copy_of_the_weight_changes_no_bit(monkeypatch, rows, width, outputs, leaves, rank):
    from samesum.torch_backend.kernels import device
    from samesum.torch_backend.kernels.backward import matmul
    from samesum.torch_backend.lora import lora_term

    if not device.is_hopper():
        pytest.skip("only Hopper's kernel reads the weight as it is stored")
    generator = torch.Generator().manual_seed(0)

    def normal(*shape):
        return torch.randn(shape, generator=generator).to("cuda", torch.bfloat16)

    grad = normal(rows, sum(outputs))
    weight = normal(sum(outputs), width)
    cuts = list(accumulate((count // leaves for count in outputs for _ in range(leaves)), initial=0))
    lora = (normal(rows, leaves * rank), normal(1, width, rank), None, [0, width]) if rank else ()
    as_stored = matmul.linear_without_transposing(grad, [weight], cuts, leaves, lora_term(*lora))
    assert as_stored is not None
    held_apart = [projection.clone() for projection in weight.split(outputs)]
    assert_same_bits(as_stored, input_gradient(grad, held_apart, cuts, leaves, *lora))
    monkeypatch.setattr(matmul, "MIN_ROWS_WITHOUT_COPY", rows + 1)
    assert_same_bits(as_stored, input_gradient(grad, [weight], cuts, leaves, *lora))
