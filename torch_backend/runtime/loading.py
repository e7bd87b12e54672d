"""Loads a rank's part of the engine's model, if there is room for it."""

from collections.abc import Iterator
from contextlib import contextmanager

import torch

from samesum.core.errors import InputError
from samesum.core.model.checkpoint import Checkpoint
from samesum.core.scheduling.memory import bytes_on_ranks, require_host_memory, require_memory
from samesum.core.scheduling.steps import CacheSize
from samesum.core.settings.settings import Settings
from samesum.torch_backend.nn import CausalLM, Layout, load_weights
from samesum.torch_backend.ranks.group import Group


@contextmanager
def reporting_memory(
    group: Group, remedy: str = "use fewer --layers, or lower --max-num-batched-tokens or --kv-cache-tokens"
) -> Iterator[None]:
    """Turn a failed allocation into a short error. On a CPU, PyTorch raises a plain `RuntimeError` for one."""
    try:
        yield
    except (RuntimeError, MemoryError) as error:
        if not isinstance(error, torch.OutOfMemoryError | MemoryError) and "DefaultCPUAllocator" not in str(error):
            raise
        raise InputError(f"too little memory on rank {group.rank}; {remedy}") from None


def _require_memory(needed: int, group: Group) -> None:
    """Raise `InputError` unless there is room for the `needed` bytes, which are those of all ranks."""
    if group.device.type == "cpu":
        require_host_memory(needed)
    else:
        torch.cuda.empty_cache()
        needed_on_gpu = needed * group.channel.placement.sharing // group.size
        free_bytes, _ = torch.cuda.mem_get_info()
        require_memory(needed_on_gpu, free_bytes, "the GPU")
    group.channel.barrier("the check of free memory")  # a faster rank would take memory before a slower one looks


def load_model(checkpoint: Checkpoint, settings: Settings, group: Group, size: CacheSize) -> CausalLM:
    """Load this rank's part of the model. Raises `InputError` if its card cannot run it, or has no room for it."""
    settings.check_model(checkpoint.spec)
    layout = Layout(
        group,
        dtype=settings.dtype,
        invariance=settings.invariance,
        order=settings.order,
        quantization=checkpoint.spec.quantization,
        enable_expert_parallel=settings.enable_expert_parallel,
        checked=False,
        bits_version=settings.bits_version,
    )
    # A cache whose size follows the GPU's free memory need only hold the longest sequence.
    is_sized_by_memory = group.device.type == "cuda" and not settings.kv_cache_tokens
    cache_tokens = size.longest if is_sized_by_memory else size.tokens
    _require_memory(bytes_on_ranks(checkpoint.spec, settings, cache_tokens), group)
    checkpoint.require_static_scales()
    with reporting_memory(group), torch.inference_mode(False):  # autograd cannot save an inference tensor
        model = CausalLM(checkpoint.spec, layout=layout).requires_grad_(False)
        load_weights(model, checkpoint)
    return model
