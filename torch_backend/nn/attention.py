"""Grouped-query attention, with its projections, RoPE and KV cache."""

from dataclasses import replace
from itertools import accumulate, pairwise
from typing import Any

import torch
from torch import Tensor

from samesum.core.errors import InputError
from samesum.core.model.shards import kv_copies
from samesum.core.model.spec import AttentionSpec
from samesum.core.numerics.constants import KEY_BLOCK
from samesum.torch_backend import ops
from samesum.torch_backend.nn.batch import Batch
from samesum.torch_backend.nn.layout import Layout
from samesum.torch_backend.nn.linear import Linear, ProjectionShard, Weight, project
from samesum.torch_backend.nn.norm import RMSNorm
from samesum.torch_backend.nn.self_attention import SelfAttention
from samesum.torch_backend.ops.softmax_attention.gates import gates_in


class QkvLinear(Linear):
    """The joined projection of the queries, keys and values. In gated attention, each query is followed by its gate.

    The backward pass needs each leaf's own gradient of the KV heads that it reads. So where leaves share a KV head,
    training projects a copy of it for each of them.

    Attributes:
        head_borders: The borders of this rank's leaves in the backward pass, among all ranks' query heads.
    """

    def __init__(self, width: int, spec: AttentionSpec, layout: Layout) -> None:
        size = spec.head_size
        heads = layout.shard.heads(spec)
        kv_heads = layout.shard.kv_heads(spec)
        kv_rows = range(size * kv_heads.start, size * kv_heads.stop)
        q_proj_size = spec.q_proj_size
        projections = [
            ProjectionShard(
                "q_proj", q_proj_size * spec.heads, range(q_proj_size * heads.start, q_proj_size * heads.stop)
            ),
            ProjectionShard("k_proj", size * spec.kv_heads, kv_rows),
            ProjectionShard("v_proj", size * spec.kv_heads, kv_rows),
        ]
        super().__init__(projections, width, (0, width), bias=spec.qkv_bias, layout=layout)
        self._spec = spec

        shard = layout.shard.in_backward
        self.head_borders = [border // size for border in shard.head_cuts(spec).borders]
        borders_by_rank = [replace(shard, rank=rank).head_cuts(spec).borders for rank in range(shard.ranks)]
        kv_group_columns = size * spec.heads_per_kv
        self._shares_kv_heads = any(border % kv_group_columns for borders in borders_by_rank for border in borders)

        leaves = len(self.head_borders) - 1
        copies = kv_copies(self.head_borders, spec.heads_per_kv)
        query_widths = [q_proj_size * (stop - start) for start, stop in pairwise(self.head_borders)]
        kv_widths = [size * sum(copy.leaf == leaf for copy in copies) for leaf in range(leaves)]
        cuts = list(accumulate([*query_widths, *kv_widths, *kv_widths], initial=0))
        self._sum_input_gradient_in_leaves(cuts, leaves)
        self._projection_cuts_with_copies = cuts[::leaves]

    def _copied(
        self, tensor: Tensor, *, query_rows: int, projections: int, dim: int = 0, rows_per_entry: int = 1
    ) -> Tensor:
        """Copy the KV heads along `dim`, where each entry stands for `rows_per_entry` rows of the weight."""
        return ops.copy_kv_heads(
            tensor,
            query_rows=query_rows // rows_per_entry,
            projections=projections,
            head_size=self._spec.head_size // rows_per_entry,
            head_borders=self.head_borders,
            heads_per_kv=self._spec.heads_per_kv,
            dim=dim,
            kv_heads=self._spec.kv_heads,
            group=self.layout.peers,
        )

    def _copied_scales(self, weight: Any, query_rows: int) -> Tensor:
        """Return the scales of the FP8 `weight` with its copies. A head that is no whole block gets them by row."""
        assert self.scales is not None
        # Both are in fp32. A trace would take what depends on a buffer alone for a constant, which no step updates.
        scales = self.scales.type_as(weight)
        rows_per_scale = self.rows_per_scale
        if self._spec.head_size % rows_per_scale:
            scales = scales.repeat_interleave(rows_per_scale, dim=0)
            rows_per_scale = 1
        return self._copied(scales, query_rows=query_rows, projections=2, rows_per_entry=rows_per_scale)

    def with_kv_copies(self, x: Tensor, adapter_slots: Tensor | None) -> Tensor:
        """Project [T D] into [T (heads + 2 copies) d], as `ops.attention` takes it once any gates are split off."""
        if not self._shares_kv_heads:
            return project(self, x, adapter_slots)
        query_rows = len(self.projections[0].rows)
        weight: Weight = self.weight
        if isinstance(weight, list):
            q_weight, *kv_weights = weight
            weight = [q_weight, *(self._copied(kv_weight, query_rows=0, projections=1) for kv_weight in kv_weights)]
        else:
            weight = self._copied(weight, query_rows=query_rows, projections=2)
        bias = None if self.bias is None else self._copied(self.bias, query_rows=query_rows, projections=2)
        lora = self._lora_keywords(x, adapter_slots)
        if lora:
            lora["lora_b"] = self._copied(lora["lora_b"], query_rows=query_rows, projections=2, dim=1)
            lora["lora_cuts"] = self._projection_cuts_with_copies
        if self.scheme:
            return self._multiply_in_fp8(x, weight, self._copied_scales(weight, query_rows), bias, lora)
        return self._multiply(x, weight, bias, lora)


class Attention(SelfAttention):
    """Causal self-attention, as `AttentionSpec` describes it. A rank holds whole heads.

    `output_scale` multiplies what the output projection reads, and its bias.
    """

    qkv_proj: QkvLinear

    def __init__(
        self, width: int, spec: AttentionSpec, *, output_scale: float = 1.0, layout: Layout | None = None
    ) -> None:
        super().__init__(width, spec, output_scale, layout)
        if spec.latent:
            raise InputError("the spec has a latent; use LatentAttention")
        layout = self.layout
        self.qkv_proj = QkvLinear(self.width, spec, layout)
        self.q_norm = self._head_norm()
        self.k_norm = self._head_norm()
        self.sinks = layout.parameter(spec.heads) if spec.sinks else None
        self.page_shape = (2, len(self.kv_heads), KEY_BLOCK, spec.head_size)

        self._score_scale = spec.score_scale
        self._skipped_heads = self.heads.start % spec.heads_per_kv  # earlier ranks' heads on this one's first KV head
        first_head_of_group = self.heads.start - self._skipped_heads
        self._head_borders = [border - first_head_of_group for border in self.qkv_proj.head_borders]

    def _head_norm(self) -> RMSNorm | None:
        spec = self.spec
        if not spec.qk_norm_eps:
            return None
        return RMSNorm(spec.head_size, eps=spec.qk_norm_eps, offset=spec.qk_norm_offset, layout=self.layout)

    @property
    def norms(self) -> tuple[Tensor | None, Tensor | None]:
        """The factors of the queries' norm and of the keys', or None twice."""
        return (self.q_norm.factors, self.k_norm.factors) if self.q_norm and self.k_norm else (None, None)

    def _rope_arguments(self, batch: Batch) -> dict[str, object]:
        """Return the keywords for the heads' norms and RoPE, which both ways of attending take."""
        cos, sin = self._rope_tables(batch)
        q_norm, k_norm = self.norms
        eps = self.spec.qk_norm_eps or 0.0
        return {"positions": batch.positions, "cos": cos, "sin": sin, "q_norm": q_norm, "k_norm": k_norm, "eps": eps}

    def _query_scales(self, batch: Batch) -> Tensor | None:
        """Return the fp32 factor of each row's queries [T], if the layer has a `query_scale`."""
        if self.spec.query_scale is None:
            return None
        by_position = batch.tables[self._table_key][2]
        return torch.index_select(by_position, 0, batch.positions)

    def _attend_over_cache(self, x: Tensor, batch: Batch, cache: Tensor) -> Tensor:
        spec = self.spec
        slots = batch.window_slots if spec.window else batch.slots
        qkv = project(self.qkv_proj, x, batch.adapter_slots)
        q = ops.rope_to_cache(qkv, slots=slots, cache=cache, gated=spec.gated, **self._rope_arguments(batch))
        if spec.query_scale:
            q = ops.times_by_row(q, self._query_scales(batch))
        heads = self._paged_attention(q, batch, cache)
        return ops.gate_heads(heads, gates_in(qkv, len(self.heads), spec.head_size)) if spec.gated else heads

    def _paged_attention(self, q: Tensor, batch: Batch, cache: Tensor) -> Tensor:
        """Attend with the queries [T heads d] over a cache that has their keys already, into [T (heads d)]."""
        spec = self.spec
        arguments = {
            "extents": batch.extents,
            "host_extents": batch.host_extents,
            "pages": batch.window_pages if spec.window else batch.pages,
            "heads_per_kv": spec.heads_per_kv,
            "skipped_heads": self._skipped_heads,
            "scale": self._score_scale,
            "window": spec.window,
        }
        if not (self.layout.invariant or spec.sinks):  # the library has no sinks
            return ops.library_paged_attention(q, cache, **arguments)
        sinks = None if self.sinks is None else self.sinks[self.heads.start : self.heads.stop]
        plan = batch.window_plan if spec.window else batch.plan
        return ops.paged_attention(q, cache, **arguments, version=self.layout.bits_version, sinks=sinks, plan=plan)

    def _attend_with_gradient(self, x: Tensor, batch: Batch) -> Tensor:
        spec = self.spec
        qkv = self.qkv_proj.with_kv_copies(x, batch.adapter_slots)
        gates = None
        if spec.gated:
            parts = ops.split_gates(qkv, heads=len(self.heads), head_size=spec.head_size)
            qkv, gates = parts[0], parts[1]  # a traced value cannot be unpacked
        results = ops.attention(
            qkv,
            head_size=spec.head_size,
            head_borders=self._head_borders,
            heads_per_kv=spec.heads_per_kv,
            **self._sequence_keywords(batch),
            scale=spec.scale,
            version=self.layout.bits_version,
            window=spec.window,
            **self._rope_arguments(batch),
            query_scales=self._query_scales(batch),
            sinks=self.sinks,
            first_head=self.heads.start,
            group=self.layout.peers,
        )
        return results[0] if gates is None else ops.gate_heads(results[0], gates)
