"""Measures figures that have a limit to meet, and no baseline.

A row has the `value`, its `unit`, and the limit as `at_least` or `at_most`.
"""

import os
import subprocess
import sys
import time
from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np
import torch

from samesum.core.model.checkpoint import open_checkpoint
from samesum.core.model.spec import AttentionSpec, ModelSpec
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


def limit_row(value: float, unit: str, **columns: object) -> Row:
    """Make the row of a measured value. `columns` holds its limit and any samples."""
    return {"kind": "measured", "value": round(value, 3), "unit": unit, **columns}


def weight_streaming(group: Group, model: str) -> Row:
    """Measure how fast a decode step at batch 1 reads the weights, as a share of the bandwidth of a plain copy.

    A copy's bandwidth counts the bytes read and written. Decode reads every weight but the embedding.
    """
    require_gpu(group)
    runner = runners(group, model)[0]
    source, target = torch.randn(2, COPIED_BYTES // 4, device=group.device)
    step = runner.device_step(last_tokens(1, 1, DECODE_KEYS))
    samples = time_in_graphs(group, {"ours": lambda _: step(), "copy": lambda _: target.copy_(source)}, 2, TURNS)
    times = medians(samples)
    streamed_bytes = weight_bytes(runner.model) - runner.model.model.embed_tokens.weight.nbytes
    copy_bandwidth = 2 * COPIED_BYTES / times["copy"]
    share = streamed_bytes / times["ours"] / copy_bandwidth
    return limit_row(share, "of the copy bandwidth", at_least=0.8, samples=samples)


def layer_bytes(group: Group, model: str, scheme: str | None) -> Row:
    """Measure the memory that the allocator holds for one layer's weights and scales."""
    require_gpu(group)
    checkpoint = open_checkpoint(model, quantization=scheme)
    before = torch.cuda.memory_allocated()
    layer = Block(checkpoint.spec.width, checkpoint.spec.blocks[0], Layout(group, quantization=scheme))
    load_weights(layer, checkpoint, prefix="model.layers.0")
    return {"weights": scheme or "bfloat16", "layer_bytes": torch.cuda.memory_allocated() - before}


def _multiply_adds(spec: ModelSpec, tokens: int) -> int:
    """Count the multiply-adds of a prefill: its projections, its attention and one row of the head."""
    layers = [block.attention for block in spec.blocks if isinstance(block.attention, AttentionSpec)]
    attention = sum(layer.heads * layer.head_size for layer in layers) * tokens * (tokens + 1)
    return tokens * parameter_count(spec, "_proj.weight") + attention + spec.vocabulary * spec.width


def _peak_bytes(step: Callable[[], object]) -> int:
    """Return the most memory that a step allocates beyond what was held before it."""
    before = torch.cuda.memory_allocated()
    torch.cuda.reset_peak_memory_stats()
    step()
    return torch.cuda.max_memory_allocated() - before


def time_growth(group: Group, model: str, tokens: int) -> Row:
    """Measure how much longer a prefill takes with ten times the tokens. The limit is the growth of its work."""
    runner = runners(group, model)[0]
    counts = (tokens, 10 * tokens)
    candidates: dict[str, Any] = {}
    for count in counts:
        step = runner.device_step(last_tokens(1, count, count))
        candidates[f"{count} tokens"] = lambda _, step=step: step()
    samples = time_in_graphs(group, candidates, 1, TURNS)
    short_us, long_us = medians(samples).values()
    short_work, long_work = (_multiply_adds(runner.model.spec, count) for count in counts)
    return limit_row(long_us / short_us, "times", at_most=round(long_work / short_work, 3), samples=samples)


def memory_growth(group: Group, model: str, tokens: int) -> Row:
    """Measure how much more memory a prefill's activations take with ten times the tokens."""
    require_gpu(group)
    runner = runners(group, model)[0]
    short, long = (_peak_bytes(runner.device_step(last_tokens(1, n, n))) for n in (tokens, 10 * tokens))
    return limit_row(long / short, "times", at_most=10, samples={"bytes": [short, long]})


def _seconds(work: Callable[[], object], times: int) -> list[float]:
    """Time `times` runs of `work`, after a first run that fills the caches."""
    ends = []
    for _ in range(1 + times):
        work()
        ends.append(time.perf_counter())
    return np.diff(ends).round(4).tolist()


def first_token(model: str, device: str) -> Row:
    """Measure the seconds that `samesum generate` takes for one token, from the start of its process to the end."""
    command = [sys.executable, "-m", "samesum", "generate", "--model", model, "--device", device]
    command += ["--prompt", "sums", "--max-tokens", "1"]
    [seconds] = _seconds(partial(subprocess.run, command, check=True, capture_output=True), 1)
    return limit_row(seconds, "s", at_most=30)


def _print_reference_seconds(rows: int, width: int) -> None:
    """Print five timings of the reference's Hopper matmul, for `reference_rate` to read."""
    from samesum import jax_reference
    from samesum.testing.probes import gaussian

    a, b = gaussian((rows, width), "bfloat16", 0), gaussian((width, width), "bfloat16", 1)
    print(*_seconds(lambda: np.asarray(jax_reference.matmul(a, b, arithmetic="hopper")), 5))


def reference_rate(rows: int, width: int) -> Row:
    """Measure the multiply-adds a second of the reference's Hopper matmul on two cores.

    It runs in a process of its own, because XLA sizes its thread pool once.
    """
    cores = sorted(os.sched_getaffinity(0))[:REFERENCE_CORES]
    program = f"import os; os.sched_setaffinity(0, {cores}); import {__name__} as limits\n"
    program += f"limits._print_reference_seconds({rows}, {width})"
    seconds = list(map(float, subprocess.check_output([sys.executable, "-c", program]).split()))
    rate = rows * width * width / float(np.median(seconds)) / 1e9
    return limit_row(rate, "G multiply-adds a second", at_least=10, samples={"seconds": seconds})
