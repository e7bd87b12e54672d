"""The embedding."""

from torch import Tensor

from samesum.torch_backend.ops.library import define


def _embed(tokens: Tensor, table: Tensor, first: int) -> Tensor:
    if not len(table):
        return table.new_full((len(tokens), table.shape[1]), -0.0)
    rows = (tokens - first).clamp(0, len(table) - 1)
    return table[rows].masked_fill_((rows + first != tokens)[:, None], -0.0)


# [T] -> partial [T D]. The table starts at token `first`; other tokens get -0.0, which changes no sum.
embed = define(
    "embed(Tensor tokens, Tensor table, int first) -> Tensor",
    cpu=_embed,
    fake=lambda tokens, table, _: table.new_empty((tokens.shape[0], table.shape[1])),
)
