# mypy: disable-error-code="no-untyped-def, assignment"
"""The sum of the experts' outputs. `ops.experts` has the shapes.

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
from samesum.torch_backend.kernels.quantize import padded_width, store_part
from samesum.torch_backend.packing import packed_like

TILE = 1024
_MOST_LEVELS = tl.constexpr(EXPERT_LEAVES[-1].bit_length() - 1)
WIDEST_ROW = 4096  # of which one block holds all chosen experts' outputs


@triton.jit
def _sum_of_many_leaves(ids, terms, borders, DTYPE: tl.constexpr):
    """An empty leaf changes no sum, so the work follows the terms. The last term under a node holds that node's sum."""
    zero, leaves, sums = tl.broadcast_to(negative_zero(), terms[0].shape), (), ()
    leaf, chain = 0, zero
    for slot in tl.static_range(len(ids)):
        own = 0
        for later in tl.static_range(1, len(borders) - 1):
            own += (ids[slot] >= borders[later]).to(tl.int32)
        chain = tl.where(own > leaf, zero, chain)
        chain = tl.where(
            (ids[slot] >= borders[0]) & (ids[slot] < borders[len(borders) - 1]), chain + terms[slot], chain
        )
        leaf = tl.maximum(leaf, own)
        leaves, sums = leaves + (leaf,), sums + (chain.to(DTYPE),)
    for level in tl.static_range(_MOST_LEVELS):
        left, joined = zero, (sums[0],)  # type: ignore[misc]
        for slot in tl.static_range(1, len(ids)):
            apart = (leaves[slot] ^ leaves[slot - 1]) >> level  # 0: in one node; 1: in siblings
            left = tl.where(apart == 0, left, tl.where(apart == 1, sums[slot - 1].to(tl.float32), zero))
            joined = joined + ((left + sums[slot].to(tl.float32)).to(DTYPE),)
        sums = joined
    return sums[len(ids) - 1]


@triton.jit
def _sum_of_few_leaves(ids, terms, borders, PLAN: tl.constexpr, DTYPE: tl.constexpr):
    leaves = ()
    for leaf in tl.static_range(len(borders) - 1):
        total = tl.broadcast_to(negative_zero(), terms[0].shape)
        for slot in tl.static_range(len(ids)):
            total = tl.where((ids[slot] >= borders[leaf]) & (ids[slot] < borders[leaf + 1]), total + terms[slot], total)
        leaves = leaves + (total.to(DTYPE),)
    return add_in_order(leaves, PLAN, len(borders) - 1)


@triton.jit
def _token_sum(outputs, places, routes, columns, width, borders, PLAN: tl.constexpr, CHOSEN: tl.constexpr):
    token, ids, terms = tl.program_id(0).to(tl.int64), (), ()
    for slot in tl.static_range(CHOSEN):
        place, route = tl.load(places + token * CHOSEN + slot).to(tl.int64), routes + token * 2 * CHOSEN + slot
        output = tl.load(outputs + place * width + columns, (columns < width) & (place >= 0)).to(tl.float32)
        ids = ids + (tl.load(route),)
        terms = terms + (output * tl.load(route + CHOSEN).to(tl.float32, bitcast=True),)
    if PLAN is None:
        whole = _sum_of_many_leaves(ids, terms, borders, outputs.dtype.element_ty)
    else:
        whole = _sum_of_few_leaves(ids, terms, borders, PLAN, outputs.dtype.element_ty)
    return whole


@triton.jit
def _sum_experts(
    outputs, places, routes, out, width, borders, PLAN: tl.constexpr, CHOSEN: tl.constexpr, TILE: tl.constexpr
):
    chaining.follow_and_lead()
    token, columns = tl.program_id(0).to(tl.int64), tl.program_id(1) * TILE + tl.arange(0, TILE)
    values = _token_sum(outputs, places, routes, columns, width, borders, PLAN, CHOSEN)
    tl.store(out + token * width + columns, values, columns < width)


@triton.jit
def _sum_experts_and_norm(
    outputs, places, routes, residual, weights, out, out_width, sums, width, borders, eps, static,
    PLAN: tl.constexpr, CHOSEN: tl.constexpr, PADDED: tl.constexpr, SCHEME: tl.constexpr,
):  # fmt: skip
    chaining.follow_and_lead()
    token, columns = tl.program_id(0).to(tl.int64), tl.arange(0, PADDED)[None, :]
    values = _token_sum(outputs, places, routes, columns, width, borders, PLAN, CHOSEN)
    values = tl.where(columns < width, values, tl.zeros_like(values))
    normed = norm.add_and_normalise(values, residual, sums, token * width, weights, width, eps)
    store_part(out + token * out_width, normed, 0, width, width, 0, static, None, SCHEME)


def _tree(borders: Sequence[int]) -> int | None:
    leaves = len(borders) - 1
    return plan(Sum(trees.pairwise(leaves), narrow=True), leaves) if leaves <= LEAVES else None


def sum_experts(
    outputs: torch.Tensor, places: torch.Tensor, routes: torch.Tensor, borders: Sequence[int]
) -> torch.Tensor:
    (tokens, chosen), width = places.shape, outputs.shape[1]
    out = outputs.new_empty((tokens, width))
    arguments = (outputs, places, routes, out, width, tuple(borders), _tree(borders), chosen, TILE)
    launcher.run(_sum_experts, (tokens, ceil_div(width, TILE)), *arguments, **chaining.early())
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
    static: torch.Tensor | None,
) -> tuple[torch.Tensor, torch.Tensor]:
    device.require_scheme(scheme)
    (tokens, chosen), width = places.shape, outputs.shape[1]
    if (padded := padded_width(width, scheme)) > WIDEST_ROW:
        return norm.add_norm(sum_experts(outputs, places, routes, borders), residual, weight, eps, scheme, static)
    out, sums = packed_like(residual, scheme), residual.new_empty(residual.shape)
    launcher.run(
        _sum_experts_and_norm, (tokens,),
        outputs, places, routes, residual.contiguous(), weight.contiguous(), out, out.shape[1], sums, width,
        tuple(borders), eps, static, _tree(borders), chosen, padded, scheme, num_warps=max(padded // 256, 1),
        **chaining.early(),
    )  # fmt: skip
    return out, sums
