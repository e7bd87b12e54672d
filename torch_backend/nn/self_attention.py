"""What both kinds of attention share: whole heads on each rank, a paged cache, and the output projection."""

from typing import Any

import torch
from torch import Tensor

from samesum.core.errors import InputError, require_positive, require_positive_number
from samesum.core.model.spec import AttentionSpec, require_part
from samesum.core.numerics.constants import fp32
from samesum.core.numerics.fp8 import TENSOR
from samesum.torch_backend.nn.batch import Batch, require_batch, table_key
from samesum.torch_backend.nn.layer import Layer
from samesum.torch_backend.nn.layout import Layout
from samesum.torch_backend.nn.linear import Linear, ProjectionShard, RowParallelLinear, project
from samesum.torch_backend.ops.checked.dense import require_shape
from samesum.torch_backend.ops.gradients import refuse_gradient
from samesum.torch_backend.ops.rows.times import scaled


class SelfAttention(Layer):
    """The base class of `Attention` and `LatentAttention`.

    Attributes:
        heads: The query heads that this rank holds.
        kv_heads: The KV heads that those read.
        page_shape: The shape of one page of its cache.
    """

    page_shape: tuple[int, ...]
    qkv_proj: Linear

    def __init__(self, width: int, spec: AttentionSpec, output_scale: float, layout: Layout | None) -> None:
        super().__init__(layout)
        self.spec = require_part("the spec", spec, AttentionSpec)
        self.width = require_positive("the width", width)
        self.heads = self.layout.shard.heads(spec)
        self.kv_heads = self.layout.shard.kv_heads(spec)
        self.output_scale = fp32(require_positive_number("output_scale", output_scale))
        self.o_proj = RowParallelLinear(
            spec.value_size * spec.heads, width, bias=spec.out_bias, unit=spec.value_size, layout=self.layout
        )
        self.o_proj.bias_scale = self.output_scale
        self._table_key = table_key(spec)

    def new_cache(self, pages: int) -> Tensor:
        """Allocate a cache of so many pages. It is not cleared."""
        return torch.empty((pages, *self.page_shape), dtype=self.layout.dtype, device=self.layout.device)

    def _projection_by_head(self, name: str, head_size: int) -> ProjectionShard:
        """Describe a projection that has `head_size` outputs for each query head."""
        rows = range(head_size * self.heads.start, head_size * self.heads.stop)
        return ProjectionShard(name, head_size * self.spec.heads, rows)

    def _rope_tables(self, batch: Batch) -> tuple[Tensor, Tensor]:
        """Return RoPE's cosines and sines."""
        tables = batch.tables[self._table_key]
        return tables[0], tables[1]  # a traced value cannot be unpacked

    def _sequence_keywords(self, batch: Batch) -> dict[str, Any]:
        """Return the keywords that tell an op with a cache of its own how the rows lie in their sequences."""
        return {
            "cache_pages": batch.cache_pages,
            "slots": batch.slots,
            "extents": batch.extents,
            "host_extents": batch.host_extents,
            "pages": batch.pages,
        }

    def _attend_over_cache(self, x: Tensor, batch: Batch, cache: Tensor) -> Tensor:
        """Add the rows [T D] to the cache, and return the heads' results [T (heads d)]."""
        raise NotImplementedError

    def _attend_with_gradient(self, x: Tensor, batch: Batch) -> Tensor:
        """Do as `_attend_over_cache` for whole sequences, with ops that have a backward pass."""
        raise NotImplementedError

    def forward(self, x: Tensor, batch: Batch, cache: Tensor | None = None) -> Tensor:
        """Mix the rows [T D] of the batch's sequences, into [T D] on every rank.

        The engine keeps a `cache` between steps. Without one, the rows must be whole sequences.
        """
        if self.layout.checked:
            self._check(x, batch, cache)
        is_differentiated = self._is_differentiated(x)
        if is_differentiated and cache is None and self.qkv_proj.scheme != TENSOR:
            heads = self._attend_with_gradient(x, batch)
        else:
            heads = self._attend_over_cache(x, batch, self.new_cache(batch.cache_pages) if cache is None else cache)
            if is_differentiated:
                obstacle = "FP8" if cache is None else "a cache"
                heads = refuse_gradient(heads, [x, *self.parameters()], f"attention with {obstacle}")
        return project(self.o_proj, scaled(heads, self.output_scale), batch.adapter_slots)

    def _check(self, x: Tensor, batch: Batch, cache: Tensor | None) -> None:
        self._require_rows(x, self.width, flat=True)
        require_batch(batch, x)
        if self._table_key not in batch.tables:
            raise InputError(f"the batch was made for a model without this {type(self).__name__}")
        require_shape("the cache", cache, (batch.cache_pages, *self.page_shape), x)
