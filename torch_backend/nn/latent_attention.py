"""Attention whose cache holds one latent for each token, as DeepSeek's."""

from torch import Tensor

from samesum.core.cards import require_room_for_latents
from samesum.core.errors import InputError
from samesum.core.model.spec import AttentionSpec
from samesum.core.model.spec.token_mixers.latent import ABSORBED, LATENT
from samesum.core.numerics.constants import KEY_BLOCK
from samesum.torch_backend import ops
from samesum.torch_backend.nn.attention import SelfAttention
from samesum.torch_backend.nn.batch import Batch
from samesum.torch_backend.nn.layout import Layout
from samesum.torch_backend.nn.linear import Linear, Part
from samesum.torch_backend.nn.norm import RMSNorm


class LatentAttention(SelfAttention):
    """Called as `Attention`. Every rank computes the latents and caches them.

    Prefill takes the absorbed form too: expanding the keys and values would round otherwise than decode does.
    """

    def __init__(
        self, width: int, spec: AttentionSpec, *, output_scale: float = 1.0, layout: Layout | None = None
    ) -> None:
        super().__init__(width, spec, output_scale, layout)
        if not spec.latent:
            raise InputError("the spec has no latent; use Attention")
        self.latent, layout, rank = spec.latent, self.layout, spec.latent.query_rank
        if layout.card:
            require_room_for_latents(layout.card, self.latent.kv_rank, self.latent.rope_size, layout.dtype.itemsize)

        def linear(inputs: int, *parts: Part, takes_fp8: bool = True) -> Linear:
            return Linear(parts, inputs, (0, inputs), bias=False, layout=layout, takes_fp8=takes_fp8)

        first = Part("q_a_proj", rank, range(rank)) if rank else self._part("q_proj", spec.head_size)
        self.qkv_proj = linear(self.width, first, Part(LATENT, self.latent.width, range(self.latent.width)))
        self.q_a_layernorm = RMSNorm(rank, eps=self.latent.norm_eps, layout=layout) if rank else None
        self.q_b_proj = linear(rank, self._part("q_b_proj", spec.head_size)) if rank else None
        self.kv_a_layernorm = RMSNorm(self.latent.kv_rank, eps=self.latent.norm_eps, layout=layout)
        both = self._part(ABSORBED, spec.head_size - spec.rope_size + spec.value_size)
        self.kv_b_proj = linear(self.latent.kv_rank, both, takes_fp8=False)
        self.page_shape, self._scale = (KEY_BLOCK, self.latent.width), spec.score_scale

    def _attend(self, x: Tensor, batch: Batch, cache: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
        latent, angles = self.latent, (batch.positions, cos, sin, self.latent.interleaved)
        norms = self.q_a_layernorm.weight if self.q_a_layernorm else None, self.kv_a_layernorm.weight
        q = ops.compress(self.qkv_proj(x), *norms, latent.norm_eps, batch.slots, cache, *angles)
        q = ops.absorb(self.q_b_proj(q) if self.q_b_proj else q, self.kv_b_proj.weight, self.spec.head_size, *angles)
        places = (cache, batch.extents, batch.host_extents, batch.pages)
        heads = ops.latent_attention(q, *places, latent.kv_rank, self._scale, self.layout.bits_version)
        return ops.head_values(heads, self.kv_b_proj.weight, latent.value_size)
