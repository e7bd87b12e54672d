# mypy: disable-error-code="no-untyped-def, assignment"
"""Routing, sorting tokens by expert, and the sum of the experts' outputs. `ops.experts` has the shapes.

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
from samesum.core.numerics.formats import ceil_div, next_power_of_two
from samesum.core.numerics.trees import Sum
from samesum.torch_backend.kernels import chaining, launcher, norm
from samesum.torch_backend.kernels.collectives.sums import add_in_order, plan
from samesum.torch_backend.kernels.functions import LOG2_E, exp2, negative_zero, pairwise_sum
from samesum.torch_backend.kernels.quantize import padded_width, store_part
from samesum.torch_backend.kernels.softmax import ranking_keys
from samesum.torch_backend.packing import packed_like

TILE = 1024
FEW_TOKENS = 8  # up to here, routing all tokens in each program is faster than three kernels
_MOST_LEVELS = tl.constexpr(EXPERT_LEAVES[-1].bit_length() - 1)
WIDEST_ROW = 4096  # of which one block holds all chosen experts' outputs
_LEAST_KEY = tl.constexpr(-(2**63))


@triton.jit
def _choose(x, ids, experts, scale, CHOSEN: tl.constexpr, NORMALISED: tl.constexpr):
    """Logits [rows, 2^k] -> which experts a row takes, and their weights' bits."""
    keys = ranking_keys(x, ids)
    taken = keys != keys
    for _ in range(CHOSEN):
        left = tl.where(taken | (ids >= experts), _LEAST_KEY, keys)
        taken |= left == tl.max(left, axis=1, keep_dims=True)
    terms = exp2((x - tl.max(x, axis=1, keep_dims=True)) * LOG2_E, False)
    weights = tl.div_rn(terms, pairwise_sum(tl.where(taken, terms, 0.0) if NORMALISED else terms)) * scale
    return taken, weights.to(tl.int32, bitcast=True)


@triton.jit
def _route(logits, real, routes, experts, scale, CHOSEN: tl.constexpr, NORMALISED: tl.constexpr, PADDED: tl.constexpr):
    chaining.follow_and_lead()
    row, ids = tl.program_id(0).to(tl.int64), tl.arange(0, PADDED)[None, :]
    x = tl.load(logits + row * experts + ids, ids < experts, other=-float("inf"))
    taken, weights = _choose(x, ids, experts, scale, CHOSEN, NORMALISED)
    slots = routes + row * 2 * CHOSEN + tl.cumsum(taken.to(tl.int32), axis=1) - 1
    tl.store(slots, tl.where(tl.load(real + row) != 0, ids, -1), taken)
    tl.store(slots + CHOSEN, weights, taken)


@triton.jit(do_not_specialize=["tokens", "first", "count"])
def _route_and_spread(
    logits, real, x, routes, places, bounds, out, tokens, experts, first, count, width, scale,
    CHOSEN: tl.constexpr, NORMALISED: tl.constexpr, ROWS: tl.constexpr, PADDED: tl.constexpr, WIDE: tl.constexpr,
):  # fmt: skip
    """The three kernels in one, for a few tokens. A program routes them all, and then copies one pair's row."""
    chaining.follow_and_lead()
    token, slot, columns = tl.program_id(0), tl.program_id(1), tl.arange(0, WIDE)
    values = tl.load(x + token * width + columns, columns < width)
    rows, ids = tl.arange(0, ROWS)[:, None], tl.arange(0, PADDED)[None, :]
    is_real = tl.load(real + rows, rows < tokens, other=0) != 0
    own = tl.load(logits + rows * experts + ids, (rows < tokens) & (ids < experts), other=-float("inf"))
    taken, weights = _choose(own, ids, experts, scale, CHOSEN, NORMALISED)
    held = (ids >= first) & (ids < first + count)
    ours = (taken & is_real & held).to(tl.int32)
    is_pair = taken & (rows == token) & (tl.cumsum(taken.to(tl.int32), axis=1) == slot + 1)
    expert = tl.sum(tl.where(is_pair, ids, 0))
    place = tl.sum(tl.where((ids < expert) | ((ids == expert) & (rows < token)), ours, 0))
    is_routed = tl.load(real + token) != 0
    is_ours = is_routed & (expert >= first) & (expert < first + count)
    tl.store(out + place * width + columns, values, (columns < width) & is_ours)
    tl.store(places + token * CHOSEN + slot, tl.where(is_ours, place, -1))
    tl.store(routes + token * 2 * CHOSEN + slot, tl.where(is_routed, expert, -1))
    tl.store(routes + (token * 2 + 1) * CHOSEN + slot + 0 * (rows + ids), weights, is_pair)
    if token + slot == 0:
        tl.store(bounds, 0)
        tl.store(bounds + 1 + ids - first, tl.cumsum(tl.sum(ours, axis=0, keep_dims=True), axis=1), held)


@triton.jit
def _pair_ids(routes, index, pairs, CHOSEN: tl.constexpr):
    return tl.load(routes + index // CHOSEN * 2 * CHOSEN + index % CHOSEN, index < pairs, other=-1)


@triton.jit(do_not_specialize=["pairs", "first", "count"])
def _sort_pairs(routes, places, bounds, pairs, first, count, CHOSEN: tl.constexpr, TILE: tl.constexpr):
    """A program for each expert. The first also marks the pairs that are not ours."""
    chaining.follow_and_lead()
    expert, earlier = tl.program_id(0), tl.zeros((TILE,), tl.int32)
    for start in range(0, pairs, TILE):
        ids = _pair_ids(routes, start + tl.arange(0, TILE), pairs, CHOSEN) - first
        earlier += ((ids >= 0) & (ids < expert)).to(tl.int32)
    place = tl.sum(earlier)
    tl.store(bounds, 0, expert == 0)
    for start in range(0, pairs, TILE):
        index = start + tl.arange(0, TILE)
        ids = _pair_ids(routes, index, pairs, CHOSEN) - first
        foreign = (ids < 0) | (ids >= count)
        ours = ((ids == expert) & ~foreign).to(tl.int32)
        written = (index < pairs) & tl.where(foreign, expert == 0, ours != 0)
        tl.store(places + index, tl.where(foreign, -1, place + tl.cumsum(ours, axis=0) - 1), written)
        place += tl.sum(ours)
    tl.store(bounds + expert + 1, place)


@triton.jit
def _spread(x, places, out, width, CHOSEN: tl.constexpr, TILE: tl.constexpr):
    chaining.follow_and_lead()
    token, columns = tl.program_id(0).to(tl.int64), tl.program_id(1) * TILE + tl.arange(0, TILE)
    values = tl.load(x + token * width + columns, columns < width)
    for slot in tl.static_range(CHOSEN):
        place = tl.load(places + token * CHOSEN + slot).to(tl.int64)
        tl.store(out + place * width + columns, values, (columns < width) & (place >= 0))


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


def route(logits: torch.Tensor, real: torch.Tensor, chosen: int, normalised: bool, scale: float) -> torch.Tensor:
    (tokens, experts), routes = logits.shape, logits.new_empty((len(logits), 2 * chosen), dtype=torch.int32)
    launcher.run(
        _route, (tokens,), logits.contiguous(), real, routes, experts, scale, chosen, normalised,
        next_power_of_two(experts), num_warps=1, **chaining.early(),
    )  # fmt: skip
    return routes


def sort_pairs(routes: torch.Tensor, first: int, count: int) -> tuple[torch.Tensor, torch.Tensor]:
    places, bounds = routes.new_empty((len(routes), routes.shape[1] // 2)), routes.new_empty(max(count, 1) + 1)
    tile = TILE if len(routes) <= 512 else 8 * TILE
    arguments = (routes, places, bounds, places.numel(), first, count, places.shape[1], tile)
    launcher.run(_sort_pairs, (len(bounds) - 1,), *arguments, num_warps=tile // 256, **chaining.early())
    return places, bounds


def spread(x: torch.Tensor, places: torch.Tensor, most: int) -> torch.Tensor:
    (tokens, width), out = x.shape, x.new_empty((len(x) * most, x.shape[1]))
    arguments = (x.contiguous(), places, out, width, places.shape[1], TILE)
    launcher.run(_spread, (tokens, ceil_div(width, TILE)), *arguments, **chaining.early())
    return out


def route_and_spread(
    logits: torch.Tensor,
    real: torch.Tensor,
    chosen: int,
    normalised: bool,
    scale: float,
    first: int,
    count: int,
    x: torch.Tensor,
) -> tuple[torch.Tensor, ...]:
    (tokens, experts), width, most = logits.shape, x.shape[1], min(chosen, count)
    if not (count and 0 < tokens <= FEW_TOKENS):
        places, bounds = sort_pairs(routes := route(logits, real, chosen, normalised, scale), first, count)
        return routes, places, bounds, spread(x, places, most)
    shapes = ((tokens, 2 * chosen), (tokens, chosen), (count + 1,))
    found = (*(logits.new_empty(shape, dtype=torch.int32) for shape in shapes), x.new_empty((tokens * most, width)))
    rows, padded, wide = map(next_power_of_two, (tokens, experts, width))
    launcher.run(
        _route_and_spread, (tokens, chosen),
        logits.contiguous(), real, x.contiguous(), *found, tokens, experts, first, count, width, scale,
        chosen, normalised, rows, padded, wide, num_warps=min(rows, 8), **chaining.early(),
    )  # fmt: skip
    return found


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
