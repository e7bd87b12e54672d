"""Decode attention on a CPU that follows a plan of `core.scheduling.decode_plans`, and so reads a shared page once."""

from collections.abc import Callable

import torch
from torch import Tensor
from torch.nn.functional import pad

from samesum.core.numerics.constants import KEY_BLOCK, KEY_SEGMENT
from samesum.core.numerics.formats import dtype_name
from samesum.core.numerics.versions import softmax_power
from samesum.core.scheduling.decode_plans import SEGMENT_PAGES, Visit, read_plan
from samesum.torch_backend.ops.softmax_attention.softmax import add_block, finish, fold, visible, weigh_blocks

PageReader = Callable[[int], Tensor]  # returns a page's keys or values, [heads 64 d], or [1 64 d] if all heads share it


def attend_by_plan(
    out: Tensor,
    q: Tensor,
    read_keys: PageReader,
    read_values: PageReader,
    lengths: Tensor,
    plan: Tensor,
    scale: float,
    version: int,
    window: int | None = None,
    sinks: Tensor | None = None,
) -> set[int]:
    """Write the attention of the plan's sequences to their rows of `out` [T heads d], and return those sequences.

    They lead the batch and have one token each, so a sequence's index is also its row. The bits are `online_softmax`'s.
    """
    # Each member of each tile has a softmax state of its own.
    segments: list[int] = []
    sequences: list[int] = []
    visits: list[tuple[slice, Visit]] = []  # each with its members' states
    for segment, members, tile_visits in read_plan(plan.numpy()):
        first_state = len(sequences)
        visits += [(slice(first_state + x.first_member, first_state + x.stop_member), x) for x in tile_visits]
        sequences += members
        segments += [segment] * len(members)
    if not sequences:
        return set()
    segment_of_state = torch.tensor(segments)
    sequence_of_state = torch.tensor(sequences)
    power = softmax_power(dtype_name(q.dtype), version)
    _, heads, value_size = out.shape

    queries = q[sequence_of_state].transpose(0, 1).double()
    dots = torch.full((heads, len(sequences), SEGMENT_PAGES, KEY_BLOCK), -torch.inf, dtype=torch.float32)
    for states, visit in visits:
        keys = read_keys(visit.page)[:, : visit.keys]
        dots[:, states, visit.block, : visit.keys] = queries[:, states] @ keys.double().mT
    key_positions = segment_of_state[:, None] * KEY_SEGMENT + torch.arange(KEY_SEGMENT)
    is_visible = visible(key_positions, lengths[sequence_of_state, None] - 1, window)
    dots = dots.where(is_visible.view(dots.shape[1:]), -torch.inf)
    tops, weights, rescales = weigh_blocks(dots, scale, q.dtype, power, window)

    accs = dots.new_zeros((heads, len(sequences), value_size + 1))
    for states, visit in visits:
        values_and_ones = pad(read_values(visit.page)[:, : visit.keys].double(), (0, 1), value=1.0)
        block_weights = weights[:, states, visit.block, : visit.keys]
        rescale = rescales[:, states, visit.block, None]
        accs[:, states] = add_block(accs[:, states], rescale, block_weights, values_and_ones)

    planned, row_of_state = sequence_of_state.unique(return_inverse=True)
    total_top = dots.new_full((heads, len(planned), 1), -torch.inf)
    total = dots.new_zeros((heads, len(planned), value_size + 1))
    is_reached = is_visible.any(1)  # the plan may be for a wider window
    for segment in sorted(set(segments)):
        in_segment = (segment_of_state == segment) & is_reached
        rows = row_of_state[in_segment]
        segment_top = tops[:, in_segment, -1:]
        total_top[:, rows], total[:, rows] = fold(
            total_top[:, rows], total[:, rows], segment_top, accs[:, in_segment], power
        )
    results, _ = finish(total_top, total, sinks, power)
    out[planned] = results.transpose(0, 1).to(out.dtype)
    return set(sequences)
