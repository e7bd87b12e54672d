"""Copies of an adapter's A, for a matrix whose parts each act as a projection in the backward pass."""

from collections.abc import Sequence

import torch
from torch import Tensor

from samesum.torch_backend.ops.gradients import Backward, Gradients, Wanted
from samesum.torch_backend.ops.library import define


def _repeated(x: Tensor, counts: Sequence[int]) -> Tensor:
    """Cut dimension 1 into a block for each count, and repeat each block so often."""
    blocks = x.tensor_split(len(counts), dim=1)
    return torch.cat([block for block, count in zip(blocks, counts, strict=True) for _ in range(count)], dim=1)


def _repeat_projections(a: Tensor, scales: Tensor, counts: Sequence[int]) -> tuple[Tensor, Tensor]:
    return _repeated(a, counts).float(), _repeated(scales, counts)


def _backward(grad_repeated_a: Tensor, wanted: Wanted, counts: Sequence[int]) -> Gradients:
    """Add each projection's copies from left to right, from the first, in fp32."""
    copies = iter(grad_repeated_a.tensor_split(sum(counts), dim=1))
    totals = []
    for count in counts:
        total = next(copies)
        for _ in range(count - 1):
            total = total + next(copies)
        totals.append(total)
    return {"a": torch.cat(totals, dim=1).to(wanted["a"])}


# Takes A [S P*R K] and the scales [S P], and gives each of the P projections so many copies. The copies of A are in
# fp32, so that their gradient is too.
repeat_projections = define(
    "repeat_projections(Tensor a, Tensor scales, int[] counts) -> (Tensor repeated_a, Tensor repeated_scales)",
    cpu=_repeat_projections,
    fake=_repeat_projections,
    backward=Backward(_backward),
)
