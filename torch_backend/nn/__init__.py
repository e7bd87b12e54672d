"""Tensor-parallel layers with the engine's bits, and the model that the engine runs, which is built from them."""

from samesum.torch_backend.nn.attention import Attention
from samesum.torch_backend.nn.batch import Batch
from samesum.torch_backend.nn.causal_lm import CausalLM
from samesum.torch_backend.nn.experts import Experts
from samesum.torch_backend.nn.gated_delta import GatedDelta
from samesum.torch_backend.nn.latent_attention import LatentAttention
from samesum.torch_backend.nn.layout import Layout
from samesum.torch_backend.nn.linear import ColumnParallelLinear, RowParallelLinear
from samesum.torch_backend.nn.mlp import Mlp
from samesum.torch_backend.nn.norm import RMSNorm
from samesum.torch_backend.nn.vocabulary import Embedding, Head
from samesum.torch_backend.nn.weights.loading import load_weights

__all__ = [
    "Attention",
    "Batch",
    "CausalLM",
    "ColumnParallelLinear",
    "Embedding",
    "Experts",
    "GatedDelta",
    "Head",
    "LatentAttention",
    "Layout",
    "Mlp",
    "RMSNorm",
    "RowParallelLinear",
    "load_weights",
]
