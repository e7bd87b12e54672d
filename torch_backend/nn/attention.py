"""Attention with its projections, RoPE and KV cache."""

from torch import Tensor

from samesum.core.errors import InputError, require_positive, require_positive_number
from samesum.core.model.spec import AttentionSpec, require_part
from samesum.core.numerics.constants import KEY_BLOCK, fp32
from samesum.torch_backend import ops
from samesum.torch_backend.nn.batch import Batch, require_batch, table_key
from samesum.torch_backend.nn.differentiable import Heads
from samesum.torch_backend.nn.layout import Layer, Layout, require_rows, times
from samesum.torch_backend.nn.linear import Linear, Part, RowParallelLinear
from samesum.torch_backend.nn.norm import RMSNorm
from samesum.torch_backend.ops.checked.dense import require_shape
from samesum.torch_backend.ops.gradients import tie


class SelfAttention(Layer):
    """What both kinds have. A rank holds whole `heads`, and the `kv_heads` that they read."""

    page_shape: tuple[int, ...]

    def __init__(self, width: int, spec: AttentionSpec, output_scale: float, layout: Layout | None) -> None:
        super().__init__(layout)
        self.spec, self.width = require_part("the spec", spec, AttentionSpec), require_positive("the width", width)
        layout, size, self._table = self.layout, spec.value_size, table_key(spec)
        self.heads, self.kv_heads = layout.shard.heads(spec), layout.shard.kv_heads(spec)
        self.o_proj = RowParallelLinear(size * spec.heads, width, bias=spec.out_bias, unit=size, layout=layout)
        self.output_scale = self.o_proj.bias_scale = fp32(require_positive_number("output_scale", output_scale))

    def _part(self, name: str, size: int) -> Part:
        """Of a projection with this many outputs for each head."""
        return Part(name, size * self.spec.heads, range(size * self.heads.start, size * self.heads.stop))

    def _attend(self, x: Tensor, batch: Batch, cache: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
        """[T D] -> [T (heads d)]"""
        raise NotImplementedError

    def forward(self, x: Tensor, batch: Batch, cache: Tensor | None = None) -> Tensor:
        """[T D] -> [T D], on every rank. The engine keeps a `cache` between steps."""
        if self.layout.checked:
            self._check(x, batch, cache)
        return self.o_proj(times(self._heads(x, batch, cache), self.output_scale))

    def _heads(self, x: Tensor, batch: Batch, cache: Tensor | None) -> Tensor:
        table = batch.tables[self._table]
        heads = self._attend(
            x, batch, new_cache(self, batch.cache_pages) if cache is None else cache, table[0], table[1]
        )
        if not self._is_differentiated(x):
            return heads
        reason = (
            "a latent" if self.spec.latent else "sinks" if self.spec.sinks else "FP8" if cache is None else "a cache"
        )
        return tie(heads, [x, *self.parameters()], f"attention with {reason}")

    def _check(self, x: Tensor, batch: Batch, cache: Tensor | None) -> None:
        require_rows(self, x, self.width, flat=True)
        require_batch(batch, x)
        if self._table not in batch.tables:
            raise InputError(f"the batch was made for a model without this {type(self).__name__}")
        require_shape("the cache", cache, (batch.cache_pages, *self.page_shape), x)


class Attention(SelfAttention):
    """`output_scale` is as in `Mlp`."""

    def __init__(
        self, width: int, spec: AttentionSpec, *, output_scale: float = 1.0, layout: Layout | None = None
    ) -> None:
        super().__init__(width, spec, output_scale, layout)
        if spec.latent:
            raise InputError("the spec has a latent; use LatentAttention")
        layout, size = self.layout, spec.head_size
        keys = range(size * self.kv_heads.start, size * self.kv_heads.stop)
        parts = [self._part("q_proj", size), *(Part(f"{x}_proj", size * spec.kv_heads, keys) for x in "kv")]
        self.qkv_proj = Linear(parts, self.width, (0, self.width), bias=spec.qkv_bias, layout=layout)
        self.q_norm, self.k_norm = (
            RMSNorm(size, eps=spec.qk_norm_eps, offset=spec.qk_norm_offset, layout=layout) if spec.qk_norm_eps else None
            for _ in "qk"
        )
        self.sinks = layout.parameter(spec.heads) if spec.sinks else None
        self.page_shape = (2, len(self.kv_heads), KEY_BLOCK, size)
        self._heads_and_scale = (spec.heads_per_kv, self.heads.start % spec.heads_per_kv, spec.score_scale)
        self.in_leaves = Heads(spec, layout.shard, layout.peers)

    @property
    def norms(self) -> tuple[Tensor | None, Tensor | None]:
        return (self.q_norm.factors, self.k_norm.factors) if self.q_norm and self.k_norm else (None, None)

    def _heads(self, x: Tensor, batch: Batch, cache: Tensor | None) -> Tensor:
        layer, heads = self.qkv_proj, self.in_leaves
        if cache is not None or not self._is_differentiated(x) or self.spec.sinks or layer.scheme:
            return super()._heads(x, batch, cache)
        sizes = [len(part.rows) for part in layer.parts]
        weights, biases = (
            [] if own is None else list(own.split(sizes)) if heads.are_shared else [own]
            for own in (layer.weight, layer.bias)
        )
        return heads.attend(heads.project(x, weights, biases, layer.form), *self.norms, batch, self.layout.bits_version)

    def _attend(self, x: Tensor, batch: Batch, cache: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
        eps = self.spec.qk_norm_eps or 0.0
        slots, pages = (batch.window_slots, batch.window_pages) if self.spec.window else (batch.slots, batch.pages)
        q = ops.rope(self.qkv_proj(x), batch.positions, slots, cos, sin, *self.norms, eps, cache)
        given = (q, cache, batch.extents, batch.host_extents, pages, *self._heads_and_scale)
        if not (self.layout.invariant or self.spec.sinks):  # the library has no sinks
            return ops.library_attention(*given, self.spec.window)
        sinks = None if self.sinks is None else self.sinks[self.heads.start : self.heads.stop]
        return ops.attention(*given, self.layout.bits_version, self.spec.window, sinks)


def new_cache(layer: SelfAttention, pages: int) -> Tensor:
    return layer.o_proj.weight.new_empty((pages, *layer.page_shape), dtype=layer.layout.dtype)
