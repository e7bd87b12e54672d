"""Copies of the KV heads that several leaves read.

In training each leaf computes such a head with a copy of its weights, and so has a gradient of its own. That keeps the
order of every sum the same at any TP size.
"""

from collections.abc import Sequence

import torch
from torch import Tensor

from samesum.core.model.shards import kv_copies
from samesum.core.numerics import trees
from samesum.core.numerics.trees import Sum
from samesum.torch_backend.comm.distributed import add_in_order
from samesum.torch_backend.ops.collectives.all_reduce import finish_wide_sum
from samesum.torch_backend.ops.gradients import Backward, Gradients, Wanted
from samesum.torch_backend.ops.library import define


def _copy_kv_heads(
    weight: Tensor,
    query_rows: int,
    projections: int,
    head_size: int,
    head_borders: Sequence[int],
    heads_per_kv: int,
    dim: int = 0,
    last_rows: int = 0,
) -> Tensor:
    weight = weight.movedim(dim, 0)
    first_kv_head = head_borders[0] // heads_per_kv
    stop_row = len(weight) - last_rows
    pieces = [weight[:query_rows]]
    for projection in weight[query_rows:stop_row].tensor_split(projections):
        for copy in kv_copies(head_borders, heads_per_kv):
            pieces.append(projection.narrow(0, head_size * (copy.kv_head - first_kv_head), head_size))
    return torch.cat([*pieces, weight[stop_row:]]).movedim(0, dim).float().contiguous()


def _backward(
    grad: Tensor,
    wanted: Wanted,
    weight_shape: torch.Size,
    query_rows: int,
    projections: int,
    head_size: int,
    head_borders: Sequence[int],
    heads_per_kv: int,
    dim: int,
    last_rows: int,
    kv_heads: int,
    group: str,
) -> Gradients:
    """Add the copies' gradients pairwise over all leaves, in fp32. A leaf that does not read a head gives -0.0."""
    grad = grad.movedim(dim, 0)
    leaves = len(head_borders) - 1
    held_rows = (weight_shape[dim] - query_rows - last_rows) // projections
    first_row = head_borders[0] // heads_per_kv * head_size if held_rows else 0
    stop_row = len(grad) - last_rows
    pieces = [grad[:query_rows]]
    for grad_projection in grad[query_rows:stop_row].tensor_split(projections):
        by_leaf = grad.new_full((leaves, kv_heads, head_size, *grad.shape[1:]), -0.0)
        for index, copy in enumerate(kv_copies(head_borders, heads_per_kv)):
            by_leaf[copy.leaf, copy.kv_head] = grad_projection.narrow(0, index * head_size, head_size)
        partial = add_in_order(by_leaf, Sum(trees.pairwise(leaves), narrow=False)).flatten(0, 1)
        pieces.append(finish_wide_sum(partial, group).narrow(0, first_row, held_rows))
    return {"weight": torch.cat([*pieces, grad[stop_row:]]).movedim(0, dim).to(wanted["weight"])}


# Takes a weight or a bias with `query_rows` rows, which it passes on, and then this rank's KV heads for each of
# `projections` projections. Each of those gets a head for each of `kv_copies(head_borders, heads_per_kv)`. The result
# is in fp32, so that its gradient is too. `head_borders` count over the query heads of all ranks of `group`, which
# have `kv_heads` KV heads in all. The rows lie along `dim`, which is 1 for an adapter's B. The `last_rows`
# are passed on too.
copy_kv_heads = define(
    "copy_kv_heads(Tensor weight, int query_rows, int projections, int head_size, int[] head_borders, "
    "int heads_per_kv, int dim=0, int last_rows=0) -> Tensor",
    cpu=_copy_kv_heads,
    fake=_copy_kv_heads,
    backward=Backward(_backward, 'int kv_heads=0, str group=""'),
)
