"""Refuses a run that cannot fit, before anything is loaded."""

from dataclasses import replace

import psutil

from samesum.core.errors import InputError
from samesum.core.model.config import ModelConfig
from samesum.core.model.tensors import parameter_count
from samesum.core.numerics.formats import DTYPES
from samesum.core.serving.settings import Settings


def model_bytes(config: ModelConfig, dtype: str, cached_tokens: int) -> int:
    """The weights and the KV cache over all ranks. A lower bound: it leaves out activations and copied KV heads."""
    cache = 2 * config.layers * config.kv_heads * config.head_size * cached_tokens
    in_fp8 = parameter_count(config, "_proj.weight") if config.quantization else 0
    return (parameter_count(config) - in_fp8 + cache) * DTYPES[dtype].itemsize + in_fp8


def bytes_on_ranks(config: ModelConfig, settings: Settings, cached_tokens: int) -> int:
    """`model_bytes` for each DP replica. Under expert parallelism the replicas share one copy of the experts."""
    whole = model_bytes(config, settings.dtype, cached_tokens)
    if not (settings.enable_expert_parallel and config.experts):
        return settings.dp * whole
    without_experts = replace(config, experts=replace(config.experts, width=0))
    return whole + (settings.dp - 1) * model_bytes(without_experts, settings.dtype, cached_tokens)


def require_memory(needed: int, free: int, where: str) -> None:
    if needed > free:
        raise InputError(
            f"too little memory: the weights and the KV cache need {needed / 2**30:.1f} GiB, and {where} has "
            f"{free / 2**30:.1f} GiB free; use fewer --layers, a 16-bit --dtype or shorter prompts"
        )


def require_host_memory(needed: int) -> None:
    require_memory(needed, psutil.virtual_memory().available, "this machine")
