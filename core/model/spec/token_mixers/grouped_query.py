"""Grouped-query attention as a kind of token mixer."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import ClassVar

from samesum.core.model.kernels import Kernel, Projection, Step, matmul
from samesum.core.model.shapes import Shape, linear_shapes
from samesum.core.model.shards import Shard
from samesum.core.model.spec.token_mixers.softmax_attention import RECORDED_OPS_OF_HEADS, SoftmaxAttention


@dataclass(frozen=True)
class GroupedQueryMixer(SoftmaxAttention):
    """Attention that caches a key and a value for each KV head. Its tensors have Qwen3's names."""

    FP8_PROJECTIONS: ClassVar[Mapping[str, str]] = {
        "q_proj": "q_proj",
        "k_proj": "q_proj",
        "v_proj": "q_proj",
        "o_proj": "o_proj",
    }
    OPS: ClassVar[tuple[str, ...]] = ("q", "k", "v", "rope_q", "rope_k", "attention", "gated_attention")
    PROJECTION_OPS: ClassVar[Mapping[str, str]] = {"q_proj": "q", "k_proj": "k", "v_proj": "v"}

    def tensor_shapes(self, width: int, shard: Shard) -> dict[str, Shape]:
        """Return the shapes of a rank's tensors. Every rank holds the sinks and the heads' norms whole."""
        spec = self.spec
        heads = len(shard.heads(spec))
        key_columns = len(shard.kv_heads(spec)) * spec.head_size
        shapes = linear_shapes("self_attn.q_proj", heads * spec.q_proj_size, width, bias=spec.qkv_bias)
        shapes |= linear_shapes("self_attn.k_proj", key_columns, width, bias=spec.qkv_bias)
        shapes |= linear_shapes("self_attn.v_proj", key_columns, width, bias=spec.qkv_bias)
        shapes |= linear_shapes("self_attn.o_proj", width, heads * spec.head_size, bias=spec.out_bias)
        if spec.sinks:
            shapes["self_attn.sinks"] = (spec.heads,)
        if spec.qk_norm_eps:
            shapes["self_attn.q_norm.weight"] = (spec.head_size,)
            shapes["self_attn.k_norm.weight"] = (spec.head_size,)
        return shapes

    def cached_columns(self, shard: Shard) -> int:
        """Return the size of a token's keys and values in a rank's KV heads."""
        return 2 * len(shard.kv_heads(self.spec)) * self.spec.head_size

    def working_columns(self, tp: int) -> int:
        """Return 0, because the estimate for the feed-forward part is taken to cover this kind."""
        return 0

    def projections(self, width: int, shard: Shard) -> dict[str, Projection]:
        """Return the joined matmul for queries, keys and values, and the output projection."""
        query_columns = len(shard.heads(self.spec)) * self.spec.q_proj_size
        return {
            "qkv": Projection(query_columns + self.cached_columns(shard), width),
            "out": self._output_projection(width, shard),
        }

    def kernels(self, width: int, shard: Shard, step: Step, *, itemsize: int, fp8: bool) -> dict[str, Kernel]:
        """Return the two projections, with RoPE, attention and any gate between them."""
        projections = self.projections(width, shard)
        kernels = {
            "qkv": matmul(step.rows, projections["qkv"], fp8=fp8),
            "rope": self._rope_kernel(projections["qkv"], step, itemsize),
            "attention": self._attention_kernel(shard, step, itemsize, columns=2 * self.spec.head_size),
        }
        if self.spec.gated:  # like SwiGLU, it reads two rows and writes one
            kernels["gate"] = Kernel("swiglu", {"bytes": 3 * step.rows * itemsize * projections["out"].inputs})
        return kernels | {"out": matmul(step.rows, projections["out"], fp8=fp8)}

    @property
    def recorded_columns(self) -> int:
        """Estimate the recorded values of a token from the width of its queries."""
        gate_ops = 2 if self.spec.gated else 0  # the gates, and the gated result
        return (RECORDED_OPS_OF_HEADS + gate_ops) * self.spec.heads * self.spec.head_size
