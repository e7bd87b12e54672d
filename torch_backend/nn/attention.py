"""Attention with its projections, RoPE and KV cache."""

from torch import Tensor

from samesum.core.errors import InputError, require_positive, require_positive_number
from samesum.core.model.spec import AttentionSpec, require_built, require_part
from samesum.core.numerics.constants import KEY_BLOCK, fp32
from samesum.torch_backend import ops
from samesum.torch_backend.nn.batch import Batch, require_batch, table_key
from samesum.torch_backend.nn.layout import Layer, Layout, require_rows, times
from samesum.torch_backend.nn.linear import Linear, Part, RowParallelLinear
from samesum.torch_backend.nn.norm import RMSNorm
from samesum.torch_backend.ops.checked.dense import require_shape


class Attention(Layer):
    """A rank holds whole `heads`, and the `kv_heads` that they read. `output_scale` is as in `Mlp`."""

    def __init__(
        self, width: int, spec: AttentionSpec, *, output_scale: float = 1.0, layout: Layout | None = None
    ) -> None:
        super().__init__(layout)
        self.spec, layout, width = (
            require_part("the spec", spec, AttentionSpec),
            self.layout,
            require_positive("the width", width),
        )
        require_built(spec)
        self.heads, self.kv_heads, size = layout.shard.heads(spec), layout.shard.kv_heads(spec), spec.head_size
        queries, keys = (range(size * own.start, size * own.stop) for own in (self.heads, self.kv_heads))
        parts = [
            Part("q_proj", size * spec.heads, queries),
            *(Part(f"{x}_proj", size * spec.kv_heads, keys) for x in "kv"),
        ]
        self.qkv_proj = Linear(parts, width, (0, width), bias=spec.qkv_bias, layout=layout)
        self.q_norm, self.k_norm = (
            RMSNorm(size, eps=spec.qk_norm_eps, offset=spec.qk_norm_offset, layout=layout) if spec.qk_norm_eps else None
            for _ in "qk"
        )
        self.sinks = layout.parameter(spec.heads) if spec.sinks else None
        self.o_proj = RowParallelLinear(size * spec.heads, width, bias=spec.out_bias, unit=size, layout=layout)
        self.output_scale = self.o_proj.bias_scale = fp32(require_positive_number("output_scale", output_scale))
        self._table, self.page_shape = table_key(spec), (2, len(self.kv_heads), KEY_BLOCK, size)
        self._heads_and_scale = (spec.heads_per_kv, self.heads.start % spec.heads_per_kv, spec.score_scale)

    def forward(self, x: Tensor, batch: Batch, cache: Tensor | None = None) -> Tensor:
        """[T D] -> [T D], on every rank. The engine keeps a `cache` between steps."""
        if self.layout.checked:
            self._check(x, batch, cache)
        if cache is None:
            cache = new_cache(self, batch.cache_pages)
        norms = (self.q_norm.weight, self.k_norm.weight) if self.q_norm and self.k_norm else (None, None)
        table, eps = batch.tables[self._table], self.spec.qk_norm_eps or 0.0
        q = ops.rope(self.qkv_proj(x), batch.positions, batch.slots, table[0], table[1], *norms, eps, cache)
        given = (q, cache, batch.extents, batch.host_extents, batch.pages, *self._heads_and_scale)
        if self.layout.invariant or self.spec.sinks:  # the library has no sinks
            sinks = None if self.sinks is None else self.sinks[self.heads.start : self.heads.stop]
            heads = ops.attention(*given, self.layout.bits_version, self.spec.window, sinks)
        else:
            heads = ops.library_attention(*given, self.spec.window)
        return self.o_proj(times(heads, self.output_scale))

    def _check(self, x: Tensor, batch: Batch, cache: Tensor | None) -> None:
        require_rows(self, x, self.qkv_proj.width, flat=True)
        require_batch(batch, x)
        if self._table not in batch.tables:
            raise InputError("the batch was made for a model without this Attention")
        require_shape("the cache", cache, (batch.cache_pages, *self.page_shape), x)


def new_cache(layer: Attention, pages: int) -> Tensor:
    return layer.o_proj.weight.new_empty((pages, *layer.page_shape), dtype=layer.layout.dtype)
