"""The three FP8 schemes, all in e4m3 with fp32 scales. A value stands for itself times its scale.

| scheme | an activation has a scale for each | a weight [N K] has one for each |
| --- | --- | --- |
| fp8-tensor | tensor, fixed before the run | tensor |
| fp8-token | token and leaf | output row |
| fp8-block | token and 128 columns | 128 x 128 block |
"""

from collections.abc import Sequence

from samesum.core.errors import InputError, require_choice
from samesum.core.numerics.constants import fp32
from samesum.core.numerics.formats import ceil_div

TENSOR, TOKEN, BLOCKWISE = SCHEMES = ("fp8-tensor", "fp8-token", "fp8-block")
E4M3 = "float8_e4m3fn"
BLOCK = 128  # also where every scheme restarts the tensor cores' chain
LARGEST = 448.0  # the largest finite e4m3 number
LEAST_MAGNITUDE = fp32(1e-10)  # stands in for a smaller maximum, so that zeros get a finite scale


def scales_per_row(scheme: str, width: int, leaves: int) -> int:
    """Return how many scales one row of an activation has."""
    return ceil_div(width, BLOCK) if scheme == BLOCKWISE else leaves


def weight_scale_shape(scheme: str, outputs: int, inputs: int) -> tuple[int, int]:
    """Return the usual shape of the scales of a weight [outputs inputs]."""
    shapes = {TENSOR: (1, 1), TOKEN: (outputs, 1), BLOCKWISE: (ceil_div(outputs, BLOCK), ceil_div(inputs, BLOCK))}
    return shapes[scheme]


def check_static_scale(scheme: str, has_scale: bool) -> None:
    """Raise `InputError` unless a call has a static scale exactly when its scheme is fp8-tensor."""
    require_choice("scheme", scheme, SCHEMES)
    if has_scale != (scheme == TENSOR):
        raise InputError(f"{scheme} takes {'no' if has_scale else 'a'} static scale; only {TENSOR} has one")


def check_weight_scales(scheme: str, shape: Sequence[int], outputs: int, inputs: int, name: str) -> None:
    """Refuse scales whose shape does not fit a weight [N K]. Any scheme may have scales for each output row."""
    require_choice("scheme", scheme, SCHEMES)
    usual = weight_scale_shape(scheme, outputs, inputs)
    allowed = [usual, (outputs, usual[1])]
    if scheme != BLOCKWISE:
        allowed.append((1, 1))
    if tuple(shape) not in allowed:
        raise InputError(
            f"{name}: {scheme} needs scales {list(usual)} for (N, K) = {outputs, inputs}, not {list(shape)}"
        )


def check_row_scales(shape: Sequence[int], rows: Sequence[int], count: int) -> None:
    """Refuse an activation's scales unless there is one in all, one for each row, or `count` for each row.

    `shape` is that of the scales, and `rows` is the activation's shape without its last dimension.
    """
    if tuple(shape) not in ((), (1,), (*rows, 1), (*rows, count)):
        raise InputError(f"a_scale has shape {list(shape)}; give {[*rows, count]}")
