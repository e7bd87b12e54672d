"""Runs cases through a user's function, smallest first, and says what broke."""

import time
from collections.abc import Callable, Iterable, Sequence
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from samesum.core.arrays import as_numpy
from samesum.core.numerics.compare import Difference, compare_bits
from samesum.core.numerics.tolerances import compare_within
from samesum.testing.on_mesh import OnAll
from samesum.testing.subjects import Call, Subject

LAYOUTS = ("contiguous", "unaligned", "strided")
BURST_CALLS = 200
BURST_DELAY = 0.002  # seconds


class Case(NamedTuple):
    """The first axis of every array is the rank."""

    what: str
    inputs: Sequence[np.ndarray]
    expected: Sequence[np.ndarray]
    bounds: Sequence[float] = (0,)  # for each result; 0 compares its bits


def _placed(array: np.ndarray, device: Any, layout: str) -> Any:
    from samesum.torch_backend.arrays import to_torch

    x = to_torch(array, device).clone()
    if layout == "unaligned":
        return x.new_empty(x.numel() + 1)[1:].view(x.shape).copy_(x)
    return x.new_zeros((*x.shape[:-1], 2 * x.shape[-1]))[..., ::2].copy_(x) if layout == "strided" else x


def _inputs(case: Case, group: Any, layout: str = "contiguous") -> list[Any]:
    first, *others = (array[group.rank] for array in case.inputs)
    return [_placed(first, group.device, layout), *(_placed(x, group.device, "contiguous") for x in others)]


def _judge(results: Sequence[Any], case: Case, rank: int, where: str) -> str:
    """The first failure, or ""."""
    for index, (result, expected, bound) in enumerate(zip(results, case.expected, case.bounds, strict=True)):
        compare: Callable[..., Difference] = partial(compare_within, bound=bound) if bound else compare_bits
        if (difference := compare(as_numpy(result), expected[rank])).differing:
            which = f", result {index}" * (len(results) > 1)
            return f"{case.what}, {where}: on rank {rank}{which}, {difference}"
    return ""


def _shapes(case: Case) -> list[tuple[int, ...]]:
    return [array.shape[1:] for array in case.expected]


def _eagerly(call: Call, group: Any, cases: Sequence[Case], layouts: Sequence[str]) -> list[str]:
    runs = [(case, layout) for layout in layouts for case in cases]
    return [
        _judge(call(*_inputs(case, group, layout), shapes=_shapes(case)), case, group.rank, layout)
        for case, layout in runs
    ]


def _in_a_graph(call: Call, group: Any, cases: Sequence[Case]) -> list[str]:
    """One graph replays all cases, which have one shape."""
    import torch

    inputs, verdicts = _inputs(cases[0], group), []
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        results = call(*inputs, shapes=_shapes(cases[0]))
    for case in reversed(cases):
        for target, x in zip(inputs, _inputs(case, group), strict=True):
            target.copy_(x)
        graph.replay()
        verdicts.append(_judge(results, case, group.rank, "replayed in a CUDA graph"))
    return verdicts


def _in_a_burst(call: Call, group: Any, cases: Sequence[Case]) -> list[str]:
    """Nothing waits for the device, each input is overwritten at once, and now and then one rank is late."""
    import torch

    sources, inputs, results = [_inputs(case, group) for case in cases], _inputs(cases[0], group), []
    for turn in range(BURST_CALLS):
        if turn % 5 == 0 and turn // 5 % group.size == group.rank:
            torch.cuda._sleep(int(BURST_DELAY * 1e9)) if inputs[0].is_cuda else time.sleep(BURST_DELAY)
        for target, x in zip(inputs, sources[turn % len(cases)], strict=True):
            target.copy_(x)
        results.append(call(*inputs, shapes=_shapes(cases[0])))
        inputs[0].fill_(torch.nan)
    return [
        _judge(each, cases[turn % len(cases)], group.rank, f"call {turn} of a burst")
        for turn, each in enumerate(results)
    ]


def run_cases(
    subject: Subject, by_shape: Iterable[tuple[str, Sequence[Case]]], layouts: Sequence[str], *, graphs: bool
) -> None:
    __tracebackhide__ = True

    def run(what: str, job: Callable[[Call, Any], list[str]]) -> None:
        __tracebackhide__ = True
        for verdicts in zip(*subject.run(what, job), strict=True):
            if failure := next(filter(None, verdicts), ""):
                raise AssertionError(failure)

    burst = None
    for what, cases in by_shape:
        run(what, partial(_eagerly, cases=cases, layouts=layouts))
        if graphs and subject.device == "cuda":
            run(f"{what} in a CUDA graph", partial(_in_a_graph, cases=cases))
        if burst is None or burst[1][0].inputs[0][0].size < min(cases[0].inputs[0][0].size, 1024):
            burst = what, cases
    if burst:
        run(f"{burst[0]} in a burst", partial(_in_a_burst, cases=burst[1]))


def run_cases_on_mesh(on_all: OnAll, by_shape: Iterable[tuple[str, Sequence[Case]]]) -> None:
    """JAX has one layout, and no calls that could overlap."""
    __tracebackhide__ = True
    for case in (case for _, cases in by_shape for case in cases):
        results, [expected] = on_all(*case.inputs), case.expected
        if (results.shape, results.dtype) != (expected.shape, expected.dtype):
            got, wanted = (f"{x.dtype}{list(x.shape[1:])}" for x in (results, expected))
            raise AssertionError(f"{case.what}: the function gave {got}; expected {wanted}")
        for rank, result in enumerate(results):
            if failure := _judge([result], case, rank, "under shard_map"):
                raise AssertionError(failure)
