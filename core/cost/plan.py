"""What a run would do, from the config and the settings alone."""

import math
from dataclasses import asdict
from itertools import pairwise
from typing import Any

from samesum.core.cost.constants import Constants
from samesum.core.cost.links import Cluster
from samesum.core.cost.steps import predict, why_not
from samesum.core.cost.work import Step
from samesum.core.errors import InputError
from samesum.core.model.config import ModelConfig
from samesum.core.model.shards import Shard, expert_borders, shard_of
from samesum.core.model.tensors import layer_counts, layer_shapes, outer_shapes
from samesum.core.numerics.formats import DTYPES, ceil_div
from samesum.core.numerics.fp8 import BLOCK, BLOCKWISE, scales_per_row
from samesum.core.serving.agreement import Load, decide
from samesum.core.serving.protocols import bytes_sent
from samesum.core.serving.ranges import SP
from samesum.core.serving.scheduler import CACHE_TOKENS
from samesum.core.serving.settings import Settings

CONTEXT = 1024
DECODE_BATCHES, PREFILL_TOKENS = (1, 8, 64), (512, 2048)  # each is followed by the most that a step takes


def _held_experts(config: ModelConfig, settings: Settings, rank: int) -> range:
    if not config.experts:
        return range(0)
    return range(*expert_borders(config.experts.count, settings.expert_ranks)[rank % settings.expert_ranks :][:2])


def _held_shape(
    name: str, shape: tuple[int, ...], config: ModelConfig, shard: Shard, experts: range
) -> tuple[int, ...]:
    """Of a layer's tensor."""
    if ".experts." in name:
        return shape if int(name.split(".")[2]) in (experts or range(1)) else (0, 0)
    heads, keys, hidden = (
        len(shard.heads) * config.head_size,
        len(shard.kv_heads) * config.head_size,
        shard.mlp.local[-1],
    )
    rows = {"q_proj": heads, "k_proj": keys, "v_proj": keys, "gate_proj": hidden, "up_proj": hidden}
    columns = {"o_proj": heads, "down_proj": hidden}
    projection = name.split(".")[-2]
    return (rows.get(projection, shape[0]), *(columns.get(projection, size) for size in shape[1:]))


def _weight_bytes(config: ModelConfig, settings: Settings, shard: Shard, experts: range) -> int:
    """Block scales are counted by block. A shard that cuts one holds them by row, which adds up to 3%."""
    itemsize = DTYPES[settings.dtype].itemsize
    tables = len(outer_shapes(config)) - 1
    total = (tables * len(shard.vocabulary) + 1) * config.width * itemsize
    for kind, count in layer_counts(config).items():
        for name, shape in layer_shapes(config, kind).items():
            held = _held_shape(name, shape, config, shard, experts)
            if config.quantization and name.endswith("_proj.weight"):
                scales = math.prod(ceil_div(n, BLOCK) for n in held) if config.quantization == BLOCKWISE else held[0]
                total += count * (math.prod(held) + 4 * scales)
            else:
                total += count * math.prod(held) * itemsize
    return total


def rank_rows(config: ModelConfig, settings: Settings) -> list[dict[str, Any]]:
    rows, cached = [], settings.kv_cache_tokens or CACHE_TOKENS
    for rank in range(settings.ranks):
        shard, experts = (
            shard_of(config, settings.tp, rank % settings.tp, in_leaves=settings.in_leaves),
            _held_experts(config, settings, rank),
        )
        token_bytes = 2 * config.layers * len(shard.kv_heads) * config.head_size * DTYPES[settings.dtype].itemsize
        columns = range(shard.mlp.borders[0], shard.mlp.borders[-1]) if None in layer_counts(config) else range(0)
        parts = {
            "heads": shard.heads,
            "kv_heads": shard.kv_heads,
            "mlp_columns": columns,
            "experts": experts,
            "vocabulary": shard.vocabulary,
        }
        rows.append(
            {"rank": rank, "replica": rank // settings.tp}
            | {name: [part.start, part.stop] for name, part in parts.items()}
            | {"weight_bytes": _weight_bytes(config, settings, shard, experts)}
            | {"kv_bytes_per_token": token_bytes, "kv_cache_bytes": token_bytes * cached}
        )
    return rows


def wire_bytes(config: ModelConfig, settings: Settings, tokens: int, *, sp: bool) -> int:
    """What a rank sends in the layers of a step, on symmetric memory. For dispatch it is the worst case."""
    tp, row = settings.tp, config.width * DTYPES[settings.dtype].itemsize
    own, scheme = ceil_div(tokens, tp), config.quantization
    packed = config.width + 4 * scales_per_row(scheme, config.width, 1) if scheme else row
    reduction = (tp - 1) * own * (row + packed) if sp else bytes_sent(tokens * row, tp)
    dispatching = sum(n for kind, n in layer_counts(config).items() if kind) * settings.enable_expert_parallel
    peers = min(config.experts.chosen, settings.ranks - 1) if config.experts else 0
    return (1 + 2 * config.layers - dispatching) * reduction + dispatching * own * (
        peers * (packed + row) + (tp - 1) * row
    )


def make_plan(config: ModelConfig, settings: Settings) -> dict[str, Any]:
    ranges = [
        {"first": first, "last": last, "passes": list(passes)}
        | {
            "most_padded_rows": max(-tokens % settings.tp for tokens in range(first, last + 1)[: settings.tp])
            * (SP in passes)
        }
        | {
            f"wire_bytes_at_{end}": wire_bytes(config, settings, n, sp=SP in passes)
            for end, n in (("first", first), ("last", last))
        }
        for first, last, passes in settings.token_ranges(config.width)
    ]
    graphs = [
        {"size": size, "first": before + 1, "most_padded_rows": size - before - 1}
        | {"split": decide([Load(size, decode=True)], 0, settings).split}
        for before, size in pairwise((0, *settings.capture_sizes))
    ]
    cached = settings.kv_cache_tokens or CACHE_TOKENS
    return {"kv_cache_tokens": cached, "ranks": rank_rows(config, settings), "token_ranges": ranges, "graphs": graphs}


def _steps(settings: Settings, context: int) -> list[Step]:
    """A prefill has as many whole prompts as fit, or else the end of one."""
    most = settings.max_num_batched_tokens
    steps = [Step(min(batch, settings.max_num_seqs, most), 1, context) for batch in (*DECODE_BATCHES, most)]
    for tokens in (min(count, most) for count in (*PREFILL_TOKENS, most)):
        steps.append(Step(min(max(tokens // context, 1), settings.max_num_seqs), min(tokens, context), context))
    return list(dict.fromkeys(steps))


def predictions(
    config: ModelConfig, settings: Settings, constants: Constants, cluster: Cluster, context: int | None = None
) -> dict[str, Any]:
    """The GPU's time for a few steps, on sequences of `context` tokens."""
    if not 0 < (context := min(CONTEXT, config.context) if context is None else context) <= config.context:
        raise InputError(f"--context is {context}; use 1 to the model's {config.context}")
    about = {"kind": "modelled", "context": context, "cluster": asdict(cluster), "sources": list(constants.sources)}
    if reason := why_not(settings, cluster):
        return about | {"skipped": reason, "steps": []}
    rows = []
    for step in _steps(settings, context):
        ours, plain = (predict(config, settings, step, constants, cluster, passes) for passes in (None, ()))
        rows.append(
            {"phase": "decode" if step.tokens == 1 else "prefill", "sequences": step.sequences, "tokens": step.rows}
            | {"passes": list(ours.passes), "split": ours.split, "us": round(ours.us, 1)}
            | {"collectives_us": round(ours.link_us, 1), "without_passes_us": round(plain.us, 1)}
        )
    return about | {"steps": rows}
