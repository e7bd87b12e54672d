"""What all matmuls share. On a CPU they have the `exact` arithmetic, which sums a chain in float64."""

from collections.abc import Iterator, Sequence
from itertools import pairwise
from typing import Any

import torch
from torch import Tensor

from samesum.core.adapters.adapter import NO_ADAPTER
from samesum.core.numerics import trees
from samesum.core.numerics.trees import Sum
from samesum.torch_backend.comm.distributed import add_in_order
from samesum.torch_backend.lora import LoraTerm
from samesum.torch_backend.ops.library import triton_form

WEIGHT_TILE = 1 << 18  # elements of a weight that are widened at a time, to stay in the processor's cache

# The last arguments of each matmul that takes an adapter. They are the fields of a `LoraTerm`.
LORA_ARGUMENTS = "Tensor? lora_h=None, Tensor? lora_b=None, Tensor? lora_slots=None, int[]? lora_cuts=None"

_matmul_kernel = triton_form("matmul", "linear")


def exact_product(x: Tensor, weight: Tensor) -> Tensor:
    """Multiply [... K] by a weight [N K] as one chain, into fp32 [... N]. A zero comes out as +0."""
    wide = x.double()
    rows_at_once = max(WEIGHT_TILE // max(weight.shape[1], 1), 64)
    return torch.cat([(wide @ rows.double().T).float() for rows in weight.split(rows_at_once)], dim=-1) + 0.0


def flat_rows(x: Tensor) -> Tensor:
    """Reshape [... n] to [rows n], even if it is empty."""
    return x if x.dim() == 2 else x.reshape(x.shape[:-1].numel(), x.shape[-1])


def rows_by_slot(slots: Tensor | None, start: int, stop: int) -> Iterator[tuple[int, Tensor]]:
    """For each adapter that some rows from `start` to `stop` have, yield its index in A and B, and those rows."""
    rows = torch.arange(start, stop)
    row_slots = torch.ones_like(rows) if slots is None else slots[start:stop]
    for slot in row_slots.unique().tolist():
        if slot != NO_ADAPTER:
            yield slot - 1, rows[row_slots == slot]


def continued(chain: Tensor, lora: LoraTerm | None, leaf: int = 0) -> Tensor:
    """Continue a leaf's fp32 chain [... N] over h B^T. The products are summed in float64, and rounded with it."""
    if lora is None:
        return chain
    total = flat_rows(chain).double()
    h = flat_rows(lora.h).unflatten(1, (-1, len(lora.cuts) - 1, lora.b.shape[2]))[:, leaf]
    for slot_index, rows in rows_by_slot(lora.slots, 0, len(total)):
        for projection, (start, stop) in enumerate(pairwise(lora.cuts)):
            total[rows, start:stop] += h[rows, projection].double() @ lora.b[slot_index, start:stop].double().T
    return total.float().view(chain.shape) + 0.0


def join_leaves(leaves: Tensor, bias: Tensor | None, dtype: torch.dtype) -> Tensor:
    """Add the bias to the first of the fp32 leaves, round each to `dtype`, and add them pairwise in that dtype."""
    if bias is not None:
        leaves[0] += bias
    return add_in_order(leaves.to(dtype), Sum(trees.pairwise(len(leaves)), narrow=True))


def product_in_leaves(
    x: Tensor, weight: Tensor, bias: Tensor | None, borders: Sequence[int], lora: LoraTerm | None = None
) -> Tensor:
    """Multiply [... K] by a weight [N K], with a chain between each two `borders`. An empty chain is -0.0."""
    if x.is_cuda:
        return _matmul_kernel(x, weight, bias, borders, lora)
    leaves = x.new_full((len(borders) - 1, *x.shape[:-1], len(weight)), -0.0, dtype=torch.float32)
    for leaf, (start, stop) in enumerate(pairwise(borders)):
        if stop > start:
            leaves[leaf] = continued(exact_product(x[..., start:stop], weight[:, start:stop]), lora, leaf)
    return join_leaves(leaves, bias, x.dtype)


def product_like(x: Tensor, weight: Tensor, dtype: torch.dtype | None = None) -> Tensor:
    """Return an empty tensor with the shape of a product. Its dtype defaults to that of x."""
    return x.new_empty((*x.shape[:-1], weight.shape[0]), dtype=dtype)


def rounded_like(x: Tensor, parameter: Any) -> Any:
    """Round a weight or a bias to the dtype of x. None stays None."""
    return parameter if parameter is None or parameter.dtype == x.dtype else parameter.to(x.dtype)
