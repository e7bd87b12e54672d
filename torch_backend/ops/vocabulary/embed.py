"""The embedding."""

import torch
from torch import Tensor

from samesum.torch_backend.ops.gradients import Backward, Gradients, Wanted
from samesum.torch_backend.ops.library import define
from samesum.torch_backend.ops.rows.sum_rows import sum_rows


def _embed(tokens: Tensor, table: Tensor, first: int) -> Tensor:
    if not len(table):
        return table.new_full((len(tokens), table.shape[1]), -0.0)
    rows = (tokens - first).clamp(0, len(table) - 1)
    return table[rows].masked_fill_((rows + first != tokens)[:, None], -0.0)


def _backward(grad: Tensor, wanted: Wanted, tokens: Tensor, table_shape: torch.Size, first: int) -> Gradients:
    """Give each row of the table the sum of its tokens' gradients, in ascending position."""
    sorted_tokens, positions = tokens.sort(stable=True)
    held_tokens = torch.arange(first, first + table_shape[0] + 1, device=tokens.device)
    bounds = torch.searchsorted(sorted_tokens, held_tokens, out_int32=True)
    return {"table": sum_rows(grad[positions], bounds=bounds, block=1, dtype=wanted["table"])}


# Looks up tokens [T] in this rank's rows of the table, which start at token `first`, and gives a partial [T D].
# Another rank's token gets -0.0, which changes no sum.
embed = define(
    "embed(Tensor tokens, Tensor table, int first) -> Tensor",
    cpu=_embed,
    fake=lambda tokens, table, first: table.new_empty((tokens.shape[0], table.shape[1])),
    backward=Backward(_backward),
)
