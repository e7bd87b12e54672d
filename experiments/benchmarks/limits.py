"""Figures that have a limit and no peer. A row has the `value`, its `unit`, and `at_least` or `at_most`."""

import os
import subprocess
import sys
import time
from collections.abc import Callable
from functools import partial

import numpy as np
import torch

from samesum.core.model.checkpoint import open_checkpoint
from samesum.core.model.spec import ModelSpec
from samesum.core.model.tensors import parameter_count
from samesum.core.numerics.orders import MIB
from samesum.experiments.benchmarks.models import DECODE_KEYS, TURNS, last_tokens, runners
from samesum.experiments.benchmarks.suite import Row, require_gpu
from samesum.experiments.harness.model_steps import weight_bytes
from samesum.experiments.harness.timing import medians, time_in_graphs
from samesum.torch_backend import Group
from samesum.torch_backend.nn import Layout, load_weights
from samesum.torch_backend.nn.causal_lm import Block

COPIED_BYTES = 1024 * MIB
REFERENCE_CORES = 2


def limit_row(value: float, unit: str, **rest: object) -> Row:
    return {"kind": "measured", "value": round(value, 3), "unit": unit, **rest}


def weight_streaming(group: Group, model: str) -> Row:
    """A copy's bandwidth counts the bytes read and written. Decode reads every weight but the embedding."""
    require_gpu(group)
    runner, (source, target) = runners(group, model)[0], torch.randn(2, COPIED_BYTES // 4, device=group.device)
    step = runner.device_step(last_tokens(1, 1, DECODE_KEYS))
    samples = time_in_graphs(group, {"ours": lambda _: step(), "copy": lambda _: target.copy_(source)}, 2, TURNS)
    times, streamed = medians(samples), weight_bytes(runner.model) - runner.model.model.embed_tokens.weight.nbytes
    share = streamed / times["ours"] / (2 * COPIED_BYTES / times["copy"])
    return limit_row(share, "of the copy bandwidth", at_least=0.8, samples=samples)


def layer_bytes(group: Group, model: str, scheme: str | None) -> Row:
    """What the allocator holds for one layer's weights and scales."""
    require_gpu(group)
    checkpoint, before = open_checkpoint(model, quantization=scheme), torch.cuda.memory_allocated()
    layer = Block(checkpoint.spec.width, checkpoint.spec.blocks[0], Layout(group, quantization=scheme))
    load_weights(layer, checkpoint, prefix="model.layers.0")
    return {"weights": scheme or "bfloat16", "layer_bytes": torch.cuda.memory_allocated() - before}


def _multiply_adds(spec: ModelSpec, tokens: int) -> int:
    attention = sum(block.attention.heads * block.attention.head_size for block in spec.blocks) * tokens * (tokens + 1)
    return tokens * parameter_count(spec, "_proj.weight") + attention + spec.vocabulary * spec.width


def _peak_bytes(step: Callable[[], object]) -> int:
    before = torch.cuda.memory_allocated()
    torch.cuda.reset_peak_memory_stats()
    step()
    return torch.cuda.max_memory_allocated() - before


def time_growth(group: Group, model: str, tokens: int) -> Row:
    """Of a prefill, from `tokens` to ten times as many. The limit is the growth of its multiply-adds."""
    runner, counts = runners(group, model)[0], (tokens, 10 * tokens)
    steps = {f"{n} tokens": lambda _, step=runner.device_step(last_tokens(1, n, n)): step() for n in counts}  # noqa: B008
    short, long = medians(samples := time_in_graphs(group, steps, 1, TURNS)).values()
    work = [_multiply_adds(runner.model.spec, n) for n in counts]
    return limit_row(long / short, "times", at_most=round(work[1] / work[0], 3), samples=samples)


def memory_growth(group: Group, model: str, tokens: int) -> Row:
    """Of the same prefills' activations."""
    require_gpu(group)
    runner = runners(group, model)[0]
    short, long = (_peak_bytes(runner.device_step(last_tokens(1, n, n))) for n in (tokens, 10 * tokens))
    return limit_row(long / short, "times", at_most=10, samples={"bytes": [short, long]})


def _seconds(work: Callable[[], object], times: int) -> list[float]:
    """After a first run, which fills the caches."""
    ends = []
    for _ in range(1 + times):
        work()
        ends.append(time.perf_counter())
    return np.diff(ends).round(4).tolist()


def first_token(model: str, device: str) -> Row:
    command = [sys.executable, "-m", "samesum", "generate", "--model", model, "--device", device]
    generate = partial(
        subprocess.run, [*command, "--prompt", "sums", "--max-tokens", "1"], check=True, capture_output=True
    )
    [seconds] = _seconds(generate, 1)
    return limit_row(seconds, "s", at_most=30)


def _print_reference_seconds(rows: int, width: int) -> None:
    from samesum import jax_reference
    from samesum.testing.probes import gaussian

    a, b = gaussian((rows, width), "bfloat16", 0), gaussian((width, width), "bfloat16", 1)
    print(*_seconds(lambda: np.asarray(jax_reference.matmul(a, b, arithmetic="hopper")), 5))


def reference_rate(rows: int, width: int) -> Row:
    """In a process of its own, because XLA sizes its thread pool once."""
    cores = sorted(os.sched_getaffinity(0))[:REFERENCE_CORES]
    program = f"import os; os.sched_setaffinity(0, {cores}); import {__name__} as own\n"
    program += f"own._print_reference_seconds({rows}, {width})"
    seconds = list(map(float, subprocess.check_output([sys.executable, "-c", program]).split()))
    rate = rows * width * width / float(np.median(seconds)) / 1e9
    return limit_row(rate, "G multiply-adds a second", at_least=2, samples={"seconds": seconds})
