"""Calls the launchers of the kernels that a model needs, with the shapes of one of its ranks.

The tensors are on the CPU and are never written, so they take no memory. Call these under `sm90.compiling`.
"""

from dataclasses import dataclass

import torch

from samesum.core.model.family import read_spec
from samesum.core.model.presets import PRESETS
from samesum.core.model.shards import Shard
from samesum.core.model.spec import CLAMPED, SILU, ExpertsSpec, ModelSpec
from samesum.core.numerics import fp8, trees
from samesum.core.numerics.formats import ceil_div
from samesum.core.numerics.trees import Sum
from samesum.torch_backend.kernels import (
    activation,
    attention,
    experts,
    grouped_matmul,
    matmul,
    norm,
    quantize,
    rope,
    routing,
    sigmoid_gates,
    softmax,
    threshold,
    wide_logits,
)
from samesum.torch_backend.kernels.backward import activation as activation_backward
from samesum.torch_backend.kernels.backward import attention as attention_backward
from samesum.torch_backend.kernels.backward import experts as experts_backward
from samesum.torch_backend.kernels.backward import logits as logits_backward
from samesum.torch_backend.kernels.backward import matmul as matmul_backward
from samesum.torch_backend.kernels.backward import norm as norm_backward
from samesum.torch_backend.kernels.backward import optimizer
from samesum.torch_backend.kernels.backward import rope as rope_backward
from samesum.torch_backend.kernels.backward import sigmoid_gates as gates_backward
from samesum.torch_backend.kernels.backward.dequantize import dequantize
from samesum.torch_backend.kernels.backward.digest import digest_runs
from samesum.torch_backend.kernels.backward.sinks import sink_terms
from samesum.torch_backend.kernels.backward.sums import sum_rows
from samesum.torch_backend.kernels.collectives import dispatch, push, staged
from samesum.torch_backend.kernels.collectives.all_gather_matmul import all_gather_matmul
from samesum.torch_backend.kernels.collectives.all_reduce_norm import all_reduce_norm
from samesum.torch_backend.kernels.collectives.matmul_reduce_scatter import matmul_reduce_scatter
from samesum.torch_backend.kernels.collectives.sharded_norm import sharded_norm
from samesum.torch_backend.kernels.latent import by_head
from samesum.torch_backend.kernels.latent.attention import latent_attention
from samesum.torch_backend.kernels.latent.compress import compress
from samesum.torch_backend.kernels.lora_shrink import lora_shrink
from samesum.torch_backend.lora import LoraTerm
from samesum.torch_backend.packing import packed_like
from tests import sm90
from tests.delta_launches import REAL, launch_delta

CONFIGS = {
    "gpt-oss-120b": {"model_type": "gpt_oss"},
    "gemma-3-4b": {"model_type": "gemma3_text", "hidden_size": 2560, "intermediate_size": 10240},
    "smollm2-135m": {
        "model_type": "llama",
        "num_hidden_layers": 30,
        "hidden_size": 576,
        "intermediate_size": 1536,
        "num_attention_heads": 9,
        "num_key_value_heads": 3,
        "vocab_size": 49152,
    },
}
MODELS = PRESETS | {name: read_spec(config) for name, config in CONFIGS.items()}
EPS = 1e-6
BITS_VERSION = 2


def floats(*shape):
    return torch.empty(shape, dtype=torch.float32)


def indices(*shape, dtype=torch.int64):
    return torch.empty(shape, dtype=dtype)


@dataclass(frozen=True)
class Rank:
    """Rank 0 of a model. Each public method launches one part of it, for a number of tokens."""

    model: str
    tp: int = 1
    dtype: torch.dtype = torch.bfloat16
    scheme: str | None = None

    @property
    def spec(self) -> ModelSpec:
        return MODELS[self.model]

    @property
    def _shard(self):
        return Shard(self.tp, quantization=self.scheme)

    @property
    def _mlp_borders(self):
        mixer = self.spec.blocks[0].mixer
        return self._shard.cuts(mixer.width).local

    @property
    def _static_scale(self):
        return floats(1) if self.scheme == fp8.TENSOR else None

    def _empty(self, *shape):
        return torch.empty(shape, dtype=self.dtype)

    def _factors(self, tokens, outputs, borders, has_bias=False):
        """Return a matmul's input, weight, bias, borders and scales."""
        inputs = borders[-1]
        x = self._empty(tokens, inputs)
        bias = self._empty(outputs) if has_bias else None
        if not self.scheme:
            return x, self._empty(outputs, inputs), bias, borders, None
        weight = torch.empty(outputs, inputs, dtype=torch.float8_e4m3fn)
        blocks = (ceil_div(outputs, fp8.BLOCK), ceil_div(inputs, fp8.BLOCK))
        scales = floats(*blocks) if self.scheme == fp8.BLOCKWISE else floats(outputs)
        return packed_like(x, self.scheme, len(borders) - 1), weight, bias, borders, scales

    def mlp(self, tokens):
        """Launch a column-parallel matmul of one chain, and a row-parallel one in leaves."""
        width, borders = self.spec.width, self._mlp_borders
        matmul.multiply(*self._factors(tokens, 2 * borders[-1], [0, width]), self.dtype)
        matmul.multiply(*self._factors(tokens, width, borders), self.dtype)

    def _lora_term(self, tokens, borders, cuts, bounds=None):
        """Launch the kernel for h, and return a matmul's term for rows that choose among 4 adapters of rank 16."""
        expert_count = 1 if bounds is None else len(bounds) - 1
        projections = expert_count * (len(cuts) - 1)
        slots = indices(tokens, dtype=torch.int32)
        a = self._empty(4, projections * 16, borders[-1])
        h = lora_shrink(self._empty(tokens, borders[-1]), a, floats(4, projections), slots, borders, bounds)
        return LoraTerm(h, self._empty(4, expert_count * cuts[-1], 16), slots, cuts)

    def adapted_mlp(self, tokens):
        """Launch `mlp` with adapters."""
        width, hidden = self.spec.width, self._mlp_borders[-1]
        for borders, cuts in (([0, width], [0, hidden, 2 * hidden]), (self._mlp_borders, [0, width])):
            term = self._lora_term(tokens, borders, cuts)
            matmul.multiply(*self._factors(tokens, cuts[-1], borders), self.dtype, term)

    def adapted_experts(self, tokens):
        """Launch the router's matmul and the experts' first one, with adapters."""
        spec, width, count = self._experts, self.spec.width, self._expert_borders[-1]
        x = self._empty(tokens, width)
        term = self._lora_term(tokens, [0, width], [0, spec.count])
        if spec.router.float32:
            wide_logits.wide_logits(x, floats(spec.count, width), term)
        else:
            matmul.logits(x, self._empty(spec.count, width), None, term)
        bounds = indices(count + 1, dtype=torch.int32)
        term = self._lora_term(tokens * spec.chosen, [0, width], [0, spec.width, 2 * spec.width], bounds)
        x, weight, _, _, scales = self._factors(tokens * spec.chosen, count * 2 * spec.width, [0, width])
        if self.scheme:
            grouped_matmul.grouped_linear(x, bounds, weight, scales, self.dtype, None, term)
        else:
            grouped_matmul.grouped_swiglu(x, bounds, weight, term)

    def projections(self, tokens):
        """Launch attention's two matmuls, and the head's."""
        spec, width = self.spec.blocks[0].attention, self.spec.width
        borders = self._shard.head_cuts(spec).local
        outputs = borders[-1] + self.spec.blocks[0].token_mixer.cached_columns(self._shard)
        matmul.multiply(*self._factors(tokens, outputs, [0, width], spec.qkv_bias), self.dtype)
        matmul.multiply(*self._factors(tokens, width, borders, spec.out_bias), self.dtype)
        vocabulary = len(self._shard.vocabulary(self.spec.vocabulary))
        matmul.logits(self._empty(tokens, width), self._empty(vocabulary, width))

    def rows(self, tokens):
        """Launch the norms and the activation, and in FP8 the quantisation."""
        x = self._empty(tokens, self.spec.width)
        gate_up = self._empty(tokens, 2 * self._mlp_borders[-1])
        norm.norm(x, x[0], EPS)
        norm.add_norm(x, x, x[0], EPS, self.scheme, self._static_scale)
        kind = self.spec.blocks[0].mixer.activation.kind
        if kind != SILU:
            activation.glu(gate_up, kind, 1.702, 7.0)
        elif self.scheme:
            quantize.swiglu_quantize(gate_up, self.scheme, self._mlp_borders, self._static_scale)
        else:
            activation.swiglu(gate_up)

    def _heads(self, tokens):
        """Return the queries, the cache and the extents of one sequence."""
        spec = self.spec.blocks[0].attention
        q = self._empty(tokens, len(self._shard.heads(spec)), spec.head_size)
        cache = self._empty(ceil_div(tokens, 64), 2, len(self._shard.kv_heads(spec)), 64, spec.head_size)
        return q, cache, torch.tensor([[0, tokens, tokens]], dtype=torch.int32)

    def attention(self, tokens):
        """Launch RoPE and the attention of the first layer. One token takes the kernels of decode."""
        spec = self.spec.blocks[0].attention
        if spec.latent:
            self._latent_attention(tokens)
            return
        q, cache, extents = self._heads(tokens)
        qkv = self._empty(tokens, q.shape[1] * spec.q_proj_size + 2 * cache.shape[2] * spec.head_size)
        angles = floats(tokens, spec.rope_size // 2)
        head_norm = q[0, 0] if spec.qk_norm_eps else None
        rope.rope(qkv, indices(tokens), indices(tokens), angles, angles, head_norm, head_norm, EPS, cache, spec.gated)
        attention.attention(
            q, cache, extents, extents, indices(1, 64, dtype=torch.int32), spec.heads_per_kv, 0, spec.score_scale,
            BITS_VERSION, spec.window, self._empty(q.shape[1]) if spec.sinks else None,
            scheme=self.scheme, borders=self._shard.head_cuts(spec).local, static_scale=self._static_scale,
        )  # fmt: skip

    def planned_decode(self, tokens):
        """Launch the first layer's decode attention with a plan."""
        spec = self.spec.blocks[0].attention
        q, cache, extents = self._heads(tokens)
        plan = indices(64, dtype=torch.int32)
        layout = (extents, extents, extents, spec.heads_per_kv, 0)
        attention.attention(q, cache, *layout, spec.score_scale, BITS_VERSION, spec.window, plan=plan)

    def _latent_attention(self, tokens):
        spec = self.spec.blocks[0].attention
        latent, heads = spec.latent, len(self._shard.heads(spec))
        cache = self._empty(2, 64, latent.width)
        rope_arguments = (
            indices(tokens),
            floats(tokens, latent.rope_size // 2),
            floats(tokens, latent.rope_size // 2),
            True,
        )
        queries = latent.query_rank or heads * spec.head_size
        query_norm = self._empty(queries) if latent.query_rank else None
        x = self._empty(tokens, queries + latent.width)
        compress(x, query_norm, self._empty(latent.kv_rank), EPS, indices(tokens), cache, *rope_arguments)
        weight = self._empty(heads * (spec.head_size - latent.rope_size + latent.value_size), latent.kv_rank)
        q = by_head.absorb(self._empty(tokens, heads * spec.head_size), weight, spec.head_size, *rope_arguments)
        extents = torch.tensor([[0, tokens, tokens]], dtype=torch.int32)
        pages = indices(1, 64, dtype=torch.int32)
        latents = latent_attention(q, cache, extents, extents, pages, latent.kv_rank, spec.score_scale, BITS_VERSION)
        by_head.head_values(latents, weight, latent.value_size)

    @property
    def _experts(self) -> ExpertsSpec:
        return self.spec.blocks[-1].mixer

    @property
    def _expert_borders(self):
        leaves = self._experts.leaves
        return [ceil_div(leaf * self._experts.count, leaves) for leaf in range(leaves // self.tp + 1)]

    def router(self, tokens):
        """Launch the choice of experts, and the sum of their outputs."""
        spec, router, borders = self._experts, self._experts.router, self._expert_borders
        x = self._empty(tokens, self.spec.width)
        if router.float32 and self.dtype != torch.float32:
            logits = wide_logits.wide_logits(x, floats(spec.count, self.spec.width))
        else:
            logits = matmul.logits(x, self._empty(spec.count, self.spec.width))
        routes, places, _, outputs = routing.route_and_spread(
            x, 0, borders[-1], logits, indices(tokens), spec.chosen, spec.normalised, router.scale,
            floats(spec.count) if router.sigmoid else None, router.groups, router.chosen_groups,
        )  # fmt: skip
        experts.sum_experts(outputs, places, routes, borders)
        experts.sum_experts_norm(outputs, places, routes, borders, x, x[0], EPS, self.scheme, self._static_scale)

    def experts(self, tokens):
        """Launch the experts' two matmuls."""
        spec, width, count = self._experts, self.spec.width, self._expert_borders[-1]
        bounds = indices(count + 1, dtype=torch.int32)
        for inputs, outputs in ((width, 2 * spec.width), (spec.width, width)):
            x, weight, bias, _, scales = self._factors(tokens * spec.chosen, count * outputs, [0, inputs], spec.bias)
            if inputs == width and not self.scheme and spec.activation.kind != CLAMPED:
                grouped_matmul.grouped_swiglu(x, bounds, weight)
            else:
                grouped_matmul.grouped_linear(x, bounds, weight, scales, self.dtype, bias)

    def sampling(self, tokens):
        """Launch all that turns logits into tokens and logprobs."""
        logits = floats(tokens, len(self._shard.vocabulary(self.spec.vocabulary)))
        activation.soft_cap(logits, 30.0)
        best = softmax.best_logit(logits, 0)
        softmax.logprobs(softmax.softmax_terms(logits, best, indices(tokens), 0))
        weights = softmax.sampling_weights(logits, best, floats(tokens), torch.float32)
        softmax.kept_sums(logits, best, floats(tokens), indices(tokens), 512)
        softmax.entropy_terms(logits, best, floats(tokens), floats(tokens))
        threshold.threshold(weights, indices(tokens), True)

    def _link(self):
        """Return the order of the sum over the ranks, and the workspace."""
        return Sum(trees.pairwise(self.tp), True), sm90.workspace(self.tp, stage_bytes=256 << 20)

    def collectives(self, tokens):
        """Launch each protocol of the plain collectives, and the exchange of tokens between experts."""
        order, space = self._link()
        terms = self._empty(self.tp, tokens * self.spec.width)
        staged.all_reduce(terms[0], terms[1], order, space)
        staged.reduce_scatter(terms, terms[0], order, space)
        staged.all_gather(terms[0], terms, space)
        for rounds in (1, 2):
            push.all_reduce(terms[0], terms[1], order, space, rounds)
        rows = terms.view(self.tp, tokens, -1)
        routes = indices(self.tp, tokens, 16, dtype=torch.int32)
        borders = range(0, 129, 128 // self.tp)
        dispatch.dispatch(rows[0], routes[0], borders, rows, routes, space)
        dispatch.combine(rows, routes, routes[0], borders, rows[0], space)

    def fused_norms(self, tokens):
        """Launch each protocol of the collectives that end in a norm."""
        order, space = self._link()
        terms = self._empty(self.tp, tokens, self.spec.width)
        x, out = terms[0], packed_like(terms, self.scheme)
        for rounds in (1, 2, 0):
            all_reduce_norm(x, x, x[0], EPS, self.scheme, self._static_scale, out[0], x, order, space, rounds)
        sharded_norm(terms, x, x[0], EPS, self.scheme, self._static_scale, out, x, order, space)

    def fused_matmuls(self, tokens):
        """Launch the MLP's matmuls as async TP does."""
        order, space = self._link()
        width, borders, rows = self.spec.width, self._mlp_borders, ceil_div(tokens, self.tp)
        gate_up = self._empty(self.tp, rows, 2 * borders[-1])
        all_gather_matmul(*self._factors(rows, 2 * borders[-1], [0, width]), gate_up, space)
        matmul_reduce_scatter(*self._factors(tokens, width, borders), self._empty(rows, width), order, space)

    def attention_gradients(self, tokens):
        """Launch attention as training does, and its backward pass."""
        spec = self.spec.blocks[0].attention
        q, cache, extents = self._heads(tokens)
        heads, group, scale = q.shape[1], spec.heads_per_kv, spec.score_scale
        sums = floats(tokens, heads, 2)
        attention.attention(q, cache, extents, extents, extents, group, 0, scale, BITS_VERSION, spec.window, sums=sums)
        borders = [border // spec.head_size for border in self._shard.head_cuts(spec).borders]
        grad_qkv = attention_backward.attention_backward(
            q, q, cache, q, sums, extents, borders, group, scale, BITS_VERSION, spec.window
        )
        angles = floats(tokens, spec.rope_size // 2)
        qkv, head_norm = (grad_qkv, q[0, 0]) if spec.qk_norm_eps else (None, None)
        rope_backward.rope_backward(grad_qkv, qkv, head_norm, head_norm, EPS, indices(tokens), angles, angles, heads)

    def delta_layer(self, tokens):
        """Launch the gated delta layer and its backward pass."""
        launch_delta(REAL, self.dtype, tokens)

    def gates(self, tokens):
        """Launch the sigmoid gates of attention and of a shared expert, and their backward passes."""
        heads = self._empty(tokens, 16 * 256)
        gates = heads.view(tokens, 16, 256)
        sigmoid_gates.gate_heads(heads, gates)
        gates_backward.gate_heads_backward(heads, heads, gates)
        sigmoid_gates.gated_plus(heads, heads, floats(tokens, 1))
        gates_backward.gated_plus_backward(heads, heads, floats(tokens, 1))

    def sink_gradients(self, tokens):
        """Launch the terms of the sinks' gradient."""
        q, _, _ = self._heads(tokens)
        sink_terms(q, q, floats(tokens, q.shape[1], 2), self._empty(q.shape[1]), BITS_VERSION)

    def dequantized_weight(self, _):
        """Launch the widening of an FP8 weight for the backward pass."""
        dequantize(torch.empty((256, 512), dtype=torch.float8_e4m3fn), floats(2, 4), self.dtype)

    def dense_gradients(self, tokens):
        """Launch the backward pass of the MLP, the norms and the head, and the optimiser."""
        width, hidden = self.spec.width, self._mlp_borders[-1]
        x, gate_up = self._empty(tokens, width), self._empty(tokens, 2 * hidden)
        weight = matmul_backward.transposed([self._empty(2 * hidden, width)], 1, self.dtype)
        matmul.linear(gate_up, weight, None, [2 * border for border in self._mlp_borders])
        matmul_backward.weight_gradient(gate_up, x, None, torch.float32)
        kind = self.spec.blocks[0].mixer.activation.kind
        activation_backward.glu_backward(self._empty(tokens, hidden), gate_up, kind, 1.702, 7.0)
        norm_backward.norm_backward(x, x, x[0], EPS, x)
        sum_rows(floats(1024, width), None, 16, torch.float32)
        head = self._empty(len(self._shard.vocabulary(self.spec.vocabulary)), width)
        logits_backward.logits_gradient(x, head, indices(tokens), floats(tokens, 3), 0, 1.4, 1.0, None)
        leaf_logits = floats(tokens, len(head))
        row_values = (indices(tokens), indices(tokens), indices(tokens, 2), floats(tokens))
        logits_backward.store_gradient_of_logits(
            leaf_logits, self._empty(tokens, len(head)), *row_values, 0, 1.4, 1.0, None
        )
        master = floats(width * hidden)
        optimizer.sum_squares(master)
        for element_bytes in (1, 4):
            digest_runs(indices(3, 6), element_bytes)
        optimizer.adamw(master, master, master, master, self._empty(len(master)), [1.0] * 9)

    def expert_gradients(self, tokens):
        """Launch the backward pass of the router and the experts."""
        spec, router, width = self._experts, self._experts.router, self.spec.width
        outputs = self._empty(tokens * spec.chosen, width)
        places = indices(tokens, spec.chosen, dtype=torch.int32)
        routes = indices(tokens, 2 * spec.chosen, dtype=torch.int32)
        _, grad_weights = experts_backward.sum_experts_backward(outputs[:tokens], outputs, places, routes)
        experts_backward.route_backward(
            grad_weights, floats(tokens, spec.count), self.dtype, spec.chosen, spec.normalised, router.scale,
            floats(spec.count) if router.sigmoid else None, router.groups, router.chosen_groups,
        )  # fmt: skip
        bounds = indices(self._expert_borders[-1] + 1, dtype=torch.int32)
        matmul_backward.weight_gradient(outputs, self._empty(len(outputs), spec.width), bounds, torch.float32)
