"""Attention whose cache holds one latent for each token, as DeepSeek's does."""

from torch import Tensor

from samesum.core.cards import require_room_for_latents
from samesum.core.errors import InputError
from samesum.core.model.spec import AttentionSpec
from samesum.core.model.spec.token_mixers.latent import ABSORBED, LATENT
from samesum.core.numerics.constants import KEY_BLOCK
from samesum.torch_backend import ops
from samesum.torch_backend.nn.batch import Batch
from samesum.torch_backend.nn.layout import Layout
from samesum.torch_backend.nn.linear import Linear, ProjectionShard, project
from samesum.torch_backend.nn.norm import RMSNorm
from samesum.torch_backend.nn.self_attention import SelfAttention
from samesum.torch_backend.ops.latent.absorbed import Sequences, absorbed_attention


class LatentAttention(SelfAttention):
    """Latent attention, which is made and called as `Attention` is. Every rank computes the latents and caches them.

    Prefill takes the absorbed form too: expanding the keys and values would round otherwise than decode does.
    """

    def __init__(
        self, width: int, spec: AttentionSpec, *, output_scale: float = 1.0, layout: Layout | None = None
    ) -> None:
        super().__init__(width, spec, output_scale, layout)
        latent = spec.latent
        if not latent:
            raise InputError("the spec has no latent; use Attention")
        layout = self.layout
        if layout.card:
            require_room_for_latents(layout.card, latent.kv_rank, latent.rope_size, layout.dtype.itemsize)
        self.latent = latent
        self.page_shape = (KEY_BLOCK, latent.width)
        self._score_scale = spec.score_scale

        def linear(inputs: int, *projections: ProjectionShard, takes_fp8: bool = True) -> Linear:
            return Linear(projections, inputs, (0, inputs), bias=False, layout=layout, takes_fp8=takes_fp8)

        # The queries come straight from the input, or through a latent of their own.
        query_rank = latent.query_rank
        if query_rank:
            queries = ProjectionShard("q_a_proj", query_rank, range(query_rank))
        else:
            queries = self._projection_by_head("q_proj", spec.head_size)
        self.qkv_proj = linear(self.width, queries, ProjectionShard(LATENT, latent.width, range(latent.width)))
        self.q_a_layernorm = RMSNorm(query_rank, eps=latent.norm_eps, layout=layout) if query_rank else None
        self.q_b_proj = linear(query_rank, self._projection_by_head("q_b_proj", spec.head_size)) if query_rank else None
        self.kv_a_layernorm = RMSNorm(latent.kv_rank, eps=latent.norm_eps, layout=layout)
        keys_and_values = self._projection_by_head(ABSORBED, spec.head_size - spec.rope_size + spec.value_size)
        self.kv_b_proj = linear(latent.kv_rank, keys_and_values, takes_fp8=False)

        first_column = spec.value_size * self.heads.start
        head_cuts = layout.shard.in_backward.head_cuts(spec)
        self._head_borders = [(border - first_column) // spec.value_size for border in head_cuts.borders]
        self._cut_input_gradients()

    def _cut_input_gradients(self) -> None:
        """Tell the projections how to sum the gradients of their inputs.

        Every rank has the whole gradient of a latent. With two latents, each rank computes the input's as one chain.
        With only one, that joins the last leaf of the query heads, and the other ranks' cuts leave its columns out.
        """
        layout = self.layout
        query_cuts = [self.spec.head_size * border for border in self._head_borders]
        leaves = len(query_cuts) - 1
        outputs = self.qkv_proj.weight.shape[0]
        in_leaves = {"output_leaves": leaves, "output_group": layout.peers}
        if self.q_b_proj:
            self.q_b_proj.output_leaves = {"output_cuts": query_cuts, **in_leaves}
            self.qkv_proj.output_leaves = {"output_cuts": [0, self.q_b_proj.inputs, outputs], "output_leaves": 1}
        else:
            stop = outputs if layout.rank == layout.size - 1 else query_cuts[-1]
            latent_cuts = [*[query_cuts[-1]] * (leaves - 1), stop]
            self.qkv_proj.output_leaves = {"output_cuts": [*query_cuts, *latent_cuts], **in_leaves}

    def _sequences(self, batch: Batch) -> Sequences:
        """Return how the batch's rows lie in their sequences, and how they attend in this layer."""
        cos, sin = self._rope_tables(batch)
        return Sequences(
            **self._sequence_keywords(batch),
            scale=self._score_scale,
            version=self.layout.bits_version,
            positions=batch.positions,
            cos=cos,
            sin=sin,
            interleaved=self.latent.interleaved,
        )

    def _attend_over_cache(self, x: Tensor, batch: Batch, cache: Tensor) -> Tensor:
        latent = self.latent
        sequences = self._sequences(batch)
        q = ops.compress(
            project(self.qkv_proj, x, batch.adapter_slots),
            q_norm=self.q_a_layernorm.weight if self.q_a_layernorm else None,
            kv_norm=self.kv_a_layernorm.weight,
            eps=latent.norm_eps,
            slots=batch.slots,
            cache=cache,
            **sequences.rope,
        )
        if self.q_b_proj:
            q = project(self.q_b_proj, q, batch.adapter_slots)
        return absorbed_attention(
            q,
            cache,
            self.kv_b_proj.weight,
            sequences,
            head_size=self.spec.head_size,
            value_size=latent.value_size,
            rank=latent.kv_rank,
            plan=batch.plan,
        )

    def _attend_with_gradient(self, x: Tensor, batch: Batch) -> Tensor:
        latent = self.latent
        widths = [len(projection.rows) for projection in self.qkv_proj.projections]
        parts = project(self.qkv_proj, x, batch.adapter_slots).split(widths, dim=1)
        q, kv = parts[0], parts[1]  # a traced value cannot be unpacked
        if self.q_a_layernorm and self.q_b_proj:
            q = project(self.q_b_proj, self.q_a_layernorm(q.contiguous()), batch.adapter_slots)
        return ops.attend_to_latents(
            q,
            kv,
            kv_norm=self.kv_a_layernorm.weight,
            weight=self.kv_b_proj.weight,
            eps=latent.norm_eps,
            head_size=self.spec.head_size,
            value_size=latent.value_size,
            **self._sequences(batch)._asdict(),
            head_borders=self._head_borders,
            group=self.layout.peers,
        )
