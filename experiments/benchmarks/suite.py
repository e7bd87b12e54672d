"""What the benchmarks share: their inputs, the checks before a timing, and their form as an experiment."""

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
    """One case of one kernel, with the function that measures it and returns its row."""

    kernel: str
    case: str
    ranks: int  # With 0 ranks, `row` runs in this process and takes no group.
    row: Callable[..., Mapping[str, Any]]


def matmuls_of(spec: ModelSpec) -> dict[str, tuple[int, int, int]]:
    """Return the matmuls of a model's first block by name, each as N, K and its leaves in `full` mode."""
    return dict(projections(spec.blocks[0], spec.width, Shard()))


MATMULS_8B = matmuls_of(PRESETS["llama-3.1-8b"])


def gaussian(*shape: int, seed: int, device: torch.device | str = "cuda") -> torch.Tensor:
    """Return a bf16 tensor of standard normal values."""
    return torch.randn(shape, generator=torch.Generator(device).manual_seed(seed), device=device).bfloat16()


def rotated(x: torch.Tensor) -> list[torch.Tensor]:
    """Return `x` and enough copies of it that, used in rotation, none is still in the L2 cache when its turn comes."""
    count = ceil_div(ROTATED_BYTES * x.is_cuda, x.nbytes)  # A CPU gets no copies.
    return [x, *(x.clone() for _ in range(count - 1))]


def require_gpu(group: Group) -> None:
    """Skip the case unless the group is on a GPU."""
    if group.device.type != "cuda":
        raise SkipTest("the baseline needs a GPU")


def require_within(actual: torch.Tensor, expected: torch.Tensor, bound: float) -> None:
    """Assert that two tensors agree within `bound`, as `compare_within` measures it."""
    difference = compare_within(to_numpy(actual), to_numpy(expected), bound)
    assert not difference.differing, difference


def require_close(actual: torch.Tensor, expected: torch.Tensor, length: int, roundings: int = 1) -> None:
    """Assert that two results agree within the bound for a bf16 sum of `length` terms with so many roundings."""
    require_within(actual, expected, op_bound("bfloat16", length, roundings))


def experiment_of(name: str, question: str, benchmarks: Callable[[Context], Iterable[Benchmark]]) -> Experiment:
    """Make an experiment with a case for each benchmark. Its row is that of rank 0."""

    def cases(context: Context) -> list[Case]:
        return [{"kernel": benchmark.kernel, "case": benchmark.case} for benchmark in benchmarks(context)]

    def row(context: Context, case: Case) -> Mapping[str, Any]:
        wanted = (case["kernel"], case["case"])
        [benchmark] = (each for each in benchmarks(context) if (each.kernel, each.case) == wanted)
        if not benchmark.ranks:
            return benchmark.row()
        return context.on_ranks(benchmark.row, benchmark.ranks)[0]

    return Experiment(name=name, question=question, cases=cases, row=row)
