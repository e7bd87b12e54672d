"""The `samesum` ops, unchecked: a Triton kernel on the GPU, and the `exact` arithmetic on the CPU.

A file has an op's schema, its shapes, its CPU form, its kernel's call and its backward pass. The `library_` and
`pytorch_` ops are PyTorch's, for `off` mode.
"""

from samesum.torch_backend.ops.cache.attend import attend
from samesum.torch_backend.ops.cache.attention import attention
from samesum.torch_backend.ops.cache.kv_copies import copied_heads
from samesum.torch_backend.ops.cache.library_attention import library_attention
from samesum.torch_backend.ops.cache.rope import rope
from samesum.torch_backend.ops.cache.self_attention import self_attention
from samesum.torch_backend.ops.cache.turn import turn
from samesum.torch_backend.ops.collectives.all_gather import all_gather
from samesum.torch_backend.ops.collectives.all_reduce import all_reduce, library_all_reduce, vary
from samesum.torch_backend.ops.collectives.dispatch import combine, dispatch
from samesum.torch_backend.ops.collectives.reduce_scatter import own_rows, reduce_scatter
from samesum.torch_backend.ops.experts.grouped_linear import grouped_linear
from samesum.torch_backend.ops.experts.route import route
from samesum.torch_backend.ops.experts.routed import routed_experts
from samesum.torch_backend.ops.experts.sort_pairs import sort_pairs
from samesum.torch_backend.ops.experts.spread import spread
from samesum.torch_backend.ops.experts.sum_experts import sum_experts
from samesum.torch_backend.ops.fused.all_gather_matmul import all_gather_matmul
from samesum.torch_backend.ops.fused.all_reduce_norm import all_reduce_norm
from samesum.torch_backend.ops.fused.matmul_reduce_scatter import matmul_reduce_scatter
from samesum.torch_backend.ops.fused.pytorch import pytorch_all_gather_matmul, pytorch_matmul_reduce_scatter
from samesum.torch_backend.ops.fused.sharded_norm import sharded_norm
from samesum.torch_backend.ops.latent.attention import latent_attention
from samesum.torch_backend.ops.latent.by_head import absorb, head_values
from samesum.torch_backend.ops.latent.compress import compress
from samesum.torch_backend.ops.matmuls.library_scaled_linear import library_scaled_linear
from samesum.torch_backend.ops.matmuls.linear import library_linear, linear
from samesum.torch_backend.ops.matmuls.logits import library_logits, logits, wide_logits
from samesum.torch_backend.ops.matmuls.projection import joined, projection
from samesum.torch_backend.ops.matmuls.quantize import pack, quantize
from samesum.torch_backend.ops.matmuls.scaled_linear import scaled_linear
from samesum.torch_backend.ops.rows.glu import glu
from samesum.torch_backend.ops.rows.norm import add_norm, norm
from samesum.torch_backend.ops.rows.plus import plus
from samesum.torch_backend.ops.rows.swiglu import swiglu
from samesum.torch_backend.ops.rows.times import times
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
    "attend",
    "attention",
    "best_logit",
    "combine",
    "compress",
    "copied_heads",
    "dispatch",
    "embed",
    "glu",
    "grouped_linear",
    "head_logprobs",
    "head_values",
    "in_range",
    "joined",
    "kept_sums",
    "latent_attention",
    "library_all_reduce",
    "library_attention",
    "library_linear",
    "library_logits",
    "library_scaled_linear",
    "linear",
    "logits",
    "logprobs",
    "matmul_reduce_scatter",
    "norm",
    "own_rows",
    "pack",
    "plus",
    "projection",
    "pytorch_all_gather_matmul",
    "pytorch_matmul_reduce_scatter",
    "quantize",
    "reduce_scatter",
    "rope",
    "route",
    "routed_experts",
    "sampling_weights",
    "scaled_linear",
    "self_attention",
    "sharded_norm",
    "soft_cap",
    "softmax_terms",
    "sort_pairs",
    "spread",
    "sum_experts",
    "swiglu",
    "threshold",
    "times",
    "turn",
    "vary",
    "wide_logits",
]
