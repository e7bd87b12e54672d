"""The reference: every sum's order and every rounding, computed with JAX on the CPU."""

from samesum.jax_reference.collectives import all_gather, all_reduce, reduce_scatter
from samesum.jax_reference.dots import matmul
from samesum.jax_reference.model.float64 import float64_logits
from samesum.jax_reference.model.transformer import Transformer

__all__ = ["Transformer", "all_gather", "all_reduce", "float64_logits", "matmul", "reduce_scatter"]
