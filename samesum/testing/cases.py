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
    """The inputs of one call and its expected results. The first axis of every array is the rank."""

    what: str
    inputs: Sequence[np.ndarray]
    expected: Sequence[np.ndarray]
    bounds: Sequence[float] = (0,)  # for each result; 0 compares its bits


def _placed(array: np.ndarray, device: Any, layout: str) -> Any:
    """Copy `array` to a tensor on `device` whose memory has one of the `LAYOUTS`."""
    from samesum.torch_backend.arrays import to_torch

    x = to_torch(array, device).clone()
    if layout == "unaligned":
        return x.new_empty(x.numel() + 1)[1:].view(x.shape).copy_(x)
    if layout == "strided":
        twice_as_wide = x.new_zeros((*x.shape[:-1], 2 * x.shape[-1]))
        return twice_as_wide[..., ::2].copy_(x)
    return x


def _inputs(case: Case, group: Any, layout: str = "contiguous") -> list[Any]:
    """Return this rank's inputs as tensors. The first has `layout`, and the others are contiguous."""
    first, *others = (array[group.rank] for array in case.inputs)
    return [_placed(first, group.device, layout), *(_placed(x, group.device, "contiguous") for x in others)]


def _judge(results: Sequence[Any], case: Case, rank: int, where: str) -> str:
    """Describe the first of a rank's results that is wrong, or return "" if all are right."""
    for index, (result, expected, bound) in enumerate(zip(results, case.expected, case.bounds, strict=True)):
        compare: Callable[..., Difference] = partial(compare_within, bound=bound) if bound else compare_bits
        difference = compare(as_numpy(result), expected[rank])
        if difference.differing:
            which = f", result {index}" if len(results) > 1 else ""
            return f"{case.what}, {where}: on rank {rank}{which}, {difference}"
    return ""


def _shapes(case: Case) -> list[tuple[int, ...]]:
    return [array.shape[1:] for array in case.expected]


def _eagerly(call: Call, group: Any, cases: Sequence[Case], layouts: Sequence[str]) -> list[str]:
    """Run each case in each layout, and return the verdicts: a failure's text, or ""."""
    verdicts = []
    for layout in layouts:
        for case in cases:
            results = call(*_inputs(case, group, layout), shapes=_shapes(case))
            verdicts.append(_judge(results, case, group.rank, layout))
    return verdicts


def _in_a_graph(call: Call, group: Any, cases: Sequence[Case]) -> list[str]:
    """Capture one CUDA graph, replay it on each case, and return the verdicts. The cases have one shape."""
    import torch

    inputs = _inputs(cases[0], group)
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        results = call(*inputs, shapes=_shapes(cases[0]))
    verdicts = []
    for case in reversed(cases):
        for target, x in zip(inputs, _inputs(case, group), strict=True):
            target.copy_(x)
        graph.replay()
        verdicts.append(_judge(results, case, group.rank, "replayed in a CUDA graph"))
    return verdicts


def _in_a_burst(call: Call, group: Any, cases: Sequence[Case]) -> list[str]:
    """Make many calls back to back to expose races, and return the verdicts.

    Nothing waits for the device, each input is overwritten at once, and in every fifth call one rank is late.
    """
    import torch

    sources = [_inputs(case, group) for case in cases]
    inputs = _inputs(cases[0], group)
    results_by_call = []
    for turn in range(BURST_CALLS):
        is_late = turn % 5 == 0 and turn // 5 % group.size == group.rank
        if is_late and inputs[0].is_cuda:
            torch.cuda._sleep(int(BURST_DELAY * 1e9))
        elif is_late:
            time.sleep(BURST_DELAY)
        for target, x in zip(inputs, sources[turn % len(cases)], strict=True):
            target.copy_(x)
        results_by_call.append(call(*inputs, shapes=_shapes(cases[0])))
        inputs[0].fill_(torch.nan)
    return [
        _judge(results, cases[turn % len(cases)], group.rank, f"call {turn} of a burst")
        for turn, results in enumerate(results_by_call)
    ]


def _input_size(cases: Sequence[Case]) -> int:
    """Return the number of elements in one rank's first input. The cases have one shape."""
    return cases[0].inputs[0][0].size


def run_cases(
    subject: Subject, by_shape: Iterable[tuple[str, Sequence[Case]]], layouts: Sequence[str], *, graphs: bool
) -> None:
    """Run the cases of each shape eagerly and in a CUDA graph, then those of one shape in a burst.

    `by_shape` gives each shape's label and cases. The first failure is raised as an AssertionError.
    """
    __tracebackhide__ = True

    def run(what: str, job: Callable[[Call, Any], list[str]]) -> None:
        __tracebackhide__ = True
        for verdicts in zip(*subject.run(what, job), strict=True):
            if failure := next(filter(None, verdicts), ""):
                raise AssertionError(failure)

    burst_label = ""
    burst_cases: Sequence[Case] = ()
    for what, cases in by_shape:
        run(what, partial(_eagerly, cases=cases, layouts=layouts))
        if graphs and subject.device == "cuda":
            run(f"{what} in a CUDA graph", partial(_in_a_graph, cases=cases))
        # The burst takes the first shape of at least 1024 elements, or else the largest.
        if not burst_cases or _input_size(burst_cases) < min(_input_size(cases), 1024):
            burst_label, burst_cases = what, cases
    if burst_cases:
        run(f"{burst_label} in a burst", partial(_in_a_burst, cases=burst_cases))


def run_cases_on_mesh(on_all: OnAll, by_shape: Iterable[tuple[str, Sequence[Case]]]) -> None:
    """Run each case once through a JAX function. JAX has one layout, and no calls that could overlap."""
    __tracebackhide__ = True
    for case in (case for _, cases in by_shape for case in cases):
        results = on_all(*case.inputs)
        [expected] = case.expected
        if (results.shape, results.dtype) != (expected.shape, expected.dtype):
            got, wanted = (f"{x.dtype}{list(x.shape[1:])}" for x in (results, expected))
            raise AssertionError(f"{case.what}: the function gave {got}; expected {wanted}")
        for rank, result in enumerate(results):
            if failure := _judge([result], case, rank, "under shard_map"):
                raise AssertionError(failure)
