"""The term that LoRA adds to a matmul, as the ops hand it to their CPU forms and to the kernels.

A layer holds its adapters in S slots, which count from 1. Each of its P projections has the rank R, which is padded
with zeros to a multiple of 16. A matmul whose K has L leaves then takes these tensors:

| tensor | shape | with E experts |
| --- | --- | --- |
| A | [S, P*R, K] | [S, E*P*R, K] |
| B | [S, N, R] | [S, E*N, R] |
| the scales, in fp32 | [S, P] | [S, E*P] |
| h, for each row's own adapter | [T, L*P*R] | [T, P*R] |
| each row's slot, in int32 | [T] | [T], sorted as the rows are |

A row with slot 0 has no adapter. Without the rows' slots, as in training, every row has slot 1.
"""

from collections.abc import Sequence
from typing import NamedTuple

from torch import Tensor


class LoraTerm(NamedTuple):
    """The product h B^T, over which each leaf of a matmul continues its chain.

    An output of projection p reads, in leaf l, the R columns of h that start at (l*P + p)*R.
    """

    h: Tensor
    b: Tensor
    slots: Tensor | None
    cuts: Sequence[int]  # the P + 1 borders of the projections among the N outputs, or among one expert's

    def contiguous(self) -> "LoraTerm":
        """Return the term with contiguous tensors."""
        slots = None if self.slots is None else self.slots.contiguous()
        return LoraTerm(self.h.contiguous(), self.b.contiguous(), slots, self.cuts)


def lora_term(
    h: Tensor | None = None, b: Tensor | None = None, slots: Tensor | None = None, cuts: Sequence[int] | None = None
) -> LoraTerm | None:
    """Collect an op's `lora_` arguments, or return None if it has no adapter. A wider B is rounded to h's dtype."""
    if h is None:
        return None
    assert b is not None and cuts is not None
    return LoraTerm(h, b.to(h.dtype), slots, cuts)
