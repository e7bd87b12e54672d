"""Checks of a user's collectives against the JAX reference. AssertionError gives the smallest failing case."""

import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any, TypedDict, Unpack

import numpy as np

from samesum.core.errors import InputError, require_choice, require_positive
from samesum.core.numerics.formats import DTYPES, dtype_name
from samesum.core.numerics.orders import Order, as_order
from samesum.core.numerics.tolerances import op_bound
from samesum.testing import probes
from samesum.testing.cases import LAYOUTS, Case, run_cases, run_cases_on_mesh
from samesum.testing.on_mesh import run_on_mesh
from samesum.testing.subjects import DEFAULT_DEADLINE, Subject

Shape = tuple[int, ...]
Function = Callable[..., Any]
# Round a 4 KiB workspace, off 16 bytes, and in 16 bits just above vLLM's 512 KiB.
SHAPES = ((1, 14), (4, 14), (1, 64), (4, 64), (8, 64), (31, 64), (32, 64), (33, 64), (97, 64), (1025, 256))
EPS = 1e-5


class CheckOptions(TypedDict, total=False):
    device: str
    dtypes: Sequence[Any]
    shapes: Sequence[int | Sequence[int]]  # of one rank's first input
    layouts: Sequence[str]  # of that input: contiguous, unaligned and strided
    graphs: bool  # on a GPU, also replay the function in a CUDA graph
    setup: Function  # `setup(group)` runs once on each rank, and its result is the function's last argument
    ranks: Any  # a `Ranks` to use
    timeout: float
    axis_name: str  # given: the function is JAX's `fn(x)`, and runs under `shard_map` with this axis


@dataclass(frozen=True)
class _Check:
    fn: Function
    world_size: int
    device: str = "cpu"
    dtypes: Sequence[Any] = ("bfloat16", "float16", "float32")
    shapes: Sequence[Any] | None = None
    layouts: Sequence[str] = LAYOUTS
    graphs: bool = True
    setup: Function | None = None
    ranks: Any = None
    timeout: float = DEFAULT_DEADLINE
    axis_name: str | None = None

    def __post_init__(self) -> None:
        require_positive("world_size", self.world_size)
        if self.world_size > probes.MAX_RANKS:
            raise InputError(f"world_size is {self.world_size}; the probes serve up to {probes.MAX_RANKS} ranks")
        if not (self.dtypes and self.layouts and (self.shapes is None or len(self.shapes))):
            raise InputError("there is nothing to check; give at least one dtype, layout and shape")
        for dtype in self.dtypes:
            require_choice("dtype", dtype_name(dtype), DTYPES)
        for layout in self.layouts:
            require_choice("layout", layout, LAYOUTS)

    def terms(self, shape: Shape, dtype: str, *, finite: bool = False) -> Iterator[tuple[str, np.ndarray]]:
        """[ranks, *shape]"""
        yield "probes", probes.tiled(probes.probes(self.world_size, dtype), shape)
        if not finite:
            on_xla = self.axis_name is not None  # which flushes subnormals on a CPU, whatever the function does
            values = probes.special_values(self.world_size, dtype, subnormal=not on_xla)
            yield "special values", probes.tiled(values, shape)
        yield "random data", probes.gaussian((self.world_size, *shape), dtype)

    def run(self, usual: Sequence[Shape], make: Callable[[Shape, str], Iterator[Case]]) -> None:
        __tracebackhide__ = True
        shapes = [tuple(np.atleast_1d(shape).tolist()) for shape in (usual if self.shapes is None else self.shapes)]
        named = [(f"{d}{list(s)}", s, d) for s in sorted(shapes, key=math.prod) for d in map(dtype_name, self.dtypes)]
        by_shape = ((name, [case._replace(what=f"{name}, {case.what}") for case in make(s, d)]) for name, s, d in named)
        if self.axis_name is not None:
            if len((listed := list(by_shape))[0][1][0].inputs) > 1:
                raise InputError("axis_name is for the collectives of one input")
            job = partial(run_cases_on_mesh, by_shape=listed)
            run_on_mesh(job, self.fn, self.world_size, self.axis_name, device=self.device, setup=self.setup)
            return
        with Subject(self.fn, self.world_size, self.device, self.setup, self.ranks, self.timeout) as subject:
            run_cases(subject, by_shape, self.layouts, graphs=self.graphs)

    def run_on_terms(self, usual: Sequence[Shape], expect: Callable[[np.ndarray], Any]) -> None:
        """For a collective of one input. `expect` takes every rank's term and gives every rank's result."""
        __tracebackhide__ = True

        def cases(shape: Shape, dtype: str) -> Iterator[Case]:
            for what, x in self.terms(shape, dtype):
                yield Case(what, [x], [np.asarray(expect(x))])

        self.run(usual, cases)


def _reference() -> Any:
    from samesum import jax_reference

    return jax_reference


def _on_all(ranks: int, x: Any) -> np.ndarray:
    return np.broadcast_to(np.asarray(x), (ranks, *np.shape(x)))


def _whole_shards(ranks: int) -> list[Shape]:
    return [(ranks * rows, width) for rows, width in ((1, 14), (1, 64), (2, 64), (33, 64), (257, 256))]


def check_all_reduce(
    fn: Function, world_size: int = 4, order: str | Order = "rank", **options: Unpack[CheckOptions]
) -> None:
    """`fn(x, group)` gives the sum over the ranks in `order`, or leaves it in `x` and returns None."""
    __tracebackhide__ = True
    check, order = _Check(fn, world_size, **options), as_order(order)
    check.run_on_terms(SHAPES, lambda x: _on_all(world_size, _reference().all_reduce(x, order=order)))


def check_reduce_scatter(
    fn: Function, world_size: int = 4, order: str | Order = "rank", **options: Unpack[CheckOptions]
) -> None:
    """`fn(x, group)`: [T, ...] -> this rank's [ceil(T / ranks), ...] of the sum. By default T divides by the ranks."""
    __tracebackhide__ = True
    check, order = _Check(fn, world_size, **options), as_order(order)
    check.run_on_terms(_whole_shards(world_size), lambda x: _reference().reduce_scatter(x, order=order))


def check_all_gather(fn: Function, world_size: int = 4, **options: Unpack[CheckOptions]) -> None:
    """`fn(x, group)`: [n, ...] -> [ranks * n, ...]."""
    __tracebackhide__ = True
    check = _Check(fn, world_size, **options)
    check.run_on_terms(SHAPES, lambda x: _on_all(world_size, np.concatenate(x)))


def _factors(check: _Check, shape: Shape, dtype: str) -> Iterator[tuple[str, np.ndarray, np.ndarray, np.ndarray]]:
    """a, b, and each rank's product. Every dot product is exact in fp32, so its own order does not matter."""
    generator, ranks, width = np.random.default_rng(0), check.world_size, shape[-1]
    shuffle = generator.permutation(width)
    for what, a in check.terms(shape, dtype, finite=True):
        yield what, a, _on_all(ranks, np.eye(width, dtype=dtype)[:, shuffle]), a[..., shuffle]
    a, b = (generator.integers(-16, 17, (ranks, *size)).astype(np.float32) for size in (shape, (width, width)))
    yield "whole numbers", a.astype(dtype), b.astype(dtype), np.stack(list(map(np.matmul, a, b))).astype(dtype)


def check_all_gather_matmul(fn: Function, world_size: int = 4, **options: Unpack[CheckOptions]) -> None:
    """`fn(a, b, group)`: [T/r, ..., K] and [K, K] -> [T, ..., K]."""
    __tracebackhide__ = True
    check = _Check(fn, world_size, **options)

    def cases(shape: Shape, dtype: str) -> Iterator[Case]:
        for what, a, b, _ in _factors(check, shape, dtype):
            whole = np.concatenate(a).astype(np.float32)
            yield Case(what, [a, b], [np.stack([whole @ own.astype(np.float32) for own in b]).astype(dtype)])

    check.run([(rows, 64) for rows in (1, 8, 33, 257)], cases)


def check_matmul_reduce_scatter(
    fn: Function, world_size: int = 4, order: str | Order = "rank", **options: Unpack[CheckOptions]
) -> None:
    """`fn(a, b, group)`: [T, ..., K] and [K, K] -> [T/r, ..., K]. Products are rounded before they are summed."""
    __tracebackhide__ = True
    check, order = _Check(fn, world_size, **options), as_order(order)

    def cases(shape: Shape, dtype: str) -> Iterator[Case]:
        for what, a, b, products in _factors(check, shape, dtype):
            yield Case(what, [a, b], [np.asarray(_reference().reduce_scatter(products, order=order))])

    check.run(_whole_shards(world_size)[1:], cases)


def check_all_reduce_norm(
    fn: Function,
    world_size: int = 4,
    order: str | Order = "rank",
    *,
    eps: float = EPS,
    exact: bool = False,
    **options: Unpack[CheckOptions],
) -> None:
    """`fn(x, residual, weight, group)` gives the RMSNorm of the sum plus the residual, and that new residual.

    The residual's bits are compared. The norm has an order of its own, so unless `exact` it is compared by a bound.
    """
    __tracebackhide__ = True
    check, order = _Check(fn, world_size, **options), as_order(order)

    def cases(shape: Shape, dtype: str) -> Iterator[Case]:
        residual, weight = probes.gaussian(shape, dtype, 1), probes.gaussian(shape[-1:], dtype, 2)
        for what, x in check.terms(shape, dtype, finite=True):
            expected = _reference().add_norm(_reference().all_reduce(x, order=order), residual, weight, eps=eps)
            inputs = [x, _on_all(world_size, residual), _on_all(world_size, weight)]
            bounds = (0 if exact else op_bound(dtype, shape[-1], roundings=2), 0)
            yield Case(what, inputs, [_on_all(world_size, y) for y in expected], bounds)

    check.run([(1, 64), (5, 64), (257, 1024)], cases)
