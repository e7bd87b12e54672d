"""Times our block-FP8 matmul against `torch._scaled_mm` on the 8B shapes, and weighs a layer. Needs a GPU.

python -m samesum.experiments.fp8_speed papers/results/fp8_speed.json
"""

from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
import typer

from samesum.core.files import require_writable
from samesum.core.model.checkpoint import open_checkpoint
from samesum.core.model.shards import leaf_borders, shard_of
from samesum.core.numerics.formats import ceil_div
from samesum.core.numerics.fp8 import BLOCKWISE, SCHEMES
from samesum.core.settings import Settings
from samesum.experiments.benchmarking import MATMULS_8B, ROTATED_BYTES, TOKENS, Rows, gaussian, report, require_close
from samesum.experiments.timing import comparison, time_in_turns
from samesum.torch_backend import Group, launch, ops, quantize, quantize_weight
from samesum.torch_backend.model.transformer import Block
from samesum.torch_backend.model.weights import ShardReader
from samesum.torch_backend.padded_scaled_mm import ROW_MULTIPLE, pad_rows


def matmul_candidates(name: str, tokens: int, mode: str) -> tuple[dict[str, Callable[[int], Any]], int]:
    """And the calls in a graph. The peer's rows are padded, and its scales laid out, before the timing."""
    n, k, leaves = MATMULS_8B[name]
    borders = leaf_borders(k, leaves if mode == "full" else 1, BLOCKWISE)
    weight, scales = quantize_weight(gaussian(n, k, seed=1), scheme=BLOCKWISE)
    weights = [weight.clone() for _ in range(ceil_div(ROTATED_BYTES, n * k))]
    values, row_scales = quantize(gaussian(tokens, k, seed=0), scheme=BLOCKWISE)
    packed, rows = ops.pack(values, row_scales), tokens + -tokens % ROW_MULTIPLE
    padded, by_column = pad_rows(values, rows).contiguous(), pad_rows(row_scales, rows).T.contiguous().T
    dtype = torch.bfloat16
    return {
        "ours": lambda call: ops.scaled_linear(packed, weights[call % len(weights)], None, borders, scales, dtype),
        "torch._scaled_mm": lambda call: torch._scaled_mm(
            padded, weights[call % len(weights)].T, by_column, scales.T, out_dtype=dtype
        ),
    }, len(weights) * (1 if tokens > 64 else 4)


def matmul_row(name: str, tokens: int, mode: str) -> dict[str, Any]:
    candidates, calls = matmul_candidates(name, tokens, mode)
    ours, theirs = (candidate(0)[: tokens : ceil_div(tokens, 61)] for candidate in candidates.values())
    require_close(ours, theirs, MATMULS_8B[name][1], roundings=4 + 1)  # our leaves and tree, and their result
    return comparison(
        f"matmul-fp8-block-{mode}", f"{name}, {tokens} tokens", "measured", time_in_turns(candidates, calls)
    )


def layer_bytes(scheme: str | None, group: Group) -> int:
    """What the allocator holds for one layer's weights and scales."""
    checkpoint, before = open_checkpoint("llama-3.1-8b", quantization=scheme), torch.cuda.memory_allocated()
    reader = ShardReader(checkpoint, shard_of(checkpoint.config, 1, 0, in_leaves=True), "bfloat16", group.device)
    _layer = Block(reader, 0, Settings(device="cuda"), group)
    return torch.cuda.memory_allocated() - before


def all_rows(group: Group) -> tuple[str, Rows, Rows]:
    memory = [
        {"weights": scheme or "bfloat16", "layer_bytes": layer_bytes(scheme, group)} for scheme in (None, *SCHEMES)
    ]
    timed = [matmul_row(name, tokens, mode) for mode in ("batch", "full") for name in MATMULS_8B for tokens in TOKENS]
    return torch.cuda.get_device_name(), timed, memory


def main(out: Path) -> None:
    require_writable(out)
    card, timed, memory = launch(all_rows, 1, device="cuda")[0]
    report("fp8_speed", out, card, timed, memory)
    for row in memory:
        print(f"a layer in {row['weights']}: {row['layer_bytes'] / memory[0]['layer_bytes']:.3f} of bfloat16's memory")


if __name__ == "__main__":
    typer.run(main)
