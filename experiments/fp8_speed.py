"""Our block-FP8 matmul against `torch._scaled_mm` in both modes, and a layer's memory under each scheme. Needs a GPU.

python -m samesum.experiments.fp8_speed fp8_speed.json
"""

from collections.abc import Iterator
from functools import partial
from pathlib import Path

import torch
import typer

from samesum.core.model.checkpoint import open_checkpoint
from samesum.core.model.shards import shard_of
from samesum.core.numerics.fp8 import SCHEMES
from samesum.core.serving.settings import Settings
from samesum.experiments.benchmarking import Benchmark, Row, experiment_of, run_script
from samesum.experiments.speed import MODEL, plain_matmuls
from samesum.torch_backend import Group
from samesum.torch_backend.model.transformer import Block
from samesum.torch_backend.model.weights import ShardReader


def layer_bytes(group: Group, scheme: str | None) -> Row:
    """What the allocator holds for one layer's weights and scales."""
    checkpoint, before = open_checkpoint(MODEL, quantization=scheme), torch.cuda.memory_allocated()
    reader = ShardReader(checkpoint, shard_of(checkpoint.config, 1, 0, in_leaves=True), "bfloat16", group.device)
    _layer = Block(reader, 0, Settings(device="cuda"), group)
    return {"weights": scheme or "bfloat16", "layer_bytes": torch.cuda.memory_allocated() - before}


def benchmarks(_: object) -> Iterator[Benchmark]:
    for scheme in (None, *SCHEMES):
        yield Benchmark("layer-memory", scheme or "bfloat16", 1, partial(layer_bytes, scheme=scheme))
    for mode in ("batch", "full"):
        yield from plain_matmuls(f"matmul-fp8-block-{mode}")


def main(out: Path) -> None:
    run_script(experiment_of("fp8_speed", "How fast is block FP8, and how much memory does FP8 save?", benchmarks), out)


if __name__ == "__main__":
    typer.run(main)
