"""The steps that only latent attention has."""

from functools import partial

import jax
import jax.numpy as jnp
from jax import Array, lax

from samesum.core.model.spec import LatentSpec
from samesum.jax_reference import ieee
from samesum.jax_reference.dots import dot, with_wide_vectors
from samesum.jax_reference.model import layers


@partial(jax.jit, static_argnames=("spec", "dtype"))
def rope(x: Array, cos: Array, sin: Array, spec: LatentSpec, dtype: str) -> Array:
    """Apply RoPE to the rotary dimensions at the end of each head of [T heads d], and return only those.

    The result holds the first element of every pair, and then the second of every pair.
    """
    rotary = x[..., -spec.rope_size :]
    if spec.interleaved:
        rotary = jnp.concatenate([rotary[..., 0::2], rotary[..., 1::2]], -1)
    return layers.rope(rotary, cos, sin, dtype)


def _by_head(x: Array, weight_bits: Array, dtype: str, arithmetic: str) -> Array:
    """Multiply each head by its own weight, one rounded chain an element: [T heads K], [heads N K] -> [T heads N]."""
    chains = lax.map(lambda head: dot(head[0], head[1], dtype, arithmetic), (x.swapaxes(0, 1), weight_bits))
    return ieee.rounded(chains, dtype).swapaxes(0, 1)


@with_wide_vectors("spec", "arithmetic")
def absorbed(q: Array, weight: Array, spec: LatentSpec, arithmetic: str) -> Array:
    """Multiply the non-rotary dimensions of q [T heads d] by each head's key projection -> [T heads rank]."""
    key_bits = ieee.raw_bits(weight).reshape(q.shape[1], -1, spec.kv_rank)[:, : -spec.value_size]
    return _by_head(q[..., : -spec.rope_size], key_bits.swapaxes(1, 2), weight.dtype.name, arithmetic)


@with_wide_vectors("spec", "arithmetic")
def values(x: Array, weight: Array, spec: LatentSpec, arithmetic: str) -> Array:
    """Apply each head's value projection to its attention over the latents: [T heads rank] -> [T heads v]."""
    value_bits = ieee.raw_bits(weight).reshape(x.shape[1], -1, spec.kv_rank)[:, -spec.value_size :]
    return _by_head(x, value_bits, weight.dtype.name, arithmetic)
