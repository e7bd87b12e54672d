# mypy: disable-error-code="no-untyped-def, assignment"
"""Choosing each token's experts, and sorting the tokens by expert. `ops.experts` has the shapes."""

from typing import NamedTuple

import torch
import triton
import triton.language as tl

from samesum.core.numerics.constants import LEAST_SIGMOID_SUM
from samesum.core.numerics.formats import ceil_div, next_power_of_two
from samesum.torch_backend.kernels import chaining, launcher
from samesum.torch_backend.kernels.functions import LOG2_E, exp2, pairwise_sum
from samesum.torch_backend.kernels.softmax import ranking_keys

TILE = 1024
FEW_TOKENS = 8  # up to here, routing all tokens in each program is faster than three kernels
_LEAST_KEY = tl.constexpr(-(2**63))
_LEAST_SUM = tl.constexpr(LEAST_SIGMOID_SUM)


class Choice(NamedTuple):
    experts: int
    normalised: bool
    groups: int
    chosen_groups: int


@triton.jit
def _best(keys, allowed, COUNT: tl.constexpr):
    """Those with one of the `COUNT` largest keys."""
    taken = keys != keys
    for _ in range(COUNT):
        left = tl.where(taken | ~allowed, _LEAST_KEY, keys)
        taken |= left == tl.max(left, axis=1, keep_dims=True)
    return taken


@triton.jit
def _in_best_groups(scores, ids, HOW: tl.constexpr, BY_TWO: tl.constexpr):
    groups, of_groups = ids // (HOW.experts // HOW.groups), scores
    for group in range(HOW.groups):
        own = tl.where(groups == group, scores, -float("inf"))
        total = tl.max(own, axis=1, keep_dims=True)
        if BY_TWO:
            is_tied = tl.sum((own == total).to(tl.int32), axis=1, keep_dims=True) > 1
            total += tl.where(is_tied, total, tl.max(tl.where(own < total, own, -float("inf")), axis=1, keep_dims=True))
        of_groups = tl.where(groups == group, total, of_groups)
    return _best(ranking_keys(of_groups, groups), ids < HOW.experts, HOW.chosen_groups)


@triton.jit
def choose(x, ids, scale, bias, CHOSEN: tl.constexpr, HOW: tl.constexpr):
    """Logits [rows, 2^k] -> which experts a row takes, and their weights' bits."""
    if bias is None:
        scores, terms = x, exp2((x - tl.max(x, axis=1, keep_dims=True)) * LOG2_E, False)
    else:
        terms = tl.div_rn(1.0, 1.0 + exp2(x * -LOG2_E, False))
        scores = terms + tl.load(bias + ids, ids < HOW.experts)
    allowed = _in_best_groups(scores, ids, HOW, bias is not None) if HOW.groups > 1 else ids < HOW.experts
    taken = _best(ranking_keys(scores, ids), allowed, CHOSEN)
    if bias is None:
        terms = tl.div_rn(terms, pairwise_sum(tl.where(taken, terms, 0.0) if HOW.normalised else terms))
    elif HOW.normalised:
        terms = tl.div_rn(terms, pairwise_sum(tl.where(taken, terms, 0.0)) + _LEAST_SUM)
    return taken, (terms * scale).to(tl.int32, bitcast=True)


@triton.jit
def _route(logits, real, routes, scale, bias, CHOSEN: tl.constexpr, HOW: tl.constexpr, PADDED: tl.constexpr):
    chaining.follow_and_lead()
    row, ids = tl.program_id(0).to(tl.int64), tl.arange(0, PADDED)[None, :]
    x = tl.load(logits + row * HOW.experts + ids, ids < HOW.experts, other=-float("inf"))
    taken, weights = choose(x, ids, scale, bias, CHOSEN, HOW)
    slots = routes + row * 2 * CHOSEN + tl.cumsum(taken.to(tl.int32), axis=1) - 1
    tl.store(slots, tl.where(tl.load(real + row) != 0, ids, -1), taken)
    tl.store(slots + CHOSEN, weights, taken)


@triton.jit(do_not_specialize=["tokens", "first", "count"])
def _route_and_spread(
    logits, real, x, routes, places, bounds, out, tokens, first, count, width, scale, bias,
    CHOSEN: tl.constexpr, HOW: tl.constexpr, ROWS: tl.constexpr, PADDED: tl.constexpr, WIDE: tl.constexpr,
):  # fmt: skip
    """The three kernels in one, for a few tokens. A program routes them all, and then copies one pair's row."""
    chaining.follow_and_lead()
    token, slot, columns = tl.program_id(0), tl.program_id(1), tl.arange(0, WIDE)
    values = tl.load(x + token * width + columns, columns < width)
    rows, ids = tl.arange(0, ROWS)[:, None], tl.arange(0, PADDED)[None, :]
    is_real = tl.load(real + rows, rows < tokens, other=0) != 0
    own = tl.load(logits + rows * HOW.experts + ids, (rows < tokens) & (ids < HOW.experts), other=-float("inf"))
    taken, weights = choose(own, ids, scale, bias, CHOSEN, HOW)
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


def route(
    logits: torch.Tensor, real: torch.Tensor, chosen: int, normalised: bool, scale: float,
    bias: torch.Tensor | None = None, groups: int = 1, chosen_groups: int = 1,
) -> torch.Tensor:  # fmt: skip
    (tokens, experts), routes = logits.shape, logits.new_empty((len(logits), 2 * chosen), dtype=torch.int32)
    launcher.run(
        _route, (tokens,), logits.contiguous(), real, routes, scale, bias, chosen,
        Choice(experts, normalised, groups, chosen_groups), next_power_of_two(experts), num_warps=1, **chaining.early(),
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
    x: torch.Tensor, first: int, count: int, logits: torch.Tensor, real: torch.Tensor, chosen: int, normalised: bool,
    scale: float, bias: torch.Tensor | None, groups: int, chosen_groups: int,
) -> tuple[torch.Tensor, ...]:  # fmt: skip
    (tokens, experts), width, most = logits.shape, x.shape[1], min(chosen, count)
    if not (count and 0 < tokens <= FEW_TOKENS):
        routes = route(logits, real, chosen, normalised, scale, bias, groups, chosen_groups)
        places, bounds = sort_pairs(routes, first, count)
        return routes, places, bounds, spread(x, places, most)
    shapes = ((tokens, 2 * chosen), (tokens, chosen), (count + 1,))
    found = (*(logits.new_empty(shape, dtype=torch.int32) for shape in shapes), x.new_empty((tokens * most, width)))
    rows, padded, wide = map(next_power_of_two, (tokens, experts, width))
    launcher.run(
        _route_and_spread, (tokens, chosen),
        logits.contiguous(), real, x.contiguous(), *found, tokens, first, count, width, scale, bias, chosen,
        Choice(experts, normalised, groups, chosen_groups), rows, padded, wide, num_warps=min(rows, 8),
        **chaining.early(),
    )  # fmt: skip
    return found
