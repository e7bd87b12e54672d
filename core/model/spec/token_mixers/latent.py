"""Latent attention as a kind of token mixer."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import ClassVar

from samesum.core.model.kernels import Kernel, Projection, Step, matmul
from samesum.core.model.shapes import Shape, linear_shapes
from samesum.core.model.shards import Shard
from samesum.core.model.spec.attention import LatentSpec
from samesum.core.model.spec.token_mixers.softmax_attention import RECORDED_OPS_OF_HEADS, SoftmaxAttention
from samesum.core.numerics.formats import ceil_div

LATENT = "kv_a_proj_with_mqa"
ABSORBED = "kv_b_proj"  # multiplies queries and results head by head, so it never runs in FP8


@dataclass(frozen=True)
class LatentMixer(SoftmaxAttention):
    """Attention that caches one latent for all heads, and runs in absorbed form. Its tensors have DeepSeek's names."""

    latent: LatentSpec

    FP8_PROJECTIONS: ClassVar[Mapping[str, str]] = {
        "q_proj": "q_proj",
        "q_a_proj": "q_proj",
        LATENT: "q_proj",
        "q_b_proj": "q_b_proj",
        "o_proj": "o_proj",
    }
    OPS: ClassVar[tuple[str, ...]] = (
        "latent",
        "q_latent",
        "q_latent_norm",
        "q_latent_scales",
        "q_latent_quantized",
        "q",
        "cached_latent",
        "absorbed_q",
        "latent_attention",
        "attention",
    )
    PROJECTION_OPS: ClassVar[Mapping[str, str]] = {
        "q_proj": "q",
        "q_a_proj": "q_latent",
        "q_b_proj": "q",
        LATENT: "latent",
    }

    @property
    def _plain_size(self) -> int:
        """Return the number of a head's dimensions that are not rotary."""
        return self.spec.head_size - self.latent.rope_size

    def tensor_shapes(self, width: int, shard: Shard) -> dict[str, Shape]:
        """Return the shapes of a rank's tensors. Every rank holds the latents' projections and norms whole."""
        latent = self.latent
        heads = len(shard.heads(self.spec))
        query_columns = heads * self.spec.head_size
        weights: dict[str, Shape] = {}
        if latent.query_rank:
            weights["q_a_proj"] = (latent.query_rank, width)
            weights["q_a_layernorm"] = (latent.query_rank,)
            weights["q_b_proj"] = (query_columns, latent.query_rank)
        else:
            weights["q_proj"] = (query_columns, width)
        weights[LATENT] = (latent.width, width)
        weights["kv_a_layernorm"] = (latent.kv_rank,)
        weights[ABSORBED] = (heads * (self._plain_size + latent.value_size), latent.kv_rank)
        shapes = {f"self_attn.{name}.weight": shape for name, shape in weights.items()}
        return shapes | linear_shapes("self_attn.o_proj", width, heads * latent.value_size, bias=self.spec.out_bias)

    def cached_columns(self, shard: Shard) -> int:
        """Return the size of a token's latent and rotary key, of which every rank has a whole copy."""
        return self.latent.width

    def working_columns(self, tp: int) -> int:
        """Estimate the size of a token's absorbed queries, their results and their fp32 sums."""
        return 5 * self.latent.width * ceil_div(self.spec.heads, tp)

    def projections(self, width: int, shard: Shard) -> dict[str, Projection]:
        """Return the joined first matmul, the output projection, and the queries' own if they have a latent."""
        query_columns = len(shard.heads(self.spec)) * self.spec.head_size
        query_rank = self.latent.query_rank
        projections = {
            "qkv": Projection((query_rank or query_columns) + self.latent.width, width),
            "out": self._output_projection(width, shard),
        }
        if query_rank:
            projections["queries"] = Projection(query_columns, query_rank)
        return projections

    def kernels(self, width: int, shard: Shard, step: Step, *, itemsize: int, fp8: bool) -> dict[str, Kernel]:
        """Return the kernels, among them two matmuls for each head: into the latent space, and back out to values."""
        latent = self.latent
        heads = len(shard.heads(self.spec))
        projections = self.projections(width, shard)

        def by_head(projection: Projection) -> Kernel:
            return matmul(step.rows * heads, projection, fp8=False, weights=heads)

        kernels = {"qkv": matmul(step.rows, projections["qkv"], fp8=fp8)}
        if latent.query_rank:
            kernels["queries"] = matmul(step.rows, projections["queries"], fp8=fp8)
        return kernels | {
            "rope": self._rope_kernel(projections["qkv"], step, itemsize),
            "absorb": by_head(Projection(latent.kv_rank, self._plain_size)),
            "attention": self._attention_kernel(shard, step, itemsize, columns=latent.width + latent.kv_rank),
            "values": by_head(Projection(latent.value_size, latent.kv_rank)),
            "out": matmul(step.rows, projections["out"], fp8=fp8),
        }

    @property
    def recorded_columns(self) -> int:
        """Estimate the recorded values of a token from the width of its absorbed queries."""
        return RECORDED_OPS_OF_HEADS * self.spec.heads * self.latent.width
