"""Works out what a run would hold, send and take, from the config and the settings alone."""

import math
import re
from collections.abc import Collection
from dataclasses import asdict
from itertools import pairwise
from typing import Any

from samesum.core.adapters.adapter import padded_rank
from samesum.core.cost.constants import Constants
from samesum.core.cost.links import Cluster
from samesum.core.cost.steps import predict, why_not
from samesum.core.errors import InputError
from samesum.core.model.kernels import Step
from samesum.core.model.shards import Shard, expert_borders
from samesum.core.model.spec import BlockSpec, CacheForm, ExpertsSpec, MlpSpec, ModelSpec
from samesum.core.model.tensors import PROJECTION, ROUTER, Shape, joined_under, layer_prefix, outer_shapes, shard_shapes
from samesum.core.numerics.constants import KEY_BLOCK
from samesum.core.numerics.formats import DTYPES, ceil_div
from samesum.core.numerics.fp8 import BLOCK, BLOCKWISE, scales_per_row
from samesum.core.scheduling.agreement import Load, decide
from samesum.core.scheduling.demand import CACHE_TOKENS
from samesum.core.scheduling.kinds.states import snapshot_slots
from samesum.core.scheduling.memory import cache_bytes, room_for_cache, state_bytes
from samesum.core.scheduling.steps import pages_for
from samesum.core.settings.pass_ranges import SP
from samesum.core.settings.protocols import bytes_sent
from samesum.core.settings.settings import Settings
from samesum.core.training.learner import STATES
from samesum.core.training.memory import ROUTED_EXPERT, activation_bytes
from samesum.core.training.recipe import require_trainable
from samesum.core.training.trainable import WHOLE_MODEL, Trainable

CONTEXT = 1024
# The steps whose times are modelled. Each list is followed by the most that a step takes.
DECODE_BATCHES = (1, 8, 64)
PREFILL_TOKENS = (512, 2048)


def _held(spec: ModelSpec, block: BlockSpec, settings: Settings, rank: int) -> dict[str, range]:
    """Return the heads, KV heads, MLP columns and experts of a block that a rank holds."""
    shard = settings.shard(spec, rank)
    held = block.token_mixer.held_heads(shard)
    if block.dense:
        held["mlp_columns"] = shard.cuts(block.dense.width).columns
    if isinstance(block.mixer, MlpSpec):
        return held
    borders = expert_borders(block.mixer.count, settings.expert_ranks, block.mixer.leaves)
    expert_rank = rank % settings.expert_ranks
    return held | {"experts": range(borders[expert_rank], borders[expert_rank + 1])}


def _block_bytes(spec: ModelSpec, block: BlockSpec, shard: Shard, experts: range | None, itemsize: int) -> int:
    """Return the bytes of a rank's weights in one block, of which it holds these `experts`.

    Blockwise FP8 scales are counted by block. A shard that cuts a block holds them by row, which adds up to 3%.
    """
    has_fp32_router = isinstance(block.mixer, ExpertsSpec) and block.mixer.router.float32
    stored_experts = experts or range(1)  # a rank with no expert holds the first
    total = 0
    for name, shape in shard_shapes(block, spec.width, shard, stored_experts).items():
        if spec.quantization and re.search(PROJECTION, name):
            scales = math.prod(ceil_div(n, BLOCK) for n in shape) if spec.quantization == BLOCKWISE else shape[0]
            total += math.prod(shape) + 4 * scales
        elif has_fp32_router and name.startswith(f"{ROUTER}."):
            total += math.prod(shape) * 4
        else:
            total += math.prod(shape) * itemsize
    return total


def _held_shapes(spec: ModelSpec, settings: Settings, rank: int) -> dict[str, Shape]:
    """Return the shape of a rank's shard of each tensor, by name."""
    shard = settings.shard(spec, rank)
    vocabulary = len(shard.vocabulary(spec.vocabulary))
    shapes: dict[str, Shape] = {
        name: shape if len(shape) == 1 else (vocabulary, spec.width) for name, shape in outer_shapes(spec).items()
    }
    by_block = {
        block: shard_shapes(block, spec.width, shard, _held(spec, block, settings, rank).get("experts"))
        for block in spec.block_counts
    }
    for layer, block in enumerate(spec.blocks):
        shapes |= {layer_prefix(layer) + name: shape for name, shape in by_block[block].items()}
    return shapes


def _slot_bytes(spec: ModelSpec, settings: Settings, rank: int, adapted: Collection[str]) -> int:
    """Return the bytes of a rank's slots for adapters, if some adapter applies to each of the `adapted` projections.

    Projections that run as one matmul get their slots together.
    """
    if not adapted:
        return 0
    matmuls = set(map(joined_under, adapted))
    columns = sum(
        sum(shape)  # the shard of A has the weight's K, and that of B its N
        for name, shape in _held_shapes(spec, settings, rank).items()
        if len(shape) == 2 and joined_under(name.removesuffix(".weight")) in matmuls
    )
    return settings.max_loras * padded_rank(settings.max_lora_rank) * columns * DTYPES[settings.dtype].itemsize


def _trained_values(spec: ModelSpec, settings: Settings, rank: int, trainable: Trainable) -> tuple[int, int]:
    """Count the trained values that a rank holds: those that every replica has, and those of experts that it owns."""
    shapes = _held_shapes(spec, settings, rank)
    total = _trained_among(shapes, trainable)
    if not settings.experts_span_replicas:
        return total, 0
    owned = _trained_among({name: shape for name, shape in shapes.items() if re.search(ROUTED_EXPERT, name)}, trainable)
    return total - owned, owned


def _trained_among(shapes: dict[str, Shape], trainable: Trainable) -> int:
    """Count the values that are trained of some shards of the model's tensors, or of their adapters."""
    if not trainable.adapted:
        return sum(math.prod(shape) for name, shape in shapes.items() if trainable.trains(name))
    return sum(size.rank * sum(shapes.get(f"{name}.weight", ())) for name, size in trainable.adapted.items())


def _state_columns(spec: ModelSpec, settings: Settings, shard: Shard) -> dict[str, int]:
    """Return the bytes of a sequence's states on a shard, and of all slots when `max_num_seqs` sequences run."""
    slot_bytes = state_bytes(spec, settings.dtype, shard)
    slots = settings.max_num_seqs + snapshot_slots(settings.max_num_seqs, settings)
    return {"state_bytes_per_sequence": slot_bytes, "most_state_bytes": slots * slot_bytes}


def _rank_row(spec: ModelSpec, settings: Settings, rank: int, adapted: Collection[str] = ()) -> dict[str, Any]:
    """Describe a rank's shard and its memory. Where blocks differ, each part is that of the first block with one.

    The weights include the slots for adapters on the `adapted` projections.
    """
    shard = settings.shard(spec, rank)
    itemsize = DTYPES[settings.dtype].itemsize
    parts = dict.fromkeys(("heads", "kv_heads", "mlp_columns", "experts"), range(0))
    parts["vocabulary"] = shard.vocabulary(spec.vocabulary)
    vocabulary_tables = len(outer_shapes(spec)) - 1  # all but the final norm, which is one row
    weight_bytes = (vocabulary_tables * len(parts["vocabulary"]) + 1) * spec.width * itemsize
    for block, count in reversed(spec.block_counts.items()):
        held = _held(spec, block, settings, rank)
        parts |= held
        weight_bytes += count * _block_bytes(spec, block, shard, held.get("experts"), itemsize)
    token_bytes = cache_bytes(spec, settings.dtype, shard)
    slot_bytes = _slot_bytes(spec, settings, rank, adapted)
    return (
        {"rank": rank, "replica": rank // settings.tp}
        | {name: [part.start, part.stop] for name, part in parts.items()}
        | {"weight_bytes": weight_bytes + slot_bytes, "kv_bytes_per_token": token_bytes}
        | ({"adapter_bytes": slot_bytes} if adapted else {})
        | {"kv_cache_bytes": token_bytes * (settings.kv_cache_tokens or CACHE_TOKENS)}
        | (_state_columns(spec, settings, shard) if spec.has_states else {})
    )


def training_memory(
    spec: ModelSpec, settings: Settings, pack_tokens: int, *, recompute: bool, trainable: Trainable = WHOLE_MODEL
) -> list[dict[str, int]]:
    """Return the bytes that each rank needs to train, by purpose. The KV cache gives way to them."""
    require_trainable(spec, settings)
    pack_bytes = activation_bytes(spec, settings, pack_tokens, recompute=recompute, trainable=trainable)
    rows = []
    for rank in range(settings.ranks):
        weight_bytes = _rank_row(spec, settings, rank, trainable.adapted)["weight_bytes"]
        replicated_values, owned_values = _trained_values(spec, settings, rank, trainable)
        slice_bytes = 4 * ceil_div(replicated_values, settings.dp)
        owned_bytes = 4 * owned_values
        parts = {
            "weight_bytes": weight_bytes,
            "optimizer_bytes": len(STATES) * (slice_bytes + owned_bytes),
            "gradient_bytes": slice_bytes * (1 if settings.in_leaves else settings.dp) + owned_bytes,
            "pack_bytes": pack_bytes,
        }
        rows.append({"rank": rank, **parts, "total_bytes": sum(parts.values())})
    return rows


def wire_bytes(spec: ModelSpec, settings: Settings, tokens: int, *, sp: bool) -> int:
    """Return the bytes that a rank sends in a step's layers, on symmetric memory. Dispatch counts at its worst."""
    tp = settings.tp
    local_tokens = ceil_div(tokens, tp)
    row_bytes = spec.width * DTYPES[settings.dtype].itemsize
    input_row_bytes = row_bytes  # of a projection's input, which in FP8 travels quantised with its scales
    if spec.quantization:
        input_row_bytes = spec.width + 4 * scales_per_row(spec.quantization, spec.width, 1)
    if sp:
        sum_bytes = (tp - 1) * local_tokens * (row_bytes + input_row_bytes)
        shared_expert_bytes = (tp - 1) * local_tokens * row_bytes
    else:
        sum_bytes = shared_expert_bytes = bytes_sent(tokens * row_bytes, tp, settings.tuning)

    total = sum_bytes  # the embedding's
    for block, count in spec.block_counts.items():
        feed_forward_bytes = sum_bytes
        if isinstance(block.mixer, ExpertsSpec):
            if settings.enable_expert_parallel:
                destinations = min(block.mixer.chosen, settings.ranks - 1)
                token_bytes = destinations * (input_row_bytes + row_bytes) + (tp - 1) * row_bytes
                feed_forward_bytes = local_tokens * token_bytes
            if block.mixer.shared:
                feed_forward_bytes += shared_expert_bytes
        total += count * (sum_bytes + feed_forward_bytes)
    return total


def _token_range_row(
    spec: ModelSpec, settings: Settings, first: int, last: int, passes: tuple[str, ...]
) -> dict[str, Any]:
    """Describe the steps of `first` to `last` tokens, which all run the same passes."""
    sp = SP in passes
    paddings = [-tokens % settings.tp for tokens in range(first, last + 1)[: settings.tp]]
    return {
        "first": first,
        "last": last,
        "passes": list(passes),
        "most_padded_rows": max(paddings) if sp else 0,
        "wire_bytes_at_first": wire_bytes(spec, settings, first, sp=sp),
        "wire_bytes_at_last": wire_bytes(spec, settings, last, sp=sp),
    }


def _graph_row(settings: Settings, size: int, previous_size: int) -> dict[str, Any]:
    """Describe the CUDA graph of `size` rows, which serves every batch above `previous_size` up to its own."""
    return {
        "size": size,
        "first": previous_size + 1,
        "most_padded_rows": size - previous_size - 1,
        "split": decide([Load(size, decode=True)], 0, settings).split,
    }


def make_plan(spec: ModelSpec, settings: Settings, adapted: Collection[str] = ()) -> dict[str, Any]:
    """Return each rank's shard and memory, the passes for each range of token counts, and the CUDA graphs.

    `adapted` are the projections that have slots for adapters.
    """
    token_ranges = [_token_range_row(spec, settings, *token_range) for token_range in settings.token_ranges(spec.width)]
    graphs = [_graph_row(settings, size, previous) for previous, size in pairwise((0, *settings.capture_sizes))]
    return {
        "kv_cache_tokens": settings.kv_cache_tokens or CACHE_TOKENS,
        "ranks": [_rank_row(spec, settings, rank, adapted) for rank in range(settings.ranks)],
        "token_ranges": token_ranges,
        "graphs": graphs,
    }


def _sequence_bytes(spec: ModelSpec, settings: Settings, rank: int, context: int) -> int:
    """Return what one sequence takes of a rank's KV cache, in whole pages. A window may straddle one more page.

    Its states count too, and a snapshot of them if prefixes are shared.
    """
    shard = settings.shard(spec, rank)
    full = cache_bytes(spec, settings.dtype, shard, CacheForm.TOKEN_PAGES)
    windowed = cache_bytes(spec, settings.dtype, shard, CacheForm.WINDOW_PAGES)
    pages = pages_for(context)
    states = (2 if settings.shares_prefixes else 1) * state_bytes(spec, settings.dtype, shard)
    return states + KEY_BLOCK * (pages * full + min(pages, pages_for(spec.widest_window) + 1) * windowed)


def sequences_that_fit(
    spec: ModelSpec, settings: Settings, context: int, gpu_bytes: int, adapted: Collection[str] = ()
) -> int:
    """Return how many sequences of `context` tokens a replica's KV cache holds at once, on cards of `gpu_bytes`.

    As in the engine, a cache of a stated size may fill the card, and any other keeps to `gpu_memory_utilization`.
    """
    limits = []
    if settings.kv_cache_tokens:
        limits.append(pages_for(settings.kv_cache_tokens) // pages_for(context))
    for rank in range(settings.ranks):
        weights = _rank_row(spec, settings, rank, adapted)["weight_bytes"]
        room = max(gpu_bytes - weights, 0)
        if not settings.kv_cache_tokens:
            room = room_for_cache(spec, settings, total=gpu_bytes, free=room, held=weights, sharing=1)
        limits.append(room // max(_sequence_bytes(spec, settings, rank, context), 1))
    return min(limits)


def _steps(settings: Settings, context: int, fitting: int) -> list[Step]:
    """List sample steps of at most `fitting` sequences. A prefill has whole prompts, or else the end of one."""
    most_tokens = settings.max_num_batched_tokens
    most_sequences = min(settings.max_num_seqs, most_tokens, fitting)
    steps = [Step(min(batch, most_sequences), 1, context) for batch in (*DECODE_BATCHES, most_sequences)]
    for count in (*PREFILL_TOKENS, most_tokens):
        tokens = min(count, most_tokens)
        steps.append(Step(min(max(tokens // context, 1), most_sequences), min(tokens, context), context))
    return list(dict.fromkeys(steps))


def predictions(
    spec: ModelSpec,
    settings: Settings,
    constants: Constants,
    cluster: Cluster,
    context: int | None,
    gpu_bytes: int,
    adapted: Collection[str] = (),
) -> dict[str, Any]:
    """Model the GPU's time for a few steps that fit cards of `gpu_bytes`, on sequences of `context` tokens."""
    if context is None:
        context = min(CONTEXT, spec.context)
    if not 0 < context <= spec.context:
        raise InputError(f"--context is {context}; use 1 to the model's {spec.context}")
    fitting = sequences_that_fit(spec, settings, context, gpu_bytes, adapted)
    summary = {"kind": "modelled", "context": context, "sequences_that_fit": fitting}
    summary |= {"cluster": asdict(cluster), "sources": list(constants.sources)}
    if reason := why_not(settings, cluster):
        return summary | {"skipped": reason, "steps": []}
    if not fitting:
        return summary | {"skipped": f"no sequence of {context} tokens fits the KV cache", "steps": []}
    rows = []
    for step in _steps(settings, context, fitting):
        with_passes, without_passes = (
            predict(spec, settings, step, constants, cluster, passes) for passes in (None, ())
        )
        rows.append(
            {"phase": "decode" if step.tokens == 1 else "prefill", "sequences": step.sequences, "tokens": step.rows}
            | {"passes": list(with_passes.passes), "split": with_passes.split, "us": round(with_passes.us, 1)}
            | {"collectives_us": round(with_passes.link_us, 1), "without_passes_us": round(without_passes.us, 1)}
        )
    return summary | {"steps": rows}
