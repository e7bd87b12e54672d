"""What grouped-query and latent attention have in common: heads, a paged KV cache and a softmax over it."""

from dataclasses import dataclass

from samesum.core.model.kernels import Kernel, Projection, Step
from samesum.core.model.shards import Cuts, Shard
from samesum.core.model.spec.attention import AttentionSpec
from samesum.core.model.spec.token_mixers.kind import CacheForm, TokenMixerKind

MOST_FLOPS_FOR_A_BYTE = 200  # beyond this the tensor cores bound decode attention, as with a latent for 128 heads
RECORDED_OPS_OF_HEADS = 6  # about this many recorded ops are as wide as the queries


@dataclass(frozen=True)
class SoftmaxAttention(TokenMixerKind):
    """The base of the kinds that an `AttentionSpec` describes."""

    spec: AttentionSpec

    def held_heads(self, shard: Shard) -> dict[str, range]:
        """Return a rank's query heads, and the KV heads that they read."""
        return {"heads": shard.heads(self.spec), "kv_heads": shard.kv_heads(self.spec)}

    def output_cuts(self, shard: Shard) -> Cuts:
        """Return a rank's part of the heads' results. No cut runs through a head."""
        return shard.head_cuts(self.spec)

    @property
    def cache_form(self) -> CacheForm:
        """Return pages for the sliding window if there is one, and else pages for every token."""
        return CacheForm.WINDOW_PAGES if self.window else CacheForm.TOKEN_PAGES

    @property
    def window(self) -> int | None:
        """Return how many keys a query sees, or None if it sees all earlier ones."""
        return self.spec.window

    def _output_projection(self, width: int, shard: Shard) -> Projection:
        borders = self.output_cuts(shard).local
        return Projection(width, borders[-1], leaves=len(borders) - 1)

    def _rope_kernel(self, qkv: Projection, step: Step, itemsize: int) -> Kernel:
        """Return the kernel that reads and writes the results of `qkv` once, to apply RoPE and fill the cache."""
        return Kernel("rope", {"bytes": 2 * step.rows * itemsize * qkv.outputs})

    def _attention_kernel(self, shard: Shard, step: Step, itemsize: int, *, columns: int) -> Kernel:
        """Return the attention kernel, which is bound by the cache's bytes in most decode steps, and else by flops.

        `columns` is the size of a key plus that of a value.
        """
        keys = min(step.context, self.window or step.context)
        ramp = max(keys - (step.context - step.tokens), 1)  # the queries up to the first that sees so many keys
        query_key_pairs = step.sequences * (step.tokens * keys - ramp * (ramp - 1) / 2) * len(shard.heads(self.spec))
        flops = 2 * query_key_pairs * columns
        cached_bytes = step.sequences * keys * self.cached_columns(shard) * itemsize
        if step.tokens == 1 and flops <= MOST_FLOPS_FOR_A_BYTE * cached_bytes:
            return Kernel("decode-attention", {"bytes": cached_bytes})
        return Kernel("prefill-attention", {"flops": flops, "depth": keys})
