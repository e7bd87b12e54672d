"""The gated delta layer, with its projections and its cache of states."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from itertools import accumulate, pairwise
from typing import Any

import torch
from torch import Tensor

from samesum.core.errors import InputError, require_positive, require_positive_number
from samesum.core.model.shards import Shard, kv_copies
from samesum.core.model.spec import GatedDeltaMixer, GatedDeltaSpec, require_part
from samesum.core.model.spec.gated_delta import TAPS
from samesum.core.model.spec.token_mixers.gated_delta import NEVER_QUANTIZED, RowBlock
from samesum.core.numerics.constants import fp32
from samesum.torch_backend import ops
from samesum.torch_backend.delta import heads_of
from samesum.torch_backend.nn.batch import Batch, require_batch
from samesum.torch_backend.nn.layer import Layer
from samesum.torch_backend.nn.layout import Layout
from samesum.torch_backend.nn.linear import Linear, ProjectionShard, RowParallelLinear, Weight, project
from samesum.torch_backend.nn.norm import RMSNorm
from samesum.torch_backend.ops.gradients import refuse_gradient
from samesum.torch_backend.ops.rows.times import scaled


class KeyCopies:
    """Describes the leaves of the backward pass, each of which needs its own gradient of the key heads that it reads.

    Attributes:
        head_borders: The borders of this rank's leaves, among all ranks' value heads.
        are_needed: Whether any rank's leaves share a key head. Training then computes it once for each of them.
        cuts: The borders of each leaf's columns in q, k, v, z, b and a, with those copies.
    """

    def __init__(self, spec: GatedDeltaSpec, layout: Layout) -> None:
        self._spec = spec
        self._group = layout.peers
        shard = layout.shard.in_backward
        self.head_borders = [border // spec.value_size for border in shard.head_cuts(spec).borders]
        borders_by_rank = [replace(shard, rank=rank).head_cuts(spec).borders for rank in range(shard.ranks)]
        group_columns = spec.value_size * spec.heads_per_kv
        self.are_needed = any(border % group_columns for borders in borders_by_rank for border in borders)
        self._value_columns = len(shard.head_cuts(spec).columns)

        heads = [stop - start for start, stop in pairwise(self.head_borders)]
        copies = kv_copies(self.head_borders, spec.heads_per_kv)
        keys = [spec.key_size * sum(copy.leaf == leaf for copy in copies) for leaf in range(len(heads))]
        values = [spec.value_size * count for count in heads]
        self.cuts = list(accumulate([*keys, *keys, *values, *values, *heads, *heads], initial=0))

    def of(self, tensor: Tensor, *, with_gates: bool, dim: int = 0) -> Tensor:
        """Copy the key heads in a tensor whose `dim` has q, k and v, and `with_gates` also z, b and a."""
        if not self.are_needed:
            return tensor
        gate_rows = self._value_columns + 2 * (self.head_borders[-1] - self.head_borders[0])
        return ops.copy_kv_heads(
            tensor,
            query_rows=0,
            projections=2,
            head_size=self._spec.key_size,
            head_borders=self.head_borders,
            heads_per_kv=self._spec.heads_per_kv,
            dim=dim,
            last_rows=self._value_columns + gate_rows * with_gates,
            kv_heads=self._spec.key_heads,
            group=self._group,
        )


class InputLinear(Linear):
    """Some of the input projections as one matmul. A projection's rows may be several blocks of its tensor."""

    def __init__(
        self, width: int, mixer: GatedDeltaMixer, names: Sequence[str], layout: Layout, *, takes_fp8: bool
    ) -> None:
        def row_counts(blocks_by_name: Mapping[str, Sequence[RowBlock]]) -> dict[str, int]:
            return {name: sum(len(block.rows) for block in blocks_by_name[name]) for name in names}

        blocks = mixer.input_rows(layout.shard)
        outputs = row_counts(mixer.input_rows(Shard()))
        projections = [ProjectionShard(name, outputs[name], *block) for name in names for block in blocks[name]]
        super().__init__(projections, width, (0, width), bias=False, layout=layout, takes_fp8=takes_fp8)
        self._projection_cuts = list(accumulate(row_counts(blocks).values(), initial=0))
        parts = mixer.input_parts().values()
        self._part_counts = [sum(part.projection == name for part in parts) for name in names]

    def with_key_copies(self, x: Tensor, adapter_slots: Tensor | None, copies: KeyCopies) -> Tensor:
        """Project [T D] as `ops.delta_attention` takes it. The layer must have all the input projections.

        For an adapter's gradients, each of the six parts acts as a projection with its own copy of A.
        """
        weight: Weight = self.weight
        if copies.are_needed:
            joined = torch.cat([part.float() for part in weight]) if isinstance(weight, list) else weight
            weight = copies.of(joined, with_gates=True)
        lora: dict[str, Any] = {}
        if self.lora is not None:
            part_cuts = copies.cuts[:: len(copies.head_borders) - 1]
            lora = self.lora.keywords(x, adapter_slots, borders=self.borders, cuts=part_cuts, repeats=self._part_counts)
            lora["lora_b"] = copies.of(lora["lora_b"], with_gates=True, dim=1)
        return self._multiply(x, weight, None, lora)

    def sum_input_gradient_with(self, copies: KeyCopies) -> None:
        """Make the input's gradient a sum over the leaves of `copies`."""
        self._sum_input_gradient_in_leaves(copies.cuts, leaves=len(copies.head_borders) - 1)


class Taps(Layer):
    """Holds the convolution's weight for this rank's channels, which are the `blocks` of all ranks' `channels`."""

    _holds_shards = True

    def __init__(self, mixer: GatedDeltaMixer, layout: Layout) -> None:
        super().__init__(layout)
        self.channels = mixer.channels(Shard())
        self.blocks = mixer.convolved_rows(layout.shard)
        self.weight = layout.parameter(mixer.channels(layout.shard), 1, TAPS)


class GatedDelta(Layer):
    """The gated delta rule, as `GatedDeltaSpec` describes it. It is made and called as `Attention` is.

    A rank holds whole value heads, and a copy of each key head that they read. In FP8, b and a have a matmul of their
    own, as they are never quantised.

    Attributes:
        heads: The value heads that this rank holds.
        kv_heads: The key heads that those read.
        sizes: The sizes of this rank's part, over a cache.
    """

    def __init__(
        self, width: int, spec: GatedDeltaSpec, *, output_scale: float = 1.0, layout: Layout | None = None
    ) -> None:
        super().__init__(layout)
        layout = self.layout
        self.spec = require_part("the spec", spec, GatedDeltaSpec)
        self.width = require_positive("the width", width)
        self.output_scale = fp32(require_positive_number("output_scale", output_scale))
        self.heads = layout.shard.heads(spec)
        self.kv_heads = layout.shard.kv_heads(spec)
        self.sizes = heads_of(**self._head_arguments([self.heads.start, self.heads.stop])).sizes
        self._copies = KeyCopies(spec, layout)

        mixer = GatedDeltaMixer(spec)
        names = list(mixer.input_rows(layout.shard))
        gate_names = [name for name in names if name in NEVER_QUANTIZED and layout.quantization]
        self.in_proj = InputLinear(self.width, mixer, names[: len(names) - len(gate_names)], layout, takes_fp8=True)
        self.in_proj.sum_input_gradient_with(self._copies)
        self.in_proj_gates = InputLinear(self.width, mixer, gate_names, layout, takes_fp8=False) if gate_names else None
        self.conv1d = Taps(mixer, layout)
        self.A_log = layout.parameter(len(self.heads), dtype=torch.float32)
        self.dt_bias = layout.parameter(len(self.heads))
        self.norm = RMSNorm(spec.value_size, eps=spec.norm_eps, layout=layout)
        self.out_proj = RowParallelLinear(spec.heads * spec.value_size, self.width, unit=spec.value_size, layout=layout)

    def _head_arguments(self, head_borders: Sequence[int]) -> dict[str, Any]:
        """Return the keywords by which the ops know the heads of the leaves between these borders."""
        spec = self.spec
        sizes = {"heads_per_key": spec.heads_per_kv, "key_size": spec.key_size, "value_size": spec.value_size}
        return {"head_borders": head_borders, **sizes}

    def new_cache(self, slots: int) -> Tensor:
        """Allocate a cache of so many states. It is not cleared."""
        shape = (slots, self.sizes.slot_size(self.layout.dtype.itemsize))
        return torch.empty(shape, dtype=torch.float32, device=self.layout.device)

    def _mix_over_cache(self, x: Tensor, batch: Batch, cache: Tensor) -> Tensor:
        """Take each sequence's rows [T D] from its state on, save its states, and return the heads' results."""
        heads = self._head_arguments([self.heads.start, self.heads.stop])
        projected = project(self.in_proj, x, batch.adapter_slots)
        gates = None if self.in_proj_gates is None else project(self.in_proj_gates, x, batch.adapter_slots)
        inputs = ops.delta_convolution(
            projected,
            gates,
            taps=self.conv1d.weight,
            a_log=self.A_log,
            dt_bias=self.dt_bias,
            cache=cache,
            histories=batch.histories,
            **heads,
        )
        out = ops.delta_rule(
            inputs[0],  # a traced value cannot be unpacked
            unit=inputs[1],
            rates=inputs[2],
            projected=projected,
            cache=cache,
            extents=batch.extents,
            host_extents=batch.host_extents,
            state_slots=batch.state_slots,
            **heads,
        )
        return ops.gated_norm(out, projected, self.sizes.channels, self.norm.weight, self.spec.norm_eps)

    def _mix_whole_sequences(self, x: Tensor, batch: Batch) -> Tensor:
        """Return the heads' results for the rows [T D] of whole sequences, or of a tree."""
        taps: Tensor = self.conv1d.weight
        if self.in_proj_gates is None:
            head_borders = self._copies.head_borders
            projected = self.in_proj.with_key_copies(x, batch.adapter_slots, self._copies)
            taps = self._copies.of(taps, with_gates=False)
        else:
            head_borders = [self.heads.start, self.heads.stop]
            products = [project(linear, x, batch.adapter_slots) for linear in (self.in_proj, self.in_proj_gates)]
            projected = torch.cat(products, dim=1)
        results = ops.delta_attention(
            projected,
            taps=taps,
            a_log=self.A_log,
            dt_bias=self.dt_bias,
            norm_weight=self.norm.weight,
            eps=self.spec.norm_eps,
            host_extents=batch.host_extents,
            **self._head_arguments(head_borders),
            group=self.layout.peers,
        )
        return results[0]

    def forward(self, x: Tensor, batch: Batch, cache: Tensor | None = None) -> Tensor:
        """Mix the rows [T D] of the batch's sequences, into [T D] on every rank.

        The engine keeps a `cache` between steps. Without one, the rows must be whole sequences.
        """
        if self.layout.checked:
            self._check(x, batch, cache)
        heads = self._mix_whole_sequences(x, batch) if cache is None else self._mix_over_cache(x, batch, cache)
        if self._is_differentiated(x) and (cache is not None or self.in_proj_gates is not None):
            obstacle = "FP8" if cache is None else "a cache"
            heads = refuse_gradient(heads, [x, *self.parameters()], f"gated delta layer with {obstacle}")
        return project(self.out_proj, scaled(heads, self.output_scale), batch.adapter_slots)

    def _check(self, x: Tensor, batch: Batch, cache: Tensor | None) -> None:
        self._require_rows(x, self.width, flat=True)
        require_batch(batch, x)
        if cache is not None and len(batch.histories) != len(x):
            raise InputError("the batch has whole sequences, which name no states; give GatedDelta no cache")
