"""Times the kernels of a step on one GPU, for the cost model, and whole steps to check their sum against."""

import itertools
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import Any

import torch
from torch import Tensor

from samesum.core.cost.constants import KERNEL_RECORD, Constants
from samesum.core.cost.curves import ROOFLINE, Curve, Point, error_percent, error_summary, fit_on_half
from samesum.core.cost.steps import predict
from samesum.core.cost.work import fullest_shard, kernels_of, projections
from samesum.core.model.checkpoint import Checkpoint, open_checkpoint
from samesum.core.model.kernels import Projection, Step
from samesum.core.model.shards import Shard, leaf_borders
from samesum.core.model.spec import AttentionSpec
from samesum.core.numerics.constants import KEY_BLOCK, LN_2
from samesum.core.numerics.fp8 import BLOCKWISE, E4M3
from samesum.core.numerics.rope import rope_tables
from samesum.core.numerics.tolerances import op_bound
from samesum.core.numerics.versions import chosen_version
from samesum.core.scheduling.batches import BatchArrays, batch_arrays
from samesum.core.scheduling.steps import CacheSize, Chunk, pages_for
from samesum.core.settings.settings import Settings
from samesum.experiments import Context, Experiment, Plot, main
from samesum.experiments.benchmarks.suite import gaussian, require_close, require_within, rotated
from samesum.experiments.harness.model_steps import decode_step, is_small, load, prefill_step
from samesum.experiments.harness.runner import Case
from samesum.experiments.harness.tables import Rows
from samesum.experiments.harness.timing import kind_of, medians, time_in_graphs
from samesum.torch_backend import Group, ops, quantize_weight
from samesum.torch_backend.arrays import to_torch
from samesum.torch_backend.ops.softmax_attention.paged import keys_and_values
from samesum.torch_backend.runtime.cache import SHORT_CONTEXT

STEPS = (*(Step(n, 1, 1024) for n in (1, 4, 16, 64, 128)), *(Step(1, n, n) for n in (256, 512, 1024, 2048, 4096)))
SMALL_STEPS = (Step(1, 1, 8), Step(2, 1, 8), Step(1, 3, 3), Step(1, 4, 4))
WHOLE_STEP = "whole step"
LAYERS = 4
DTYPE = "bfloat16"
IN_FP8 = [(op, BLOCKWISE) for op in ("qkv", "gate-up", "down")]
KERNELS = [(op, DTYPE) for op in ("qkv", "out", "gate-up", "down", "rope", "attention", "swiglu", "norm", "softmax")]
# By model and TP size, the ops that are timed on one rank's shard. There are several, because with one width of
# output a fit could not tell a tree's bytes from its depth.
SHARDS = {
    ("llama-3.3-70b", 8): [*KERNELS, *IN_FP8],
    ("llama-3.3-70b", 1): [("out", DTYPE), ("out", BLOCKWISE)],
    ("llama-3.1-8b", 1): [*KERNELS, *IN_FP8, (WHOLE_STEP, DTYPE)],
}
CALLS = 8
CHECKED_ROWS = 2

Random = Callable[..., Tensor]
Timed = tuple[Callable[[int], Any], int]  # a call, and how many go in a graph


def _read(case: Case) -> tuple[Checkpoint, Settings, Step]:
    """Return the model, the settings and the step that a case describes."""
    scheme = None if case["weights"] == DTYPE else case["weights"]
    checkpoint = open_checkpoint(case["model"], layers=case.get("layers"), quantization=scheme)
    step = Step(case["sequences"], case["tokens"] // case["sequences"], case["context"])
    return checkpoint, Settings(tp=case["tp"], dtype=DTYPE), step


def _matmul(random: Random, rows: int, shape: Projection, scheme: str | None) -> Timed:
    """Prepare a projection, with the input's quantisation if it has a `scheme`, and check its first rows."""
    x = random(rows, shape.inputs)
    weight = random(shape.outputs, shape.inputs)
    borders = list(leaf_borders(shape.inputs, shape.leaves, scheme))
    expected = x[:CHECKED_ROWS].float() @ weight.float().T
    if scheme:
        weight, scales = (part.contiguous() for part in quantize_weight(weight, scheme=scheme))
    weights = rotated(weight)

    def call(number: int) -> Tensor:
        if not scheme:
            return ops.linear(x, weights[number % len(weights)], None, borders)
        packed = ops.quantize(x, scheme, borders, None)
        return ops.scaled_linear(packed, weights[number % len(weights)], None, borders, scales, x.dtype)

    bound = op_bound(E4M3, shape.inputs, 2) if scheme else op_bound(DTYPE, shape.inputs, 4)
    require_within(call(0)[:CHECKED_ROWS], expected, bound)
    calls = max(len(weights), CALLS) if rows <= 128 else min(len(weights), CALLS)
    return call, calls


def _by_row(op: Any, rows: tuple[Tensor, ...], *others: Any) -> Timed:
    """Prepare an op that works row by row, and check that its first rows have the CPU's bits.

    `rows` are its leading arguments, which have a row for each token.
    """
    on_cpu = (x.cpu() if isinstance(x, Tensor) else x for x in others)
    results = op(*rows, *others), op(*(x[:CHECKED_ROWS].cpu() for x in rows), *on_cpu)
    ours, expected = (result[0] if isinstance(result, tuple) else result for result in results)
    assert torch.equal(ours[:CHECKED_ROWS].cpu(), expected), op
    return lambda _: op(*rows, *others), CALLS


def _softmax(logits: Tensor) -> Timed:
    """Prepare the logprob of each row's best token, and check it."""
    tokens = logits.argmax(1)

    def call(_: int) -> Tensor:
        return ops.logprobs(ops.softmax_terms(logits, ops.best_logit(logits, 0), tokens, 0))

    require_close(call(0), logits.log_softmax(1).amax(1), logits.shape[1])
    return call, CALLS


def _cached(random: Random, spec: AttentionSpec, shard: Shard, step: Step) -> tuple[BatchArrays, Tensor]:
    """Return a step's arrays and a layer's cache. In decode, the page table is as wide as in the engine's graphs."""
    pages_each = pages_for(step.context)
    pages = [tuple(range(first, first + pages_each)) for first in range(0, step.sequences * pages_each, pages_each)]
    chunks = [Chunk(step.context - step.tokens, (0,) * step.tokens, (), sequence_pages) for sequence_pages in pages]
    table_width = max(pages_each, pages_for(SHORT_CONTEXT) * (step.tokens == 1))
    cache = random(step.sequences * pages_each, 2, len(shard.kv_heads(spec)), KEY_BLOCK, spec.head_size)
    return batch_arrays(chunks, step.rows, table_width, padding_apart=False), cache


def _rope(random: Random, spec: AttentionSpec, shard: Shard, step: Step) -> Timed:
    """Prepare the rotary op, which also writes the keys and values to the cache."""
    arrays, cache = _cached(random, spec, shard, step._replace(context=max(step.tokens, KEY_BLOCK)))
    host_arrays = (arrays.positions, arrays.slots, *rope_tables(spec.rope, spec.head_size, STEPS[-1].context))
    positions, slots, cos, sin = (to_torch(x, cache.device) for x in host_arrays)
    qkv = random(step.rows, (len(shard.heads(spec)) + 2 * cache.shape[2]) * spec.head_size)
    return _by_row(ops.rope_to_cache, (qkv, positions, slots), cos, sin, None, None, 0.0, cache)


def _attention(random: Random, spec: AttentionSpec, shard: Shard, step: Step) -> Timed:
    """Prepare attention, and check its last row."""
    arrays, cache = _cached(random, spec, shard, step)
    q = random(step.rows, len(shard.heads(spec)), spec.head_size)
    extents = to_torch(arrays.extents, cache.device)
    pages = to_torch(arrays.pages, cache.device)
    caches = [cache.clone() for _ in range(CALLS)]  # Each call reads its own cache, as each layer does.
    layout = (extents, to_torch(arrays.extents), pages, spec.heads_per_kv, 0, spec.score_scale, chosen_version())
    k, v = (x[0, :, : step.context].float() for x in keys_and_values(cache, pages[-1:], extents[-1:, 2]))
    scores = q[-1].float().unflatten(0, (len(k), -1)) @ k.mT * (spec.score_scale * LN_2)
    expected = (scores.softmax(-1) @ v).flatten()
    require_close(
        ops.paged_attention(q, cache, *layout)[-1], expected, step.context, roundings=2
    )  # the weights, the result
    return lambda number: ops.paged_attention(q, caches[number % CALLS], *layout), CALLS


def _whole_step(group: Group, context: Context, checkpoint: Checkpoint, settings: Settings, step: Step) -> Timed:
    """Prepare what the engine runs on the device in a step, up to the logprobs."""
    steps = SMALL_STEPS if is_small(context) else STEPS
    most_pages = max(other.sequences * pages_for(other.context) for other in steps)
    size = CacheSize(most_pages, max(other.context for other in steps))
    runner = load(group, checkpoint, replace(settings, device=context.device), size)
    make_chunks = decode_step if step.tokens == 1 else prefill_step
    call = runner.device_step(make_chunks(checkpoint, step.rows, step.context))
    assert call()[1].isfinite().all()
    return lambda _: call(), 1


def _prepare(group: Group, context: Context, case: Case) -> Timed:
    """Make the inputs of a case's op, check its result, and return the call to time."""
    checkpoint, settings, step = _read(case)
    op = case["op"]
    spec = checkpoint.spec
    block = spec.blocks[0]
    shard = fullest_shard(spec, block, settings)
    shapes = projections(block, spec.width, shard)
    seeds = itertools.count(context.seed)

    def random(*shape: int) -> Tensor:
        return gaussian(*shape, seed=next(seeds), device=group.device)

    if op == WHOLE_STEP:
        return _whole_step(group, context, checkpoint, settings, step)
    if op in shapes:
        return _matmul(random, step.rows, shapes[op], spec.quantization)
    if op == "swiglu":
        return _by_row(ops.swiglu, (random(step.rows, shapes["gate-up"].outputs),))
    if op == "norm":
        x, residual = (random(step.rows, spec.width) for _ in range(2))
        return _by_row(ops.add_norm, (x, residual), random(spec.width), spec.norm_eps)
    if op == "softmax":
        return _softmax(random(step.sequences, len(shard.vocabulary(spec.vocabulary))).float())
    assert isinstance(block.attention, AttentionSpec)
    if op == "rope":
        return _rope(random, block.attention, shard, step)
    return _attention(random, block.attention, shard, step)


def _timed(group: Group, context: Context, case: Case) -> dict[str, Any]:
    call, calls = _prepare(group, context, case)
    samples = time_in_graphs(group, {"time": call}, calls, turns=7)
    return {"kind": kind_of(group), "time_us": medians(samples)["time"], "samples": samples}


def _label(op: str, step: Step) -> str:
    """Name a case's panel in the plot. Attention and whole steps get one for each phase."""
    return f"{op}, {'decode' if step.tokens == 1 else 'prefill'}" if op in ("attention", WHOLE_STEP) else op


def cases(context: Context) -> list[Case]:
    small = is_small(context)
    shards, steps = ({("tiny", 1): SHARDS["llama-3.1-8b", 1]}, SMALL_STEPS) if small else (SHARDS, STEPS)
    return [
        {"model": model, "tp": tp, "op": op, "label": _label(op, step), "weights": weights}
        | {"tokens": step.rows, "sequences": step.sequences, "context": step.context}
        | ({"layers": 1 if small else LAYERS} if op == WHOLE_STEP else {})
        for (model, tp), lines in shards.items()
        for op, weights in lines
        for step in steps
        if op != "softmax" or step.tokens == 1
    ]


def row(context: Context, case: Case) -> dict[str, Any]:
    return context.on_ranks(partial(_timed, context=context, case=case), 1)[0]


def kernel_fit(rows: Rows) -> Rows:
    """Fit a curve to each kernel's times, and return a row for each.

    Two last rows give the errors of all curves together, and of the whole steps, to which nothing is fitted.
    """
    points_by_curve: dict[str, list[Point]] = {}
    whole_steps = []
    for timing in rows:
        checkpoint, settings, step = _read(timing)
        if timing["op"] == WHOLE_STEP:
            whole_steps.append(((checkpoint.spec, settings, step), timing["time_us"]))
        else:
            curve, work = kernels_of(checkpoint.spec, checkpoint.spec.blocks[0], settings, step)[timing["op"]]
            points_by_curve.setdefault(curve, []).append(Point(step.rows, work, timing["time_us"]))
    kind: dict[str, Any] = {"kind": rows[0]["kind"]}
    fits: Rows = [{"curve": name} | kind | fit_on_half(points, ROOFLINE) for name, points in points_by_curve.items()]
    constants = Constants({fit["curve"]: Curve(fit["latency_us"], fit["per_us"], ROOFLINE) for fit in fits})
    errors = {
        "all curves": [error for fit in fits for error in fit["samples"]["error_percent"]],
        WHOLE_STEP: [error_percent(predict(*step, constants).us, measured) for step, measured in whole_steps],
    }
    return fits + [{"check": name} | kind | error_summary(percents) for name, percents in errors.items()]


EXPERIMENT = Experiment(
    name="step_kernels",
    question="How long does each kernel of a step take on one GPU, and a whole step with dummy weights?",
    cases=cases,
    row=row,
    plot=Plot(x="tokens", y="time_us", lines=["model", "tp", "weights"], panels=["label"], log_x=True, log_y=True),
    derived={KERNEL_RECORD: kernel_fit},
)

if __name__ == "__main__":
    main(EXPERIMENT)
