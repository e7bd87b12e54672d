"""A spec's blocks as Flax NNX modules.

The weights stay whole. Tensor parallelism shows only where it touches the bits: in where a row-parallel K is cut,
and in the order in which the parts meet.
"""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field
from functools import partial
from itertools import groupby
from typing import Any

import jax.numpy as jnp
import numpy as np
from einops import rearrange
from flax import nnx
from jax import Array

from samesum.core.model import tensors
from samesum.core.model.checkpoint import Checkpoint
from samesum.core.model.shards import cut_points, leaf_unit, owned_leaves
from samesum.core.model.spec import AttentionSpec, BlockSpec, ExpertsSpec, LatentSpec, MlpSpec, ModelSpec
from samesum.core.numerics.constants import KEY_BLOCK, LEAVES, MLP_UNIT
from samesum.core.numerics.formats import DTYPES
from samesum.core.numerics.orders import Order, all_reduce_spans
from samesum.core.numerics.rope import rope_at
from samesum.core.serving.settings import Settings
from samesum.core.serving.steps import Chunk, pages_for
from samesum.jax_reference import ieee
from samesum.jax_reference.arrays import on_cpu, pad_rows, to_float64, xp
from samesum.jax_reference.collectives import sum_spans
from samesum.jax_reference.model import experts, latent, layers, scaled
from samesum.jax_reference.model.attention import Rules, attention, by_sequence, whole_attention
from samesum.jax_reference.model.parameters import parameter, scan_modules
from samesum.jax_reference.staging import is_staging

Cache = dict[tuple[int, int], np.ndarray]  # keys and values, float32 [64 kv d+d], by layer and page
EXPERT_ROWS = 16  # an expert takes its tokens in pieces of one shape, which is compiled once


@dataclass
class Pass:
    """What the layers share during one forward pass."""

    chunks: Sequence[Chunk]
    settings: Settings
    cache: Cache = field(default_factory=dict)
    largest_inputs: dict[str, float] | None = None  # by projection, filled in if given
    least_rows: int = 16
    keep: Callable[[int, str, Any], None] = lambda *_: None  # is shown each op's result, with its layer and name

    @classmethod
    def of_sequences(cls, lengths: Sequence[int], settings: Settings) -> "Pass":
        """Whole ones, which need no pages. The layers do not look at the tokens."""
        return cls([Chunk(0, (0,) * length, (), ()) for length in lengths], settings)

    @property
    def positions(self) -> np.ndarray:
        return np.concatenate([np.arange(chunk.start, chunk.stop) for chunk in self.chunks])

    @property
    def lengths(self) -> list[int]:
        return [len(chunk.tokens) for chunk in self.chunks]

    def add_norm(
        self, x: Array, residual: Any, weight: nnx.Param, spec: BlockSpec | ModelSpec, layer: int, stage: str
    ) -> tuple[Array, Array]:
        x, residual = layers.add_norm(x, residual, weight.get_value(), spec.norm_eps, spec.norm_offset)
        self.keep(layer, f"{stage}_residual", residual)
        self.keep(layer, f"{stage}_norm", x)
        return x, residual

    def _with_earlier(self, layer: int, chunk: Chunk, k: np.ndarray, v: np.ndarray) -> list[np.ndarray]:
        """Writes the chunk's keys and values to its pages, if it has any, and gives those of its whole sequence."""
        if not chunk.pages:
            return [k, v]
        empty = partial(np.zeros, (KEY_BLOCK, k.shape[1], k.shape[2] + v.shape[2]), np.float32)
        pages = [self.cache.setdefault((layer, page), empty()) for page in chunk.pages[: pages_for(chunk.stop)]]
        for position, both in enumerate(np.concatenate([k, v], axis=2), chunk.start):
            pages[position // KEY_BLOCK][position % KEY_BLOCK] = both
        return np.split(np.concatenate(pages)[: chunk.stop].astype(np.float64), [k.shape[2]], axis=2)

    def attend(
        self, layer: int, spec: AttentionSpec, dtype: str, q: Any, k: Any, v: Any, sinks: Array | None = None
    ) -> Any:
        """A traced program has whole sequences, and no cache."""
        rules = Rules.of(dtype, self.settings.arithmetic, self.settings.bits_version, spec.window)
        options = (spec.score_scale, rules, sinks)
        if is_staging():
            return by_sequence(lambda q, k, v: whole_attention(q, k, v, *options), self.lengths, q, k, v)
        heads, row = np.zeros((*q.shape[:2], v.shape[2])), 0
        for chunk in self.chunks:
            rows = slice(row, row + len(chunk.tokens))
            keys, values = self._with_earlier(layer, chunk, k[rows], v[rows])
            heads[rows] = attention(q[rows], keys, values, *options)
            row = rows.stop
        return heads

    def all_reduce(self, partials: Array, order: Order, dtype: str) -> Array:
        """[parts T D] -> [T D]. The message is the real rows."""
        elements = len(self.positions) * partials.shape[2]
        return sum_spans(partials, all_reduce_spans(order, len(partials), elements, DTYPES[dtype].itemsize), dtype)


class Linear(nnx.Module):
    """Under FP8 the weight is e4m3, quantised whole, with `scales` laid out like it."""

    def __init__(self, checkpoint: Checkpoint, name: str, dtype: str, *, bias: bool, bias_scale: float = 1.0) -> None:
        self.name, self.dtype = name, dtype
        self.scheme, self.input_scale = checkpoint.scheme(name), checkpoint.input_scale(name)
        self.weight, scales = parameter(checkpoint, f"{name}.weight", dtype), checkpoint.stored_scales(name)
        if self.scheme and scales is None:
            values, scales = scaled.quantize_weight(self.weight.get_value(), self.scheme)
            self.weight.set_value(values)
        about: dict[str, Any] = {"tensor": f"{name}.weight_scale", "times": 1.0, "held_in": "float32"}
        self.scales = None if scales is None else nnx.Param(on_cpu(scales), **about)
        self.bias = parameter(checkpoint, f"{name}.bias", dtype, bias_scale) if bias else None

    def _partials(self, x: Array | np.ndarray, borders: tuple[int, ...], run: Pass) -> Array:
        if run.largest_inputs is not None:
            seen = np.abs(np.asarray(x)[: len(run.positions)])
            run.largest_inputs[self.name] = seen.max(initial=run.largest_inputs.get(self.name, 0.0))
        weight, bias = self.weight.get_value(), None if self.bias is None else self.bias.get_value()
        if self.scales is None:
            return layers.partials(x, weight, bias, borders, run.settings.arithmetic)
        factors = (*scaled.quantize(x, self.scheme, borders, self.input_scale), weight, self.scales.get_value())
        return scaled.partials(*factors, bias, self.scheme, borders, self.dtype, run.settings.arithmetic)

    def __call__(self, x: Array | np.ndarray, run: Pass) -> Array:
        """Column-parallel: each output is one chain, whichever rank computes it."""
        return to_float64(xp.asarray(self._partials(x, (0, x.shape[1]), run))[0])

    def row_parallel(self, x: Array | np.ndarray, unit: int, run: Pass) -> Array:
        """K is cut at multiples of `unit`, into the leaves or once per rank, and the partials are all-reduced."""
        parts = LEAVES if run.settings.in_leaves else run.settings.tp
        return run.all_reduce(
            self._partials(x, cut_points(x.shape[1], unit, parts), run), run.settings.reduction, self.dtype
        )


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


class Mlp(nnx.Module):
    def __init__(self, checkpoint: Checkpoint, prefix: str, dtype: str, spec: MlpSpec, scale: float = 1) -> None:
        self.activation, bias = spec.activation, spec.bias
        self.dtype, self.scale, self.unit = dtype, scale, leaf_unit(MLP_UNIT, checkpoint.spec.quantization)
        self.gate, self.up = (Linear(checkpoint, f"{prefix}{name}_proj", dtype, bias=bias) for name in ("gate", "up"))
        self.down = Linear(checkpoint, f"{prefix}down_proj", dtype, bias=bias, bias_scale=scale)

    def __call__(self, x: Array, layer: int, run: Pass) -> Array:
        for name, values in (hidden := self.hidden(x, run)).items():
            run.keep(layer, name, values)
        return self.down.row_parallel(layers.times(hidden["swiglu"], self.scale, self.dtype), self.unit, run)

    def hidden(self, x: Array | np.ndarray, run: Pass) -> dict[str, Array]:
        gate, up = self.gate(x, run), self.up(x, run)
        return {"gate": gate, "up": up, "swiglu": layers.glu(gate, up, self.activation, self.dtype)}


class Mixture(nnx.Module):
    """A leaf adds its experts' weighted outputs in ascending id, in fp32. The leaves meet as in `full` mode."""

    def __init__(self, checkpoint: Checkpoint, layer: int, dtype: str, spec: ExpertsSpec) -> None:
        scale, prefix = checkpoint.spec.blocks[layer].residual_scale, tensors.layer_prefix(layer)
        self.dtype, self.spec, self.scale, router = dtype, spec, spec.weight_scale(scale), prefix + tensors.ROUTER
        self.router = parameter(checkpoint, f"{router}.weight", "float32" if spec.router.float32 else dtype)
        self.selection_bias = (
            parameter(checkpoint, f"{router}.{tensors.SELECTION_BIAS}", "float32") if spec.router.sigmoid else None
        )
        shared = f"{prefix}{tensors.SHARED_EXPERT}."
        self.shared = Mlp(checkpoint, shared, dtype, spec.shared, scale) if spec.shared else None
        self.router_bias = parameter(checkpoint, f"{router}.bias", dtype) if spec.bias else None
        self.experts = nnx.List(
            [Mlp(checkpoint, tensors.expert_prefix(layer, e), dtype, spec.expert) for e in range(spec.count)]
        )

    @property
    def leaves(self) -> np.ndarray:
        """Each expert's."""
        return np.repeat(np.arange(self.spec.leaves), np.diff(cut_points(self.spec.count, 1, self.spec.leaves)))

    def _of_own_tokens(self, x: Array, taken: Array, weights: Array, run: Pass) -> np.ndarray:
        """-> [leaves T D]"""
        inputs, takers, factors = np.asarray(x), np.asarray(taken)[: len(run.positions)], np.asarray(weights)
        totals = np.full((self.spec.leaves, *x.shape), -0.0)
        for index, (leaf, expert) in enumerate(zip(self.leaves, self.experts, strict=True)):
            tokens = np.flatnonzero(takers[:, index])
            for rows in (tokens[start : start + EXPERT_ROWS] for start in range(0, len(tokens), EXPERT_ROWS)):
                outputs = expert.down(expert.hidden(pad_rows(inputs[rows]), run)["swiglu"], run)
                summed = experts.add_weighted(pad_rows(totals[leaf, rows]), outputs, pad_rows(factors[rows, index]))
                totals[leaf, rows] = np.asarray(summed)[: len(rows)]
        return totals

    def _of_all_tokens(self, x: Array, taken: Array, weights: Array, run: Pass) -> Array:
        """The same, where no shape may depend on the routes: each expert computes every token."""

        def step(totals: Array, expert: Mlp, own: tuple[Array, ...]) -> tuple[Array, None]:
            leaf, takers, factors = own
            summed = experts.add_weighted(totals[leaf], expert.down(expert.hidden(x, run)["swiglu"], run), factors)
            return totals.at[leaf].set(jnp.where(takers[:, None], summed, totals[leaf])), None

        empty = jnp.full((self.spec.leaves, *x.shape), -0.0)
        return scan_modules(step, empty, self.experts, (self.leaves, taken.T, weights.T))[0]

    def __call__(self, x: Array, layer: int, run: Pass) -> Array:
        if self.shared is None:
            return self._routed(x, layer, run)
        run.keep(layer, "shared_sum", shared := self.shared(x, layer, run))
        run.keep(layer, "routed_sum", routed := self._routed(x, layer, run))
        return layers.plus(routed, shared, self.dtype)

    def _routed(self, x: Array, layer: int, run: Pass) -> Array:
        if self.spec.router.float32:
            logits = experts.wide_logits(x, self.router.get_value(), self.dtype, run.settings.arithmetic)
        else:
            logits = layers.logits(x, self.router.get_value(), run.settings.arithmetic)
        if self.router_bias is not None:
            logits = experts.with_bias(logits, self.router_bias.get_value())
        run.keep(layer, "router", logits)
        bias = None if self.selection_bias is None else self.selection_bias.get_value()
        taken, weights = experts.route(logits, self.spec, self.scale, bias)
        totals = (self._of_all_tokens if is_staging() else self._of_own_tokens)(x, taken, weights, run)
        leaves, tree, ranks = ieee.jitted_rounded(totals, self.dtype), Order("pairwise-narrow"), run.settings.tp
        if run.settings.order is None:
            return run.all_reduce(leaves, tree, self.dtype)
        owned = (np.array(owned_leaves(ranks, rank, self.spec.leaves)) for rank in range(ranks))
        by_rank = [run.all_reduce(leaves[own], tree, self.dtype) for own in owned]
        return run.all_reduce(jnp.stack(by_rank), run.settings.order, self.dtype)


class Block(nnx.Module):
    def __init__(self, checkpoint: Checkpoint, layer: int, dtype: str) -> None:
        self.spec, prefix = checkpoint.spec.blocks[layer], tensors.layer_prefix(layer)
        names = tensors.norm_names(self.spec)
        self.norms = nnx.Dict({op: parameter(checkpoint, f"{prefix}{x}.weight", dtype) for op, x in names.items()})
        self.attention = (
            LatentAttention(checkpoint, layer, dtype, self.spec.attention.latent)
            if self.spec.attention.latent
            else Attention(checkpoint, layer, dtype)
        )
        self.mlp = (
            Mlp(checkpoint, f"{prefix}mlp.", dtype, mixer, self.spec.residual_scale)
            if isinstance(mixer := self.spec.mixer, MlpSpec)
            else Mixture(checkpoint, layer, dtype, mixer)
        )

    def __call__(self, x: Array, residual: Any, run: Pass) -> tuple[Array, Array]:
        layer, spec = self.attention.layer, self.spec
        for stage in ("attention", "mlp"):
            x, residual = run.add_norm(x, residual, self.norms[f"{stage}_norm"], spec, layer, stage)
            run.keep(layer, f"{stage}_sum", x := self.mlp(x, layer, run) if stage == "mlp" else self.attention(x, run))
            if spec.output_norms:
                weight = self.norms[op := f"{stage}_output_norm"].get_value()
                run.keep(layer, op, x := layers.norm(x, weight, spec.norm_eps, spec.norm_offset))
        return x, residual


def alike_blocks(blocks: Iterable[Block]) -> list[list[Block]]:
    """The runs of blocks that differ only in their weights."""

    def kind(block: Block) -> object:
        return block.spec, [(x.scheme, x.input_scale) for _, x in nnx.iter_modules(block) if isinstance(x, Linear)]

    return [list(run) for _, run in groupby(blocks, kind)]
