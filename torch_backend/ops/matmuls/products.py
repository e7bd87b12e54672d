"""What all matmuls share. On a CPU they have the `exact` arithmetic, which sums a chain in float64."""

import threading
from collections.abc import Iterator, Sequence
from functools import lru_cache
from itertools import pairwise
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import linear

from samesum.core.adapters.adapter import NO_ADAPTER
from samesum.core.numerics import trees
from samesum.core.numerics.formats import next_power_of_two
from samesum.core.numerics.trees import Sum
from samesum.torch_backend.comm.distributed import add_in_order
from samesum.torch_backend.lora import LoraTerm
from samesum.torch_backend.ops.library import triton_form

WEIGHT_TILE = 1 << 18  # elements of a chain's weights that are widened at a time, to stay in the processor's cache

# The last arguments of each matmul that takes an adapter. They are the fields of a `LoraTerm`.
LORA_ARGUMENTS = "Tensor? lora_h=None, Tensor? lora_b=None, Tensor? lora_slots=None, int[]? lora_cuts=None"

_matmul_kernel = triton_form("matmul", "linear")


@lru_cache(maxsize=16)
def _room(thread: int, size: int) -> Tensor:
    """Return float64 room for a thread's widened tiles. Fresh memory for each would cost more than its product."""
    with torch.inference_mode(False):  # or no later call outside that mode could write to it
        return torch.empty(size, dtype=torch.float64, device="cpu")


def _widened(rows: Tensor) -> Tensor:
    """Convert a tile of a weight to float64. The result may be overwritten by this thread's next call."""
    if rows.dtype == torch.float64 or not rows.is_cpu or rows.stride(1) != 1:
        return rows.double()
    room = _room(threading.get_ident(), max(next_power_of_two(rows.numel()), WEIGHT_TILE))
    return room.as_strided(rows.shape, (rows.shape[1], 1)).copy_(rows.detach() if rows.requires_grad else rows)


def _exact_leaves(x: Tensor, weight: Tensor, lengths: Sequence[int]) -> Tensor:
    """Multiply [... K] by a weight [N K] as chains of these lengths, into fp32 [chains ... N]. A zero is +0."""
    x_parts = x.double().split_with_sizes(lengths, dim=-1)

    def tile_chains(rows: Tensor) -> Tensor:
        """Widen whole rows, which lie together in memory, and only then cut them."""
        weight_parts = _widened(rows).split_with_sizes(lengths, dim=1)
        return torch.stack([linear(*parts).float() for parts in zip(x_parts, weight_parts, strict=True)])

    rows_at_once = max(WEIGHT_TILE // max(*lengths, 1), 64)
    if weight.shape[0] <= rows_at_once:
        return tile_chains(weight).add_(0.0)
    return torch.cat([tile_chains(rows) for rows in weight.split(rows_at_once)], dim=-1).add_(0.0)


def exact_product(x: Tensor, weight: Tensor) -> Tensor:
    """Multiply [... K] by a weight [N K] as one chain, into fp32 [... N]. A zero comes out as +0."""
    wide = x.double()
    rows_at_once = max(WEIGHT_TILE // max(weight.shape[1], 1), 64)
    return torch.cat([linear(wide, _widened(rows)).float() for rows in weight.split(rows_at_once)], dim=-1).add_(0.0)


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
    terms = leaves.to(dtype)
    while terms.shape[0] % 2 == 0:  # PyTorch adds in fp32, and rounds to the dtype
        terms = terms[0::2] + terms[1::2]
    return add_in_order(terms, Sum(trees.pairwise(terms.shape[0]), narrow=True))


def product_in_leaves(
    x: Tensor, weight: Tensor, bias: Tensor | None, borders: Sequence[int], lora: LoraTerm | None = None
) -> Tensor:
    """Multiply [... K] by a weight [N K], with a chain between each two `borders`. An empty chain is -0.0."""
    if x.is_cuda:
        return _matmul_kernel(x, weight, bias, borders, lora)
    if len(borders) == 2 and borders[0] == 0 < borders[1] == x.shape[-1]:
        chain = continued(exact_product(x, weight), lora)
        return (chain if bias is None else chain + bias).to(x.dtype)
    lengths = [stop - start for start, stop in pairwise(borders)]
    columns = slice(borders[0], borders[-1])
    leaves = _exact_leaves(x[..., columns], weight[:, columns], lengths)
    for leaf, length in enumerate(lengths):
        if not length:
            leaves[leaf] = -0.0
        elif lora is not None:
            leaves[leaf] = continued(leaves[leaf], lora, leaf)
    return join_leaves(leaves, bias, x.dtype)


def product_like(x: Tensor, weight: Tensor, dtype: torch.dtype | None = None) -> Tensor:
    """Return an empty tensor with the shape of a product. Its dtype defaults to that of x."""
    return x.new_empty((*x.shape[:-1], weight.shape[0]), dtype=dtype)


def rounded_like(x: Tensor, parameter: Any) -> Any:
    """Round a weight or a bias to the dtype of x. None stays None."""
    return parameter if parameter is None or parameter.dtype == x.dtype else parameter.to(x.dtype)
