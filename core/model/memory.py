"""Refuses a run that cannot fit, before anything is loaded."""

import math

import psutil

from samesum.core.errors import InputError
from samesum.core.model.config import ModelConfig
from samesum.core.model.tensors import layer_shapes, parameter_count
from samesum.core.numerics.formats import DTYPES


def model_bytes(config: ModelConfig, dtype: str, cached_tokens: int) -> int:
    """The weights and the KV cache over all ranks. A lower bound: it leaves out activations and copied KV heads."""
    cache = 2 * config.layers * config.kv_heads * config.head_size * cached_tokens
    in_fp8 = (
        config.layers
        * sum(math.prod(s) for s in layer_shapes(config).values() if len(s) == 2)
        * bool(config.quantization)
    )
    return (parameter_count(config) - in_fp8 + cache) * DTYPES[dtype].itemsize + in_fp8


def require_memory(needed: int, free: int, where: str) -> None:
    if needed > free:
        raise InputError(
            f"too little memory: the weights and the KV cache need {needed / 2**30:.1f} GiB, and {where} has "
            f"{free / 2**30:.1f} GiB free; use fewer --layers, a 16-bit --dtype or shorter prompts"
        )


def require_host_memory(needed: int) -> None:
    require_memory(needed, psutil.virtual_memory().available, "this machine")
