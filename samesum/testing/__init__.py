"""Checks for users' own kernels and models. Importing this loads neither torch nor JAX."""

from samesum.core.diff.activations import Divergence, diff
from samesum.core.diff.recordings import Recording
from samesum.testing.asserts import assert_same_bits
from samesum.testing.batch_invariance import check_batch_invariant
from samesum.testing.checks import (
    check_all_gather,
    check_all_gather_matmul,
    check_all_reduce,
    check_all_reduce_norm,
    check_matmul_reduce_scatter,
    check_reduce_scatter,
)
from samesum.testing.record import record
from samesum.testing.reveal import reveal_order

__all__ = [
    "Divergence",
    "Recording",
    "assert_same_bits",
    "check_all_gather",
    "check_all_gather_matmul",
    "check_all_reduce",
    "check_all_reduce_norm",
    "check_batch_invariant",
    "check_matmul_reduce_scatter",
    "check_reduce_scatter",
    "diff",
    "record",
    "reveal_order",
]
