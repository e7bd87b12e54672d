"""The memory that a run needs. One that cannot fit is refused before anything is loaded."""

import psutil

from samesum.core.errors import InputError
from samesum.core.model.shards import Shard
from samesum.core.model.spec import BlockSpec, ModelSpec
from samesum.core.model.tensors import PROJECTION, parameter_count
from samesum.core.numerics.formats import DTYPES, ceil_div
from samesum.core.settings.settings import Settings

GPU_LOGITS = 1 << 26  # that are held at a time
MIXED_GRAPH_ROWS = 2048  # the most in a graph with prompts. In a larger step the GPU hides the launches


def _weight_bytes(spec: ModelSpec, dtype: str, pattern: str = "") -> int:
    in_fp8 = parameter_count(spec, f"{pattern}.*{PROJECTION}") if spec.quantization else 0
    return (parameter_count(spec, pattern) - in_fp8) * DTYPES[dtype].itemsize + in_fp8


def cache_bytes(spec: ModelSpec, dtype: str, shard: Shard, *, windows: bool | None = None) -> int:
    """For one token: in all layers, or in those with or without a window."""
    blocks = ((x.attention, n) for x, n in spec.block_counts.items() if windows in (None, bool(x.attention.window)))
    return sum(n * shard.cached_columns(attention) for attention, n in blocks) * DTYPES[dtype].itemsize


def model_bytes(spec: ModelSpec, dtype: str, cached_tokens: int) -> int:
    """The weights and the KV cache over all ranks. A lower bound: it leaves out activations and copied KV heads."""
    full, windowed = (cache_bytes(spec, dtype, Shard(), windows=windows) for windows in (False, True))
    return _weight_bytes(spec, dtype) + cached_tokens * full + min(cached_tokens, spec.widest_window) * windowed


def bytes_on_ranks(spec: ModelSpec, settings: Settings, cached_tokens: int) -> int:
    """`model_bytes` for each DP replica. Under expert parallelism the replicas share one copy of the experts."""
    shared = _weight_bytes(spec, settings.dtype, r"\.experts\.") if settings.enable_expert_parallel else 0
    return settings.dp * (model_bytes(spec, settings.dtype, cached_tokens) - shared) + shared


def require_memory(needed: int, free: int, where: str) -> None:
    if needed > free:
        raise InputError(
            f"too little memory: the weights and the KV cache need {needed / 2**30:.1f} GiB, and {where} has "
            f"{free / 2**30:.1f} GiB free; "
            "use fewer --layers, a 16-bit --dtype, shorter prompts or a lower --kv-cache-tokens"
        )


def require_host_memory(needed: int) -> None:
    require_memory(needed, psutil.virtual_memory().available, "this machine")


def _working_columns(block: BlockSpec, width: int, tp: int) -> int:
    """Of the mixer, or of latent attention's queries, results and fp32 sums."""
    mixer, latent = block.mixer, block.attention.latent
    absorbed = 5 * latent.width * ceil_div(block.attention.heads, tp) if latent else 0
    return max(getattr(mixer, "chosen", 1) * (2 * width + 3 * mixer.width), absorbed)


def step_bytes(spec: ModelSpec, settings: Settings) -> int:
    """An estimate of what the largest step takes on a rank: its activations, those of graphs, and its logits."""
    columns = 4 * spec.width + max(_working_columns(block, spec.width, settings.tp) for block in spec.block_counts)
    tokens = settings.max_num_batched_tokens + min(settings.max_num_batched_tokens, MIXED_GRAPH_ROWS)
    return tokens * columns * DTYPES[settings.dtype].itemsize + 16 * min(tokens * spec.vocabulary, GPU_LOGITS)


def room_for_cache(spec: ModelSpec, settings: Settings, *, total: int, free: int, held: int, sharing: int) -> int:
    """The bytes that a rank's cache may grow by, on a GPU that `sharing` ranks use. This rank has `held` already."""
    budget = int(settings.gpu_memory_utilization * total) // sharing
    return max(min(budget - held, free // sharing) - step_bytes(spec, settings), 0)
