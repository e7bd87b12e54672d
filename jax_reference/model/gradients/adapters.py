"""The gradients of an adapter's term, and its share of the gradient of a projection's input."""

from collections.abc import Iterable, Mapping, Sequence
from typing import NamedTuple

import jax.numpy as jnp
from flax import nnx
from jax import Array

from samesum.jax_reference.dots import dot_with_weight
from samesum.jax_reference.model import low_rank
from samesum.jax_reference.model.functions import pairwise_sum
from samesum.jax_reference.model.low_rank import Term
from samesum.jax_reference.model.modules.adapters import projection_names


class InputTerm(NamedTuple):
    """The factors over which the chains of an input's gradient go on."""

    dh: Array  # [leaves T R], with one for each leaf of the projection's outputs
    a: Array  # [R K]


class TermGradients(NamedTuple):
    """The fp32 gradients of a term's matrices, at its padded rank."""

    a: Array  # [R K]
    b: Array  # [N R]


def _over_tokens(by_leaf: Array, rows: Array, dtype: str, arithmetic: str) -> Array:
    """Multiply each leaf's transposed [T R] by rows [T n], and add the leaves pairwise in fp32 -> [R n].

    Each element of a leaf's product is one chain over the tokens.
    """
    leaves, tokens, rank = by_leaf.shape
    side_by_side = by_leaf.transpose(2, 0, 1).reshape(rank * leaves, tokens)
    products = dot_with_weight(side_by_side, rows, dtype, arithmetic, transposed=True)
    return pairwise_sum(products.reshape(rank, leaves, -1).swapaxes(1, 2))[..., 0]


def term_backward(
    grad: Array,
    x: Array,
    term: Term,
    *,
    input_borders: tuple[int, ...],
    output_borders: tuple[int, ...],
    dtype: str,
    arithmetic: str,
) -> tuple[TermGradients, InputTerm]:
    """Go back through the term of a projection from x [T K], whose output has the gradient `grad` [T N].

    A row-parallel projection has leaves between its `input_borders`, each with its own h. A column-parallel one has
    them between its `output_borders`, each with its own dh.
    """
    h = low_rank.narrowed(x, term.a, term.scale, input_borders, dtype, arithmetic)
    dh = low_rank.narrowed(grad, term.b.T, term.scale, output_borders, dtype, arithmetic)
    grad_a = _over_tokens(dh, x, dtype, arithmetic)
    grad_b = _over_tokens(h, grad, dtype, arithmetic).T
    return TermGradients(grad_a, grad_b), InputTerm(dh, term.a)


def with_input_terms(chains: Array, terms: Sequence[InputTerm | None], dtype: str, arithmetic: str) -> Array:
    """Continue each leaf's fp32 chains [leaves T K] over its dh times A, for each projection that has a term."""
    present = [term for term in terms if term is not None]
    if not present:
        return chains
    dh = jnp.concatenate([term.dh for term in present], axis=2)
    a = jnp.concatenate([term.a for term in present])
    return low_rank.going_on(chains, dh, a.T, dtype, arithmetic)


def unstacked_terms(stacked: Mapping[str, TermGradients], modules: Iterable[nnx.Module]) -> dict[str, TermGradients]:
    """Split what a scan stacked under the first module's projections, and give each part its own module's name."""
    if not stacked:
        return {}
    names = [projection_names(module) for module in modules]
    return {
        name: TermGradients(stacked[first_name].a[index], stacked[first_name].b[index])
        for index, module_names in enumerate(names)
        for first_name, name in zip(names[0], module_names, strict=True)
        if first_name in stacked
    }
