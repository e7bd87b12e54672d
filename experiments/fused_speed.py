"""Times our fused ops on 4 ranks and the 70B shapes: the matmuls against PyTorch's, the norm against our ops apart.

python -m samesum.experiments.fused_speed papers/results/fused_speed.json
"""

from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import torch
import torch.distributed._symmetric_memory as symmetric_memory
import typer

from samesum.core.files import require_writable
from samesum.core.model.config import PRESETS
from samesum.core.numerics.constants import LEAVES
from samesum.experiments.benchmarking import Rows, gaussian, report, require_close, time_on_ranks
from samesum.testing import assert_same_bits
from samesum.torch_backend import Group, add_norm, launch
from samesum.torch_backend.comm.pytorch_fused import installed

RANKS = 4
CONFIG = PRESETS["llama-3.3-70b"]
MATMUL_TOKENS = (512, 4096)
NORM_TOKENS = (1, 8, 32, 128)
FULL = "pairwise-narrow"
Candidates = dict[str, Callable[[int], Any]]


def gather_candidates(group: Group, tokens: int, outputs: int) -> Candidates:
    x = gaussian(tokens // group.size, CONFIG.width, seed=group.rank)
    b = gaussian(outputs // group.size, CONFIG.width, seed=10 + group.rank).T
    theirs, name = installed("fused_all_gather_matmul"), group.process_group.group_name
    return {
        "ours": lambda _: group.all_gather_matmul(x, b),
        "PyTorch": lambda _: theirs(x, [b], 0, name, return_A=False)[1][0],
    }


def scatter_candidates(group: Group, tokens: int, inputs: int) -> Candidates:
    """In `full` mode."""
    x = gaussian(tokens, inputs // group.size, seed=group.rank)
    b = gaussian(CONFIG.width, inputs // group.size, seed=10 + group.rank).T
    theirs, name = installed("fused_matmul_reduce_scatter"), group.process_group.group_name
    return {
        "ours": lambda _: group.matmul_reduce_scatter(x, b, order=FULL, leaves=LEAVES // group.size),
        "PyTorch": lambda _: theirs(x, b, "sum", 0, name),
    }


MATMULS: dict[str, Callable[[Group, int], Candidates]] = {
    "all-gather + qkv": partial(gather_candidates, outputs=(CONFIG.heads + 2 * CONFIG.kv_heads) * CONFIG.head_size),
    "out + reduce-scatter": partial(scatter_candidates, inputs=CONFIG.heads * CONFIG.head_size),
    "all-gather + gate-up": partial(gather_candidates, outputs=2 * CONFIG.mlp_width),
    "down + reduce-scatter": partial(scatter_candidates, inputs=CONFIG.mlp_width),
}


def matmul_rows(group: Group) -> Rows:
    # PyTorch's workspace must not grow under a graph.
    symmetric_memory.get_symm_mem_workspace(group.process_group.group_name, 2 * max(MATMUL_TOKENS) * CONFIG.width)
    rows = []
    for tokens in MATMUL_TOKENS:
        for case, make in MATMULS.items():
            candidates = make(group, tokens)
            ours, theirs = (candidate(0)[::31] for candidate in candidates.values())
            require_close(ours, theirs, CONFIG.mlp_width, roundings=4 + 2)  # our leaves and tree, and their two
            rows += time_on_ranks(group, f"async-tp-{tokens}", f"{case}, {group.size} ranks", candidates, 4)
    return rows


def norm_rows(group: Group, tokens: int) -> Rows:
    x, residual = (gaussian(tokens, CONFIG.width, seed=seed) for seed in (group.rank, 10))
    weight = gaussian(CONFIG.width, seed=11)
    candidates: Candidates = {
        "ours": lambda _: group.all_reduce_norm(x, residual, weight, order=FULL),
        "our two kernels": lambda _: add_norm(group.all_reduce(x, order=FULL), residual, weight),
    }
    assert_same_bits(*(torch.stack(candidate(0)) for candidate in candidates.values()))
    return time_on_ranks(group, "all-reduce-norm", f"{tokens} tokens, {group.size} ranks", candidates, 50)


def all_rows(group: Group) -> tuple[str, Rows]:
    rows = [row for tokens in NORM_TOKENS for row in norm_rows(group, tokens)]
    return torch.cuda.get_device_name(), rows + matmul_rows(group)


def main(out: Path) -> None:
    require_writable(out)
    report("fused_speed", out, *launch(all_rows, RANKS, device="cuda")[0])


if __name__ == "__main__":
    typer.run(main)
