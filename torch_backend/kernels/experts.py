# mypy: disable-error-code="no-untyped-def, assignment"
"""Sums the outputs of each token's experts. `ops.experts` describes `routes` and `places`.

A leaf adds its experts' outputs in ascending id, in fp32, each first multiplied by its weight. It is rounded to the
dtype, and the leaves meet pairwise with a rounding after each add.
"""

from collections.abc import Sequence

import torch
import triton
import triton.language as tl

from samesum.core.model.spec import EXPERT_LEAVES
from samesum.core.numerics import trees
from samesum.core.numerics.constants import LEAVES
from samesum.core.numerics.formats import ceil_div
from samesum.core.numerics.trees import Sum
from samesum.torch_backend.kernels import chaining, device, launcher, norm
from samesum.torch_backend.kernels.collectives.sums import add_in_order, plan
from samesum.torch_backend.kernels.functions import negative_zero
from samesum.torch_backend.kernels.quantize import padded_width, store_row
from samesum.torch_backend.packing import packed_like

TILE = 1024
_MAX_TREE_LEVELS = tl.constexpr(EXPERT_LEAVES[-1].bit_length() - 1)
MAX_FUSED_WIDTH = 4096  # the widest row of which one block can hold all chosen experts' outputs, to fuse the norm


@triton.jit
def _sum_of_many_leaves(ids, terms, borders, DTYPE: tl.constexpr):
    """Return the sum that `_sum_of_few_leaves` would, with work that grows with the terms and not with the leaves.

    That is possible because an empty leaf changes no sum. At each level of the tree, the slot of the last term under a
    node holds that node's sum.
    """
    zero = tl.broadcast_to(negative_zero(), terms[0].shape)
    leaves = ()  # for each slot, its leaf
    sums = ()  # for each slot, the rounded sum of its node's terms up to that slot

    # Add the terms in order, and start again at each new leaf. Experts outside `borders` belong to other ranks.
    leaf = 0
    leaf_sum = zero
    for slot in tl.static_range(len(ids)):
        expert_leaf = 0
        for border in tl.static_range(1, len(borders) - 1):
            expert_leaf += (ids[slot] >= borders[border]).to(tl.int32)
        leaf_sum = tl.where(expert_leaf > leaf, zero, leaf_sum)
        is_local = (ids[slot] >= borders[0]) & (ids[slot] < borders[len(borders) - 1])
        leaf_sum = tl.where(is_local, leaf_sum + terms[slot], leaf_sum)
        leaf = tl.maximum(leaf, expert_leaf)
        leaves = leaves + (leaf,)
        sums = sums + (leaf_sum.to(DTYPE),)

    # Climb the tree. A slot in a right child adds the sum of its left sibling, and any other slot adds -0.0.
    for level in tl.static_range(_MAX_TREE_LEVELS):
        left_sibling = zero
        parent_sums = (sums[0],)  # type: ignore[misc]
        for slot in tl.static_range(1, len(ids)):
            distance = (leaves[slot] ^ leaves[slot - 1]) >> level  # 0: in the same node; 1: in siblings
            in_same_node = distance == 0
            sibling_of_new_node = tl.where(distance == 1, sums[slot - 1].to(tl.float32), zero)
            left_sibling = tl.where(in_same_node, left_sibling, sibling_of_new_node)
            parent_sums = parent_sums + ((left_sibling + sums[slot].to(tl.float32)).to(DTYPE),)
        sums = parent_sums
    return sums[len(ids) - 1]


@triton.jit
def _sum_of_few_leaves(ids, terms, borders, PLAN: tl.constexpr, DTYPE: tl.constexpr):
    """Add each leaf's fp32 terms in order, round that sum to `DTYPE`, and add the leaves along the tree of `PLAN`."""
    leaf_sums = ()
    for leaf in tl.static_range(len(borders) - 1):
        leaf_sum = tl.broadcast_to(negative_zero(), terms[0].shape)
        for slot in tl.static_range(len(ids)):
            in_leaf = (ids[slot] >= borders[leaf]) & (ids[slot] < borders[leaf + 1])
            leaf_sum = tl.where(in_leaf, leaf_sum + terms[slot], leaf_sum)
        leaf_sums = leaf_sums + (leaf_sum.to(DTYPE),)
    return add_in_order(leaf_sums, PLAN, len(borders) - 1)


@triton.jit
def _token_sum(outputs, places, routes, columns, width, borders, PLAN: tl.constexpr, CHOSEN: tl.constexpr):
    """Return these columns of the weighted sum over the experts of this program's token, in the dtype."""
    token = tl.program_id(0).to(tl.int64)
    ids = ()
    terms = ()
    for slot in tl.static_range(CHOSEN):
        sorted_row = tl.load(places + token * CHOSEN + slot).to(tl.int64)
        route = routes + token * 2 * CHOSEN + slot
        output = tl.load(outputs + sorted_row * width + columns, (columns < width) & (sorted_row >= 0)).to(tl.float32)
        ids = ids + (tl.load(route),)
        weight = tl.load(route + CHOSEN).to(tl.float32, bitcast=True)
        terms = terms + (output * weight,)
    if PLAN is None:
        total = _sum_of_many_leaves(ids, terms, borders, outputs.dtype.element_ty)
    else:
        total = _sum_of_few_leaves(ids, terms, borders, PLAN, outputs.dtype.element_ty)
    return total


@triton.jit
def _sum_experts(
    outputs, places, routes, out, width, borders, PLAN: tl.constexpr, CHOSEN: tl.constexpr, TILE: tl.constexpr
):
    """Store one tile of a token's `_token_sum`."""
    chaining.follow_and_lead()
    token = tl.program_id(0).to(tl.int64)
    columns = tl.program_id(1) * TILE + tl.arange(0, TILE)
    values = _token_sum(outputs, places, routes, columns, width, borders, PLAN, CHOSEN)
    tl.store(out + token * width + columns, values, columns < width)


@triton.jit
def _sum_experts_and_norm(
    outputs,
    places,
    routes,
    residual,
    weights,
    out,
    out_width,
    new_residual,
    width,
    borders,
    eps,
    static_scale,
    PLAN: tl.constexpr,
    CHOSEN: tl.constexpr,
    PADDED_WIDTH: tl.constexpr,
    SCHEME: tl.constexpr,
):
    """Pass a token's whole `_token_sum` through `add_and_normalise`, and store it, quantised if there is a `SCHEME`."""
    chaining.follow_and_lead()
    token = tl.program_id(0).to(tl.int64)
    columns = tl.arange(0, PADDED_WIDTH)[None, :]
    values = _token_sum(outputs, places, routes, columns, width, borders, PLAN, CHOSEN)
    values = tl.where(columns < width, values, tl.zeros_like(values))
    normed = norm.add_and_normalise(values, residual, new_residual, token * width, weights, width, eps)
    store_row(out + token * out_width, normed, width, static_scale, SCHEME)


def _tree_plan(borders: Sequence[int]) -> int | None:
    """Return the `PLAN` that adds these leaves pairwise, or None if they need `_sum_of_many_leaves`."""
    leaves = len(borders) - 1
    return plan(Sum(trees.pairwise(leaves), narrow=True), leaves) if leaves <= LEAVES else None


def sum_experts(
    outputs: torch.Tensor, places: torch.Tensor, routes: torch.Tensor, borders: Sequence[int]
) -> torch.Tensor:
    """Sum the experts' sorted `outputs` [P D] into a partial [T D], by `places` [T k] and `routes` [T 2k].

    `borders` cut this rank's expert ids into leaves.
    """
    tokens, chosen = places.shape
    width = outputs.shape[1]
    out = outputs.new_empty((tokens, width))
    launcher.run(
        _sum_experts,
        (tokens, ceil_div(width, TILE)),
        outputs,
        places,
        routes,
        out,
        width,
        tuple(borders),
        _tree_plan(borders),
        chosen,
        TILE,
        **chaining.early(),
    )
    return out


def sum_experts_norm(
    outputs: torch.Tensor,
    places: torch.Tensor,
    routes: torch.Tensor,
    borders: Sequence[int],
    residual: torch.Tensor,
    weight: torch.Tensor,
    eps: float,
    scheme: str | None,
    static_scale: torch.Tensor | None,
) -> tuple[torch.Tensor, torch.Tensor]:
    """Apply `sum_experts` and then `norm.add_norm`, with a residual [T D] and a weight [D]."""
    device.require_scheme(scheme)
    tokens, chosen = places.shape
    width = outputs.shape[1]
    padded = padded_width(width, scheme)
    if padded > MAX_FUSED_WIDTH:
        summed = sum_experts(outputs, places, routes, borders)
        return norm.add_norm(summed, residual, weight, eps, scheme, static_scale)
    out = packed_like(residual, scheme)
    new_residual = residual.new_empty(residual.shape)
    launcher.run(
        _sum_experts_and_norm,
        (tokens,),
        outputs,
        places,
        routes,
        residual.contiguous(),
        weight.contiguous(),
        out,
        out.shape[1],
        new_residual,
        width,
        tuple(borders),
        eps,
        static_scale,
        _tree_plan(borders),
        chosen,
        padded,
        scheme,
        num_warps=max(padded // 256, 1),
        **chaining.early(),
    )
    return out, new_residual
