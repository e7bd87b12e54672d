"""The first of LoRA's two products, which takes each row down to its adapter's rank.

`torch_backend.lora` has the shapes.
"""

from collections.abc import Sequence
from itertools import pairwise

import torch
from torch import Tensor

from samesum.torch_backend.ops.gradients import Backward
from samesum.torch_backend.ops.library import define, triton_form
from samesum.torch_backend.ops.matmuls.products import exact_product, flat_rows, rows_by_slot


def _on_cpu(
    x: Tensor, a: Tensor, scales: Tensor, slots: Tensor | None, borders: Sequence[int], bounds: Tensor | None = None
) -> Tensor:
    h = _h_like(x, a, scales, slots, borders, bounds).zero_()
    row_borders = [0, len(flat_rows(x))] if bounds is None else bounds.tolist()
    experts = len(row_borders) - 1
    for expert, (start, stop) in enumerate(pairwise(row_borders)):
        for slot_index, rows in rows_by_slot(slots, start, stop):
            inputs = flat_rows(x)[rows]
            expert_a = a[slot_index].chunk(experts)[expert].to(x.dtype)
            chains = [
                exact_product(inputs[:, first:last], expert_a[:, first:last]) for first, last in pairwise(borders)
            ]
            expert_scales = scales[slot_index].chunk(experts)[expert]
            by_scale = torch.cat(chains, dim=1).unflatten(1, (len(expert_scales), -1))
            flat_rows(h)[rows] = (by_scale * expert_scales[:, None]).flatten(1).to(x.dtype)
    return h


def _h_like(
    x: Tensor, a: Tensor, scales: Tensor, slots: Tensor | None, borders: Sequence[int], bounds: Tensor | None = None
) -> Tensor:
    experts = 1 if bounds is None else len(bounds) - 1
    return x.new_empty((*x.shape[:-1], (len(borders) - 1) * (a.shape[1] // experts)))


# Gives h = round(scale * x A^T) for each row's own adapter: [... K], A [S M K] -> [... chains*M]. There is a chain
# between each two `borders` of K, and an empty one is zero. The scales [S G] divide h's columns into G equal runs. A
# wider A is first rounded to the dtype of x. A row with no adapter gets zeros.
#
# With `bounds`, the rows are sorted by expert as in `grouped_linear`, A is [S E*M K] and the scales are [S E*G]. The
# rows after the last bound, and their slots, may hold anything.
#
# To autograd h is a constant. The matmul that takes it also takes A, and gives the gradients that pass through h.
lora_shrink = define(
    "lora_shrink(Tensor x, Tensor a, Tensor scales, Tensor? slots, int[] borders, Tensor? bounds=None) -> Tensor",
    cpu=_on_cpu,
    cuda=triton_form("lora_shrink", "lora_shrink"),
    fake=_h_like,
    backward=Backward(lambda: {}),
)
