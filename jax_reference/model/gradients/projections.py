"""The gradients of projections and of weights that leaves share. Each sum follows the 8 leaves."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from itertools import accumulate, pairwise
from typing import NamedTuple, Self

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from samesum.core.numerics.constants import GRADIENT_COLUMNS, LEAVES
from samesum.core.numerics.orders import Order
from samesum.jax_reference.dots import dot_with_weight
from samesum.jax_reference.ieee import raw_bits, rounded
from samesum.jax_reference.model import layers
from samesum.jax_reference.model.functions import pairwise_sum
from samesum.jax_reference.model.gradients import rows
from samesum.jax_reference.model.gradients.adapters import (
    InputTerm,
    TermGradients,
    term_backward,
    with_input_terms,
)
from samesum.jax_reference.model.group import ONE_DEVICE
from samesum.jax_reference.model.leaves import borders_of, take_or_zero
from samesum.jax_reference.model.modules.linear import Linear
from samesum.jax_reference.model.modules.run import Pass

Activations = Mapping[str, Array]  # the results of a forward pass, by op


class Projection(NamedTuple):
    """A column-parallel matmul, as the gradient of its input needs it."""

    grad: Array  # [T N], of its output
    weight: Array  # [N D]
    borders: Sequence[int]  # of N's leaves, in the whole model
    term: InputTerm | None = None  # of its adapter


def sum_of_heads(by_head: Array, leaves: np.ndarray) -> Array:
    """Sum the heads' fp32 gradients [heads n] of a weight that they share -> [n]. `leaves` has each head's leaf.

    A leaf adds its heads from left to right, and the leaves are added pairwise.
    """
    place_in_leaf = np.arange(len(leaves)) - np.searchsorted(leaves, leaves)
    by_leaf = jnp.zeros((place_in_leaf.max() + 1, by_head.shape[1], LEAVES))
    by_leaf = by_leaf.at[place_in_leaf, :, leaves].set(by_head)
    return pairwise_sum(rows.fold(by_leaf))[:, 0]


@dataclass
class ProjectionBackward:
    """The backward pass of projections, on which that of a model's other parts is built.

    A part's method takes `grad`, the gradient of the part's result, and returns the gradient of its input x. It puts
    the gradients of the part's weights in `grads`, and those of its adapter's terms in `term_grads`.
    """

    run: Pass
    dtype: str
    grads: dict[str, Array] = field(default_factory=dict)  # fp32, by name
    term_grads: dict[str, TermGradients] = field(default_factory=dict)  # by the projection's name

    def fresh(self) -> "ProjectionBackward":
        """Return a backward pass with the same settings and no gradients yet."""
        return ProjectionBackward(self.run, self.dtype)

    def within_device(self) -> Self:
        """Return this backward pass for a part that one device holds whole. The two share their gradients."""
        return replace(self, run=replace(self.run, group=ONE_DEVICE))

    def sum_of_heads(self, by_head: Array, leaves: np.ndarray) -> Array:
        """Gather all devices' `by_head`, and return their `sum_of_heads`."""
        return sum_of_heads(self.run.group.all_columns(by_head, borders_of(leaves), 0), leaves)

    def product(self, a: Array, b: Array) -> Array:
        """Multiply [M K] by [K N] -> fp32 [M N]. Each element is one chain over K."""
        return dot_with_weight(a, b, self.dtype, self.run.settings.arithmetic, transposed=True)

    def sum_of_leaves(self, partials: Array, leaves: int = LEAVES) -> Array:
        """Add [leaves T D] pairwise, rounding each sum to the dtype -> [T D], or [T/r D] under SP."""
        return self.run.all_reduce(partials, Order("pairwise-narrow"), self.dtype, leaves)

    def weight_gradients(self, layer: Linear, grad: Array, x: Array) -> None:
        """Store the gradients of a layer's weight and bias. The weight's is one chain over the tokens."""
        self.grads[layer.weight.tensor] = self.product(grad.T, x)
        if layer.bias is not None:
            self.grads[layer.bias.tensor] = rows.sum_over_rows(grad)

    def adapter(
        self,
        name: str,
        grad: Array,
        x: Array,
        *,
        input_borders: Sequence[int] = (),
        output_borders: Sequence[int] = (),
        output_rows: np.ndarray | slice = slice(None),
    ) -> InputTerm | None:
        """Store the gradients of a projection's adapter term, if it has one, and return what its input's needs.

        The borders are those of the leaves, on the side that has any. `output_rows` gives each column of `grad` its
        row of B.
        """
        term = self.run.adapters.only_term(name)
        if term is None:
            return None
        self.term_grads[name], input_term = term_backward(
            grad,
            x,
            term._replace(b=term.b[output_rows]),
            input_borders=tuple(input_borders) or (0, x.shape[1]),
            output_borders=tuple(output_borders) or (0, grad.shape[1]),
            dtype=self.dtype,
            arithmetic=self.run.settings.arithmetic,
        )
        return input_term

    def one_chain(self, grad: Array, weight: Array, term: InputTerm | None) -> Array:
        """Return an input's gradient [T K] as one rounded chain: over grad [T N] times [N K], and on over any term."""
        chains = self.product(grad, weight)[None]
        return rounded(with_input_terms(chains, [term], self.dtype, self.run.settings.arithmetic)[0], self.dtype)

    def row_parallel(self, layer: Linear, grad: Array, x: Array, scale: float, borders: Sequence[int]) -> Array:
        """Go back through a row-parallel layer whose input was `scale` times x, with leaves between the `borders`."""
        scaled = layers.times(x, scale, self.dtype)
        self.weight_gradients(layer, grad, scaled)
        term = self.adapter(layer.name, grad, scaled, input_borders=borders)
        grad_scaled = self.one_chain(grad, raw_bits(layer.backward_weight()), term)
        return layers.times(grad_scaled, scale, self.dtype)

    def column_parallel(self, layer: Linear, grad: Array, x: Array, borders: Sequence[int]) -> Projection:
        """Store the gradients of a column-parallel layer, and return it for `by_leaf`."""
        self.weight_gradients(layer, grad, x)
        term = self.adapter(layer.name, grad, x, output_borders=borders)
        return Projection(grad, layer.backward_weight(), borders, term)

    def by_leaf(self, *projections: Projection) -> Array:
        """Return each leaf's partial [leaves T D] of the gradient of an input that the projections share.

        A leaf has one chain. It takes the leaf's columns of each projection in turn, each padded with zeros to a
        multiple of `GRADIENT_COLUMNS`, and then goes on over their adapter terms.
        """
        group = self.run.group
        held_borders = [group.held_borders(projection.borders) for projection in projections]
        offsets = list(accumulate((len(projection.weight) for projection in projections), initial=0))
        columns: list[int] = []  # of the projections side by side, in the chains' order; -1 is padding
        borders = [0]
        for leaf_ranges in zip(*map(pairwise, held_borders), strict=True):
            for offset, (start, stop) in zip(offsets, leaf_ranges, strict=False):
                columns += range(offset + start, offset + stop)
                columns += [-1] * ((start - stop) % GRADIENT_COLUMNS)
            borders.append(len(columns))

        all_grads = jnp.concatenate([projection.grad for projection in projections], axis=1)
        all_bits = jnp.concatenate([raw_bits(projection.weight) for projection in projections])
        grad = take_or_zero(all_grads, columns, 1)
        weight = lax.bitcast_convert_type(take_or_zero(all_bits, columns, 0).T, self.dtype)
        arithmetic = self.run.settings.arithmetic
        chains = layers.chains(grad, weight, tuple(borders), self.dtype, arithmetic)
        chains = with_input_terms(chains, [projection.term for projection in projections], self.dtype, arithmetic)
        partials = layers.close_leaves(chains, None, tuple(borders), self.dtype)
        joined_borders = np.sum([projection.borders for projection in projections], axis=0).tolist()
        return group.clear_empty_leaves(partials, joined_borders)
