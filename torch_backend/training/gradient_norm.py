"""Sums the squares of a step's gradient over all ranks. The sum is exact, so it does not depend on the layout."""

from collections.abc import Iterator, Mapping, Sequence

import torch
from torch import Tensor

from samesum.core.numerics.constants import SQUARE_LIMBS
from samesum.torch_backend.ops.optimizer.sum_squares import sum_squares, total_of
from samesum.torch_backend.ranks.group import Group
from samesum.torch_backend.training.slots import Slot

SHORT_RUN = 1 << 19  # Gradients of up to this many elements are joined,
JOINED_RUNS = 16  # this many at a time.
JOINED_BYTES = 2 * 4 * SHORT_RUN * JOINED_RUNS  # Two joined copies in fp32 may be alive together.


def _with_short_ones_joined(runs: Sequence[Tensor]) -> Iterator[Tensor]:
    """Yield these flat tensors with the short ones joined, because a launch takes longer than a short one's work."""
    yield from (run for run in runs if run.numel() > SHORT_RUN)
    short_runs = [run for run in runs if run.numel() <= SHORT_RUN]
    for first in range(0, len(short_runs), JOINED_RUNS):
        yield torch.cat(short_runs[first : first + JOINED_RUNS])


def sum_of_squares(gradients: Mapping[Slot, Tensor], group: Group) -> int | None:
    """Return the sum of the squares of all ranks' gradients, or None if one is not finite. This waits for the GPU."""
    runs = [gradient[run] for slot, gradient in gradients.items() for run in slot.counted_runs]
    limbs_by_run = [sum_squares(run) for run in _with_short_ones_joined(runs)]
    local_limbs = torch.stack(limbs_by_run).sum(0).tolist() if limbs_by_run else [0] * SQUARE_LIMBS
    group.synchronize()
    group.replica.synchronize()
    limbs_by_rank = group.channel.peers.share("the gradient's norm", local_limbs)
    return total_of([sum(limb) for limb in zip(*limbs_by_rank, strict=True)])
