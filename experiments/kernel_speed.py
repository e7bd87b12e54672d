"""Times our all-reduce against PyTorch's, and our matmul against cuBLAS. Needs a GPU.

python -m samesum.experiments.kernel_speed papers/results/kernel_speed.json
"""

from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import torch
import torch.distributed._symmetric_memory as symmetric_memory
import typer

from samesum.core.files import require_writable
from samesum.core.model.shards import leaf_borders
from samesum.core.numerics.formats import ceil_div
from samesum.core.numerics.orders import KIB, MIB
from samesum.experiments.benchmarking import (
    MATMULS_8B,
    ROTATED_BYTES,
    TOKENS,
    Rows,
    gaussian,
    report,
    require_close,
    time_on_ranks,
)
from samesum.experiments.timing import comparison, time_in_turns
from samesum.testing import assert_same_bits
from samesum.torch_backend import Group, Ranks, ops

RANKS = 4
SIZES = (24 * KIB, 512 * KIB, 8 * MIB)


def all_reduce_rows(group: Group, size: int) -> Rows:
    """Two cases, because PyTorch's kernels need symmetric memory: an ordinary tensor, and one that lies there."""
    terms = [gaussian(size // 2, seed=rank) for rank in range(group.size)]
    x, peer, name = terms[group.rank], torch.ops.symm_mem, group.process_group.group_name
    ours, out = group.empty(x.shape, dtype=x.dtype), torch.empty_like(x)
    theirs = symmetric_memory.empty(len(x), dtype=x.dtype, device=x.device)
    symmetric_memory.rendezvous(theirs, name)
    cases: dict[str, dict[str, Callable[[int], Any]]] = {
        "ordinary tensor": {
            "ours": lambda _: group.all_reduce(x),
            "one-shot": lambda _: peer.one_shot_all_reduce_copy_out(theirs, x, "sum", name, out),
            "two-shot": lambda _: peer.two_shot_all_reduce_out(theirs.copy_(x), "sum", name, out),
        },
        "symmetric tensor": {
            "ours": lambda _: group.all_reduce_(ours),
            "one-shot": lambda _: peer.one_shot_all_reduce_out(theirs, "sum", name, out),
            "two-shot": lambda _: peer.two_shot_all_reduce_(theirs, "sum", name),
        },
    }
    wide, narrow = sum((term.float() for term in terms[1:]), terms[0].float()).bfloat16(), sum(terms[1:], terms[0])
    rows = []
    for case, candidates in cases.items():
        for candidate, call in candidates.items():
            ours.copy_(x), theirs.copy_(x)
            assert_same_bits(call(0), wide if candidate == "ours" else narrow, what=f"{candidate}, {case}")
        rows += time_on_ranks(group, "all-reduce", f"{size // KIB} KiB, {group.size} ranks, {case}", candidates, 20)
    return rows


def matmul_row(name: str, tokens: int, mode: str) -> dict[str, Any]:
    n, k, leaves = MATMULS_8B[name]
    borders = leaf_borders(k, leaves if mode == "full" else 1)
    x, weights = (
        gaussian(tokens, k, seed=0),
        [gaussian(n, k, seed=1 + i) for i in range(ceil_div(ROTATED_BYTES, 2 * n * k))],
    )
    candidates: dict[str, Callable[[int], Any]] = {
        "ours": lambda call: ops.linear(x, weights[call % len(weights)], None, borders),
        "cuBLAS": lambda call: x @ weights[call % len(weights)].T,
    }
    sample = slice(None, None, ceil_div(tokens, 61))
    require_close(candidates["ours"](0)[sample], x[sample].double() @ weights[0].double().T, k)
    calls = len(weights) * (1 if tokens > 64 else 4)
    return comparison(f"matmul-{mode}", f"{name}, {tokens} tokens", "measured", time_in_turns(candidates, calls))


def matmul_rows(_: Group) -> Rows:
    return [matmul_row(name, tokens, mode) for mode in ("batch", "full") for name in MATMULS_8B for tokens in TOKENS]


def main(out: Path) -> None:
    require_writable(out)
    with Ranks(RANKS, device="cuda") as ranks:
        card = ranks.run(lambda _: torch.cuda.get_device_name())[0]
        rows = [row for size in SIZES for row in ranks.run(partial(all_reduce_rows, size=size))[0]]
        rows += ranks.run(matmul_rows, world_size=1)[0]
    report("kernel_speed", out, card, rows)


if __name__ == "__main__":
    typer.run(main)
