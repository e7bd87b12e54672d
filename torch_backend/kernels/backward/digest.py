# mypy: disable-error-code="no-untyped-def"
"""The digest of `core.numerics.tensor_digests`, over any number of tensors in one launch."""

import torch
import triton
import triton.language as tl

from samesum.core.numerics.tensor_digests import MIX_FACTORS, MIX_SHIFTS
from samesum.torch_backend.kernels import launcher

TILE = 2048  # elements
_SHIFT_1, _SHIFT_2, _SHIFT_3 = map(tl.constexpr, MIX_SHIFTS)
_FACTOR_1, _FACTOR_2 = map(tl.constexpr, MIX_FACTORS)


@triton.jit
def _digest_runs(table, out, FIELDS: tl.constexpr, ELEMENT_BYTES: tl.constexpr, TILE: tl.constexpr):
    """Sum the mixed words of the run that a row of the table describes, modulo 2^64."""
    program = tl.program_id(0).to(tl.int64)
    row = table + program * FIELDS
    if ELEMENT_BYTES == 4:
        elements = tl.load(row).to(tl.pointer_type(tl.uint32))
    else:
        elements = tl.load(row).to(tl.pointer_type(tl.uint8))
    count = tl.load(row + 1).to(tl.int32)
    first_word = tl.load(row + 2).to(tl.uint64, bitcast=True)
    first_column = tl.load(row + 3).to(tl.uint32)
    columns = tl.load(row + 4).to(tl.uint32)
    gap = tl.load(row + 5).to(tl.uint32)

    totals = tl.zeros((TILE,), tl.uint64)
    for start in range(0, count, TILE):
        offsets = start + tl.arange(0, TILE)
        inside = offsets < count
        bits = tl.load(elements + offsets, inside, other=0)
        positions = offsets.to(tl.uint32)
        if gap != 0:
            positions += (positions + first_column) // columns * gap
        words = first_word + ((positions.to(tl.uint64) << 32) | bits.to(tl.uint64))
        words = (words ^ (words >> _SHIFT_1)) * _FACTOR_1
        words = (words ^ (words >> _SHIFT_2)) * _FACTOR_2
        words ^= words >> _SHIFT_3
        totals = tl.where(inside, totals + words, totals)
    tl.store(out + program, tl.sum(totals).to(tl.int64, bitcast=True))


def digest_runs(table: torch.Tensor, element_bytes: int) -> torch.Tensor:
    """Return the digest of each of n runs, as int64 [n].

    A row of the int64 `table` [n 6] has a run's address and its count of elements, which have 1 or 4 bytes. Then come
    the `first_word`, `first_column`, `columns` and `gap` of `digest_of_run`.
    """
    runs, fields = table.shape
    out = table.new_empty(runs)
    launcher.run(_digest_runs, (runs,), table, out, fields, element_bytes, TILE, num_warps=8)
    return out
