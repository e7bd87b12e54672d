"""The model's local ops on users' arrays. `torch_backend` has the same names."""

from typing import Any

import jax
import numpy as np
from jax import Array
from jax.typing import ArrayLike

from samesum.core.errors import InputError, require_choice
from samesum.core.model.shards import equal_borders, leaf_borders
from samesum.core.numerics.arithmetics import DOT_DTYPES, EXACT, require_arithmetic
from samesum.core.numerics.constants import LN_2, MLP_UNIT
from samesum.core.numerics.formats import DTYPES, ceil_div
from samesum.core.numerics.fp8 import E4M3
from samesum.jax_reference import dots, ieee
from samesum.jax_reference.arrays import as_rows, flat_rows, from_rows, on_cpu, to_dtype, to_float64, xp
from samesum.jax_reference.collectives import all_reduce
from samesum.jax_reference.model import layers
from samesum.jax_reference.model.functions import instruction_exp2
from samesum.jax_reference.model.gradients import rows as backward
from samesum.jax_reference.staging import is_staging
from samesum.jax_reference.tracing import traceable

Gradients = dict[str, Array]  # by the name of the op's argument
_SLAB_BYTES = 4 << 20
_WHOLE_GROUPS = 32  # so many products are whole groups for every tensor core


def checked_like(name: str, array: ArrayLike, shape: tuple[int, ...], dtype: np.dtype) -> Array:
    """Return `array` on the CPU, or raise `InputError` unless it has this shape and dtype."""
    array = array if isinstance(array, Array) else np.asarray(array)
    if (array.shape, array.dtype) != (shape, dtype):
        raise InputError(f"{name} is {array.dtype}{list(array.shape)}; give {dtype}{list(shape)}")
    return on_cpu(array)


def checked_rows(x: ArrayLike) -> Array:
    """Return x on the CPU, or raise `InputError` if it is a scalar."""
    rows = on_cpu(x)
    if not rows.ndim:
        raise InputError("x has no dimensions; give [..., width]")
    return rows


def rounded_to(x: Array, like: Array) -> Array:
    """Round float64 to the dtype of `like`, and convert it."""
    return to_dtype(ieee.rounded(x, like.dtype.name), like.dtype.name)


def weight_gradient(grad: Array, x: Array, arithmetic: str) -> Array:
    """Return a weight's gradient [N K] from grad [... N] and x [... K]. Each element is one chain over the tokens."""
    return linear(flat_rows(grad).T, flat_rows(x).T, arithmetic=arithmetic)


def bias_gradient(grad: Array) -> Array:
    """Sum grad [... N] over the tokens in fp32, and round to its dtype -> [N]."""
    return rounded_to(backward.sum_over_rows(as_rows(grad)), grad)


def _matmul_backward(grad: Array, a: Array, b: Array, *, arithmetic: str, **_: Any) -> Gradients:
    if a.dtype.name == E4M3:
        raise NotImplementedError("samesum's matmul has no backward pass in FP8; use jax.lax.stop_gradient")
    narrow_grad = rounded_to(to_float64(grad), a)
    return {
        "a": linear(narrow_grad, b, arithmetic=arithmetic),
        "b": weight_gradient(a, narrow_grad, arithmetic),
        "acc": grad,
    }


def _product_in_slabs(a: Array, b_bits: np.ndarray, acc: Array | None, arithmetic: str) -> Array:
    """Compute `dots.product` over a few rows of b at a time. Copying all of b to fresh memory would take as long."""
    slab = _WHOLE_GROUPS * ceil_div(_SLAB_BYTES, _WHOLE_GROUPS * b_bits[0].nbytes)
    total = on_cpu(np.zeros((len(a), b_bits.shape[1]), np.float32)) if acc is None else acc
    for first in range(0, len(b_bits), slab):
        a_slab = on_cpu(np.asarray(a)[:, first : first + slab], DOT_DTYPES)
        b_slab = on_cpu(b_bits[first : first + slab], [b_bits.dtype.name])
        total = dots.product(a_slab, b_slab, total.block_until_ready(), arithmetic)
    return total


@traceable(_matmul_backward)
def matmul(a: ArrayLike, b: ArrayLike, *, arithmetic: str = "hopper", acc: ArrayLike | None = None) -> Array:
    """Multiply a [M, K] by b [K, N], of one dtype, and return float32 [M, N].

    Each element is one chain over K in this `arithmetic`, which starts from float32 `acc` [M, N] or from 0.
    Raises `InputError` if the shapes or dtypes do not match.
    """
    require_arithmetic(arithmetic)
    left = on_cpu(a, DOT_DTYPES)
    right = b if isinstance(b, Array) else np.asarray(b)
    require_choice("dtype", right.dtype.name, DOT_DTYPES)
    if left.ndim != 2 or right.ndim != 2 or left.shape[1] != right.shape[0]:
        raise InputError(f"cannot multiply {list(left.shape)} by {list(right.shape)}; give [M, K] and [K, N]")
    if left.dtype != right.dtype:
        raise InputError(f"cannot multiply {left.dtype} by {right.dtype}; give both the same dtype")
    start = None if acc is None else checked_like("acc", acc, (len(left), right.shape[1]), DTYPES["float32"])
    bits = f"uint{8 * right.dtype.itemsize}"  # a view in NumPy, where XLA would copy the matrix
    right_bits = right.view(bits)
    must_be_copied = isinstance(right_bits, np.ndarray) and not is_staging()
    if must_be_copied and right_bits.nbytes > 2 * _SLAB_BYTES and arithmetic != EXACT:  # which rounds only once
        return _product_in_slabs(left, np.asarray(right_bits), start, arithmetic)
    return dots.product(left, on_cpu(right_bits, [bits]), start, arithmetic)


def _linear_backward(
    grad: Array, x: Array, weight: Array, *, output_leaves: int, arithmetic: str, **_: Any
) -> Gradients:
    unit = max(len(weight) // output_leaves, 1)
    return {
        "x": linear(grad, weight.T, leaves=output_leaves, unit=unit, arithmetic=arithmetic),
        "weight": weight_gradient(grad, x, arithmetic),
        "bias": bias_gradient(grad),
    }


@traceable(_linear_backward)
def linear(
    x: ArrayLike,
    weight: ArrayLike,
    *,
    bias: ArrayLike | None = None,
    leaves: int = 1,
    unit: int = MLP_UNIT,
    output_leaves: int = 1,
    arithmetic: str = "hopper",
) -> Array:
    """Return x @ weight.T + bias: [..., K], [N, K] and [N] -> [..., N], all of one dtype.

    K is cut into 1, 2, 4 or 8 `leaves`, at multiples of `unit`; the model's `o_proj` has its head size there. Each leaf
    is one chain, and the bias joins the first. The leaves are rounded to the dtype and added pairwise. For the gradient
    of x, N is cut into `output_leaves` equal leaves. Raises `InputError` if the shapes or dtypes do not match.
    """
    require_arithmetic(arithmetic)
    x = checked_rows(x)
    outputs = len(checked_rows(weight))
    weight = checked_like("the weight", weight, (outputs, x.shape[-1]), x.dtype)
    bias = None if bias is None else checked_like("the bias", bias, (outputs,), x.dtype)
    equal_borders(outputs, output_leaves)  # raises now, and not first in the backward pass
    borders = leaf_borders(x.shape[-1], leaves, None, unit)
    partials = layers.partials(as_rows(x), weight, bias, borders, arithmetic)
    total = all_reduce(to_dtype(partials, x.dtype.name), order="pairwise-narrow")
    return from_rows(total, x.shape, x.dtype.name)


def norm_backward(grad: Array, x: Array, weight: Array, *, eps: float) -> Gradients:
    """Return the gradients of `norm`."""
    grad_x, grad_weight = backward.norm(as_rows(grad), as_rows(x), to_float64(weight), eps, x.dtype.name)
    return {"x": from_rows(grad_x, x.shape, x.dtype.name), "weight": rounded_to(grad_weight, weight)}


@traceable(norm_backward)
def norm(x: ArrayLike, weight: ArrayLike, *, eps: float = 1e-5) -> Array:
    """Apply RMSNorm over the last dimension of x [..., D], in fp32 with one rounding to the dtype at the end.

    Raises `InputError` unless `weight` is [D] and of x's dtype.
    """
    x = checked_rows(x)
    normed = layers.norm(as_rows(x), checked_like("the weight", weight, x.shape[-1:], x.dtype), eps)
    return from_rows(normed, x.shape, x.dtype.name)


def add_norm_backward(
    grad: tuple[Array, Array], x: Array, residual: Array | None, weight: Array, *, eps: float
) -> Gradients:
    """Return the gradients of `add_norm`, from those of its two results.

    The norm's gradient is rounded before the sum's is added, so that fusing the two ops changes nothing.
    """
    grad_normed, grad_total = grad
    total = x if residual is None else all_reduce(xp.stack([x, residual]))
    grads = norm_backward(grad_normed, total, weight, eps=eps)
    grad_x = all_reduce(xp.stack([grads["x"], grad_total]))
    return {"x": grad_x, "weight": grads["weight"], "residual": grad_x}


@traceable(add_norm_backward)
def add_norm(x: ArrayLike, residual: ArrayLike, weight: ArrayLike, *, eps: float = 1e-5) -> tuple[Array, Array]:
    """Return the RMSNorm of x + residual, and that sum, which is rounded to the dtype before the norm reads it.

    Raises `InputError` unless x and `residual` are [..., D] and `weight` is [D], all of one dtype.
    """
    x = checked_rows(x)
    residual = checked_like("the residual", residual, x.shape, x.dtype)
    weight = checked_like("the weight", weight, x.shape[-1:], x.dtype)
    normed, total = layers.add_norm(as_rows(x), as_rows(residual), weight, eps)
    return from_rows(normed, x.shape, x.dtype.name), from_rows(total, x.shape, x.dtype.name)


def swiglu_backward(grad: Array, x: Array) -> Gradients:
    """Return the gradient of `swiglu`."""
    gate, up = xp.split(to_float64(x), 2, axis=-1)
    grad_gate, grad_up = backward.swiglu(to_float64(grad), gate, up, x.dtype.name)
    return {"x": to_dtype(xp.concatenate([grad_gate, grad_up], -1), x.dtype.name)}


@traceable(swiglu_backward)
def swiglu(x: ArrayLike) -> Array:
    """Return silu(gate) * up [..., F], for x [..., 2F] with the gate first. An odd width raises `InputError`."""
    x = checked_rows(x)
    if x.shape[-1] % 2:
        raise InputError(f"the width is {x.shape[-1]}; give the gate and the up projection side by side")
    gate, up = xp.split(xp.asarray(to_float64(x)), 2, axis=-1)
    return to_dtype(layers.swiglu(gate, up, x.dtype.name), x.dtype.name)


_instruction_exp2 = jax.jit(instruction_exp2)


def _exp2_backward(grad: Array, x: Array) -> Gradients:
    grad_times_power = ieee.mul(to_float64(grad), to_float64(exp2(x)))
    return {"x": to_dtype(ieee.mul(grad_times_power, LN_2), "float32")}


@traceable(_exp2_backward)
def exp2(x: ArrayLike) -> Array:
    """Return 2^x as the GPU's instruction `ex2.approx.ftz.f32` gives it. Below -126 it is 0.

    Raises `InputError` unless x is float32 or a Python float.
    """
    x = checked_like("x", np.float32(x) if type(x) is float else x, np.shape(x), np.dtype(np.float32))
    return to_dtype(_instruction_exp2(to_float64(x)), "float32")
