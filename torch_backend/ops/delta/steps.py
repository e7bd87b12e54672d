"""The fp32 steps that the CPU forms of the gated delta layer share."""

from collections.abc import Iterator

import torch
from torch import Tensor

from samesum.core.numerics.constants import DELTA_CHAINS, DELTA_NORM_EPS, DELTA_RUN, LOG2_E
from samesum.torch_backend.ops.functions import exp2, fma, pairwise_sum, softplus

# The arguments of `heads_of`, for an op's schema.
HEAD_ARGUMENTS = "int[] head_borders, int heads_per_key, int key_size, int value_size"
_BITS_BELOW_A_TIE = (1 << 28) - 1  # of a float64. They are zero in each number that lies halfway between two of fp32.


def quick_fma(a: Tensor, b: Tensor, c: Tensor) -> Tensor:
    """Compute `fma`. Rounding to float64 and then to fp32 is wrong only on a tie, so only a tie pays for `fma`."""
    total = torch.addcmul(c.double(), a, b)
    rounded = total.float()
    may_be_tie = ((total.view(torch.int64) & _BITS_BELOW_A_TIE) == 0) & (rounded != total)
    return fma(a, b, c) if may_be_tie.any() else rounded


def dot(matrix: Tensor, vector: Tensor) -> Tensor:
    """Multiply [... m n] by [... n] into [... m], in 8 chains that are added as neighbours. n is a multiple of 32."""
    runs = (matrix.shape[-1] // (DELTA_CHAINS * DELTA_RUN), DELTA_CHAINS, DELTA_RUN)
    turns = zip(matrix.unflatten(-1, runs).unbind(-3), vector[..., None, :].unflatten(-1, runs).unbind(-3), strict=True)
    chains = matrix.new_zeros(())
    for matrix_runs, vector_runs in turns:
        for a, b in zip(matrix_runs.unbind(-1), vector_runs.unbind(-1), strict=True):
            chains = quick_fma(a, b, chains.expand(a.shape))
    return pairwise_sum(chains)[..., 0]


def exp(x: Tensor) -> Tensor:
    """Return e^x, as 2^(x log2 e)."""
    return exp2(x * LOG2_E)


def silu(x: Tensor) -> Tensor:
    """Return x / (1 + e^-x)."""
    return x / (1 + exp(-x))


def inverse_length(x: Tensor) -> Tensor:
    """Return 1 / sqrt(sum(x^2) + 1e-6), with the squares summed pairwise: [... n] -> [... 1]."""
    length = (pairwise_sum(x * x) + DELTA_NORM_EPS).double().sqrt().float()
    return torch.ones_like(length) / length


def log_decay(a: Tensor, a_log: Tensor, dt_bias: Tensor) -> Tensor:
    """Return -(e^A_log * softplus(a + dt_bias)), for a [T H] and the parameters [H]."""
    return -(exp(a_log) * softplus(a.float() + dt_bias.float()))


def in_step(extents: Tensor, *, reverse: bool = False) -> Iterator[tuple[Tensor, Tensor]]:
    """Go through some sequences side by side. Yield at each step those that have a row left, and those rows."""
    first_rows, counts, _ = extents.long().unbind(1)
    for step in range(max(counts.tolist(), default=0)):
        sequences = torch.nonzero(counts > step)[:, 0]
        offsets = counts[sequences] - 1 - step if reverse else step
        yield sequences, first_rows[sequences] + offsets
