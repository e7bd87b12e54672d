"""The reference: every sum's order and every rounding, computed with JAX on the CPU."""

from samesum.jax_reference.block import tensor_parallel_block
from samesum.jax_reference.collectives import all_gather, all_reduce, reduce_scatter
from samesum.jax_reference.fp8 import (
    all_gather_scaled_matmul,
    all_reduce_norm_quantize,
    quantize,
    quantize_weight,
    scaled_matmul,
    scaled_matmul_reduce_scatter,
)
from samesum.jax_reference.functional import add_norm, exp2, linear, matmul, norm, swiglu
from samesum.jax_reference.mesh import (
    matmul_psum_scatter,
    pgather,
    pgather_matmul,
    psum,
    psum_norm,
    psum_scatter,
    pvary,
    sharded_norm,
)
from samesum.jax_reference.model.float64 import float64_logits
from samesum.jax_reference.model.transformer import Transformer
from samesum.jax_reference.optimizer import adamw, apply_updates
from samesum.jax_reference.sequences import attention, logprobs, rope
from samesum.jax_reference.sharded import (
    all_gather_matmul,
    all_reduce_norm,
    matmul_reduce_scatter,
    sequence_parallel_block,
)

__all__ = [
    "Transformer",
    "adamw",
    "add_norm",
    "all_gather",
    "all_gather_matmul",
    "all_gather_scaled_matmul",
    "all_reduce",
    "all_reduce_norm",
    "all_reduce_norm_quantize",
    "apply_updates",
    "attention",
    "exp2",
    "float64_logits",
    "linear",
    "logprobs",
    "matmul",
    "matmul_psum_scatter",
    "matmul_reduce_scatter",
    "norm",
    "pgather",
    "pgather_matmul",
    "psum",
    "psum_norm",
    "psum_scatter",
    "pvary",
    "quantize",
    "quantize_weight",
    "reduce_scatter",
    "rope",
    "scaled_matmul",
    "scaled_matmul_reduce_scatter",
    "sequence_parallel_block",
    "sharded_norm",
    "swiglu",
    "tensor_parallel_block",
]
