"""Times our all-reduce against PyTorch's, and our matmul against cuBLAS. Needs a GPU.

python -m samesum.experiments.kernel_speed papers/results/kernel_speed.json
"""

from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist
import torch.distributed._symmetric_memory as symmetric_memory
import typer

from samesum.core.files import require_writable, write_whole
from samesum.core.model.config import PRESETS
from samesum.core.model.shards import cut_points
from samesum.core.numerics.constants import LEAVES, MLP_UNIT
from samesum.core.numerics.formats import ceil_div
from samesum.core.numerics.orders import KIB, MIB
from samesum.core.numerics.tolerances import compare_within, op_bound
from samesum.experiments.records import record_text
from samesum.experiments.timing import comparison, speed, time_in_turns
from samesum.testing import assert_same_bits
from samesum.torch_backend import Group, Ranks, ops
from samesum.torch_backend.arrays import to_numpy

RANKS = 4
SIZES = (24 * KIB, 512 * KIB, 8 * MIB)
TOKENS = (1, 16, 64, 512, 4096)
ROTATED_BYTES = 200 * MIB  # of weights, four times the L2 cache
Rows = list[dict[str, Any]]


def gaussian(*shape: int, seed: int) -> torch.Tensor:
    return torch.randn(shape, generator=torch.Generator("cuda").manual_seed(seed), device="cuda").bfloat16()


def require_close(actual: torch.Tensor, expected: torch.Tensor, length: int) -> None:
    difference = compare_within(to_numpy(actual), to_numpy(expected), op_bound("bfloat16", length))
    assert not difference.differing, difference


def time_on_ranks(
    group: Group, kernel: str, case: str, candidates: dict[str, Callable[[int], Any]], calls: int
) -> Rows:
    samples = time_in_turns(candidates, calls, lambda: dist.all_reduce(torch.zeros(1), group=group.process_group))
    group.synchronize()
    return [comparison(kernel, case, "shared" if group._placement.sharing > 1 else "measured", samples)]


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


def matmul_shapes() -> dict[str, tuple[int, int, int | None]]:
    """N, K and, where K is row-parallel, the unit of its leaves."""
    c = PRESETS["llama-3.1-8b"]
    return {
        "qkv": ((c.heads + 2 * c.kv_heads) * c.head_size, c.width, None),
        "out": (c.width, c.heads * c.head_size, c.head_size),
        "gate-up": (2 * c.mlp_width, c.width, None),
        "down": (c.width, c.mlp_width, MLP_UNIT),
    }


def matmul_row(name: str, tokens: int, mode: str) -> dict[str, Any]:
    n, k, unit = matmul_shapes()[name]
    borders = cut_points(k, unit, LEAVES) if unit and mode == "full" else (0, k)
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
    return [
        matmul_row(name, tokens, mode) for mode in ("batch", "full") for name in matmul_shapes() for tokens in TOKENS
    ]


def report(name: str, out: Path, card: str, rows: Rows) -> None:
    write_whole(out, record_text(name, card, rows))
    for row in rows:
        print("{kernel}, {case}: {ours_us} us, {peer} {peer_us} us ({kind})".format(**row))
    for kernel in dict.fromkeys(row["kernel"] for row in rows):
        print(f"{kernel}: {speed(row for row in rows if row['kernel'] == kernel):.2f} times the peer's speed")


def main(out: Path) -> None:
    require_writable(out)
    with Ranks(RANKS, device="cuda") as ranks:
        card = ranks.run(lambda _: torch.cuda.get_device_name())[0]
        rows = [row for size in SIZES for row in ranks.run(partial(all_reduce_rows, size=size))[0]]
        rows += ranks.run(matmul_rows, world_size=1)[0]
    report("kernel_speed", out, card, rows)


if __name__ == "__main__":
    typer.run(main)
