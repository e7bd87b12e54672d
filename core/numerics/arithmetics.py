"""How each kind of device computes a dot product.

Tensor cores take K in groups. They align a group's exact products and the accumulator to the largest exponent among
them, cut each toward zero, add them exactly, and cut the sum toward zero. The rows are those published with MMA-Sim
(Microsoft) and with the MATLAB tensor-core models (North Numerical Computing). In fp32 every card runs a chain of FMAs.
"""

from typing import NamedTuple

from samesum.core.errors import InputError, require_choice


class TensorCore(NamedTuple):
    """How one kind of tensor core adds up a group of products."""

    group: int  # products that are added in one step
    aligned_bits: int  # fraction bits kept of each term, below the group's largest exponent
    result_bits: int  # fraction bits kept of the sum
    least_exponent: int  # the smallest exponent that a group is aligned to


def _in_16_bits(core: TensorCore) -> dict[str, TensorCore]:
    return {"bfloat16": core, "float16": core}


# Blackwell's published row for e4m3 does not give its own recording, so it is left out.
TENSOR_CORES = {
    "ampere": _in_16_bits(TensorCore(8, 24, 23, -132)),
    "ada": _in_16_bits(TensorCore(8, 24, 23, -132)) | {"float8_e4m3fn": TensorCore(16, 13, 13, -132)},
    "hopper": _in_16_bits(TensorCore(16, 25, 23, -133)) | {"float8_e4m3fn": TensorCore(32, 13, 13, -133)},
    "blackwell": _in_16_bits(TensorCore(16, 25, 23, -133)),
}
EXACT = "exact"  # a CPU's: it accumulates in float64 and rounds once
ARITHMETICS = (EXACT, *TENSOR_CORES)
DOT_DTYPES = ("float32", *TENSOR_CORES["hopper"])
BY_CAPABILITY = {(8, 0): "ampere", (8, 6): "ampere", (8, 9): "ada", (9, 0): "hopper", (10, 0): "blackwell"}


def require_arithmetic(arithmetic: str, dtype: str = "float32") -> None:
    """Refuse an unknown arithmetic, or one whose tensor cores do not take this dtype."""
    require_choice("arithmetic", arithmetic, ARITHMETICS)
    if arithmetic != EXACT and dtype != "float32" and dtype not in TENSOR_CORES[arithmetic]:
        others = [name for name, cores in TENSOR_CORES.items() if dtype in cores]
        raise InputError(f"arithmetic {arithmetic!r} has no {dtype}; use {' or '.join(others)}")
