"""What a run would do, from the config and the settings alone."""

import math
import re
from dataclasses import asdict
from itertools import pairwise
from typing import Any

from samesum.core.cost.constants import Constants
from samesum.core.cost.links import Cluster
from samesum.core.cost.steps import predict, why_not
from samesum.core.cost.work import Step
from samesum.core.errors import InputError
from samesum.core.model.shards import expert_borders
from samesum.core.model.spec import AttentionSpec, BlockSpec, ExpertsSpec, MlpSpec, ModelSpec
from samesum.core.model.tensors import ABSORBED, PROJECTION, ROUTER, Shape, block_shapes, outer_shapes
from samesum.core.numerics.constants import KEY_BLOCK
from samesum.core.numerics.formats import DTYPES, ceil_div
from samesum.core.numerics.fp8 import BLOCK, BLOCKWISE, scales_per_row
from samesum.core.scheduling.agreement import Load, decide
from samesum.core.scheduling.demand import CACHE_TOKENS
from samesum.core.scheduling.memory import cache_bytes, room_for_cache
from samesum.core.scheduling.steps import pages_for
from samesum.core.settings.pass_ranges import SP
from samesum.core.settings.protocols import bytes_sent
from samesum.core.settings.settings import Settings
from samesum.core.training.learner import STATES
from samesum.core.training.memory import activation_bytes
from samesum.core.training.recipe import require_trainable

CONTEXT = 1024
DECODE_BATCHES, PREFILL_TOKENS = (1, 8, 64), (512, 2048)  # each is followed by the most that a step takes


def _held(spec: ModelSpec, block: BlockSpec, settings: Settings, rank: int) -> dict[str, range]:
    shard, mixer = settings.shard(spec, rank), block.mixer
    held = {"heads": shard.heads(block.attention), "kv_heads": shard.kv_heads(block.attention)}
    if block.dense:
        held["mlp_columns"] = shard.cuts(block.dense.width).columns
    if isinstance(mixer, MlpSpec):
        return held
    borders = expert_borders(mixer.count, settings.expert_ranks, mixer.leaves)
    return held | {"experts": range(*borders[rank % settings.expert_ranks :][:2])}


def _held_shape(name: str, shape: Shape, spec: AttentionSpec, held: dict[str, range]) -> Shape:
    """Of a block's tensor. A rank with no expert holds the first."""
    if ".experts." in name:
        return shape if int(name.split(".")[2]) in (held["experts"] or range(1)) else (0, 0)
    heads, keys = len(held["heads"]), len(held["kv_heads"]) * spec.head_size
    hidden, by_head = len(held.get("mlp_columns", ())), shape[0] // spec.heads * heads
    rows = dict.fromkeys(("q_proj", "q_b_proj", ABSORBED), by_head)
    rows |= {"k_proj": keys, "v_proj": keys, "gate_proj": hidden, "up_proj": hidden}
    columns = {"o_proj": heads * spec.value_size, "down_proj": hidden}
    projection = name.split(".")[-2]
    return (rows.get(projection, shape[0]), *(columns.get(projection, size) for size in shape[1:]))


def _block_bytes(spec: ModelSpec, block: BlockSpec, held: dict[str, range], itemsize: int) -> int:
    """Block scales are counted by block. A shard that cuts one holds them by row, which adds up to 3%."""
    total = 0
    for name, whole in block_shapes(block, spec.width).items():
        shape = _held_shape(name, whole, block.attention, held)
        if spec.quantization and re.search(PROJECTION, name):
            scales = math.prod(ceil_div(n, BLOCK) for n in shape) if spec.quantization == BLOCKWISE else shape[0]
            total += math.prod(shape) + 4 * scales
        else:
            is_wide = (
                name.startswith(f"{ROUTER}.") and isinstance(block.mixer, ExpertsSpec) and block.mixer.router.float32
            )
            total += math.prod(shape) * (4 if is_wide else itemsize)
    return total


def _rank_row(spec: ModelSpec, settings: Settings, rank: int) -> dict[str, Any]:
    """Where blocks differ, it shows each part of the first that has it."""
    shard, itemsize = settings.shard(spec, rank), DTYPES[settings.dtype].itemsize
    parts = dict.fromkeys(("heads", "kv_heads", "mlp_columns", "experts"), range(0))
    parts["vocabulary"] = shard.vocabulary(spec.vocabulary)
    weight_bytes = ((len(outer_shapes(spec)) - 1) * len(parts["vocabulary"]) + 1) * spec.width * itemsize
    for block, count in reversed(spec.block_counts.items()):
        parts |= (held := _held(spec, block, settings, rank))
        weight_bytes += count * _block_bytes(spec, block, held, itemsize)
    token_bytes = cache_bytes(spec, settings.dtype, shard)
    return (
        {"rank": rank, "replica": rank // settings.tp}
        | {name: [part.start, part.stop] for name, part in parts.items()}
        | {"weight_bytes": weight_bytes, "kv_bytes_per_token": token_bytes}
        | {"kv_cache_bytes": token_bytes * (settings.kv_cache_tokens or CACHE_TOKENS)}
    )


def training_memory(spec: ModelSpec, settings: Settings, pack_tokens: int, *, recompute: bool) -> list[dict[str, int]]:
    """For each rank, in bytes. The KV cache gives way to it."""
    require_trainable(spec, settings)
    rows, activations = [], activation_bytes(spec, settings, pack_tokens, recompute=recompute)
    for rank in range(settings.ranks):
        weights = _rank_row(spec, settings, rank)["weight_bytes"]
        own = 4 * ceil_div(weights // DTYPES[settings.dtype].itemsize, settings.dp)
        parts = {"weight_bytes": weights, "optimizer_bytes": len(STATES) * own}
        parts |= {"gradient_bytes": own * (1 if settings.in_leaves else settings.dp), "pack_bytes": activations}
        rows.append({"rank": rank, **parts, "total_bytes": sum(parts.values())})
    return rows


def wire_bytes(spec: ModelSpec, settings: Settings, tokens: int, *, sp: bool) -> int:
    """What a rank sends in the layers of a step, on symmetric memory. For dispatch it is the worst case."""
    tp, row = settings.tp, spec.width * DTYPES[settings.dtype].itemsize
    own, scheme = ceil_div(tokens, tp), spec.quantization
    packed = spec.width + 4 * scales_per_row(scheme, spec.width, 1) if scheme else row
    total = reduction = (tp - 1) * own * (row + packed) if sp else bytes_sent(tokens * row, tp, settings.tuning)
    for block, count in spec.block_counts.items():
        mixer = reduction
        if isinstance(block.mixer, ExpertsSpec) and settings.enable_expert_parallel:
            mixer = own * (min(block.mixer.chosen, settings.ranks - 1) * (packed + row) + (tp - 1) * row)
        shared = isinstance(block.mixer, ExpertsSpec) and block.mixer.shared
        total += count * (reduction + mixer + (((tp - 1) * own * row if sp else reduction) if shared else 0))
    return total


def make_plan(spec: ModelSpec, settings: Settings) -> dict[str, Any]:
    ranges = [
        {"first": first, "last": last, "passes": list(passes)}
        | {
            "most_padded_rows": max(-tokens % settings.tp for tokens in range(first, last + 1)[: settings.tp])
            * (SP in passes)
        }
        | {
            f"wire_bytes_at_{end}": wire_bytes(spec, settings, n, sp=SP in passes)
            for end, n in (("first", first), ("last", last))
        }
        for first, last, passes in settings.token_ranges(spec.width)
    ]
    graphs = [
        {"size": size, "first": before + 1, "most_padded_rows": size - before - 1}
        | {"split": decide([Load(size, decode=True)], 0, settings).split}
        for before, size in pairwise((0, *settings.capture_sizes))
    ]
    cached = settings.kv_cache_tokens or CACHE_TOKENS
    ranks = [_rank_row(spec, settings, rank) for rank in range(settings.ranks)]
    return {"kv_cache_tokens": cached, "ranks": ranks, "token_ranges": ranges, "graphs": graphs}


def _sequence_bytes(spec: ModelSpec, settings: Settings, rank: int, context: int) -> int:
    """Return what one sequence takes of a rank's KV cache, in whole pages. A window may straddle one more page."""
    shard = settings.shard(spec, rank)
    full, windowed = (cache_bytes(spec, settings.dtype, shard, windows=windows) for windows in (False, True))
    pages = pages_for(context)
    return KEY_BLOCK * (pages * full + min(pages, pages_for(spec.widest_window) + 1) * windowed)


def sequences_that_fit(spec: ModelSpec, settings: Settings, context: int, gpu_bytes: int) -> int:
    """Return how many sequences of `context` tokens a replica's KV cache holds at once, on cards of `gpu_bytes`.

    As in the engine, a cache of a stated size may fill the card, and any other keeps to `gpu_memory_utilization`.
    """
    limits = []
    if settings.kv_cache_tokens:
        limits.append(pages_for(settings.kv_cache_tokens) // pages_for(context))
    for rank in range(settings.ranks):
        weights = _rank_row(spec, settings, rank)["weight_bytes"]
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
    spec: ModelSpec, settings: Settings, constants: Constants, cluster: Cluster, context: int | None, gpu_bytes: int
) -> dict[str, Any]:
    """Model the GPU's time for a few steps that fit cards of `gpu_bytes`, on sequences of `context` tokens."""
    if context is None:
        context = min(CONTEXT, spec.context)
    if not 0 < context <= spec.context:
        raise InputError(f"--context is {context}; use 1 to the model's {spec.context}")
    fitting = sequences_that_fit(spec, settings, context, gpu_bytes)
    about = {"kind": "modelled", "context": context, "sequences_that_fit": fitting}
    about |= {"cluster": asdict(cluster), "sources": list(constants.sources)}
    if reason := why_not(settings, cluster):
        return about | {"skipped": reason, "steps": []}
    if not fitting:
        return about | {"skipped": f"no sequence of {context} tokens fits the KV cache", "steps": []}
    rows = []
    for step in _steps(settings, context, fitting):
        ours, plain = (predict(spec, settings, step, constants, cluster, passes) for passes in (None, ()))
        rows.append(
            {"phase": "decode" if step.tokens == 1 else "prefill", "sequences": step.sequences, "tokens": step.rows}
            | {"passes": list(ours.passes), "split": ours.split, "us": round(ours.us, 1)}
            | {"collectives_us": round(ours.link_us, 1), "without_passes_us": round(plain.us, 1)}
        )
    return about | {"steps": rows}
