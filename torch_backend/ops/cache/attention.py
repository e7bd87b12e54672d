"""Causal attention. The CPU form has the blocks, segments and roundings of the kernel."""

from collections import defaultdict
from collections.abc import Callable
from functools import partial

import torch
from torch import Tensor
from torch.nn.functional import pad

from samesum.core.numerics.constants import KEY_BLOCK, KEY_SEGMENT, LEAST_TOP, LOG2_E
from samesum.core.numerics.formats import dtype_name
from samesum.core.numerics.versions import CUBIC, INSTRUCTION, softmax_power
from samesum.core.scheduling.steps import pages_for
from samesum.torch_backend.ops.functions import exp2, fma, instruction_exp2
from samesum.torch_backend.ops.library import define, triton_form

QUERY_TILE = 32  # keeps the scores in the cache


def visible(keys: Tensor, positions: Tensor, window: int | None) -> Tensor:
    return (keys <= positions) & (keys > positions - window) if window else keys <= positions


def _two_to(x: Tensor, power: str) -> Tensor:
    return instruction_exp2(x) if power == INSTRUCTION else exp2(x, cubic=power == CUBIC)


def raw_weights(dots: Tensor, scale: float, top: Tensor, power: str) -> Tensor:
    return _two_to(fma(dots, dots.new_tensor(scale), -top) if power == INSTRUCTION else dots * scale - top, power)


def online_softmax(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    positions: Tensor,
    scale: float,
    version: int,
    window: int | None,
    sinks: Tensor | None,
) -> tuple[Tensor, Tensor]:
    """q [S heads T d], k and v [S heads L d] in whole blocks, positions [S 1 T 1] -> [S heads T d].

    And [S heads T 2]: each row's largest score, and the sum of its weights.
    """
    power = softmax_power(dtype_name(dtype := q.dtype), version)
    two_to = partial(_two_to, power=power)
    end = pages_for(int(positions.max()) + 1) * KEY_BLOCK
    begin = max(int(positions.min()) + 1 - (window or end), 0) // KEY_BLOCK * KEY_BLOCK
    total_top, total = torch.tensor([-torch.inf, 0.0], dtype=torch.float32)

    def folded(own_top: Tensor, acc: Tensor) -> tuple[Tensor, Tensor]:
        top = torch.maximum(total_top, own_top)
        left, right = two_to(torch.stack([total_top - top, own_top - top]))
        return top, total * left + acc * right

    for segment in range(begin - begin % KEY_SEGMENT, end, KEY_SEGMENT):
        start, stop = max(segment, begin), min(segment + KEY_SEGMENT, end)
        dots = (q.double() @ k[:, :, start:stop].double().mT).float()
        seen = visible(torch.arange(start, stop), positions, window)
        dots = dots.where(seen, -torch.inf).unflatten(-1, (-1, KEY_BLOCK))
        tops = dots.amax(-1).cummax(-1).values * scale  # the running maximum after each block
        if window:
            tops.clamp_(min=LEAST_TOP)
        weights = raw_weights(dots, scale, tops[..., None], power).to(dtype).double()
        carries = two_to(pad(tops[..., :-1], (1, 0), value=-torch.inf) - tops)
        values_and_ones = pad(v[:, :, start:stop].double(), (0, 1), value=1.0).split(KEY_BLOCK, dim=2)
        acc = torch.tensor(0.0, dtype=torch.float32)
        for block, values in enumerate(values_and_ones):
            acc = ((acc * carries[..., block, None]).double() + weights[..., block, :] @ values).float() + 0.0

        (top, both), reached = folded(tops[..., -1:], acc), positions >= segment
        total_top, total = torch.where(reached, top, total_top), torch.where(reached, both, total)
    if sinks is not None:
        _, total = folded(sinks.float()[:, None, None] * LOG2_E, pad(total.new_ones(1), (v.shape[3], 0)))
    values, sums = total[..., :-1], total[..., -1:]
    heads = values * (torch.ones_like(sums) / sums) if power == INSTRUCTION else values / sums
    return heads.to(dtype), torch.cat([total_top, sums], dim=-1)


def keys_and_values(
    cache: Tensor, pages: Tensor, lengths: Tensor, count: int = 1, window: int | None = None
) -> tuple[Tensor, Tensor]:
    """Each [S kv L d], from the pages [S n] of S sequences. What their last `count` tokens cannot see is zero."""
    both = cache[pages.long()].permute(2, 0, 3, 1, 4, 5).flatten(3, 4)
    keys = torch.arange(both.shape[3], device=cache.device)
    stale = ~visible(keys, lengths[:, None] - 1, window and window + count - 1)
    k, v = both.masked_fill(stale[:, None, :, None], 0)
    return k, v


def on_cpu(
    q: Tensor,
    cache: Tensor,
    extents: Tensor,
    _: Tensor,
    pages: Tensor,
    group: int,
    skipped: int,
    scale: float,
    version: int,
    window: int | None = None,
    sinks: Tensor | None = None,
    sums: Tensor | None = None,
) -> Tensor:
    out = torch.zeros_like(q, memory_format=torch.contiguous_format)
    kv_of_head = (torch.arange(q.shape[1]) + skipped) // group
    alike = defaultdict(list)  # sequences of one shape go together, which saves many small ops in decode
    for sequence, (count, length) in enumerate(extents[:, 1:].tolist() if q.numel() else ()):
        if length:
            alike[count, pages_for(length)].append(sequence)
    for (count, page_count), sequences in alike.items():
        firsts, _, lengths = extents[sequences].long().T
        k, v = (x[:, kv_of_head] for x in keys_and_values(cache, pages[sequences, :page_count], lengths, count, window))
        for offsets in torch.arange(count).split(QUERY_TILE):
            rows, positions = firsts[:, None] + offsets, lengths[:, None] - count + offsets
            given = (q[rows].transpose(1, 2), k, v, positions[:, None, :, None])
            out[rows], own = (x.transpose(1, 2) for x in online_softmax(*given, scale, version, window, sinks))
            if sums is not None:
                sums[rows] = own
    return out.flatten(1)


def heads_like(q: Tensor, *_: object) -> Tensor:
    return q.new_empty((q.shape[0], q.shape[1] * q.shape[2]))


# [T heads d] -> [T (heads d)]. A KV head serves `group` queries, and other ranks hold the first `skipped` of those.
# `scale` turns q.k into an exponent of 2. A sequence of length 0 is padding, and its rows may come out as anything.
ARGUMENTS = (
    "Tensor q, Tensor cache, Tensor extents, Tensor host_extents, Tensor pages, int group, int skipped, float scale"
)
attention = define(
    f"attention({ARGUMENTS}, int version, int? window=None, Tensor? sinks=None) -> Tensor",
    cpu=on_cpu,
    cuda=triton_form("attention", "attention"),
    fake=heads_like,
)


def sums_like(q: Tensor) -> Tensor:
    return q.new_empty((*q.shape[:2], 2), dtype=torch.float32)


def _with_sums(form: Callable[..., Tensor]) -> Callable[..., tuple[Tensor, Tensor]]:
    def call(q: Tensor, *rest: object) -> tuple[Tensor, Tensor]:
        return form(q, *rest, sums=(sums := sums_like(q))), sums

    return call


# The same, and for the backward pass fp32 [T heads 2]: each row's largest score, and the sum of its weights
attention_with_sums = define(
    f"attention_with_sums({ARGUMENTS}, int version, int? window) -> (Tensor, Tensor)",
    cpu=_with_sums(on_cpu),
    cuda=_with_sums(triton_form("attention", "attention")),
    fake=lambda q, *_: (heads_like(q), sums_like(q)),
)
