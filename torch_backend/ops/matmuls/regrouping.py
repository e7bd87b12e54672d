"""Reorders a matrix's columns leaf by leaf, as the chains of `input_gradient` take them."""

from collections.abc import Sequence
from functools import lru_cache
from itertools import accumulate, pairwise

import torch
from torch import Tensor
from torch.nn.functional import pad

from samesum.core.numerics.constants import GRADIENT_COLUMNS
from samesum.torch_backend.ops.library import define, triton_form

_FEW_PROJECTIONS = 3  # With more, a launch for each piece would keep the GPU waiting for the host.
_LEAF_UNIT = 64  # Hopper's matmul takes only leaves of whole steps. Zeros at a chain's end change no bit.
_ZERO = -1

_gather_on_gpu = triton_form("backward.matmul", "gather_columns")


@lru_cache(maxsize=16)
def _sources_and_borders(cuts: tuple[int, ...], leaves: int) -> tuple[list[int], list[int]]:
    """Return the column that each column of `regroup_columns` is taken from, or `_ZERO`, and the leaves' borders."""
    sources: list[int] = []
    borders = [0]
    for leaf in range(leaves):
        for start, stop in list(pairwise(cuts))[leaf::leaves]:
            sources += [*range(start, stop), *[_ZERO] * ((start - stop) % GRADIENT_COLUMNS)]
        sources += [_ZERO] * (-len(sources) % _LEAF_UNIT)
        borders.append(len(sources))
    return sources, borders


@lru_cache(maxsize=16)
def _sources_on(device: torch.device, cuts: tuple[int, ...], leaves: int) -> Tensor:
    sources, _ = _sources_and_borders(cuts, leaves)
    return torch.tensor(sources, dtype=torch.int32, device=device)


def _regroup_columns(x: Tensor, cuts: Sequence[int], leaves: int) -> Tensor:
    sources = _sources_on(x.device, tuple(cuts), leaves)
    return _gather_on_gpu(x, sources) if x.is_cuda else pad(x, (0, 1))[:, sources].contiguous()


# Reorders the columns of [T N] in one launch. It pads each piece with zeros, and each leaf to a multiple of 64.
regroup_columns = define(
    "regroup_columns(Tensor x, int[] cuts, int leaves) -> Tensor",
    cpu=_regroup_columns,
    fake=lambda x, cuts, leaves: x.new_empty((x.shape[0], _sources_and_borders(tuple(cuts), leaves)[1][-1])),
)


def _borders_in_place(cuts: Sequence[int], leaves: int) -> list[int] | None:
    """Return the chains' borders if regrouping would move no column, as where only the last leaf has further pieces."""
    earlier_leaves_are_empty = all(
        cuts[first] == cuts[first + leaves - 1] for first in range(leaves, len(cuts) - 1, leaves)
    )
    if earlier_leaves_are_empty and not any(cut % GRADIENT_COLUMNS for cut in cuts):
        return [*cuts[:leaves], cuts[-1]]
    return None


def regrouped_by_leaf(x: Tensor, cuts: Sequence[int], leaves: int) -> tuple[Tensor, list[int]]:
    """Reorder the columns of x as the chains of `input_gradient` take them, and also return the chains' borders."""
    pieces = list(pairwise(cuts))
    if len(pieces) > _FEW_PROJECTIONS * leaves:
        _, borders = _sources_and_borders(tuple(cuts), leaves)
        return regroup_columns(x, cuts, leaves), borders
    if same_order := _borders_in_place(cuts, leaves):
        return x[:, : cuts[-1]].contiguous(), same_order
    columns = []
    widths = []
    for leaf in range(leaves):
        padded = [pad(x[:, start:stop], (0, (start - stop) % GRADIENT_COLUMNS)) for start, stop in pieces[leaf::leaves]]
        columns += padded
        widths.append(sum(piece.shape[1] for piece in padded))
    return torch.cat(columns, dim=1), list(accumulate(widths, initial=0))
