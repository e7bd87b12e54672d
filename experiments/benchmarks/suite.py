"""What the benchmarks share: inputs, the check before a timing, and their form as an experiment."""

from collections.abc import Callable, Iterable, Mapping
from typing import Any, NamedTuple
from unittest import SkipTest

import torch

from samesum.core.cost.work import projections
from samesum.core.model.presets import PRESETS
from samesum.core.model.shards import Shard
from samesum.core.model.spec import ModelSpec
from samesum.core.numerics.formats import ceil_div
from samesum.core.numerics.orders import MIB
from samesum.core.numerics.tolerances import compare_within, op_bound
from samesum.experiments.harness.runner import Case, Context, Experiment
from samesum.torch_backend import Group
from samesum.torch_backend.arrays import to_numpy

Row = dict[str, Any]
TOKENS = (1, 16, 64, 512, 4096)
ROTATED_BYTES = 200 * MIB  # four times the L2 cache


class Benchmark(NamedTuple):
    kernel: str
    case: str
    ranks: int  # with none, `row` runs in this process and takes no group
    row: Callable[..., Mapping[str, Any]]


def matmuls_of(spec: ModelSpec) -> dict[str, tuple[int, int, int]]:
    """N, K and the leaves in `full` mode."""
    return dict(projections(spec.blocks[0], spec.width, Shard()))


MATMULS_8B = matmuls_of(PRESETS["llama-3.1-8b"])


def gaussian(*shape: int, seed: int, device: torch.device | str = "cuda") -> torch.Tensor:
    return torch.randn(shape, generator=torch.Generator(device).manual_seed(seed), device=device).bfloat16()


def rotated(x: torch.Tensor) -> list[torch.Tensor]:
    """Enough copies that none is in the L2 cache when its turn comes again."""
    return [x, *(x.clone() for _ in range(ceil_div(ROTATED_BYTES * x.is_cuda, x.nbytes) - 1))]


def require_gpu(group: Group) -> None:
    if group.device.type != "cuda":
        raise SkipTest("the peer needs a GPU")


def require_within(actual: torch.Tensor, expected: torch.Tensor, bound: float) -> None:
    difference = compare_within(to_numpy(actual), to_numpy(expected), bound)
    assert not difference.differing, difference


def require_close(actual: torch.Tensor, expected: torch.Tensor, length: int, roundings: int = 1) -> None:
    require_within(actual, expected, op_bound("bfloat16", length, roundings))


def experiment_of(name: str, question: str, benchmarks: Callable[[Context], Iterable[Benchmark]]) -> Experiment:
    def cases(context: Context) -> list[Case]:
        return [{"kernel": each.kernel, "case": each.case} for each in benchmarks(context)]

    def row(context: Context, case: Case) -> Mapping[str, Any]:
        [found] = (each for each in benchmarks(context) if each[:2] == (case["kernel"], case["case"]))
        return context.on_ranks(found.row, found.ranks)[0] if found.ranks else found.row()

    return Experiment(name=name, question=question, cases=cases, row=row)
