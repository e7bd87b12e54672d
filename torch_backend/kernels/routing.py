# mypy: disable-error-code="no-untyped-def, assignment"
"""Chooses each token's experts, and sorts the (token, expert) pairs by expert.

`ops.experts` describes `routes`, `places` and `bounds`. A token's k pairs are its slots, in ascending expert id. The
local experts are those that this rank holds.
"""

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
    """The router's settings that a kernel is compiled for."""

    experts: int
    normalised: bool  # whether the chosen experts' weights are divided by their sum
    groups: int  # of consecutive experts
    chosen_groups: int  # the best groups, from which a token may choose


@triton.jit
def _top_k_mask(keys, allowed, COUNT: tl.constexpr):
    """Mark the `allowed` columns that have one of the `COUNT` largest distinct keys of their row."""
    taken = keys != keys  # all False
    for _ in range(COUNT):
        remaining = tl.where(taken | ~allowed, _LEAST_KEY, keys)
        taken |= remaining == tl.max(remaining, axis=1, keep_dims=True)
    return taken


@triton.jit
def _in_best_groups(scores, ids, CHOICE: tl.constexpr, SUM_TOP_TWO: tl.constexpr):
    """Mark the experts in each row's best groups. A group's score is its best expert's, or the sum of its best two."""
    groups = ids // (CHOICE.experts // CHOICE.groups)
    group_scores = scores  # will hold, for each expert, the score of its group
    for group in range(CHOICE.groups):
        members = tl.where(groups == group, scores, -float("inf"))
        group_score = tl.max(members, axis=1, keep_dims=True)
        if SUM_TOP_TWO:
            is_tied = tl.sum((members == group_score).to(tl.int32), axis=1, keep_dims=True) > 1
            next_best = tl.max(tl.where(members < group_score, members, -float("inf")), axis=1, keep_dims=True)
            group_score += tl.where(is_tied, group_score, next_best)
        group_scores = tl.where(groups == group, group_score, group_scores)
    return _top_k_mask(ranking_keys(group_scores, groups), ids < CHOICE.experts, CHOICE.chosen_groups)


@triton.jit
def choose(logits, ids, scale, bias, CHOSEN: tl.constexpr, CHOICE: tl.constexpr):
    """Return a mask of each row's `CHOSEN` experts, and the bits of the fp32 weights, from logits [rows 2^k].

    Without a `bias`, the logits rank the experts and the weights are a softmax. With one, the weights are sigmoids, and
    sigmoid + bias ranks. Ties go to the lowest id. A sum is pairwise over all columns, with 0 for any left out.
    """
    if bias is None:
        scores = logits
        weights = exp2((logits - tl.max(logits, axis=1, keep_dims=True)) * LOG2_E, CUBIC=False)
    else:
        weights = tl.div_rn(1.0, 1.0 + exp2(logits * -LOG2_E, CUBIC=False))
        scores = weights + tl.load(bias + ids, ids < CHOICE.experts)
    if CHOICE.groups > 1:
        allowed = _in_best_groups(scores, ids, CHOICE, SUM_TOP_TWO=bias is not None)
    else:
        allowed = ids < CHOICE.experts
    taken = _top_k_mask(ranking_keys(scores, ids), allowed, CHOSEN)
    if bias is None:
        weights = tl.div_rn(weights, pairwise_sum(tl.where(taken, weights, 0.0) if CHOICE.normalised else weights))
    elif CHOICE.normalised:
        weights = tl.div_rn(weights, pairwise_sum(tl.where(taken, weights, 0.0)) + _LEAST_SUM)
    return taken, (weights * scale).to(tl.int32, bitcast=True)


@triton.jit
def _route(logits, real, routes, scale, bias, CHOSEN: tl.constexpr, CHOICE: tl.constexpr, PADDED_EXPERTS: tl.constexpr):
    """Store one token's row of `routes`, as `choose` decides it. A token that is not `real` gets the ids -1."""
    chaining.follow_and_lead()
    token = tl.program_id(0).to(tl.int64)
    ids = tl.arange(0, PADDED_EXPERTS)[None, :]
    token_logits = tl.load(logits + token * CHOICE.experts + ids, ids < CHOICE.experts, other=-float("inf"))
    taken, weight_bits = choose(token_logits, ids, scale, bias, CHOSEN, CHOICE)
    slot_pointers = routes + token * 2 * CHOSEN + tl.cumsum(taken.to(tl.int32), axis=1) - 1
    tl.store(slot_pointers, tl.where(tl.load(real + token) != 0, ids, -1), taken)
    tl.store(slot_pointers + CHOSEN, weight_bits, taken)


@triton.jit(do_not_specialize=["tokens", "first_expert", "local_experts"])
def _route_and_spread(
    logits,
    real,
    x,
    routes,
    places,
    bounds,
    out,
    tokens,
    first_expert,
    local_experts,
    width,
    scale,
    bias,
    CHOSEN: tl.constexpr,
    CHOICE: tl.constexpr,
    PADDED_TOKENS: tl.constexpr,
    PADDED_EXPERTS: tl.constexpr,
    PADDED_WIDTH: tl.constexpr,
):
    """Do the work of `_route`, `_sort_pairs` and `_spread` for one pair, in a batch of a few tokens."""
    chaining.follow_and_lead()
    token = tl.program_id(0)
    slot = tl.program_id(1)
    columns = tl.arange(0, PADDED_WIDTH)
    values = tl.load(x + token * width + columns, columns < width)

    # Every program routes all tokens.
    rows = tl.arange(0, PADDED_TOKENS)[:, None]
    ids = tl.arange(0, PADDED_EXPERTS)[None, :]
    is_real = tl.load(real + rows, rows < tokens, other=0) != 0
    logit_pointers = logits + rows * CHOICE.experts + ids
    all_logits = tl.load(logit_pointers, (rows < tokens) & (ids < CHOICE.experts), other=-float("inf"))
    taken, weight_bits = choose(all_logits, ids, scale, bias, CHOSEN, CHOICE)
    is_local = (ids >= first_expert) & (ids < first_expert + local_experts)
    local_pairs = (taken & is_real & is_local).to(tl.int32)

    # This pair's sorted row is the number of local pairs that come before it, by expert and then by token.
    is_this_pair = taken & (rows == token) & (tl.cumsum(taken.to(tl.int32), axis=1) == slot + 1)
    expert = tl.sum(tl.where(is_this_pair, ids, 0))
    comes_before = (ids < expert) | ((ids == expert) & (rows < token))
    sorted_row = tl.sum(tl.where(comes_before, local_pairs, 0))

    # Store this pair's results. The first program also stores the bounds.
    token_is_real = tl.load(real + token) != 0
    pair_is_local = token_is_real & (expert >= first_expert) & (expert < first_expert + local_experts)
    tl.store(out + sorted_row * width + columns, values, (columns < width) & pair_is_local)
    tl.store(places + token * CHOSEN + slot, tl.where(pair_is_local, sorted_row, -1))
    tl.store(routes + token * 2 * CHOSEN + slot, tl.where(token_is_real, expert, -1))
    weight_pointer = routes + (token * 2 + 1) * CHOSEN + slot
    tl.store(weight_pointer + 0 * (rows + ids), weight_bits, is_this_pair)  # the mask picks one of all weights
    if token + slot == 0:
        tl.store(bounds, 0)
        end_pointers = bounds + 1 + ids - first_expert
        pairs_by_expert = tl.sum(local_pairs, axis=0, keep_dims=True)
        tl.store(end_pointers, tl.cumsum(pairs_by_expert, axis=1), is_local)


@triton.jit
def _expert_ids(routes, index, pairs, CHOSEN: tl.constexpr):
    """Load the expert of the pair at each `index`, or -1 past the last of the `pairs`."""
    return tl.load(routes + index // CHOSEN * 2 * CHOSEN + index % CHOSEN, index < pairs, other=-1)


@triton.jit(do_not_specialize=["pairs", "first_expert", "local_experts"])
def _sort_pairs(routes, places, bounds, pairs, first_expert, local_experts, CHOSEN: tl.constexpr, TILE: tl.constexpr):
    """Give one local expert's pairs their sorted rows, in the tokens' order, and store where those rows end.

    The first program also gives the row -1 to the pairs of no local expert.
    """
    chaining.follow_and_lead()
    expert = tl.program_id(0)

    # This expert's rows start after those of all earlier local experts.
    earlier_pairs = tl.zeros((TILE,), tl.int32)
    for start in range(0, pairs, TILE):
        local_ids = _expert_ids(routes, start + tl.arange(0, TILE), pairs, CHOSEN) - first_expert
        earlier_pairs += ((local_ids >= 0) & (local_ids < expert)).to(tl.int32)
    next_row = tl.sum(earlier_pairs)
    tl.store(bounds, 0, expert == 0)

    # Number its own pairs from there.
    for start in range(0, pairs, TILE):
        index = start + tl.arange(0, TILE)
        local_ids = _expert_ids(routes, index, pairs, CHOSEN) - first_expert
        is_foreign = (local_ids < 0) | (local_ids >= local_experts)
        matches = ((local_ids == expert) & ~is_foreign).to(tl.int32)
        is_stored = (index < pairs) & tl.where(is_foreign, expert == 0, matches != 0)
        tl.store(places + index, tl.where(is_foreign, -1, next_row + tl.cumsum(matches, axis=0) - 1), is_stored)
        next_row += tl.sum(matches)
    tl.store(bounds + expert + 1, next_row)


@triton.jit
def _spread(x, places, out, width, CHOSEN: tl.constexpr, TILE: tl.constexpr):
    """Copy one tile of a token's row to the sorted row of each of its local pairs."""
    chaining.follow_and_lead()
    token = tl.program_id(0).to(tl.int64)
    columns = tl.program_id(1) * TILE + tl.arange(0, TILE)
    values = tl.load(x + token * width + columns, columns < width)
    for slot in tl.static_range(CHOSEN):
        sorted_row = tl.load(places + token * CHOSEN + slot).to(tl.int64)
        tl.store(out + sorted_row * width + columns, values, (columns < width) & (sorted_row >= 0))


def route(
    logits: torch.Tensor,
    real: torch.Tensor,
    chosen: int,
    normalised: bool,
    scale: float,
    bias: torch.Tensor | None = None,
    groups: int = 1,
    chosen_groups: int = 1,
) -> torch.Tensor:
    """Choose k = `chosen` experts for each token: fp32 logits [T E] -> routes, int32 [T 2k].

    With an fp32 `bias` [E] the weights are sigmoids. A token whose entry in `real` [T] is 0 goes to no expert.
    """
    tokens, experts = logits.shape
    routes = logits.new_empty((tokens, 2 * chosen), dtype=torch.int32)
    choice = Choice(experts, normalised, groups, chosen_groups)
    launcher.run(
        _route,
        (tokens,),
        logits.contiguous(),
        real,
        routes,
        scale,
        bias,
        chosen,
        choice,
        next_power_of_two(experts),
        num_warps=1,
        **chaining.early(),
    )
    return routes


def sort_pairs(routes: torch.Tensor, first_expert: int, local_experts: int) -> tuple[torch.Tensor, torch.Tensor]:
    """Sort the local pairs of `routes` [T 2k] by expert. Return `places` [T k] and `bounds` [local_experts + 1].

    With no local experts, `bounds` describes one that has no rows.
    """
    tokens = routes.shape[0]
    chosen = routes.shape[1] // 2
    pairs = tokens * chosen
    programs = max(local_experts, 1)
    places = routes.new_empty((tokens, chosen))
    bounds = routes.new_empty(programs + 1)
    tile = TILE if tokens <= 512 else 8 * TILE
    launcher.run(
        _sort_pairs,
        (programs,),
        routes,
        places,
        bounds,
        pairs,
        first_expert,
        local_experts,
        chosen,
        tile,
        num_warps=tile // 256,
        **chaining.early(),
    )
    return places, bounds


def spread(x: torch.Tensor, places: torch.Tensor, max_local_pairs: int) -> torch.Tensor:
    """Copy each row of x [T D] to its `places` [T k] among the sorted rows [T*max_local_pairs D]."""
    tokens, width = x.shape
    chosen = places.shape[1]
    out = x.new_empty((tokens * max_local_pairs, width))
    grid = (tokens, ceil_div(width, TILE))
    launcher.run(_spread, grid, x.contiguous(), places, out, width, chosen, TILE, **chaining.early())
    return out


def route_and_spread(
    x: torch.Tensor,
    first_expert: int,
    local_experts: int,
    logits: torch.Tensor,
    real: torch.Tensor,
    chosen: int,
    normalised: bool,
    scale: float,
    bias: torch.Tensor | None,
    groups: int,
    chosen_groups: int,
) -> tuple[torch.Tensor, ...]:
    """Apply `route` to the logits [T E], `sort_pairs`, and `spread` to x [T D]. A few tokens take only one kernel.

    Return the routes, the places, the bounds and the sorted rows.
    """
    tokens, experts = logits.shape
    width = x.shape[1]
    max_local_pairs = min(chosen, local_experts)
    if not (local_experts and 0 < tokens <= FEW_TOKENS):
        routes = route(logits, real, chosen, normalised, scale, bias, groups, chosen_groups)
        places, bounds = sort_pairs(routes, first_expert, local_experts)
        return routes, places, bounds, spread(x, places, max_local_pairs)
    routes = logits.new_empty((tokens, 2 * chosen), dtype=torch.int32)
    places = logits.new_empty((tokens, chosen), dtype=torch.int32)
    bounds = logits.new_empty((local_experts + 1,), dtype=torch.int32)
    out = x.new_empty((tokens * max_local_pairs, width))
    choice = Choice(experts, normalised, groups, chosen_groups)
    padded_tokens = next_power_of_two(tokens)
    launcher.run(
        _route_and_spread,
        (tokens, chosen),
        logits.contiguous(),
        real,
        x.contiguous(),
        routes,
        places,
        bounds,
        out,
        tokens,
        first_expert,
        local_experts,
        width,
        scale,
        bias,
        chosen,
        choice,
        padded_tokens,
        next_power_of_two(experts),
        next_power_of_two(width),
        num_warps=min(padded_tokens, 8),
        **chaining.early(),
    )
    return routes, places, bounds, out
