"""The `samesum` ops, which trust their arguments: a Triton kernel on a GPU, and the `exact` arithmetic on a CPU.

An op's file has its schema, its CPU form, its kernel's call, its shapes and its backward pass. Every op is called
through PyTorch's dispatcher, with keywords for all but its first few arguments. The `library_` and `pytorch_` ops are
PyTorch's own, for `off` mode.
"""

from samesum.torch_backend.ops.collectives.all_gather import all_gather
from samesum.torch_backend.ops.collectives.all_reduce import all_reduce, library_all_reduce, vary
from samesum.torch_backend.ops.collectives.dispatch import combine, dispatch
from samesum.torch_backend.ops.collectives.reduce_scatter import own_rows, reduce_scatter
from samesum.torch_backend.ops.delta.convolution import delta_convolution
from samesum.torch_backend.ops.delta.gated_norm import gated_norm
from samesum.torch_backend.ops.delta.rule import delta_rule
from samesum.torch_backend.ops.delta.sequences import delta_attention
from samesum.torch_backend.ops.experts.grouped_linear import grouped_linear
from samesum.torch_backend.ops.experts.route import route, route_weights
from samesum.torch_backend.ops.experts.sort_pairs import sort_pairs
from samesum.torch_backend.ops.experts.spread import spread
from samesum.torch_backend.ops.experts.sum_experts import sum_experts
from samesum.torch_backend.ops.fused.all_reduce_norm import all_reduce_norm
from samesum.torch_backend.ops.fused.matmuls import all_gather_matmul, matmul_reduce_scatter
from samesum.torch_backend.ops.fused.pytorch import pytorch_all_gather_matmul, pytorch_matmul_reduce_scatter
from samesum.torch_backend.ops.fused.sharded_norm import sharded_norm
from samesum.torch_backend.ops.latent.attention import latent_attention
from samesum.torch_backend.ops.latent.by_head import absorb, head_values
from samesum.torch_backend.ops.latent.compress import compress
from samesum.torch_backend.ops.latent.sequences import attend_to_latents
from samesum.torch_backend.ops.matmuls.fp8_linear import fp8_linear
from samesum.torch_backend.ops.matmuls.library_scaled_linear import library_scaled_linear
from samesum.torch_backend.ops.matmuls.linear import joined_linear, library_linear, linear
from samesum.torch_backend.ops.matmuls.logits import library_logits, logits, wide_logits
from samesum.torch_backend.ops.matmuls.lora_shrink import lora_shrink
from samesum.torch_backend.ops.matmuls.quantize import pack, quantize
from samesum.torch_backend.ops.matmuls.repeat_projections import repeat_projections
from samesum.torch_backend.ops.matmuls.scaled_linear import scaled_linear
from samesum.torch_backend.ops.rows.glu import glu, swiglu
from samesum.torch_backend.ops.rows.norm import add_norm, norm
from samesum.torch_backend.ops.rows.plus import gated_plus, plus
from samesum.torch_backend.ops.rows.times import times
from samesum.torch_backend.ops.rows.times_by_row import times_by_row
from samesum.torch_backend.ops.softmax_attention.gates import gate_heads, split_gates
from samesum.torch_backend.ops.softmax_attention.kv_copies import copy_kv_heads
from samesum.torch_backend.ops.softmax_attention.library import library_paged_attention
from samesum.torch_backend.ops.softmax_attention.paged import paged_attention
from samesum.torch_backend.ops.softmax_attention.rope import rope
from samesum.torch_backend.ops.softmax_attention.rope_to_cache import rope_to_cache
from samesum.torch_backend.ops.softmax_attention.sequences import attention, lay_out_sequences
from samesum.torch_backend.ops.vocabulary.best_logit import best_logit
from samesum.torch_backend.ops.vocabulary.embed import embed
from samesum.torch_backend.ops.vocabulary.head_logprobs import head_logprobs
from samesum.torch_backend.ops.vocabulary.in_range import in_range
from samesum.torch_backend.ops.vocabulary.kept_sums import kept_sums
from samesum.torch_backend.ops.vocabulary.logprobs import logprobs
from samesum.torch_backend.ops.vocabulary.sampling_weights import sampling_weights
from samesum.torch_backend.ops.vocabulary.soft_cap import soft_cap
from samesum.torch_backend.ops.vocabulary.softmax_terms import softmax_terms
from samesum.torch_backend.ops.vocabulary.threshold import threshold

__all__ = [
    "absorb",
    "add_norm",
    "all_gather",
    "all_gather_matmul",
    "all_reduce",
    "all_reduce_norm",
    "attend_to_latents",
    "attention",
    "best_logit",
    "combine",
    "compress",
    "copy_kv_heads",
    "delta_attention",
    "delta_convolution",
    "delta_rule",
    "dispatch",
    "embed",
    "fp8_linear",
    "gate_heads",
    "gated_norm",
    "gated_plus",
    "glu",
    "grouped_linear",
    "head_logprobs",
    "head_values",
    "in_range",
    "joined_linear",
    "kept_sums",
    "latent_attention",
    "lay_out_sequences",
    "library_all_reduce",
    "library_linear",
    "library_logits",
    "library_paged_attention",
    "library_scaled_linear",
    "linear",
    "logits",
    "logprobs",
    "lora_shrink",
    "matmul_reduce_scatter",
    "norm",
    "own_rows",
    "pack",
    "paged_attention",
    "plus",
    "pytorch_all_gather_matmul",
    "pytorch_matmul_reduce_scatter",
    "quantize",
    "reduce_scatter",
    "repeat_projections",
    "rope",
    "rope_to_cache",
    "route",
    "route_weights",
    "sampling_weights",
    "scaled_linear",
    "sharded_norm",
    "soft_cap",
    "softmax_terms",
    "sort_pairs",
    "split_gates",
    "spread",
    "sum_experts",
    "swiglu",
    "threshold",
    "times",
    "times_by_row",
    "vary",
    "wide_logits",
]
