"""FP8: quantising, and the scaled matmul. e4m3 activations and fp32 scales are held in float64."""

from functools import partial
from itertools import pairwise

import jax
import jax.numpy as jnp
from einops import rearrange
from jax import Array, lax

from samesum.core.numerics.formats import ceil_div
from samesum.core.numerics.fp8 import BLOCK, BLOCKWISE, E4M3, LARGEST, LEAST_MAGNITUDE, TENSOR, TOKEN
from samesum.jax_reference import ieee
from samesum.jax_reference.dots import dot_with_weight, with_wide_vectors
from samesum.jax_reference.ieee import add, div, mul, rounded
from samesum.jax_reference.model.layers import close_leaves


def _scale(magnitudes: Array, axis: int | tuple[int, ...]) -> Array:
    """Return the fp32 scale that maps the largest magnitude (at least `LEAST_MAGNITUDE`) to e4m3's largest."""
    return div(jnp.max(magnitudes, axis, initial=LEAST_MAGNITUDE), LARGEST)


def _to_e4m3(x: Array, scales: Array) -> Array:
    """Divide by the scales in fp32, clip to e4m3's range, and round to e4m3."""
    return rounded(jnp.clip(div(x, scales), -LARGEST, LARGEST), E4M3)


def _blocks(x: Array, rows: int) -> Array:
    """Cut [M K] into blocks [M/rows rows K/128 128], padded with zeros."""
    x = jnp.pad(x, ((0, -x.shape[0] % rows), (0, -x.shape[1] % BLOCK)))
    return x.reshape(len(x) // rows, rows, x.shape[1] // BLOCK, BLOCK)


@partial(jax.jit, static_argnames=("scheme", "borders"))
def quantize(x: Array, scheme: str, borders: tuple[int, ...], static: Array | float | None) -> tuple[Array, Array]:
    """Quantise x [T K], and return the values [T K] and the scales [T blocks] or [T leaves].

    Without block scales, a row has a scale between each two `borders`, which is `static` if that is given.
    """
    if scheme == BLOCKWISE:
        scales = _scale(jnp.abs(_blocks(x, 1)), (1, 3))
        return _to_e4m3(x, jnp.repeat(scales, BLOCK, axis=1)[:, : x.shape[1]]), scales
    leaves = [x[:, start:stop] for start, stop in pairwise(borders)]
    leaf_scales = [_scale(jnp.abs(leaf), 1) if static is None else jnp.full(len(x), static) for leaf in leaves]
    values = [_to_e4m3(leaf, scale[:, None]) for leaf, scale in zip(leaves, leaf_scales, strict=True)]
    return jnp.concatenate(values, axis=1), jnp.stack(leaf_scales, axis=1)


@partial(jax.jit, static_argnames="scheme")
def quantize_weight(weight: Array, scheme: str) -> tuple[Array, Array]:
    """Quantise a weight [N K], and return e4m3 [N K] and float32 scales: [1 1], [N 1] or one for each block."""
    wide = ieee.widen(weight)
    if scheme == BLOCKWISE:
        scales = _scale(jnp.abs(_blocks(wide, BLOCK)), (1, 3))
        spread = jnp.repeat(jnp.repeat(scales, BLOCK, axis=0), BLOCK, axis=1)[: wide.shape[0], : wide.shape[1]]
    else:
        scales = spread = _scale(jnp.abs(wide), {TENSOR: (0, 1), TOKEN: (1,)}[scheme]).reshape(-1, 1)
    return ieee.narrow(_to_e4m3(wide, spread), E4M3), ieee.narrow(scales, "float32")


def by_output_row(scales: Array, scheme: str, outputs: int) -> Array:
    """Repeat a weight's scales so that each output has a row of them: [N blocks] or [N 1]."""
    if len(scales) == outputs:
        return scales
    return scales.repeat(BLOCK if scheme == BLOCKWISE else outputs, axis=0)[:outputs]


def dequantize(values: Array, scales: Array, scheme: str, dtype: str) -> Array:
    """Multiply an e4m3 weight [N K] by its scales in fp32, and round that to an array of `dtype`."""
    spread = ieee.widen(by_output_row(scales, scheme, len(values)))
    if scheme == BLOCKWISE:
        spread = spread.repeat(BLOCK, axis=1)[:, : values.shape[1]]
    return ieee.narrow(rounded(mul(ieee.widen(values), spread), dtype), dtype)


@with_wide_vectors("scheme", "borders", "arithmetic")
def leaf_sums(
    x: Array,
    x_scales: Array,
    weight: Array,
    weight_scales: Array,
    scheme: str,
    borders: tuple[int, ...],
    arithmetic: str,
) -> Array:
    """Multiply e4m3 x [T K] by an e4m3 weight [N K], with K cut at `borders` -> fp32 [parts T N].

    The chain restarts after each 128 columns of a part. Under block scales, each chain joins the part's sum by an FMA
    with the rounded product of its two scales. Otherwise the chains are added, and their sum is multiplied by that
    product.
    """
    parts = list(pairwise(borders))
    blockwise = scheme == BLOCKWISE
    steps = max(ceil_div(stop - start, BLOCK) for start, stop in parts)
    output_scales = ieee.widen(by_output_row(weight_scales, scheme, len(weight)))

    def cut(whole: Array, unit: int) -> Array:
        """Cut [rows K/unit] into [parts steps rows 128/unit], padded with zeros."""
        pieces = [whole[:, ceil_div(start, unit) : ceil_div(stop, unit)] for start, stop in parts]
        width = steps * BLOCK // unit
        padded = jnp.stack([jnp.pad(piece, ((0, 0), (0, width - piece.shape[1]))) for piece in pieces])
        return rearrange(padded, "part row (step k) -> part step row k", k=BLOCK // unit)

    def add_block(acc: Array, block: tuple[Array, ...]) -> tuple[Array, None]:
        x_block, weight_block, *scales = block
        chain = dot_with_weight(x_block, weight_block, E4M3, arithmetic)
        if not blockwise:
            return add(chain, acc), None
        x_scale, weight_scale = scales
        return ieee.fma(chain, mul(x_scale, weight_scale.T), acc), None

    def sum_of_part(part: tuple[Array, ...]) -> Array:
        total, _ = lax.scan(add_block, jnp.zeros((len(x), len(weight))), part)
        return total

    blocks: tuple[Array, ...] = (cut(x, 1), cut(ieee.raw_bits(weight), 1))
    if blockwise:
        blocks += (cut(x_scales, BLOCK), cut(output_scales, BLOCK))
    sums = lax.map(sum_of_part, blocks)
    if not blockwise:
        sums = mul(sums, mul(x_scales.T[:, :, None], output_scales.T))
    return ieee.positive_zero(sums)


@with_wide_vectors("scheme", "borders", "dtype", "arithmetic")
def partials(
    x: Array,
    x_scales: Array,
    weight: Array,
    weight_scales: Array,
    bias: Array | None,
    scheme: str,
    borders: tuple[int, ...],
    dtype: str,
    arithmetic: str,
) -> Array:
    """Return `leaf_sums` [parts T N] with the bias in the first, rounded to the dtype."""
    sums = leaf_sums(x, x_scales, weight, weight_scales, scheme, borders, arithmetic)
    return close_leaves(sums, bias, borders, dtype)
