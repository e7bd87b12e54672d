"""What the GPU benchmarks share: inputs, the check before a timing, and the report."""

from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist

from samesum.core.files import write_whole
from samesum.core.model.config import PRESETS
from samesum.core.numerics.constants import LEAVES
from samesum.core.numerics.orders import MIB
from samesum.core.numerics.tolerances import compare_within, op_bound
from samesum.experiments.records import record_text
from samesum.experiments.timing import comparison, speed, time_in_turns
from samesum.torch_backend import Group
from samesum.torch_backend.arrays import to_numpy

Rows = list[dict[str, Any]]
TOKENS = (1, 16, 64, 512, 4096)
ROTATED_BYTES = 200 * MIB  # of weights, four times the L2 cache
_8B = PRESETS["llama-3.1-8b"]
# N, K and the leaves in `full` mode
MATMULS_8B = {
    "qkv": ((_8B.heads + 2 * _8B.kv_heads) * _8B.head_size, _8B.width, 1),
    "out": (_8B.width, _8B.heads * _8B.head_size, LEAVES),
    "gate-up": (2 * _8B.mlp_width, _8B.width, 1),
    "down": (_8B.width, _8B.mlp_width, LEAVES),
}


def gaussian(*shape: int, seed: int) -> torch.Tensor:
    return torch.randn(shape, generator=torch.Generator("cuda").manual_seed(seed), device="cuda").bfloat16()


def require_close(actual: torch.Tensor, expected: torch.Tensor, length: int, roundings: int = 1) -> None:
    difference = compare_within(to_numpy(actual), to_numpy(expected), op_bound("bfloat16", length, roundings))
    assert not difference.differing, difference


def time_on_ranks(
    group: Group, kernel: str, case: str, candidates: dict[str, Callable[[int], Any]], calls: int
) -> Rows:
    samples = time_in_turns(candidates, calls, lambda: dist.all_reduce(torch.zeros(1), group=group.process_group))
    group.synchronize()
    return [comparison(kernel, case, "shared" if group._placement.sharing > 1 else "measured", samples)]


def report(name: str, out: Path, card: str, rows: Rows, untimed: Sequence[dict[str, Any]] = ()) -> None:
    write_whole(out, record_text(name, card, [*rows, *untimed]))
    for row in rows:
        print("{kernel}, {case}: {ours_us} us, {peer} {peer_us} us ({kind})".format(**row))
    for kernel in dict.fromkeys(row["kernel"] for row in rows):
        print(f"{kernel}: {speed(row for row in rows if row['kernel'] == kernel):.2f} times the peer's speed")
