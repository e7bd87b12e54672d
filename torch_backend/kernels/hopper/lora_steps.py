# mypy: disable-error-code="no-untyped-def"
"""Lays out an adapter's term as more steps at the end of each leaf, which TMA loads as it does x and the weight.

TMA cannot mask, so h and B are first copied into wider matrices. There each slot and projection has its own columns,
which are zeros in the other slots' rows of h and the other projections' rows of B. A group of zero products leaves a
chain as it was, so the bits are those of `lora_chain`.
"""

from typing import NamedTuple

import torch
import triton
import triton.language as tl

from samesum.core.numerics.formats import ceil_div
from samesum.torch_backend.kernels import chaining, launcher
from samesum.torch_backend.kernels.lora_chain import kernel_term, load_slots, projection_of
from samesum.torch_backend.lora import LoraTerm

# Every tile takes the steps of all slots. Where those would add more than this share to the weight's steps, the Triton
# kernel runs, which takes only its rows' slots. With 0 it runs for all adapters.
MAX_EXTRA_SHARE = 0.25
SQUARE = 64  # the side of the piece that a block copies


class WideTerm(NamedTuple):
    """Holds the two factors of an adapter's steps."""

    h: torch.Tensor  # [M, leaves*W]
    b: torch.Tensor  # [N W]
    steps: int  # in each leaf, which together take W columns


@triton.jit(do_not_specialize=["m", "leaves"])
def _widen_term(term, wide_h, wide_b, m, n, leaves, width, SQUARE: tl.constexpr):
    """Fill one square of `wide_b` [n width], or in the later blocks one of `wide_h`, as [m*leaves width]."""
    chaining.follow_and_lead()
    columns = tl.program_id(1) * SQUARE + tl.arange(0, SQUARE)[None, :]
    slot_width = (len(term.cuts) - 1) * term.rank
    slot_index = columns // slot_width
    offsets = columns % slot_width
    b_tiles = tl.cdiv(n, SQUARE)
    if tl.program_id(0) < b_tiles:
        outputs = tl.program_id(0) * SQUARE + tl.arange(0, SQUARE)[:, None]
        b_mask = (outputs < n) & (slot_index < term.slot_count)
        b_mask &= projection_of(outputs, term.cuts) == offsets // term.rank
        b_pointers = term.b + (slot_index.to(tl.int64) * n + outputs) * term.rank + offsets % term.rank
        tl.store(wide_b + outputs.to(tl.int64) * width + columns, tl.load(b_pointers, b_mask, other=0.0), outputs < n)
    else:
        chains = (tl.program_id(0) - b_tiles) * SQUARE + tl.arange(0, SQUARE)[:, None]  # one for each row and leaf
        h_mask = load_slots(term.slots, chains // leaves, m) == slot_index + 1
        h = tl.load(term.h + chains.to(tl.int64) * slot_width + offsets, h_mask, other=0.0)
        tl.store(wide_h + chains.to(tl.int64) * width + columns, h, chains < m * leaves)


def widened(lora: LoraTerm, leaves: int, weight_steps: int, depth: int) -> WideTerm | None:
    """Return the term as whole steps of `depth` columns, or None if those are too many beside a leaf's own."""
    term = kernel_term(lora)
    steps = ceil_div(term.slot_count * (len(term.cuts) - 1) * term.rank, depth)
    if steps > MAX_EXTRA_SHARE * weight_steps:
        return None
    m = term.h.shape[:-1].numel()
    n = term.b.shape[1]
    width = steps * depth
    wide_h = term.h.new_empty((m, leaves * width))
    wide_b = term.b.new_empty((n, width))
    grid = (ceil_div(n, SQUARE) + ceil_div(m * leaves, SQUARE), width // SQUARE)
    launcher.run(_widen_term, grid, term, wide_h, wide_b, m, n, leaves, width, SQUARE, **chaining.early())
    return WideTerm(wide_h, wide_b, steps)
