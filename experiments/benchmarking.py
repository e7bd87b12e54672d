"""What the GPU benchmarks share: inputs, the check before a timing, and the report."""

from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist

from samesum.core.files import write_whole
from samesum.core.numerics.tolerances import compare_within, op_bound
from samesum.experiments.records import record_text
from samesum.experiments.timing import comparison, speed, time_in_turns
from samesum.torch_backend import Group
from samesum.torch_backend.arrays import to_numpy

Rows = list[dict[str, Any]]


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


def report(name: str, out: Path, card: str, rows: Rows) -> None:
    write_whole(out, record_text(name, card, rows))
    for row in rows:
        print("{kernel}, {case}: {ours_us} us, {peer} {peer_us} us ({kind})".format(**row))
    for kernel in dict.fromkeys(row["kernel"] for row in rows):
        print(f"{kernel}: {speed(row for row in rows if row['kernel'] == kernel):.2f} times the peer's speed")
