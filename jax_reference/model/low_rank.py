"""An adapter's low-rank term of one projection, and the chains that add it. docs/numerics.md has the rules."""

from collections.abc import Mapping
from types import MappingProxyType
from typing import NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from samesum.core.adapters.adapter import RANK_GROUP, Adapter, LowRank
from samesum.core.numerics.formats import DTYPES
from samesum.jax_reference.arrays import to_float64
from samesum.jax_reference.dots import dot_with_weight, with_wide_vectors
from samesum.jax_reference.ieee import add, mul, positive_zero, rounded
from samesum.jax_reference.model import layers


class Term(NamedTuple):
    """A `LowRank` in the model's dtype, held in float64. Its rank R is padded with zeros to whole groups."""

    a: Array  # [R K]
    b: Array  # [N R]
    scale: Array  # []


Terms = Mapping[str, Term]  # one adapter, by the projection's name
NO_TERMS: Terms = MappingProxyType({})


def _as_term(low_rank: LowRank, dtype: str) -> Term:
    """Round a projection's matrices to the dtype, and pad their rank."""
    a = np.asarray(low_rank.a, np.float32).astype(DTYPES[dtype])
    b = np.asarray(low_rank.b, np.float32).astype(DTYPES[dtype])
    padding = (0, -len(a) % RANK_GROUP)
    return Term(
        a=to_float64(np.pad(a, (padding, (0, 0)))),
        b=to_float64(np.pad(b, ((0, 0), padding))),
        scale=to_float64(np.float32(low_rank.scale)),
    )


def terms_of(adapter: Adapter, dtype: str) -> dict[str, Term]:
    """Return an adapter as a model of `dtype` holds it. Call it in 64-bit mode."""
    return {name: _as_term(low_rank, dtype) for name, low_rank in adapter.items()}


def narrowed(x: Array, matrix: Array, scale: Array, borders: tuple[int, ...], dtype: str, arithmetic: str) -> Array:
    """Return round(scale * x matrix^T) for each part of K: [T K], [R K] -> [parts T R]. This is h, and also dh."""
    return rounded(mul(layers.chains(x, matrix, borders, dtype, arithmetic), scale), dtype)


def going_on(chains: Array, h: Array, matrix: Array, dtype: str, arithmetic: str) -> Array:
    """Continue each part's fp32 chains [parts T N] over its own h [parts T R] times the transposed `matrix` [N R]."""

    def continue_part(part: tuple[Array, Array]) -> Array:
        acc, part_h = part
        return dot_with_weight(part_h, matrix, dtype, arithmetic, acc=acc)

    return lax.map(continue_part, (chains, h))


@with_wide_vectors("borders", "dtype", "arithmetic")
def continued(chains: Array, x: Array, term: Term, borders: tuple[int, ...], dtype: str, arithmetic: str) -> Array:
    """Continue the fp32 chains [parts T N] of x times a weight, each over its part's h times B."""
    h = narrowed(x, term.a, term.scale, borders, dtype, arithmetic)
    return going_on(chains, h, term.b, dtype, arithmetic)


@with_wide_vectors("borders", "dtype", "arithmetic")
def added(sums: Array, x: Array, term: Term, borders: tuple[int, ...], dtype: str, arithmetic: str) -> Array:
    """Add to an FP8 matmul's fp32 sums [parts T N] each part's h times B, which is a chain of its own."""
    chains = continued(jnp.zeros_like(sums), x, term, borders, dtype, arithmetic)
    return positive_zero(add(sums, chains))
