"""The embedding."""

import torch
from torch import Tensor

from samesum.torch_backend.ops.gradients import Rule
from samesum.torch_backend.ops.library import define
from samesum.torch_backend.ops.rows.sum_rows import sum_rows


def _embed(tokens: Tensor, table: Tensor, first: int) -> Tensor:
    if not len(table):
        return table.new_full((len(tokens), table.shape[1]), -0.0)
    rows = (tokens - first).clamp(0, len(table) - 1)
    return table[rows].masked_fill_((rows + first != tokens)[:, None], -0.0)


def _backward(
    _: object, grad: Tensor, tokens: Tensor, rows: int, first: int, dtype: torch.dtype | None = None
) -> tuple[None, Tensor]:
    """A row adds its tokens in ascending position."""
    ordered, places = tokens.sort(stable=True)
    bounds = torch.searchsorted(ordered, torch.arange(first, first + rows + 1, device=tokens.device), out_int32=True)
    return None, sum_rows(grad[places], bounds, 1, dtype or grad.dtype)


# [T] -> partial [T D]. The table starts at token `first`; other tokens get -0.0, which changes no sum.
embed = define(
    "embed(Tensor tokens, Tensor table, int first) -> Tensor",
    cpu=_embed,
    fake=lambda tokens, table, _: table.new_empty((tokens.shape[0], table.shape[1])),
    backward=Rule(lambda _, tokens, table, first: (tokens, len(table), first), _backward),
)
