"""Both kinds of attention, with their projections."""

from functools import partial

from einops import rearrange
from flax import nnx
from jax import Array

from samesum.core.model import tensors
from samesum.core.model.checkpoint import Checkpoint
from samesum.core.model.shards import leaf_unit
from samesum.core.model.spec import GroupedQueryMixer, LatentMixer
from samesum.core.model.spec.token_mixers.latent import ABSORBED, LATENT
from samesum.core.numerics.rope import rope_at
from samesum.jax_reference.arrays import pad_rows, to_float64, xp
from samesum.jax_reference.model import gates, latent, layers
from samesum.jax_reference.model.modules.linear import Linear
from samesum.jax_reference.model.modules.run import Pass
from samesum.jax_reference.model.parameters import parameter


class Attention(nnx.Module):
    """Grouped-query attention with RoPE, and optionally a window, sinks, a gate and norms of the queries and keys."""

    def __init__(self, checkpoint: Checkpoint, layer: int, dtype: str, token_mixer: GroupedQueryMixer) -> None:
        self.spec = token_mixer.spec
        self.scale = checkpoint.spec.blocks[layer].residual_scale
        self.layer = layer
        self.dtype = dtype
        self.quantization = checkpoint.spec.quantization
        self.unit = leaf_unit(self.spec.head_size, self.quantization)

        prefix = f"{tensors.layer_prefix(layer)}self_attn."
        self.q = Linear(checkpoint, f"{prefix}q_proj", dtype, bias=self.spec.qkv_bias)
        self.k = Linear(checkpoint, f"{prefix}k_proj", dtype, bias=self.spec.qkv_bias)
        self.v = Linear(checkpoint, f"{prefix}v_proj", dtype, bias=self.spec.qkv_bias)
        self.out = Linear(checkpoint, f"{prefix}o_proj", dtype, bias=self.spec.out_bias, bias_scale=self.scale)
        self.q_norm = parameter(checkpoint, f"{prefix}q_norm.weight", dtype) if self.spec.qk_norm_eps else None
        self.k_norm = parameter(checkpoint, f"{prefix}k_norm.weight", dtype) if self.spec.qk_norm_eps else None
        self.sinks = parameter(checkpoint, f"{prefix}sinks", dtype) if self.spec.sinks else None

    def __call__(self, x: Array, run: Pass) -> Array:
        """Project, attend and project back: [T D] -> [T D], summed over the ranks."""
        spec = self.spec
        keep = partial(run.keep, self.layer)
        split_heads = partial(rearrange, pattern="t (heads d) -> t heads d", d=spec.head_size)
        projected_q = split_heads(xp.asarray(self.q(x, run)), d=spec.q_proj_size)
        q, gate_logits = xp.split(projected_q, [spec.head_size], axis=2)
        k = split_heads(xp.asarray(self.k(x, run)))
        v = split_heads(xp.asarray(self.v(x, run)))
        keep("q", projected_q)
        keep("k", k)
        keep("v", v)

        if self.q_norm is not None and self.k_norm is not None:
            q = layers.norm(q, self.q_norm.get_value(), spec.qk_norm_eps, spec.qk_norm_offset)
            k = layers.norm(k, self.k_norm.get_value(), spec.qk_norm_eps, spec.qk_norm_offset)
        cos, sin = rope_at(spec.rope, spec.rope_size, pad_rows(run.positions, run.least_rows))
        q = xp.asarray(layers.rope(q, cos, sin, self.dtype))
        k = xp.asarray(layers.rope(k, cos, sin, self.dtype))
        if spec.query_scale:
            factors = spec.query_scale.at(pad_rows(run.positions, run.least_rows))
            q = xp.asarray(layers.times_by_row(q, factors, self.dtype))

        sinks = None if self.sinks is None else to_float64(self.sinks.get_value())
        keys, values = (run.group.in_equal_groups(kv, spec, self.quantization) for kv in (k, v))
        heads = run.attend(self.layer, spec, self.dtype, q, keys, values, sinks)
        keep("rope_q", q)
        keep("rope_k", k)
        keep("attention", heads)
        if spec.gated:
            heads = gates.gate_heads(heads, gate_logits, self.dtype)
            keep("gated_attention", heads)
        joined = layers.times(rearrange(heads, "t heads d -> t (heads d)"), self.scale, self.dtype)
        return self.out.row_parallel(joined, self.unit, run)


class LatentAttention(nnx.Module):
    """Latent attention in the absorbed form, for prefill too: every head uses the latents as its keys and values."""

    def __init__(self, checkpoint: Checkpoint, layer: int, dtype: str, token_mixer: LatentMixer) -> None:
        spec = token_mixer.latent
        self.spec = token_mixer.spec
        self.latent = spec
        self.scale = checkpoint.spec.blocks[layer].residual_scale
        self.layer = layer
        self.dtype = dtype
        self.unit = leaf_unit(spec.value_size, checkpoint.spec.quantization)

        prefix = f"{tensors.layer_prefix(layer)}self_attn."
        linear = partial(Linear, checkpoint, dtype=dtype, bias=False)
        self.q_a = linear(f"{prefix}q_a_proj") if spec.query_rank else None
        self.q_norm = parameter(checkpoint, f"{prefix}q_a_layernorm.weight", dtype) if spec.query_rank else None
        self.q = linear(prefix + ("q_b_proj" if spec.query_rank else "q_proj"))
        self.kv_a = linear(prefix + LATENT)
        self.kv_norm = parameter(checkpoint, f"{prefix}kv_a_layernorm.weight", dtype)
        self.kv_b = parameter(checkpoint, f"{prefix}{ABSORBED}.weight", dtype)
        self.out = linear(f"{prefix}o_proj", bias=self.spec.out_bias, bias_scale=self.scale)

    def __call__(self, x: Array, run: Pass) -> Array:
        """Project, attend and project back: [T D] -> [T D], summed over the ranks."""
        spec = self.latent
        arithmetic = run.settings.arithmetic
        keep = partial(run.keep, self.layer)

        kv = xp.asarray(self.kv_a(x, run))[:, None]  # [T 1 rank+rotary]
        keep("latent", kv)
        if self.q_a is not None and self.q_norm is not None:
            x = self.q_a(x, run)
            keep("q_latent", x)
            x = layers.norm(x, self.q_norm.get_value(), spec.norm_eps)
            keep("q_latent_norm", x)
        q = xp.asarray(self.q(x, run)).reshape(len(x), -1, self.spec.head_size)
        keep("q", q)

        cos, sin = rope_at(self.spec.rope, spec.rope_size, pad_rows(run.positions, run.least_rows))
        kv_weight = self.kv_b.get_value()
        normed_latent = layers.norm(kv[..., : spec.kv_rank], self.kv_norm.get_value(), spec.norm_eps)
        absorbed = latent.absorbed(q, kv_weight, spec, arithmetic)
        q = xp.concatenate([absorbed, latent.rope(q, cos, sin, spec, self.dtype)], axis=2)
        k = xp.concatenate([normed_latent, latent.rope(kv, cos, sin, spec, self.dtype)], axis=2)
        keep("absorbed_q", q)
        keep("cached_latent", k)

        latent_heads = run.attend(self.layer, self.spec, self.dtype, q, k, k[..., : spec.kv_rank])
        keep("latent_attention", latent_heads)
        heads = latent.values(latent_heads, kv_weight, spec, arithmetic)
        keep("attention", heads)
        joined = layers.times(heads.reshape(len(x), -1), self.scale, self.dtype)
        return self.out.row_parallel(joined, self.unit, run)
