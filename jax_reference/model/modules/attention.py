"""Both kinds of attention, with their projections."""

from functools import partial

from einops import rearrange
from flax import nnx
from jax import Array

from samesum.core.model import tensors
from samesum.core.model.checkpoint import Checkpoint
from samesum.core.model.shards import leaf_unit
from samesum.core.model.spec import LatentSpec
from samesum.core.numerics.rope import rope_at
from samesum.jax_reference.arrays import pad_rows, to_float64, xp
from samesum.jax_reference.model import latent, layers
from samesum.jax_reference.model.modules.linear import Linear
from samesum.jax_reference.model.modules.run import Pass
from samesum.jax_reference.model.parameters import parameter


class Attention(nnx.Module):
    def __init__(self, checkpoint: Checkpoint, layer: int, dtype: str) -> None:
        block, prefix = checkpoint.spec.blocks[layer], f"{tensors.layer_prefix(layer)}self_attn."
        self.spec, self.scale, self.layer, self.dtype = block.attention, block.residual_scale, layer, dtype
        self.unit = leaf_unit(self.spec.head_size, checkpoint.spec.quantization)
        self.q, self.k, self.v = (
            Linear(checkpoint, f"{prefix}{n}_proj", dtype, bias=self.spec.qkv_bias) for n in "qkv"
        )
        self.out = Linear(checkpoint, f"{prefix}o_proj", dtype, bias=self.spec.out_bias, bias_scale=self.scale)
        self.q_norm, self.k_norm = (
            parameter(checkpoint, f"{prefix}{n}_norm.weight", dtype) if self.spec.qk_norm_eps else None for n in "qk"
        )
        self.sinks = parameter(checkpoint, f"{prefix}sinks", dtype) if self.spec.sinks else None

    def __call__(self, x: Array, run: Pass) -> Array:
        spec, positions = self.spec, pad_rows(run.positions, run.least_rows)
        split = partial(rearrange, pattern="t (heads d) -> t heads d", d=spec.head_size)
        q, k, v = (split(xp.asarray(project(x, run))) for project in (self.q, self.k, self.v))
        for name, projected in zip("qkv", (q, k, v), strict=True):
            run.keep(self.layer, name, projected)
        if self.q_norm is not None and self.k_norm is not None:
            q = layers.norm(q, self.q_norm.get_value(), spec.qk_norm_eps, spec.qk_norm_offset)
            k = layers.norm(k, self.k_norm.get_value(), spec.qk_norm_eps, spec.qk_norm_offset)
        cos, sin = rope_at(spec.rope, spec.head_size, positions)
        q, k = (xp.asarray(layers.rope(y, cos, sin, self.dtype)) for y in (q, k))
        sinks = None if self.sinks is None else to_float64(self.sinks.get_value())
        heads = run.attend(self.layer, spec, self.dtype, q, k, v, sinks)
        run.keep(self.layer, "rope_q", q)
        run.keep(self.layer, "rope_k", k)
        run.keep(self.layer, "attention", heads)
        joined = layers.times(rearrange(heads, "t heads d -> t (heads d)"), self.scale, self.dtype)
        return self.out.row_parallel(joined, self.unit, run)


class LatentAttention(nnx.Module):
    """In the absorbed form, for prefill too: every head attends to the latents themselves, as keys and as values."""

    def __init__(self, checkpoint: Checkpoint, layer: int, dtype: str, spec: LatentSpec) -> None:
        block, prefix = checkpoint.spec.blocks[layer], f"{tensors.layer_prefix(layer)}self_attn."
        self.spec, self.latent, self.scale = block.attention, spec, block.residual_scale
        self.layer, self.dtype, self.unit = layer, dtype, leaf_unit(spec.value_size, checkpoint.spec.quantization)
        linear = partial(Linear, checkpoint, dtype=dtype, bias=False)
        self.q_a = linear(f"{prefix}q_a_proj") if spec.query_rank else None
        self.q_norm = parameter(checkpoint, f"{prefix}q_a_layernorm.weight", dtype) if spec.query_rank else None
        self.q, self.kv_a = (
            linear(prefix + ("q_b_proj" if spec.query_rank else "q_proj")),
            linear(prefix + tensors.LATENT),
        )
        self.kv_norm, self.kv_b = (
            parameter(checkpoint, f"{prefix}{name}.weight", dtype) for name in ("kv_a_layernorm", tensors.ABSORBED)
        )
        self.out = linear(f"{prefix}o_proj", bias=self.spec.out_bias, bias_scale=self.scale)

    def __call__(self, x: Array, run: Pass) -> Array:
        spec, rank, keep = self.latent, self.latent.kv_rank, partial(run.keep, self.layer)
        keep("latent", kv := xp.asarray(self.kv_a(x, run))[:, None])
        if self.q_a is not None and self.q_norm is not None:
            keep("q_latent", x := self.q_a(x, run))
            keep("q_latent_norm", x := layers.norm(x, self.q_norm.get_value(), spec.norm_eps))
        keep("q", q := xp.asarray(self.q(x, run)).reshape(len(x), self.spec.heads, -1))
        angles = rope_at(self.spec.rope, spec.rope_size, pad_rows(run.positions, run.least_rows))
        weight, arithmetic = self.kv_b.get_value(), run.settings.arithmetic
        normed = layers.norm(kv[..., :rank], self.kv_norm.get_value(), spec.norm_eps)
        q, k = (
            xp.concatenate([first, latent.turned(whole, *angles, spec, self.dtype)], axis=2)
            for first, whole in ((latent.absorbed(q, weight, spec, arithmetic), q), (normed, kv))
        )
        keep("absorbed_q", q)
        keep("cached_latent", k)
        keep("latent_attention", heads := run.attend(self.layer, self.spec, self.dtype, q, k, k[..., :rank]))
        keep("attention", heads := latent.values(heads, weight, spec, arithmetic))
        return self.out.row_parallel(layers.times(heads.reshape(len(x), -1), self.scale, self.dtype), self.unit, run)
