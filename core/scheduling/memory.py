"""The memory that a run needs. One that cannot fit is refused before anything is loaded."""

import psutil

from samesum.core.errors import InputError
from samesum.core.model.shards import Shard
from samesum.core.model.spec import BlockSpec, CacheForm, ExpertsSpec, ModelSpec
from samesum.core.model.tensors import PROJECTION, parameter_count
from samesum.core.numerics.constants import KEY_BLOCK
from samesum.core.numerics.formats import DTYPES
from samesum.core.settings.settings import Settings

GPU_LOGITS = 1 << 26  # the most logits that a GPU holds at a time
MIXED_GRAPH_ROWS = 2048  # the most in a graph with prompts. In a larger step the GPU hides the launches
CPU_STATE_BYTES = 2 << 30  # the most that a replica's states take on a CPU, unless two slots need more


def _weight_bytes(spec: ModelSpec, dtype: str, pattern: str = "") -> int:
    """Return the bytes of the weights whose names match `pattern`. Quantised projections take one byte a value."""
    in_fp8 = parameter_count(spec, f"{pattern}.*{PROJECTION}") if spec.quantization else 0
    return (parameter_count(spec, pattern) - in_fp8) * DTYPES[dtype].itemsize + in_fp8


def cache_bytes(spec: ModelSpec, dtype: str, shard: Shard, form: CacheForm | None = None) -> int:
    """Return the bytes of one token's KV cache on a shard: in all layers, or in those with this `form` of cache."""
    columns = 0
    for block, count in spec.block_counts.items():
        if form in (None, block.token_mixer.cache_form):
            columns += count * block.token_mixer.cached_columns(shard)
    return columns * DTYPES[dtype].itemsize


def state_bytes(spec: ModelSpec, dtype: str, shard: Shard) -> int:
    """Return the bytes of one sequence's states on a shard, in all layers."""
    itemsize = DTYPES[dtype].itemsize
    return sum(count * block.token_mixer.state_bytes(shard, itemsize) for block, count in spec.block_counts.items())


def most_states_on_cpu(spec: ModelSpec, dtype: str) -> int:
    """Return how many slots for states a replica may have on a CPU, in a model that has states."""
    return max(CPU_STATE_BYTES // state_bytes(spec, dtype, Shard()), 2)


def page_bytes(spec: ModelSpec, dtype: str, shard: Shard, form: CacheForm) -> int:
    """Return the bytes of one page of a pool on a shard, in all layers with this `form` of cache."""
    if form == CacheForm.STATES:
        return state_bytes(spec, dtype, shard)
    return KEY_BLOCK * cache_bytes(spec, dtype, shard, form)


def model_bytes(spec: ModelSpec, dtype: str, cached_tokens: int) -> int:
    """Return the bytes of the weights and the KV cache over all ranks of one replica.

    It is a lower bound, because it leaves out activations, copied KV heads, and all sequences' states but one's.
    """
    full_cache = cached_tokens * cache_bytes(spec, dtype, Shard(), CacheForm.TOKEN_PAGES)
    window_cache = min(cached_tokens, spec.widest_window) * cache_bytes(spec, dtype, Shard(), CacheForm.WINDOW_PAGES)
    return _weight_bytes(spec, dtype) + full_cache + window_cache + state_bytes(spec, dtype, Shard())


def bytes_on_ranks(spec: ModelSpec, settings: Settings, cached_tokens: int) -> int:
    """Add up `model_bytes` over the DP replicas. Under expert parallelism they share one copy of the experts."""
    shared = _weight_bytes(spec, settings.dtype, r"\.experts\.") if settings.enable_expert_parallel else 0
    return settings.dp * (model_bytes(spec, settings.dtype, cached_tokens) - shared) + shared


def require_memory(needed: int, free: int, where: str) -> None:
    """Raise InputError if more bytes are needed than are free. `where` names the machine or the GPU."""
    if needed > free:
        raise InputError(
            f"too little memory: the weights and the KV cache need {needed / 2**30:.1f} GiB, and {where} has "
            f"{free / 2**30:.1f} GiB free; "
            "use fewer --layers, a 16-bit --dtype, shorter prompts or a lower --kv-cache-tokens"
        )


def require_host_memory(needed: int) -> None:
    """Raise InputError if this machine has less memory available than the bytes that are needed."""
    require_memory(needed, psutil.virtual_memory().available, "this machine")


def _working_columns(block: BlockSpec, width: int, tp: int) -> int:
    """Estimate the most values that a block holds for one token, in its token mixer or its feed-forward part."""
    feed_forward = block.mixer
    mlps = feed_forward.chosen if isinstance(feed_forward, ExpertsSpec) else 1
    return max(mlps * (2 * width + 3 * feed_forward.width), block.token_mixer.working_columns(tp))


def step_bytes(spec: ModelSpec, settings: Settings) -> int:
    """Estimate the bytes that the largest step takes on a rank: its activations, those of graphs, and its logits."""
    columns = 4 * spec.width + max(_working_columns(block, spec.width, settings.tp) for block in spec.block_counts)
    tokens = settings.max_num_batched_tokens + min(settings.max_num_batched_tokens, MIXED_GRAPH_ROWS)
    activations = tokens * columns * DTYPES[settings.dtype].itemsize
    logits = 16 * min(tokens * spec.vocabulary, GPU_LOGITS)
    return activations + logits


def room_for_cache(spec: ModelSpec, settings: Settings, *, total: int, free: int, held: int, sharing: int) -> int:
    """Return the bytes that a rank's cache may grow by, and still leave room for a step.

    The GPU has `total` bytes, of which `free` are free, and `sharing` ranks use it. This rank has `held` bytes already.
    """
    budget = int(settings.gpu_memory_utilization * total) // sharing
    return max(min(budget - held, free // sharing) - step_bytes(spec, settings), 0)
