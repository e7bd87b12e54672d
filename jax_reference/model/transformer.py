"""A spec as Flax NNX modules.

The weights stay whole. Tensor parallelism shows only where it touches the bits: in where a row-parallel K is cut,
and in the order in which the parts meet.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from functools import partial
from itertools import pairwise
from pathlib import Path
from typing import Any

import jax.numpy as jnp
import numpy as np
from einops import rearrange
from flax import nnx
from jax import Array

from samesum.core.errors import require_choice
from samesum.core.model import tensors
from samesum.core.model.checkpoint import Checkpoint, open_checkpoint
from samesum.core.model.shards import cut_points, leaf_unit, owned_leaves
from samesum.core.model.spec import ExpertsSpec, MlpSpec, ModelSpec
from samesum.core.numerics.constants import LEAVES, MLP_UNIT
from samesum.core.numerics.formats import DTYPES
from samesum.core.numerics.fp8 import E4M3
from samesum.core.numerics.orders import Order, all_reduce_spans, as_order
from samesum.core.numerics.rope import rope_at
from samesum.core.progress import note
from samesum.core.serving.memory import model_bytes, require_host_memory
from samesum.core.serving.prompts import as_tokens, require_fit
from samesum.core.serving.settings import Settings
from samesum.core.serving.steps import Chunk
from samesum.jax_reference import ieee
from samesum.jax_reference.arrays import on_cpu, pad_rows, to_float64
from samesum.jax_reference.collectives import sum_spans
from samesum.jax_reference.dots import ARITHMETICS
from samesum.jax_reference.gradients import without_backward
from samesum.jax_reference.model import experts, layers, scaled
from samesum.jax_reference.model.attention import attention

# Keys and values [L kv d], by layer and by the first page of their sequence.
Cache = dict[tuple[int, int], tuple[np.ndarray, np.ndarray]]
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

    @property
    def positions(self) -> np.ndarray:
        return np.concatenate([np.arange(chunk.start, chunk.stop) for chunk in self.chunks])

    def all_reduce(self, partials: Array, order: Order, dtype: str) -> Array:
        """[parts T D] -> [T D]. The message is the real rows."""
        elements = len(self.positions) * partials.shape[2]
        return sum_spans(partials, all_reduce_spans(order, len(partials), elements, DTYPES[dtype].itemsize), dtype)


class Linear(nnx.Module):
    """Under FP8 the weight is e4m3, quantised whole, with `scales` laid out like it."""

    def __init__(self, checkpoint: Checkpoint, name: str, dtype: str, *, bias: bool, bias_scale: float = 1.0) -> None:
        self.name, self.dtype = name, dtype
        self.scheme, self.input_scale = checkpoint.scheme(name), checkpoint.input_scale(name)
        weight, scales = (
            on_cpu(checkpoint.read(f"{name}.weight", dtype), (dtype, E4M3)),
            checkpoint.stored_scales(name),
        )
        if self.scheme and scales is None:
            weight, scales = scaled.quantize_weight(weight, self.scheme)
        self.weight, self.scales = nnx.Param(weight), None if scales is None else nnx.Param(on_cpu(scales))
        self.bias = nnx.Param(on_cpu(checkpoint.read(f"{name}.bias", dtype, times=bias_scale))) if bias else None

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
        return to_float64(np.asarray(self._partials(x, (0, x.shape[1]), run))[0])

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
            nnx.Param(on_cpu(checkpoint.read(f"{prefix}{n}_norm.weight", dtype))) if self.spec.qk_norm_eps else None
            for n in "qk"
        )

    def __call__(self, x: Array, run: Pass) -> Array:
        spec, positions = self.spec, pad_rows(run.positions, run.least_rows)
        split = partial(rearrange, pattern="t (heads d) -> t heads d", d=spec.head_size)
        q, k, v = (split(np.asarray(project(x, run))) for project in (self.q, self.k, self.v))
        for name, projected in zip("qkv", (q, k, v), strict=True):
            run.keep(self.layer, name, projected)
        if self.q_norm is not None and self.k_norm is not None:
            q = layers.norm(q, self.q_norm.get_value(), spec.qk_norm_eps)
            k = layers.norm(k, self.k_norm.get_value(), spec.qk_norm_eps)
        cos, sin = rope_at(spec.rope, spec.head_size, positions)
        q, k = (np.asarray(layers.rope(y, cos, sin, self.dtype)) for y in (q, k))

        heads, row = np.zeros_like(q), 0
        for chunk in run.chunks:
            rows, entry = slice(row, row + len(chunk.tokens)), (self.layer, chunk.pages[0])
            earlier = run.cache[entry] if chunk.start else (k[:0], v[:0])
            run.cache[entry] = np.concatenate([earlier[0], k[rows]]), np.concatenate([earlier[1], v[rows]])
            heads[rows] = attention(q[rows], *run.cache[entry], spec.score_scale, self.dtype, run.settings.arithmetic)
            row = rows.stop
        run.keep(self.layer, "rope_q", q)
        run.keep(self.layer, "rope_k", k)
        run.keep(self.layer, "attention", heads)
        joined = layers.times(rearrange(heads, "t heads d -> t (heads d)"), self.scale, self.dtype)
        return self.out.row_parallel(joined, self.unit, run)


class Mlp(nnx.Module):
    def __init__(
        self, checkpoint: Checkpoint, prefix: str, dtype: str, *, bias: bool = False, scale: float = 1
    ) -> None:
        self.dtype, self.scale, self.unit = dtype, scale, leaf_unit(MLP_UNIT, checkpoint.spec.quantization)
        self.gate, self.up = (Linear(checkpoint, f"{prefix}{name}_proj", dtype, bias=bias) for name in ("gate", "up"))
        self.down = Linear(checkpoint, f"{prefix}down_proj", dtype, bias=bias, bias_scale=scale)

    def __call__(self, x: Array, layer: int, run: Pass) -> Array:
        for name, values in (hidden := self.hidden(x, run)).items():
            run.keep(layer, name, values)
        return self.down.row_parallel(layers.times(hidden["swiglu"], self.scale, self.dtype), self.unit, run)

    def hidden(self, x: Array | np.ndarray, run: Pass) -> dict[str, Array]:
        gate, up = self.gate(x, run), self.up(x, run)
        return {"gate": gate, "up": up, "swiglu": layers.swiglu(gate, up, self.dtype)}


class Mixture(nnx.Module):
    """A leaf adds its experts' weighted outputs in ascending id, in fp32. The leaves meet as in `full` mode."""

    def __init__(self, checkpoint: Checkpoint, layer: int, dtype: str, spec: ExpertsSpec) -> None:
        self.dtype, self.spec, self.scale = dtype, spec, checkpoint.spec.blocks[layer].residual_scale
        self.router = nnx.Param(on_cpu(checkpoint.read(tensors.layer_prefix(layer) + tensors.ROUTER, dtype)))
        self.experts = nnx.List([Mlp(checkpoint, tensors.expert_prefix(layer, e), dtype) for e in range(spec.count)])

    def __call__(self, x: Array, layer: int, run: Pass) -> Array:
        logits, inputs = layers.logits(x, self.router.get_value(), run.settings.arithmetic), np.asarray(x)
        run.keep(layer, "router", logits)
        taken, weights = map(np.asarray, experts.route(logits, self.spec.chosen, self.spec.normalised, self.scale))
        totals = np.full((LEAVES, *x.shape), -0.0)
        for total, (first, stop) in zip(totals, pairwise(cut_points(self.spec.count, 1, LEAVES)), strict=True):
            for index, expert in enumerate(self.experts[first:stop], first):
                tokens = np.flatnonzero(taken[: len(run.positions), index])
                for rows in (tokens[start : start + EXPERT_ROWS] for start in range(0, len(tokens), EXPERT_ROWS)):
                    outputs = expert.down(expert.hidden(pad_rows(inputs[rows]), run)["swiglu"], run)
                    summed = experts.add_weighted(pad_rows(total[rows]), outputs, pad_rows(weights[rows, index]))
                    total[rows] = np.asarray(summed)[: len(rows)]
        leaves, tree, ranks = ieee.jitted_rounded(totals, self.dtype), Order("pairwise-narrow"), run.settings.tp
        if run.settings.order is None:
            return run.all_reduce(leaves, tree, self.dtype)
        by_rank = [run.all_reduce(leaves[np.array(owned_leaves(ranks, r))], tree, self.dtype) for r in range(ranks)]
        return run.all_reduce(jnp.stack(by_rank), run.settings.order, self.dtype)


class Block(nnx.Module):
    def __init__(self, checkpoint: Checkpoint, layer: int, dtype: str) -> None:
        self.attention_norm, self.mlp_norm = (
            nnx.Param(on_cpu(checkpoint.read(f"{tensors.layer_prefix(layer)}{name}_layernorm.weight", dtype)))
            for name in ("input", "post_attention")
        )
        self.attention = Attention(checkpoint, layer, dtype)
        self.spec, prefix = checkpoint.spec.blocks[layer], f"{tensors.layer_prefix(layer)}mlp."
        self.mlp = (
            Mlp(checkpoint, prefix, dtype, bias=mixer.bias, scale=self.spec.residual_scale)
            if isinstance(mixer := self.spec.mixer, MlpSpec)
            else Mixture(checkpoint, layer, dtype, mixer)
        )


class Transformer(nnx.Module):
    """The reference model. `model` is a preset, a folder or a hub name, and `dtype` defaults to the checkpoint's."""

    def __init__(
        self,
        model: str | Path | Checkpoint,
        *,
        dtype: str | None = None,
        layers: int | None = None,
        quantization: str | None = None,
        max_model_len: int | None = None,
    ) -> None:
        checkpoint = (
            model
            if isinstance(model, Checkpoint)
            else open_checkpoint(model, layers=layers, quantization=quantization, max_model_len=max_model_len)
        )
        self.name, self.spec, self.dtype = checkpoint.name, checkpoint.spec, dtype or checkpoint.spec.dtype
        require_choice("dtype", self.dtype, DTYPES)
        require_host_memory(model_bytes(self.spec, self.dtype, 0))
        with ieee.float64_on_cpu():
            self.embedding = nnx.Param(on_cpu(checkpoint.read(tensors.EMBEDDING, self.dtype)))
            self.blocks = nnx.List([Block(checkpoint, layer, self.dtype) for layer in range(self.spec.layers)])
            self.final_norm = nnx.Param(on_cpu(checkpoint.read(tensors.FINAL_NORM, self.dtype)))
            tied = self.spec.tied_head
            self.head = self.embedding if tied else nnx.Param(on_cpu(checkpoint.read(tensors.HEAD, self.dtype)))

    @property
    def config(self) -> ModelSpec:
        return self.spec

    @without_backward
    def __call__(
        self,
        token_ids: Sequence[int],
        *,
        arithmetic: str = "hopper",
        invariance: str = "full",
        tp: int = 1,
        order: str | Order | None = None,
    ) -> np.ndarray:
        """One sequence's logits, float32 [T, V]."""
        require_choice("arithmetic", arithmetic, ARITHMETICS)
        device, tokens = "cuda" if arithmetic == "hopper" else "cpu", checked_tokens(self, token_ids)
        settings = Settings(device=device, tp=tp, invariance=invariance, order=as_order(order) if order else None)
        settings.check_model(self.spec)
        with ieee.float64_on_cpu():
            hidden = hidden_states(self, Pass([Chunk(0, tokens, (), (0,))], settings))
            logits = logits_of(self, pad_rows(hidden), arithmetic)
        return np.asarray(logits)[: len(tokens)].astype(np.float32)


def hidden_states(model: Transformer, run: Pass, report: Callable[[str], None] = note) -> np.ndarray:
    """[T D] after the final norm, held in float64."""
    tokens = np.concatenate([chunk.tokens for chunk in run.chunks])
    x = layers.embed(pad_rows(tokens, run.least_rows), model.embedding.get_value())
    x = layers.times(x, model.spec.embedding_scale, model.dtype)
    residual: Any = np.full(x.shape, -0.0)
    run.keep(0, "embedding_sum", x)

    def add_norm(x: Array, residual: Any, weight: nnx.Param, eps: float, layer: int, stage: str) -> tuple[Array, Array]:
        x, residual = layers.add_norm(x, residual, weight.get_value(), eps)
        run.keep(layer, f"{stage}_residual", residual)
        run.keep(layer, f"{stage}_norm", x)
        return x, residual

    for layer, block in enumerate(model.blocks):
        report(f"JAX: layer {layer + 1} of {len(model.blocks)}")
        x, residual = add_norm(x, residual, block.attention_norm, block.spec.norm_eps, layer, "attention")
        run.keep(layer, "attention_sum", x := block.attention(x, run))
        x, residual = add_norm(x, residual, block.mlp_norm, block.spec.norm_eps, layer, "mlp")
        run.keep(layer, "mlp_sum", x := block.mlp(x, layer, run))
    x, _ = add_norm(x, residual, model.final_norm, model.spec.norm_eps, len(model.blocks), "final")
    return np.asarray(x)[: len(tokens)]


def logits_of(model: Transformer, hidden: np.ndarray, arithmetic: str) -> Array:
    return layers.times(layers.logits(hidden, model.head.get_value(), arithmetic), model.spec.logit_scale, "float32")


def checked_tokens(model: Transformer, token_ids: Sequence[int]) -> tuple[int, ...]:
    given = list(token_ids.encode()) if isinstance(token_ids, str) else token_ids
    return require_fit("token_ids", as_tokens("token_ids", given), model.spec)
