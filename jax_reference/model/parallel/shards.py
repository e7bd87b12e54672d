"""Which rows or columns of each weight a device computes with, and how the weight is stored on the mesh.

A parameter keeps the shape that it has without a mesh, and JAX can only cut that into equal blocks. If those blocks are
the devices' leaves, nothing moves. Any other weight is stored in equal blocks of an axis that the devices divide, or
whole if it has none. Each call then moves it to its leaves, and its gradient back.
"""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np
from flax import nnx
from jax import Array, lax
from jax.sharding import PartitionSpec

from samesum.core.model.shards import cut_points
from samesum.core.model.spec.token_mixers.gated_delta import CONVOLVED_PARTS
from samesum.core.numerics.constants import LEAVES
from samesum.core.numerics.formats import ceil_div
from samesum.core.numerics.fp8 import BLOCK, BLOCKWISE
from samesum.jax_reference.ieee import raw_bits
from samesum.jax_reference.model import scaled
from samesum.jax_reference.model.decoder import Decoder
from samesum.jax_reference.model.leaves import KvCopies, LeafColumns, take_or_zero
from samesum.jax_reference.model.modules.attention import Attention, LatentAttention
from samesum.jax_reference.model.modules.delta import GatedDelta
from samesum.jax_reference.model.modules.feed_forward import Mixture, Mlp
from samesum.jax_reference.model.modules.linear import Linear
from samesum.jax_reference.model.parallel.mesh_group import TP, MeshGroup, columns_by_rank, expert_borders
from samesum.jax_reference.model.parameters import Skeleton, parameters


class Cut(NamedTuple):
    """An axis of a parameter that is cut into leaves. A device holds its leaves of each part, part after part."""

    param: nnx.Param | None
    axis: int
    parts: Sequence[LeafColumns]


def _column_parallel(layer: Linear, *parts: LeafColumns) -> Iterator[Cut]:
    """Cut a projection's outputs. In FP8 each output gets its own row of scales."""
    yield Cut(layer.weight, 0, parts)
    yield Cut(layer.bias, 0, parts)
    if layer.scales is not None and layer.scheme:
        row_numbers: Any = np.arange(layer.scales.get_value().shape[0])
        scale_rows = np.asarray(scaled.by_output_row(row_numbers, layer.scheme, layer.weight.get_value().shape[0]))
        yield Cut(layer.scales, 0, [part._replace(columns=scale_rows[part.columns]) for part in parts])


def _row_parallel(layer: Linear, unit: int) -> Iterator[Cut]:
    """Cut a projection's inputs, and any block scales with them."""
    borders = cut_points(layer.inputs, unit, LEAVES)
    yield Cut(layer.weight, 1, [LeafColumns.between(borders)])
    if layer.scheme == BLOCKWISE:
        yield Cut(layer.scales, 1, [LeafColumns.between([ceil_div(border, BLOCK) for border in borders])])


def _mlp(mlp: Mlp) -> Iterator[Cut]:
    hidden = LeafColumns.between(cut_points(mlp.down.inputs, mlp.unit, LEAVES))
    yield from _column_parallel(mlp.gate, hidden)
    yield from _column_parallel(mlp.up, hidden)
    yield from _row_parallel(mlp.down, mlp.unit)


def _token_mixer(layer: Attention | LatentAttention | GatedDelta, quantization: str | None) -> Iterator[Cut]:
    """Cut a token mixer by its heads. Every device has its norms, and the projections to any latents."""
    copies = KvCopies.of(layer.spec, quantization)
    yield from _row_parallel(layer.out, layer.unit)
    if isinstance(layer, Attention):
        yield from _column_parallel(layer.q, copies.query_columns(layer.spec.q_proj_size))
        yield from _column_parallel(layer.k, copies.kv_columns(layer.spec.head_size))
        yield from _column_parallel(layer.v, copies.kv_columns(layer.spec.head_size))
        yield Cut(layer.sinks, 0, [copies.query_columns(1)])
    elif isinstance(layer, LatentAttention):
        key_and_value_size = layer.spec.head_size - layer.latent.rope_size + layer.latent.value_size
        yield from _column_parallel(layer.q, copies.query_columns(layer.spec.head_size))
        yield Cut(layer.kv_b, 0, [copies.query_columns(key_and_value_size)])
    else:
        yield from _gated_delta(layer)


def _gated_delta(layer: GatedDelta) -> Iterator[Cut]:
    held = layer.leaf_columns()
    parts = layer.token_mixer.input_parts()
    for projection, linear in layer.projections.items():
        names = [name for name, part in parts.items() if part.projection == projection]
        rows = [held[name]._replace(columns=parts[name].rows[held[name].columns]) for name in names]
        yield from _column_parallel(linear, *rows)
    first_channels = np.cumsum([0, *(len(parts[name].rows) for name in CONVOLVED_PARTS)])
    channels = [
        held[name]._replace(columns=first + held[name].columns)
        for name, first in zip(CONVOLVED_PARTS, first_channels, strict=False)
    ]
    yield Cut(layer.taps, 0, channels)
    yield Cut(layer.a_log, 0, [held["a"]])
    yield Cut(layer.dt_bias, 0, [held["a"]])


def _cuts(model: Decoder) -> Iterator[Cut]:
    """Yield the cuts of all parameters that have leaves, except for the routed experts'."""
    vocabulary = [LeafColumns.between(model.vocabulary_borders)]
    yield Cut(model.embedding, 0, vocabulary)
    if not model.spec.tied_head:
        yield Cut(model.head, 0, vocabulary)
    for block in model.blocks:
        yield from _token_mixer(block.attention, model.spec.quantization)
        if (mlp := block.mlp if isinstance(block.mlp, Mlp) else block.mlp.shared) is not None:
            yield from _mlp(mlp)


@dataclass(frozen=True)
class Placement:
    """Where a weight is stored, and what each device computes with. Routed experts count as one stacked weight."""

    names: tuple[str, ...]
    is_stacked: bool
    axis: int  # that is cut into leaves
    by_rank: np.ndarray  # [ranks n]: the indices along it that each device computes with, or -1 for zeros
    leaves: np.ndarray  # [ranks n]: the leaf that each of those belongs to
    shape: tuple[int, ...]

    @classmethod
    def of_cut(cls, cut: Cut, ranks: int) -> "Placement":
        """Deal the leaves of a parameter to the ranks."""
        assert cut.param is not None
        tables = [(part, columns_by_rank(part.borders, ranks)) for part in cut.parts]
        return cls(
            names=(cut.param.tensor,),
            is_stacked=False,
            axis=cut.axis,
            by_rank=np.hstack([np.where(table < 0, -1, part.columns[table]) for part, table in tables]),
            leaves=np.hstack([part.leaves[table] for part, table in tables]),
            shape=cut.param.get_value().shape,
        )

    @classmethod
    def of_experts(cls, mixture: Mixture, ranks: int) -> Iterator["Placement"]:
        """Deal whole experts to the ranks, with a placement for each of an expert's parameters."""
        by_rank = columns_by_rank(expert_borders(mixture.spec, ranks), ranks)
        for params in zip(*(parameters(expert).values() for expert in mixture.experts), strict=True):
            yield cls(
                names=tuple(param.tensor for param in params),
                is_stacked=True,
                axis=0,
                by_rank=by_rank,
                leaves=mixture.leaves[by_rank],
                shape=(len(params), *params[0].get_value().shape),
            )

    @property
    def stays(self) -> bool:
        """Whether the devices' leaves are equal blocks of the weight, so that it is stored as they need it."""
        return not self.is_stacked and np.array_equal(self.by_rank.ravel(), np.arange(self.shape[self.axis]))

    @property
    def stored_axis(self) -> int | None:
        """The axis of which each device stores an equal block, or None if each stores the weight whole."""
        if self.stays:
            return self.axis
        axes = [axis for axis in range(len(self.shape)) if axis != self.axis] + [self.axis] * (not self.is_stacked)
        return next((axis for axis in axes if self.shape[axis] % len(self.by_rank) == 0), None)

    @property
    def spec(self) -> PartitionSpec:
        """How each of the named parameters is stored."""
        if self.stored_axis is None:
            return PartitionSpec()
        return PartitionSpec(*[None] * (self.stored_axis - self.is_stacked), TP)

    @property
    def held_names(self) -> tuple[str, ...]:
        """The parameters that a device computes with. Its own experts take the place of the first ones."""
        return self.names[: self.by_rank.shape[1]]

    def to_leaves(self, stored: Mapping[str, Array], group: MeshGroup) -> dict[str, Array]:
        """From the blocks that this device stores, return the weights that it computes with."""
        first = stored[self.names[0]]
        if self.stays:
            return {self.names[0]: first}
        bits = jnp.stack([raw_bits(stored[name]) for name in self.names]) if self.is_stacked else raw_bits(first)
        if self.stored_axis in (None, self.axis):
            whole = bits if self.stored_axis is None else lax.all_gather(bits, TP, axis=self.axis, tiled=True)
            bits = take_or_zero(whole, group.own_row(self.by_rank), self.axis)
        else:
            for_all_ranks = take_or_zero(bits, self.by_rank.ravel(), self.axis)
            bits = lax.all_to_all(for_all_ranks, TP, split_axis=self.axis, concat_axis=self.stored_axis, tiled=True)
        weights = [lax.bitcast_convert_type(part, first.dtype) for part in (bits if self.is_stacked else [bits])]
        return dict(zip(self.held_names, weights, strict=True))

    def from_leaves(self, held: Mapping[str, Array], group: MeshGroup) -> dict[str, Array]:
        """From the fp32 gradients of what `to_leaves` gave, return those of the blocks that this device stores."""
        grad = jnp.stack([held[name] for name in self.held_names]) if self.is_stacked else held[self.names[0]]
        if self.stays:
            return {self.names[0]: grad}
        if self.stored_axis in (None, self.axis):
            from_all_ranks = lax.all_gather(grad, TP, axis=self.axis, tiled=True)
        else:
            from_all_ranks = lax.all_to_all(grad, TP, split_axis=self.stored_axis, concat_axis=self.axis, tiled=True)

        is_held = self.by_rank >= 0
        terms = jnp.moveaxis(from_all_ranks, self.axis, 0)[np.flatnonzero(is_held)]
        grad = LeafColumns(self.by_rank[is_held], self.leaves[is_held]).add_copies(terms)
        if self.stored_axis == self.axis:
            grad = group.own_row(grad.reshape(group.ranks, -1, *grad.shape[1:]))
        grad = jnp.moveaxis(grad, 0, self.axis)
        return dict(zip(self.names, grad if self.is_stacked else [grad], strict=True))


def _mixtures(model: Decoder) -> list[Mixture]:
    return [block.mlp for block in model.blocks if isinstance(block.mlp, Mixture)]


class Shards:
    """The placements of a model's weights on so many ranks. Each device stores and uses all other weights whole."""

    def __init__(self, model: Decoder, ranks: int) -> None:
        """Read the whole shapes of `model`'s parameters, but not their values."""
        self._placements = [Placement.of_cut(cut, ranks) for cut in _cuts(model) if cut.param is not None]
        for mixture in _mixtures(model):
            self._placements += Placement.of_experts(mixture, ranks)
        self.specs = dict.fromkeys(parameters(model), PartitionSpec())
        self.specs |= {name: placement.spec for placement in self._placements for name in placement.names}

    def device_model(self, skeleton: Skeleton, stored: Mapping[str, Array], group: MeshGroup) -> Decoder:
        """Return the model that this device runs, from the blocks of the weights that it stores."""
        held = dict(stored)
        for placement in self._placements:
            held |= placement.to_leaves(stored, group)
        model = skeleton.filled(held)
        for mixture in _mixtures(model):
            most_experts = max(np.diff(expert_borders(mixture.spec, group.ranks)))
            mixture.experts = nnx.List(list(mixture.experts)[:most_experts])
        return model

    def stored_gradients(self, grads: Mapping[str, Array], group: MeshGroup) -> dict[str, Array]:
        """Turn the fp32 gradients of the model that this device runs into those of its stored blocks."""
        stored = dict(grads)
        for placement in self._placements:
            stored |= placement.from_leaves(grads, group)
        return stored
