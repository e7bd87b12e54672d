"""The steps of latent attention that other attention has not."""

from functools import partial

import jax
import jax.numpy as jnp
from jax import Array, lax

from samesum.core.model.spec import LatentSpec
from samesum.jax_reference import ieee
from samesum.jax_reference.dots import dot, with_wide_vectors
from samesum.jax_reference.model import layers


@partial(jax.jit, static_argnames=("spec", "dtype"))
def turned(x: Array, cos: Array, sin: Array, spec: LatentSpec, dtype: str) -> Array:
    """RoPE on the end of each of [T heads d]. The first of every pair comes out first, and then the second."""
    x = x[..., -spec.rope_size :]
    return layers.rope(jnp.concatenate([x[..., 0::2], x[..., 1::2]], -1) if spec.interleaved else x, cos, sin, dtype)


def _by_head(x: Array, bits: Array, dtype: str, arithmetic: str) -> Array:
    """[T heads K], [heads N K] -> [T heads N], each one rounded chain"""
    chains = lax.map(lambda own: dot(own[0], own[1], dtype, arithmetic), (x.swapaxes(0, 1), bits))
    return ieee.rounded(chains, dtype).swapaxes(0, 1)


@with_wide_vectors("spec", "arithmetic")
def absorbed(q: Array, weight: Array, spec: LatentSpec, arithmetic: str) -> Array:
    """The part of q [T heads d] that is not turned, times each head's key projection -> [T heads rank]"""
    keys = ieee.raw_bits(weight).reshape(q.shape[1], -1, spec.kv_rank)[:, : -spec.value_size]
    return _by_head(q[..., : -spec.rope_size], keys.swapaxes(1, 2), weight.dtype.name, arithmetic)


@with_wide_vectors("spec", "arithmetic")
def values(x: Array, weight: Array, spec: LatentSpec, arithmetic: str) -> Array:
    """[T heads rank] through each head's value projection -> [T heads v]"""
    own = ieee.raw_bits(weight).reshape(x.shape[1], -1, spec.kv_rank)[:, -spec.value_size :]
    return _by_head(x, own, weight.dtype.name, arithmetic)
