"""Applies a step's masks, biases and penalties to one rank's logits, as `core.scheduling.constraints` describes."""

import torch
from torch import Tensor

from samesum.core.numerics.formats import ceil_div
from samesum.core.scheduling.adjustments import Adjustments
from samesum.torch_backend.ops.vocabulary.filters import change_columns, local_columns


def _masked(logits: Tensor, masks: Tensor, first: int) -> Tensor:
    """Give -inf to the logits [T V/r] whose bits in `masks` [T V/8] are clear. Column 0 is the token `first`."""
    width = logits.shape[1]
    first_byte, first_bit = divmod(first, 8)
    local_bytes = masks[:, first_byte : ceil_div(first + width, 8), None]
    bits = (local_bytes >> torch.arange(8, dtype=torch.uint8, device=masks.device)) & 1
    return logits.masked_fill(bits.flatten(1)[:, first_bit : first_bit + width] == 0, -torch.inf)


def masked_and_biased(logits: Tensor, adjustments: Adjustments, first: int) -> Tensor:
    """Return the logits [T V/r] after the masks and the biases. Column 0 is the token `first`."""
    if adjustments.masks.shape[1]:
        logits = _masked(logits, adjustments.masks, first)
    if adjustments.biases.shape[1]:
        columns = adjustments.bias_tokens.long() - first
        logits = change_columns(logits, columns, lambda chosen: chosen + adjustments.biases)
    return logits


def _occurrences(columns: Tensor, lengths: Tensor, width: int) -> Tensor:
    """Count how often each of `columns` [T m] occurs among the first `lengths` [T] of its row, as int32 [T m].

    The count of a column outside `width` means nothing. The sums are integers, so their order does not matter.
    """
    columns = local_columns(columns, width)
    is_real = torch.arange(columns.shape[1], device=columns.device) < lengths[:, None]
    count_by_column = lengths.new_zeros((len(columns), width + 1)).scatter_add_(1, columns, is_real.int())
    return count_by_column.gather(1, columns)


def with_count_penalties(logits: Tensor, adjustments: Adjustments, first: int) -> Tensor:
    """Return the logits [T V/r] after the frequency penalty and then the presence penalty."""
    if not adjustments.generated.shape[1]:
        return logits
    columns = adjustments.generated.long() - first
    counts = _occurrences(columns, adjustments.generated_counts, logits.shape[1])

    def penalise(chosen: Tensor) -> Tensor:
        less_frequency = chosen - adjustments.frequency_penalties[:, None] * counts.float()
        return torch.where(counts > 0, less_frequency - adjustments.presence_penalties[:, None], chosen)

    return change_columns(logits, columns, penalise)
